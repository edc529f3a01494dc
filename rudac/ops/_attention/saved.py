"""What the backward pass reads: the forward pass's arguments, the gradient of its result, and L and D."""

import rudac.language as rd
from rudac.language import Float, Tensor, Tile
from rudac.ops._attention.blocks import Block
from rudac.ops._attention.problem import Problem
from rudac.ops._attention.tokens import TokenRange

#: The first axis of `Saved.sums`. Beside a huge maximum m, the term log(l) of L = m + log(l) is rounded away. So where
#: the problem shifts its scores, L is kept as the sum of two terms, `LSE` and `LSE_REST`.
LSE, DELTA, LSE_REST = range(3)


@rd.func
def log_weights(scores: Tile[Float], lse: Tile[Float]) -> Tile[Float]:
    """S - L. A huge score may round otherwise than it did in the forward pass, but no weight is above 1."""
    difference = scores - lse
    return rd.where(difference > 0, 0.0, difference)


@rd.struct
class QueryRows:
    """Q, dO, L and D for a block of queries."""

    q: Tile[Float]
    grad: Tile[Float]
    lse: Tile[Float]
    lse_rest: Tile[Float] | None
    delta: Tile[Float]

    def minus_lse(self, block: Block, scores: Tile[Float]) -> Tile[Float]:
        difference = log_weights(scores, block.by_query(self.lse))
        return difference if self.lse_rest is None else difference - block.by_query(self.lse_rest)


@rd.struct
class Saved:
    grad: Tensor[Float]
    q: Tensor[Float]
    k: Tensor[Float]
    v: Tensor[Float]
    #: [LSE, DELTA or LSE_REST, batch, head, query]
    sums: Tensor[Float]

    def _read_sums(self, which: int, queries: TokenRange) -> Tile[Float]:
        return self.sums[which, queries.batch, queries.head].load(queries.first, queries.count)

    def read_queries(self, problem: Problem, queries: TokenRange) -> QueryRows:
        q = problem.read_queries(queries, self.q)
        grad = queries.read(self.grad, problem.config.value_size)
        lse, delta = [self._read_sums(which, queries) for which in (LSE, DELTA)]
        lse_rest = self._read_sums(LSE_REST, queries) if problem.shifts_scores() else None
        return QueryRows(q, grad.astype(problem.config.operand), lse, lse_rest, delta)

    def read_keys(self, problem: Problem, keys: TokenRange) -> tuple[Tile[Float], Tile[Float]]:
        """K and V."""
        k = problem.read_keys(keys, self.k, problem.config.key_size)
        v = problem.read_keys(keys, self.v, problem.config.value_size)
        return k.astype(problem.config.operand), v.astype(problem.config.operand)
