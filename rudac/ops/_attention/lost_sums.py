"""Refusing a streamed backward step that cannot find its weights.

A huge log-sum-exp has lost its row's sum in rounding. A call with all the keys finds that sum again, but one block of
the keys is too few.
"""

from collections.abc import Callable
from typing import TypeVar

import rudac.language as rd
from rudac.language import Comptime, Float, Mut, Tensor
from rudac.ops._attention.checks import MAX_FEATURES, heads_first
from rudac.ops._attention.schedule.backward import is_coarse
from rudac.ops._common.checks import to_numpy

R = TypeVar("R")

#: The queries that one cube checks.
_CHECKED_QUERIES = 1024
#: The positional parameters of `attention_backward_step`.
_POSITIONAL = "dq", "dk", "dv", "grad", "q", "k", "v", "out", "lse"


@rd.launch
def mark_lost(grad: Tensor[Float], lse: Tensor[Float], marks: Mut[Tensor[bool]], size: Comptime[int]) -> None:
    """Mark whether any of this cube's queries has lost its sum. One without a gradient, as padding is, needs none."""
    batch, head = rd.CUBE_POS_Z, rd.CUBE_POS_Y
    first = rd.CUBE_POS_X * _CHECKED_QUERIES
    is_lost = False
    if is_coarse(lse[batch, head].load(first, _CHECKED_QUERIES)).any():
        for query in range(first, min(first + _CHECKED_QUERIES, lse.shape[2])):
            is_lost |= is_coarse(lse[batch, head, query]) and (grad[batch, head, query].load(0, size) != 0).any()
    marks[batch, head, rd.CUBE_POS_X] = is_lost


@rd.program
def find_lost(
    grad: Tensor[Float], k: Tensor[Float], lse: Tensor[Float], k_total: int, layout: Comptime[str]
) -> Tensor[bool]:
    """Marks, of which one is set if the step must be refused. A step with none or all of the keys gets no marks."""
    grad = heads_first(grad, "grad", layout)
    k = heads_first(k, "k", layout)
    size = rd.static(grad.shape[3])
    rd.require(lse.ndim == 3 and lse.shape == grad.shape[:3] and 0 < size <= MAX_FEATURES, "'lse' does not fit 'grad'")
    batch, heads, length = lse.shape
    blocks = rd.cdiv(length, _CHECKED_QUERIES) if 0 < k.shape[2] < k_total else 0
    marks = rd.empty((batch, heads, blocks), bool)
    mark_lost(grad, lse, marks, size, cubes=(blocks, heads, batch))
    return marks


def refusing_lost_sums(run: Callable[..., R], /, *args: object, **kwargs: object) -> R:
    """The wrapper of `attention_backward_step`."""
    given = dict(zip(_POSITIONAL, args, strict=False)) | kwargs
    shifts_scores = given.get("bias") is not None or given.get("score_mod") is not None
    lse_is_state = len(getattr(given.get("lse"), "shape", ())) == 4
    if not shifts_scores or lse_is_state:
        return run(*args, **kwargs)
    operands = [given.get(name) for name in ("grad", "k", "lse", "k_total")]
    try:
        marks = find_lost(*operands, given.get("layout", "bshd"), device=given.get("device"))
        is_lost = bool(to_numpy(marks).any())
    except rd.ArgumentError:
        # The step says better what is wrong with such arguments.
        is_lost = False
    if is_lost:
        raise rd.ArgumentError(
            "'lse' is so large in some rows that it has lost their softmax's sum, as when a huge bias hides a row",
            "pass the state that 'attention_finish' was given in place of 'lse'",
        )
    return run(*args, **kwargs)
