"""One kernel that applies a function of numbers to tensors of one shape, with any rank and strides."""

from typing import Any

import rudac as rd
from rudac import Comptime, Mut, Tensor
from rudac.ops._rows import product

#: The elements that a unit works on at once.
TOGETHER = 4


@rd.func
def unravel(row: int, sizes: Any) -> Any:
    place: Any = ()
    for size in reversed(sizes[1:]):
        row, place = row // size, (row % size, *place)
    return (row, *place) if sizes else ()


@rd.func
def apply_at(rule: Any, outputs: Any, inputs: Any, places: Any) -> None:
    """All the reads come before the first write, so that they and the arithmetic of several places overlap."""
    operands = [[x[at] for x in inputs] for at in places]
    for at, results in zip(places, [rule(*values) for values in operands], strict=True):
        for out, result in zip(outputs, results, strict=True):
            out[at] = result


@rd.launch(checked=False, flush_denormals=True)
def apply_to_blocks(
    rule: Comptime[Any],
    out: Mut[Tensor[Any]],
    other: Mut[Tensor[Any]] | None,
    a: Tensor[Any] | None,
    b: Tensor[Any] | None,
    c: Tensor[Any] | None,
    arity: Comptime[int],
    rows: int,
    columns: int,
) -> None:
    """A cube is one plane, and takes a block of the last two axes."""
    place, left, top = unravel(rd.CUBE_POS_Z, out.shape[:-2]), rd.CUBE_POS_X * columns, rd.CUBE_POS_Y * rows
    right, bottom = min(left + columns, out.shape[-1]), min(top + rows, out.shape[-2])
    rest = right - (right - left) % (TOGETHER * rd.PLANE_DIM)
    for row in range(top, bottom):
        outputs = [x[place][row] for x in (out, other) if x is not None]
        inputs = [(out if x is None else x)[place][row] for x in (a, b, c)[:arity]]
        for start in range(left, rest, TOGETHER * rd.PLANE_DIM):
            places = [start + step * rd.PLANE_DIM + rd.UNIT_POS for step in rd.unroll(TOGETHER)]
            apply_at(rule, outputs, inputs, places)
        for at in range(rest + rd.UNIT_POS, right, rd.PLANE_DIM):
            apply_at(rule, outputs, inputs, [at])


@rd.func
def apply(rule: Any, outputs: Any, inputs: Any) -> None:
    """Up to two outputs from up to three inputs. An input of None stands for the first output, which is read first."""
    spare = (None,) * max(2 - outputs[0].ndim, 0)
    tensors = [None if x is None else x[(*spare, ...)] for x in (*outputs, None)[:2] + (*inputs, None, None)[:3]]
    *outer, height, width = outputs[0][(*spare, ...)].shape
    columns = 1024 if rd.ON_GPU else 16384
    rows = columns // min(max(width, rd.PLANE_DIM), columns)
    cubes = rd.cdiv(width, columns), rd.cdiv(height, rows), product(outer)
    apply_to_blocks(rule, *tensors, len(inputs), rows, columns, cubes=cubes, units=rd.PLANE_DIM)
