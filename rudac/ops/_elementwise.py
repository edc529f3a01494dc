"""One kernel that applies a function of numbers to tensors of one shape, with any rank and strides."""

from typing import Any

import rudac as rd
from rudac import Comptime, Mut, Tensor
from rudac.ops._rows import product


@rd.func
def unravel(row: int, sizes: Any) -> Any:
    place: Any = ()
    for size in reversed(sizes[1:]):
        row, place = row // size, (row % size, *place)
    return (row, *place) if sizes else ()


@rd.launch(checked=False)
def apply_to_pieces(
    rule: Comptime[Any],
    out: Mut[Tensor[Any]],
    other: Mut[Tensor[Any]] | None,
    a: Tensor[Any] | None,
    b: Tensor[Any] | None,
    c: Tensor[Any] | None,
    arity: Comptime[int],
    run: int,
    length: Comptime[int],
) -> None:
    """Rows are cut into pieces of `length`. A cube takes a `run` of pieces, and each of its planes one at a time."""
    width = out.shape[-1]
    pieces = rd.cdiv(width, length)
    stop = min((rd.CUBE_POS + 1) * run, product(out.shape[:-1]) * pieces)
    for piece in range(rd.CUBE_POS * run + rd.PLANE_POS, stop, rd.CUBE_DIM // rd.PLANE_DIM):
        place, start = unravel(piece // pieces, out.shape[:-1]), piece % pieces * length
        for at in range(start + rd.UNIT_POS_PLANE, min(start + length, width), rd.PLANE_DIM):
            results = rule(*[(out if x is None else x)[(*place, at)] for x in (a, b, c)[:arity]])
            out[(*place, at)] = results[0]
            if other is not None:
                other[(*place, at)] = results[1]


@rd.func
def apply(rule: Any, outputs: Any, inputs: Any) -> None:
    """Up to two outputs from up to three inputs. An input of None stands for the first output, which is read first."""
    if outputs[0].ndim == 0:
        outputs, inputs = [[None if x is None else x[None] for x in group] for group in (outputs, inputs)]
    planes, length = (8, 512) if rd.ON_GPU else (1, 8192)
    shape = outputs[0].shape
    run = planes * (length // min(max(shape[-1], rd.PLANE_DIM), length))
    cubes = rd.cdiv(product(shape[:-1]) * rd.cdiv(shape[-1], length), run)
    tensors = (*outputs, None)[:2] + (*inputs, None, None)[:3]
    apply_to_pieces(rule, *tensors, len(inputs), run, length, cubes=cubes, units=planes * rd.PLANE_DIM)
