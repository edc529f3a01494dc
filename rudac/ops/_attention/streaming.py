"""Attention to one block of keys at a time, with a state that is carried from call to call."""

from typing import TypeVar

import rudac.language as rd
from rudac.language import Comptime, Mut, Tensor, bf16, f16, f32, f64, u64
from rudac.ops._attention.checks import (
    MAX_FEATURES,
    check_forward_results,
    checked_shard,
    describe,
    heads_first,
    new_result,
    qkv_heads_first,
)
from rudac.ops._attention.lost_sums import refusing_lost_sums
from rudac.ops._attention.options import Options, ScoreMod, Window
from rudac.ops._attention.schedule.backward import backward
from rudac.ops._attention.schedule.bias import bias_gradient
from rudac.ops._attention.schedule.forward import STATE_COLUMNS, attend_more, finish, forward_cubes
from rudac.ops._common.numerics import compute_type
from rudac.ops._common.types import FloatType

F = TypeVar("F", bound=rd.Float)


@rd.program
def attention_start(q: Tensor[F], v: Tensor[F], *, layout: Comptime[str] = "bshd") -> Tensor[rd.Float]:
    """The state of queries that have seen no key. `v` is any block of values, and gives only their size."""
    q, v = heads_first(q, "q", layout), heads_first(v, "v", layout)
    return rd.zeros((*q.shape[:3], v.shape[3] + STATE_COLUMNS), compute_type(q.dtype))


@rd.program
def attention_step(
    state: Mut[Tensor[rd.Float]],
    q: Tensor[F],
    k: Tensor[F],
    v: Tensor[F],
    *,
    k_start: int,
    k_total: int,
    q_start: int = 0,
    q_total: int | None = None,
    head_start: int = 0,
    head_total: int | None = None,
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
) -> None:
    """Attend to one more block of keys, in any order, and update `state` in place.

    `k` and `v` are the tokens from `k_start` on, of `k_total` in all. `q` may likewise be a part of the queries and of
    the heads. The other options are those of `attention`, and each tensor among them is cut to this block.
    """
    options = Options(
        layout=layout, scale=scale, causal=causal, align=align, window=window, softcap=softcap,
        mask=mask, bias=bias, alibi_slopes=alibi_slopes,
        q_documents=q_documents, k_documents=k_documents, q_positions=q_positions, k_positions=k_positions,
        dropout=dropout, seed=seed, offset=offset, score_mod=score_mod,
    )  # fmt: skip
    q, k, v = qkv_heads_first(q, k, v, layout)
    heads = checked_shard("head", head_start, q.shape[1], head_total)
    queries = checked_shard("q", q_start, q.shape[2], q_total)
    keys = checked_shard("k", k_start, k.shape[2], k_total)
    problem = describe(q, k, v, options, heads, queries, keys)

    accumulator = problem.config.accumulator
    rd.require(state.dtype == accumulator, f"'state' holds {state.dtype}, but must hold {accumulator}")
    shape = (*q.shape[:3], v.shape[3] + STATE_COLUMNS)
    rd.require(state.shape == shape, "'state' must come from attention_start(q, v)")
    attend_more(problem, q, k, v, state, cubes=forward_cubes(problem, q))


@rd.program
def attention_finish(
    state: Tensor[rd.Float], *, layout: Comptime[str] = "bshd", dtype: Comptime[FloatType | None] = None
) -> tuple[Tensor[rd.Float], Tensor[rd.Float]]:
    """`(out, lse)` for the keys seen so far. `out` has the state's type, unless `dtype` names another."""
    message = "'state' must come from attention_start"
    rd.require(state.ndim == 4 and state.dtype in (f32, f64), message)
    rd.require(dtype is None or any(dtype == own for own in (f16, bf16, f32, f64)), "'dtype' must be a float type")
    batch, heads, length, columns = state.shape
    size = rd.static(columns) - STATE_COLUMNS
    rd.require(0 < size <= MAX_FEATURES, message)
    out, out_view = new_result((batch, heads, length, size), state.dtype if dtype is None else dtype, layout)
    lse = rd.empty((batch, heads, length), state.dtype, clear=False)
    finish(state[None], None, out_view, lse, size, cubes=(length, heads, batch))
    return out, lse


@rd.program(wrapper=refusing_lost_sums)
def attention_backward_step(
    dq: Mut[Tensor[rd.Float]],
    dk: Mut[Tensor[rd.Float]],
    dv: Mut[Tensor[rd.Float]],
    grad: Tensor[F],
    q: Tensor[F],
    k: Tensor[F],
    v: Tensor[F],
    out: Tensor[rd.Float],
    lse: Tensor[rd.Float],
    *,
    k_start: int,
    k_total: int,
    q_start: int = 0,
    q_total: int | None = None,
    head_start: int = 0,
    head_total: int | None = None,
    bias_grad: Comptime[bool] = False,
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
) -> Tensor[rd.Float] | None:
    """Add one block's share to `dq`, `dk` and `dv`, which are f32 (f64 for f64) and shaped like `q`, `k` and `v`.

    `out` and `lse` are the finished results over all the keys, and the options are those of the block's
    `attention_step`. With `bias_grad`, it returns the gradient of this block's `bias`.

    The finished state, or its last two columns, can stand for `lse`. It must if a huge bias may hide whole rows.
    """
    rd.require(bias is not None or not bias_grad, "'bias_grad' needs a 'bias'")
    options = Options(
        layout=layout, scale=scale, causal=causal, align=align, window=window, softcap=softcap,
        mask=mask, bias=bias, alibi_slopes=alibi_slopes,
        q_documents=q_documents, k_documents=k_documents, q_positions=q_positions, k_positions=k_positions,
        dropout=dropout, seed=seed, offset=offset, score_mod=score_mod,
    )  # fmt: skip
    q, k, v = qkv_heads_first(q, k, v, layout)
    heads = checked_shard("head", head_start, q.shape[1], head_total)
    queries = checked_shard("q", q_start, q.shape[2], q_total)
    keys = checked_shard("k", k_start, k.shape[2], k_total)
    problem = describe(q, k, v, options, heads, queries, keys)

    accumulator = problem.config.accumulator
    grad = heads_first(grad, "grad", layout)
    out = heads_first(out, "out", layout)
    gradients = heads_first(dq, "dq", layout), heads_first(dk, "dk", layout), heads_first(dv, "dv", layout)
    for name, gradient, x in zip("qkv", gradients, (q, k, v), strict=True):
        rd.require(gradient.dtype == accumulator, f"'d{name}' holds {gradient.dtype}, but must hold {accumulator}")
        rd.require(gradient.shape == x.shape, f"'d{name}' must have the shape of '{name}'")
    check_forward_results(problem, q, grad, out, lse)
    saved = backward(problem, grad, q, k, v, out, lse, gradients, adds=True)
    return bias_gradient(problem, saved, bias) if bias_grad and bias is not None else None
