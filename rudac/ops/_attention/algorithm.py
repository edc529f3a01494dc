"""Flash attention: softmax attention, a block of queries by keys at a time, with no matrix of scores in memory.

    forward     S = scale Q K^T     P = softmax(S)           O = P V          L = logsumexp(S)

    backward    P = exp(S - L)      D = rowsum(dO * O)       dP = dO V^T      dS = P * (dP - D)
                dV = P^T dO         dK = scale dS^T Q        dQ = scale dS K

The `blocks` that each function takes come from `schedule`, which decides their sizes and their order, and finds the
ones that a mask hides.
"""

import math

import rudac.language as rd
from rudac.language import Float, Mut, Tensor, Tile
from rudac.ops._attention.blocks import Block, KeyBlocks, QueryBlocks
from rudac.ops._attention.dropout import dropout_multipliers
from rudac.ops._attention.problem import Problem
from rudac.ops._attention.saved import QueryRows, Saved
from rudac.ops._attention.scores import compute_scores, exp, reciprocal_or_zero, score_gradients, shift_for
from rudac.ops._attention.tokens import TokenRange


@rd.struct
class OnlineSoftmax:
    """For each query, over the keys so far: O before it is normalised, the highest score m, and the weights' sum l."""

    output: Tile[Float]
    maximum: Tile[Float]
    total: Tile[Float]

    def attend(self, q: Tile[Float], k: Tensor[Float], v: Tensor[Float], blocks: KeyBlocks) -> None:
        """Hold a block of queries, and stream keys and values past it. For each block:

        m' = max(m, rowmax(S))      P = exp(S - m')      l = exp(m - m') l + rowsum(P)      O = exp(m - m') O + P V
        """
        for first in blocks.first_keys():
            block = blocks.at(first)
            if block.has_visible:
                weights, decay = self.weigh(block, block.products(q, block.read_keys(k)))
                values = block.read_values(v)
                self.output = block.add_product(self.output * decay[:, None], weights, values)

    def weigh(self, block: Block, products: Tile[Float]) -> tuple[Tile[Float], Tile[Float]]:
        """From a block's Q K^T, update m and l. Returns P and exp(m - m'), with which the caller updates O."""
        scores = compute_scores(block, products).values
        if not block.is_full:
            scores = block.masked(scores, -math.inf)
        maximum = rd.maximum(self.maximum, scores.max(axis=1))
        shift = shift_for(maximum)
        weights = exp(scores - shift[:, None])
        if not block.is_full:
            weights = block.within_keys(weights, 0.0)
        decay = exp(self.maximum - shift)
        self.maximum = maximum
        self.total = self.total * decay + weights.sum(axis=1)
        multipliers = dropout_multipliers(block)
        if multipliers is not None:
            weights *= multipliers
        return weights, decay

    def result(self) -> Tile[Float]:
        """O / l"""
        return self.output * reciprocal_or_zero(self.total)[:, None]

    def log_sum_exp(self) -> Tile[Float]:
        """L = m + log(l)"""
        return self.maximum + rd.log(self.total)


@rd.struct
class BlockGradients:
    """P after dropout, and the gradients of the bias and of `scale Q K^T`. With plain scores, both are dS."""

    weights: Tile[Float]
    d_bias: Tile[Float]
    d_products: Tile[Float]


@rd.func
def block_gradients(block: Block, rows: QueryRows, k: Tile[Float], v: Tile[Float]) -> BlockGradients:
    """P = exp(S - L)      dP = dO V^T      dS = P * (dP - D)"""
    scores = compute_scores(block, block.products(rows.q, k), with_slopes=True)
    weights = exp(rows.minus_lse(block, scores.values))
    d_weights = block.products(rows.grad, v)
    kept = weights
    multipliers = dropout_multipliers(block)
    if multipliers is not None:
        kept = weights * multipliers
        d_weights *= multipliers
    d_scores = weights * (d_weights - block.by_query(rows.delta))
    d_bias, d_products = score_gradients(scores, weights, d_scores)
    if not block.is_full:
        visible = block.visible()
        kept, d_bias, d_products = [rd.where(visible, tile, 0.0) for tile in (kept, d_bias, d_products)]
    return BlockGradients(kept, d_bias, d_products)


@rd.func
def key_gradients(
    problem: Problem, saved: Saved, keys: TokenRange, blocks: QueryBlocks, dq: Mut[Tensor[Float]] | None
) -> tuple[Tile[Float], Tile[Float]]:
    """Hold a block of keys, and stream the queries of every head that shares them past it. Returns dK and dV.

    dV += P^T dO      dK += scale dS^T Q      and, if there is a `dq`, dQ += scale dS K

    The blocks are transposed, so their tiles are P^T and dS^T as they stand.
    """
    k, v = saved.read_keys(problem, keys)
    scaled_k = (k * problem.scale).astype(k.dtype)
    dk = rd.zeros(k.shape, problem.config.accumulator)
    dv = rd.zeros(v.shape, problem.config.accumulator)
    for head_in_group in range(problem.group):
        for number in range(blocks.count):
            queries = blocks.queries(head_in_group, number)
            block = blocks.at(queries)
            if block.has_visible:
                rows = saved.read_queries(problem, queries)
                found = block_gradients(block, rows, k, v)
                dv = block.add_product(dv, found.weights, rows.grad)
                dk = block.add_product(dk, found.d_products, rows.q)
                if dq is not None:
                    earlier = queries.read(dq, problem.config.key_size)
                    queries.write(dq, block.add_product(earlier, found.d_products, scaled_k, transpose=True))
    return problem.scaled(dk), dv


@rd.func
def query_gradient(problem: Problem, saved: Saved, rows: QueryRows, blocks: KeyBlocks) -> Tile[Float]:
    """Hold a block of queries, and stream the keys past it. Returns dQ = scale dS K."""
    dq = rd.zeros(rows.q.shape, problem.config.accumulator)
    for first in blocks.first_keys():
        block = blocks.at(first)
        if block.has_visible:
            k, v = saved.read_keys(problem, block.keys)
            dq = block.add_product(dq, block_gradients(block, rows, k, v).d_products, k)
    return dq * problem.scale
