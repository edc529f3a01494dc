"""ggml's `flash_attn_ext` and `gated_delta_net`, which are llama.cpp's kernels."""

from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.peers.cases import Attention, DeltaRule, Peer
from benchmarks.peers.ggml import Graph


def attention(case: Attention) -> Iterator[Peer]:
    """Queries and outputs are always f32, and a mask is f16. Causal attention needs one."""
    graph = Graph()
    _, heads, queries, size = case.q.shape
    bias = case.causal_bias() if case.causal else case.bias()
    mask = None if bias is None else graph.input(bias.half())
    q, k, v = graph.input(case.q.float()), graph.input(case.k), graph.input(case.v)
    out = graph.apply("flash_attn_ext", q, k, v, mask, size**-0.5, 0, 0)
    graph.prepare(out)
    yield Peer("ggml", graph, lambda _: [graph.read(out).view(1, queries, heads, size).transpose(1, 2)])


def delta_rule(case: DeltaRule) -> Iterator[Peer]:
    """It takes only f32, and never works in place. Its state has the value features first."""
    if case.q.dtype != torch.float32:
        return
    # ggml gives value head h the key head h % key heads, so the value heads are put in that order.
    order = torch.arange(case.v.shape[2]).view(-1, case.group).T.flatten()
    graph = Graph()
    q, k = (graph.apply("l2_norm", graph.input(x), 1e-6) for x in (case.q, case.k))
    v, g, beta = (graph.input(x[:, :, order]) for x in (case.v, case.decays, case.beta[..., None]))
    both = graph.apply("gated_delta_net", q, k, v, g, beta, graph.input(case.state[:, order].mT), 1)
    graph.prepare(both)

    def results(_: object) -> list[Tensor]:
        out, state = graph.read(both).split([case.v.numel(), case.state.numel()])
        return [out.view(case.v.shape)[:, :, order.argsort()], state.view(case.state.shape)[:, order.argsort()].mT]

    yield Peer("ggml", graph, results)
