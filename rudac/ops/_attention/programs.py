"""Attention over whole sequences, in one call."""

from typing import TypeVar

import rudac.language as rd
from rudac.language import Comptime, Tensor, f64, u64
from rudac.ops._attention.checks import (
    check_forward_results,
    describe_whole,
    heads_first,
    new_result,
    qkv_heads_first,
    repeat_packed,
)
from rudac.ops._attention.options import CacheOptions, Options, ScoreMod, Window
from rudac.ops._attention.schedule.backward import backward
from rudac.ops._attention.schedule.bias import alibi_gradient, bias_gradient, sink_gradient
from rudac.ops._attention.schedule.forward import forward
from rudac.ops._attention.schedule.uneven import forward_uneven

F = TypeVar("F", bound=rd.Float)


@rd.program
def attention(
    q: Tensor[F],
    k: Tensor[F],
    v: Tensor[F],
    *,
    layout: Comptime[str] = "bshd",
    scale: f64 | None = None,
    causal: Comptime[bool] = False,
    align: Comptime[str | None] = None,
    window: Window = (None, None),
    softcap: f64 | None = None,
    mask: Tensor[bool] | None = None,
    bias: Tensor[rd.Float] | None = None,
    alibi_slopes: Tensor[rd.Float] | None = None,
    q_documents: Tensor[rd.Integer] | None = None,
    k_documents: Tensor[rd.Integer] | None = None,
    q_positions: Tensor[rd.Integer] | None = None,
    k_positions: Tensor[rd.Integer] | None = None,
    dropout: f64 = 0.0,
    seed: u64 = 0,
    offset: u64 = 0,
    score_mod: Comptime[ScoreMod | None] = None,
    sinks: Tensor[rd.Float] | None = None,
    k_lengths: Tensor[rd.Integer] | None = None,
    k_starts: Tensor[rd.Integer] | None = None,
    block_table: Tensor[rd.Integer] | None = None,
    cu_seqlens: Tensor[rd.Integer] | None = None,
    return_lse: Comptime[bool] = False,
) -> Tensor[rd.Float] | tuple[Tensor[rd.Float], Tensor[rd.Float]]:
    """softmax(scale * q k^T) v for each head, without ever holding the matrix of scores.

    `layout` is "bshd" or "bhsd": batch, sequence, head and feature. `k` and `v` may have fewer heads than `q`, and `v`
    another feature size. `scale` defaults to 1 / sqrt(features). A score then goes through `softcap`, gains `bias`,
    loses `alibi_slopes` times the distance from the query to the key, and goes through
    `score_mod(score, batch, head, query, key)`, which is an `@rd.func`. `sinks[head]` is one more score, with a value
    of 0.

    A query sees the keys that `causal`, `window=(left, right)`, the documents and `mask` all allow, or else gives 0.
    With unequal lengths and no positions, `align` says whether the diagonal runs from the "top_left" or to the
    "bottom_right". A negative document is padding. `mask` and `bias` broadcast to [batch, head, query, key].

    Sequence b has only the keys from `k_starts[b]` to before `k_lengths[b]`, and "bottom_right" aligns to that end.
    With `block_table[sequence, page]`, the first two axes of `k` and `v` in "bshd" are the page and the token in it.
    With `cu_seqlens`, the queries of all the sequences lie end to end in a batch of 1.

    `dropout` is the share of weights to drop, as Philox decides from `seed` and the counters from `offset` on.
    With `return_lse`, the result is `(out, lse)`, where `lse[batch, head, query]` is the log of the softmax's sum.
    """
    options = Options(
        layout=layout, scale=scale, causal=causal, align=align, window=window, softcap=softcap,
        mask=mask, bias=bias, alibi_slopes=alibi_slopes,
        q_documents=q_documents, k_documents=k_documents, q_positions=q_positions, k_positions=k_positions,
        dropout=dropout, seed=seed, offset=offset, score_mod=score_mod,
    )  # fmt: skip
    q, k, v = qkv_heads_first(q, k, v, layout)
    queries = q if cu_seqlens is None else repeat_packed(q, options, cu_seqlens)
    problem = describe_whole(queries, k, v, options, CacheOptions(k_lengths, k_starts, block_table, cu_seqlens), sinks)
    out, out_view = new_result((*q.shape[:3], problem.config.value_size), q.dtype, layout)
    lse = rd.empty(q.shape[:3], problem.config.accumulator, clear=False) if return_lse else None
    if problem.extents is None:
        forward(problem, queries, k, v, out_view, lse)
    else:
        forward_uneven(problem, problem.extents, queries, k, v, out_view, lse, is_interleaved=layout == "bshd")
    return out if lse is None else (out, lse)


@rd.program
def attention_backward(
    grad: Tensor[F],
    q: Tensor[F],
    k: Tensor[F],
    v: Tensor[F],
    out: Tensor[rd.Float],
    lse: Tensor[rd.Float],
    *,
    bias_grad: Comptime[bool] = False,
    alibi_grad: Comptime[bool] = False,
    sinks_grad: Comptime[bool] = False,
    layout: Comptime[str] = "bshd",
    scale: f64 | None = None,
    causal: Comptime[bool] = False,
    align: Comptime[str | None] = None,
    window: Window = (None, None),
    softcap: f64 | None = None,
    mask: Tensor[bool] | None = None,
    bias: Tensor[rd.Float] | None = None,
    alibi_slopes: Tensor[rd.Float] | None = None,
    q_documents: Tensor[rd.Integer] | None = None,
    k_documents: Tensor[rd.Integer] | None = None,
    q_positions: Tensor[rd.Integer] | None = None,
    k_positions: Tensor[rd.Integer] | None = None,
    dropout: f64 = 0.0,
    seed: u64 = 0,
    offset: u64 = 0,
    score_mod: Comptime[ScoreMod | None] = None,
    sinks: Tensor[rd.Float] | None = None,
    k_lengths: Tensor[rd.Integer] | None = None,
    k_starts: Tensor[rd.Integer] | None = None,
    block_table: Tensor[rd.Integer] | None = None,
    cu_seqlens: Tensor[rd.Integer] | None = None,
    return_lse: Comptime[bool] = False,
) -> tuple[Tensor[rd.Float], ...]:
    """`(dq, dk, dv)` from the gradient of the result of `attention`, and that call's arguments and results.

    With `bias_grad`, `alibi_grad` and `sinks_grad`, the gradients of `bias`, `alibi_slopes` and `sinks` follow, in that
    order. `return_lse` changes nothing here: it is taken so that one set of options serves both calls. `block_table`
    and `cu_seqlens` are refused. The same arguments always give the same bits.
    """
    rd.require(bias is not None or not bias_grad, "'bias_grad' needs a 'bias'")
    rd.require(alibi_slopes is not None or not alibi_grad, "'alibi_grad' needs 'alibi_slopes'")
    rd.require(sinks is not None or not sinks_grad, "'sinks_grad' needs 'sinks'")
    rd.require(block_table is None, "attention with 'block_table' has no gradient: train on dense keys and 'k_lengths'")
    rd.require(cu_seqlens is None, "attention with 'cu_seqlens' has no gradient: train with documents")
    options = Options(
        layout=layout, scale=scale, causal=causal, align=align, window=window, softcap=softcap,
        mask=mask, bias=bias, alibi_slopes=alibi_slopes,
        q_documents=q_documents, k_documents=k_documents, q_positions=q_positions, k_positions=k_positions,
        dropout=dropout, seed=seed, offset=offset, score_mod=score_mod,
    )  # fmt: skip
    q, k, v = qkv_heads_first(q, k, v, layout)
    problem = describe_whole(q, k, v, options, CacheOptions(k_lengths, k_starts), sinks)
    grad = heads_first(grad, "grad", layout)
    out = heads_first(out, "out", layout)

    # A kernel that finds all three gradients adds to them in several turns, so they are rounded only at the end.
    dtype = problem.config.accumulator if problem.config.fuses_dq else q.dtype
    (dq, dq_view), (dk, dk_view), (dv, dv_view) = [new_result(x.shape, dtype, layout) for x in (q, k, v)]
    check_forward_results(problem, q, grad, out, lse)
    saved = backward(problem, grad, q, k, v, out, lse, (dq_view, dk_view, dv_view), adds=False)
    if dtype != q.dtype:
        dq, dk, dv = [gradient.astype(q.dtype) for gradient in (dq, dk, dv)]

    gradients: tuple[Tensor[rd.Float], ...] = dq, dk, dv
    if bias_grad and bias is not None:
        gradients += (bias_gradient(problem, saved, bias),)
    if alibi_grad and alibi_slopes is not None:
        gradients += (alibi_gradient(problem, saved, alibi_slopes),)
    if sinks_grad and sinks is not None:
        gradients += (sink_gradient(problem, saved, sinks),)
    return gradients
