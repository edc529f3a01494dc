"""A huge log-sum-exp has lost its row's sum in rounding, and one block of the keys is too few to find it again."""

from collections.abc import Callable
from typing import Any

import rudac as rd
from rudac import Comptime, Mut, Tensor, f64
from rudac.ops._attention.problem import heads_first
from rudac.ops._rows import elements

#: The queries that one cube checks.
_ROWS = 1024
_POSITIONAL = "dq", "dk", "dv", "grad", "q", "k", "v", "out", "lse"


@rd.func
def is_coarse(lse: Any) -> Any:
    """Whether rounding may have changed a row's weights by 0.4% or more."""
    return rd.isfinite(lse) & (abs(lse) >= 2.0 ** (45 if lse.dtype == f64 else 16))


@rd.launch
def mark_lost(grad: Tensor[Any], lse: Tensor[Any], marks: Mut[Tensor[bool]], size: Comptime[int]) -> None:
    """A row without a gradient, as padding is, needs no weights."""
    batch, head, first, is_lost = rd.CUBE_POS_Z, rd.CUBE_POS_Y, rd.CUBE_POS_X * _ROWS, False
    if is_coarse(lse[batch, head].load(first, _ROWS)).any():
        for query in range(first, min(first + _ROWS, lse.shape[2])):
            is_lost |= is_coarse(lse[batch, head, query]) and (grad[batch, head, query].load(0, size) != 0).any()
    marks[batch, head, rd.CUBE_POS_X] = is_lost


@rd.program
def find_lost(
    grad: Tensor[rd.Float], k: Tensor[rd.Float], lse: Tensor[rd.Float], k_total: int, layout: Comptime[str]
) -> Tensor[bool]:
    grad, k = heads_first(grad, "grad", layout), heads_first(k, "k", layout)
    size = rd.static(grad.shape[3])
    rd.require(lse.ndim == 3 and lse.shape == grad.shape[:3] and 0 < size <= 4096, "'lse' does not fit 'grad'")
    blocks = rd.cdiv(lse.shape[2], _ROWS) if 0 < k.shape[2] < k_total else 0
    marks = rd.empty((*lse.shape[:2], blocks), bool)
    mark_lost(grad, lse, marks, size, cubes=marks.shape[::-1])
    return marks


def refusing_lost_sums(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The wrapper of `attention_backward_step`."""
    given = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
    is_shifted = given.get("bias") is not None or given.get("score_mod") is not None
    if not is_shifted or len(getattr(given.get("lse"), "shape", ())) == 4:
        return run(*args, **kwargs)
    operands = [given.get(name) for name in ("grad", "k", "lse", "k_total")]
    try:
        is_lost = elements(find_lost(*operands, given.get("layout", "bshd"), device=given.get("device"))).any()
    except rd.ArgumentError:
        # The step says better what is wrong with such arguments.
        is_lost = False
    if is_lost:
        raise rd.ArgumentError(
            "'lse' is so large in some rows that it has lost their softmax's sum, as when a huge bias hides a row",
            "pass the state that 'attention_finish' was given in place of 'lse'",
        )
    return run(*args, **kwargs)
