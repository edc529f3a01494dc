"""Attention over whole sequences, in one call."""

from typing import Any, TypeVar

import rudac as rd
from rudac import Comptime, Tensor, f64, u64
from rudac.ops._attention.backward import alibi_gradient, backward, bias_gradient
from rudac.ops._attention.forward import forward
from rudac.ops._attention.problem import Window, describe, heads_first, laid_out, whole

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
    score_mod: Comptime[Any] = None,
    return_lse: Comptime[bool] = False,
) -> Any:
    """softmax(scale * q k^T) v for each head, without ever holding the matrix of scores.

    `layout` is "bshd" or "bhsd": batch, sequence, head and feature. `k` and `v` may have fewer heads than `q`, and `v`
    another feature size. `scale` defaults to 1 / sqrt(features). A score then goes through `softcap`, gains `bias`,
    loses `alibi_slopes` times the distance from the query to the key, and goes through
    `score_mod(score, batch, head, query, key)`, which is an `@rd.func`.

    A query sees the keys that `causal`, `window=(left, right)`, the documents and `mask` all allow, or else gives 0.
    With unequal lengths and no positions, `align` says whether the diagonal runs from the "top_left" or to the
    "bottom_right". A negative document is padding. `mask` and `bias` broadcast to [batch, head, query, key].

    `dropout` is the share of weights to drop, as Philox decides from `seed` and the counters from `offset` on.
    With `return_lse`, the result is `(out, lse)`, where `lse[batch, head, query]` is the log of the softmax's sum.
    """
    q, k, v = heads_first(q, "q", layout), heads_first(k, "k", layout), heads_first(v, "v", layout)
    shares = whole(q.shape[1]), whole(q.shape[2]), whole(k.shape[2])
    tables = (mask, bias, alibi_slopes), (q_documents, k_documents), (q_positions, k_positions)
    problem = describe(
        (q, k, v), shares, scale, causal, align, window, softcap, *tables, (dropout, seed, offset), score_mod
    )
    out, view = laid_out((*q.shape[:3], problem.config.value_size), q.dtype, layout)
    lse = rd.empty(q.shape[:3], problem.config.wide, clear=False) if return_lse else None
    forward(problem, q, k, v, view, lse)
    return (out, lse) if return_lse else out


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
    score_mod: Comptime[Any] = None,
    return_lse: Comptime[bool] = False,
) -> Any:
    """`(dq, dk, dv)` from the gradient of the result of `attention`, and that call's arguments and results.

    With `bias_grad`, the gradient of `bias` follows, and with `alibi_grad` then that of `alibi_slopes`. `return_lse`
    changes nothing here: it is taken so that one set of options serves both calls. The same arguments always give the
    same bits.
    """
    rd.require(bias is not None or not bias_grad, "'bias_grad' needs a 'bias'")
    rd.require(alibi_slopes is not None or not alibi_grad, "'alibi_grad' needs 'alibi_slopes'")
    q, k, v = heads_first(q, "q", layout), heads_first(k, "k", layout), heads_first(v, "v", layout)
    shares = whole(q.shape[1]), whole(q.shape[2]), whole(k.shape[2])
    tables = (mask, bias, alibi_slopes), (q_documents, k_documents), (q_positions, k_positions)
    problem = describe(
        (q, k, v), shares, scale, causal, align, window, softcap, *tables, (dropout, seed, offset), score_mod
    )
    tensors = heads_first(grad, "grad", layout), q, k, v, heads_first(out, "out", layout), lse
    summed_as = problem.config.wide if problem.config.is_fused else q.dtype
    sums, views = zip(*[laid_out(x.shape, summed_as, layout) for x in (q, k, v)], strict=True)
    saved = backward(problem, tensors, views, adds=False)
    gradients = sums if summed_as == q.dtype else tuple([x.astype(q.dtype) for x in sums])
    if bias_grad:
        gradients += (bias_gradient(problem, saved, bias),)
    if alibi_grad:
        gradients += (alibi_gradient(problem, saved, alibi_slopes),)
    return gradients
