"""Attention to one block of keys at a time, with a state that is carried from call to call."""

from typing import Any, TypeVar

import rudac as rd
from rudac import Comptime, Mut, Tensor, bf16, f16, f32, f64, u64
from rudac.ops._attention.backward import backward, bias_gradient
from rudac.ops._attention.forward import attend_more, block_cubes, finish
from rudac.ops._attention.lost_sums import refusing_lost_sums
from rudac.ops._attention.problem import MAX_TOKENS, Share, Window, describe, heads_first, laid_out
from rudac.ops._rows import wide_type

F = TypeVar("F", bound=rd.Float)


@rd.func
def _share(name: Comptime[str], start: int, count: int, total: int | None) -> Share:
    if total is None:
        rd.require(start == 0, f"'{name}_start' needs '{name}_total'")
        return Share(0, count, count)
    rd.require(0 <= total <= MAX_TOKENS, f"'{name}_total' must be between 0 and 2**60")
    rd.require(0 <= start <= total - count, f"the block at '{name}_start' must lie between 0 and '{name}_total'")
    return Share(start, count, total)


@rd.func
def _shares(q: Any, k: Any, starts: Any, totals: Any) -> Any:
    axes = zip(("head", "q", "k"), starts, (q.shape[1], q.shape[2], k.shape[2]), totals, strict=True)
    return tuple([_share(*axis) for axis in axes])


@rd.program
def attention_start(q: Tensor[F], v: Tensor[F], *, layout: Comptime[str] = "bshd") -> Any:
    """The state of queries that have seen no key. `v` is any block of values, and gives only their size."""
    q, v = heads_first(q, "q", layout), heads_first(v, "v", layout)
    return rd.zeros((*q.shape[:3], v.shape[3] + 2), wide_type(q.dtype))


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
    score_mod: Comptime[Any] = None,
) -> None:
    """Attend to one more block of keys, in any order, and update `state` in place.

    `k` and `v` are the tokens from `k_start` on, of `k_total` in all. `q` may likewise be a part of the queries and of
    the heads. The other options are those of `attention`, and each tensor among them is cut to this block.
    """
    q, k, v = heads_first(q, "q", layout), heads_first(k, "k", layout), heads_first(v, "v", layout)
    shares = _shares(q, k, (head_start, q_start, k_start), (head_total, q_total, k_total))
    tables = (mask, bias, alibi_slopes), (q_documents, k_documents), (q_positions, k_positions)
    problem = describe(
        (q, k, v), shares, scale, causal, align, window, softcap, *tables, (dropout, seed, offset), score_mod
    )
    wide = problem.config.wide
    rd.require(state.dtype == wide, f"'state' holds {state.dtype}, but must hold {wide}")
    rd.require(state.shape == (*q.shape[:3], v.shape[3] + 2), "'state' must come from attention_start(q, v)")
    attend_more(problem, q, k, v, state, cubes=block_cubes(problem, q))


@rd.program
def attention_finish(state: Tensor[rd.Float], *, layout: Comptime[str] = "bshd", dtype: Comptime[Any] = None) -> Any:
    """`(out, lse)` for the keys seen so far. `out` has the state's type, unless `dtype` names another."""
    message = "'state' must come from attention_start"
    rd.require(state.ndim == 4 and state.dtype in (f32, f64), message)
    rd.require(dtype is None or any(dtype == own for own in (f16, bf16, f32, f64)), "'dtype' must be a float type")
    (batch, heads, length, _), size = state.shape, rd.static(state.shape[3]) - 2
    rd.require(0 < size <= 4096, message)
    out, view = laid_out((batch, heads, length, size), state.dtype if dtype is None else dtype, layout)
    lse = rd.empty((batch, heads, length), state.dtype, clear=False)
    finish(state[None], view, lse, size, cubes=(length, heads, batch))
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
    score_mod: Comptime[Any] = None,
) -> Any:
    """Add one block's share to `dq`, `dk` and `dv`, which are f32 (f64 for f64) and shaped like `q`, `k` and `v`.

    `out` and `lse` are the finished results over all the keys, and the options are those of the block's
    `attention_step`. With `bias_grad`, it returns the gradient of this block's `bias`.

    The finished state, or its last two columns, can stand for `lse`. It must if a huge bias may hide whole rows.
    """
    rd.require(bias is not None or not bias_grad, "'bias_grad' needs a 'bias'")
    q, k, v = heads_first(q, "q", layout), heads_first(k, "k", layout), heads_first(v, "v", layout)
    shares = _shares(q, k, (head_start, q_start, k_start), (head_total, q_total, k_total))
    tables = (mask, bias, alibi_slopes), (q_documents, k_documents), (q_positions, k_positions)
    problem = describe(
        (q, k, v), shares, scale, causal, align, window, softcap, *tables, (dropout, seed, offset), score_mod
    )
    tensors = heads_first(grad, "grad", layout), q, k, v, heads_first(out, "out", layout), lse
    views = heads_first(dq, "dq", layout), heads_first(dk, "dk", layout), heads_first(dv, "dv", layout)
    wide = problem.config.wide
    for name, view, x in zip("qkv", views, (q, k, v), strict=True):
        rd.require(view.dtype == wide, f"'d{name}' holds {view.dtype}, but must hold {wide}")
        rd.require(view.shape == x.shape, f"'d{name}' must have the shape of '{name}'")
    saved = backward(problem, tensors, views, adds=True)
    return bias_gradient(problem, saved, bias) if bias_grad else None
