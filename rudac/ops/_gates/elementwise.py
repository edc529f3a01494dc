"""One kernel that applies a function of scalars to tensors of one shape, with any rank and strides."""

from collections.abc import Callable, Sequence

import rudac.language as rd
from rudac.language import Comptime, Mut
from rudac.ops._common.shapes import product
from rudac.ops._common.types import AnyTensor, View

#: An `@rd.func` that takes an element of each input, and returns a tuple with an element of each output.
Formula = Callable[..., tuple[object, ...]]

#: How many elements a unit works on at once.
UNROLL = 4


@rd.func
def map_elements(formula: Formula, outputs: Sequence[View], inputs: Sequence[View | None]) -> None:
    """Fill up to two outputs from up to three inputs. An input of None reads the first output, to work in place."""
    # The kernel has a parameter for each possible tensor, and needs at least two axes.
    out, second_out = _padded(outputs, 2)
    a, b, c = _padded(inputs, 3)
    new_axes = (None,) * max(2 - outputs[0].ndim, 0)
    tensors = [None if x is None else x[(*new_axes, ...)] for x in (out, second_out, a, b, c)]
    *outer, height, width = outputs[0][(*new_axes, ...)].shape
    columns = 1024 if rd.ON_GPU else 16384
    rows = columns // min(max(width, rd.PLANE_DIM), columns)
    cubes = rd.cdiv(width, columns), rd.cdiv(height, rows), product(outer)
    apply_to_blocks(formula, *tensors, len(inputs), rows, columns, cubes=cubes, units=rd.PLANE_DIM)


@rd.launch(checked=False, flush_denormals=True)
def apply_to_blocks(
    formula: Comptime[Formula],
    out: Mut[AnyTensor],
    second_out: Mut[AnyTensor] | None,
    a: AnyTensor | None,
    b: AnyTensor | None,
    c: AnyTensor | None,
    input_count: Comptime[int],
    rows: int,
    columns: int,
) -> None:
    """A cube is one plane, and takes a block of `rows` by `columns` of the last two axes."""
    outer = _unravel(rd.CUBE_POS_Z, out.shape[:-2])
    left, top = rd.CUBE_POS_X * columns, rd.CUBE_POS_Y * rows
    right, bottom = min(left + columns, out.shape[-1]), min(top + rows, out.shape[-2])
    tail = right - (right - left) % (UNROLL * rd.PLANE_DIM)
    for row in range(top, bottom):
        outputs = [x[outer][row] for x in (out, second_out) if x is not None]
        inputs = [(out if x is None else x)[outer][row] for x in (a, b, c)[:input_count]]
        for start in range(left, tail, UNROLL * rd.PLANE_DIM):
            indices = [start + step * rd.PLANE_DIM + rd.UNIT_POS for step in rd.unroll(UNROLL)]
            _apply_at(formula, outputs, inputs, indices)
        for index in range(tail + rd.UNIT_POS, right, rd.PLANE_DIM):
            _apply_at(formula, outputs, inputs, [index])


@rd.func
def _apply_at(formula: Formula, outputs: list[View], inputs: list[View], indices: list[int]) -> None:
    """All the reads come before the first write, so that the reads and the arithmetic of several elements overlap."""
    operands = [[x[index] for x in inputs] for index in indices]
    results = [formula(*values) for values in operands]
    for index, values in zip(indices, results, strict=True):
        for out, value in zip(outputs, values, strict=True):
            out[index] = value


@rd.func
def _unravel(flat: int, sizes: tuple[int, ...]) -> tuple[int, ...]:
    """As `np.unravel_index`."""
    indices: tuple[int, ...] = ()
    for size in reversed(sizes[1:]):
        flat, indices = flat // size, (flat % size, *indices)
    return (flat, *indices) if sizes else ()


@rd.func
def _padded(tensors: Sequence[View | None], length: Comptime[int]) -> list[View | None]:
    return [tensors[at] if at < len(tensors) else None for at in rd.unroll(length)]
