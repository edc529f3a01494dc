"""Arithmetic on whole tensors. Each operation is a launch, made where it stands, as NumPy's would be."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from rudac.dsl.builtins import planes
from rudac.dsl.builtins.tensor_ops import kernels
from rudac.dsl.builtins.tensor_ops.shapes import common_sizes, same, stretched
from rudac.dsl.state.trace import current
from rudac.dsl.tracer import calls, launching
from rudac.dsl.tracer.language import Rule
from rudac.dsl.values import tensors
from rudac.dsl.values.conversion import coerce
from rudac.dsl.values.kinds import TensorView, as_number, as_tuple, describe
from rudac.dsl.values.operators import apply, ceil_div, product
from rudac.dsl.values.promotion import array_dtype, common_dtype, dtype_of, possible_literals, sum_dtype
from rudac.dsl.values.tensors import Sizes, allocate, require
from rudac.errors import CompileError
from rudac.ir.core import Type, Value, constant
from rudac.ir.dtypes import BOOL, I32, I64, WEAK, WEAK64, DType, accumulator
from rudac.ir.ops import ELEMENT_ACCESSES

#: The elements of a row that one cube takes.
_PIECE = 8192


def _launch(
    kernel: Rule, cubes: tuple[Value, ...], units: tuple[int, ...] | None, *args: object, checked: bool = False
) -> None:
    for argument in args:
        for x in as_tuple(argument):
            if isinstance(x, TensorView):
                require(x.valid, f"an index into '{x.name}' is out of range")
    grid = launching.Grid([*cubes, constant(1)][:3], (*units, 1, 1)[:3] if units else None)
    launching.launch(kernel.__name__, grid, lambda: calls.call(kernel, args), checked)


def _along_rows(kernel: Rule, out: TensorView, rows: Sizes, length: int, *args: object, checked: bool = False) -> None:
    machine = current().machine
    width = min(128, machine.max_units) if machine.is_gpu else machine.plane_dim
    length = max(length, width)
    _launch(kernel, (ceil_div(out.sizes[-1], length), product(rows)), (width,), out, *args, length, checked=checked)


def _layout(x: TensorView) -> list[object]:
    return [value.key for value in (x.buffer, x.offset, *x.sizes, *x.strides)]


def _is_dense_like(x: TensorView, out: TensorView) -> bool:
    """Whether it is known now to be in C order, with the sizes of `out`."""
    return tensors.has_dense_strides(x) and list(map(same, x.sizes, out.sizes)) == [True] * x.rank


def fill(out: TensorView, rule: Rule, operands: Sequence[object], what: str, checked: bool = False) -> TensorView:
    """Set each element from the rule, which takes the position in the row and then an element of each operand.

    It has to be `checked` if the rule indexes anything itself.
    """
    target, arrays = out, [x for x in operands if isinstance(x, TensorView)]
    is_flat = all(_is_dense_like(x, out) for x in (out, *arrays))
    if is_flat and {len(x.sizes) for x in arrays} <= {len(out.sizes)}:
        target = tensors.flatten(out)
        operands = [tensors.flatten(x) if isinstance(x, TensorView) else x for x in operands]
    target = target if target.sizes else tensors.subview(target, None)
    views = tuple(stretched(x, target.sizes, what, kept=1) if isinstance(x, TensorView) else x for x in operands)
    _along_rows(kernels.apply_rule, target, target.sizes[:-1], _PIECE, rule, views, checked=checked)
    return out


def _try_out(rule: Rule, operands: Sequence[object]) -> tuple[DType, bool]:
    """The type of the rule's results, and whether it needs checks. It is traced into a block that is thrown away."""
    with launching.kernel_region((1, 1, 1)) as block:
        result = rule(*(Value(Type(x.dtype)) if isinstance(x, TensorView) else x for x in operands))
    needs_checks = any(op.name in (*ELEMENT_ACCESSES, "check") for op in block.walk())
    # The rule cannot tell an element of 64 bits from a size.
    is_long = any(isinstance(x, TensorView) and x.dtype is I64 for x in operands)
    if is_long and dtype_of(result) is WEAK and not possible_literals(as_number(result)):
        return WEAK64, needs_checks
    return array_dtype(result), needs_checks


def _names(operands: Sequence[object]) -> str:
    return " and ".join(f"'{x.name}'" for x in operands if isinstance(x, TensorView))


def map_elements(rule: Rule, operands: Sequence[object]) -> TensorView:
    """A new tensor of the rule's results."""
    dtype, can_fault = _try_out(rule, operands)
    what = _names(operands)
    sizes = common_sizes([x.sizes for x in operands if isinstance(x, TensorView)], what)
    name = next(x.name for x in operands if isinstance(x, TensorView))
    out = fill(allocate(name, sizes, dtype), lambda at, *values: rule(*values), operands, what, checked=can_fault)
    return tensors.as_result(out)


def copy(x: TensorView) -> TensorView:
    return map_elements(lambda value: value, [x])


def map_into(target: TensorView, rule: Rule, operands: Sequence[object]) -> None:
    """Write the rule's results in place, as if every operand had been read first."""
    tensors.require_mutable(target)

    def converted(*values: object) -> Value:
        return coerce(rule(*values), target.dtype, f"'{target.name}'")

    def apart(x: object) -> object:
        if isinstance(x, TensorView) and tensors.may_share_buffer(x, target) and _layout(x) != _layout(target):
            return copy(x)
        return x

    _try_out(converted, operands)
    fill(target, lambda at, *values: converted(*values), [apart(x) for x in operands], _names([target, *operands]))


def assign(target: TensorView, value: object) -> None:
    # `x[i] += y` has changed the view already, and then assigns it to itself.
    if not isinstance(value, TensorView) or _layout(value) != _layout(target):
        map_into(target, lambda element: element, [value])


def _before_last(x: TensorView, axis: int) -> TensorView:
    """The view with that axis as the last but one. If it was the last, a new axis of size 1 follows it."""
    x = tensors.subview(x, (..., None)) if axis == len(x.sizes) - 1 else x
    order = [other for other in range(len(x.sizes)) if other != axis]
    return tensors.permute(x, (*order[:-1], axis, order[-1]))


def reduce_axis(kind: str, x: TensorView, axis: int, dtype: DType) -> TensorView:
    size, sizes, combine = x.sizes[axis], x.sizes[:axis] + x.sizes[axis + 1 :], partial(apply, kind)
    neutral = constant({"add": 0, "min": dtype.max, "max": dtype.min}[kind], dtype)
    if axis < len(sizes):
        out = allocate(x.name, sizes, dtype)
        # A CPU that walked down whole columns would take a cache miss in every row.
        length, band = (1, 4096) if current().machine.is_gpu else (512, 16)
        _along_rows(kernels.reduce_rows, out, sizes[:-1], length, _before_last(x, axis), combine, neutral, band)
        return out
    # A long row is reduced in pieces, on all cores, and then the pieces are.
    over_plane = {"add": planes.plane_sum, "min": planes.plane_min, "max": planes.plane_max}[kind]
    pieces, plane = apply("max", ceil_div(size, _PIECE), 1), (current().machine.plane_dim,)
    stages = [] if pieces.const == 1 else [(pieces, _PIECE)]
    for count, length in [*stages, (constant(1), I64.max)]:
        out = allocate(x.name, (*sizes, count), dtype)
        _launch(kernels.reduce_pieces, (count, product(sizes)), plane, out, x, combine, over_plane, neutral, length)
        x = out
    return replace(x, sizes=sizes, strides=tensors.dense_strides(sizes))


def running_sum(x: TensorView, axis: int) -> TensorView:
    out = allocate(x.name, x.sizes, sum_dtype(x.dtype))
    target, zero = _before_last(out, axis), constant(0, accumulator(out.dtype))
    _along_rows(kernels.sum_rows_running, target, target.sizes[:-2], 1, _before_last(x, axis), zero)
    return out


def matmul(left: object, right: object) -> TensorView:
    if not (isinstance(left, TensorView) and isinstance(right, TensorView) and left.sizes and right.sizes):
        raise CompileError(f"@ needs two tensors with axes, not {describe(left)} and {describe(right)}")
    what, dtype = _names([left, right]), common_dtype(*(Value(Type(x.dtype)) for x in (left, right)))
    a = left if len(left.sizes) > 1 else tensors.subview(left, None)
    b = right if len(right.sizes) > 1 else tensors.subview(right, (..., None))
    require(same(a.sizes[-1], b.sizes[-2]), f"the inner sizes of {what} must agree for @")
    batch, rows, columns = common_sizes([a.sizes[:-2], b.sizes[:-2]], what), a.sizes[-2], b.sizes[-1]
    a, b = (stretched(x, (*batch, *x.sizes[-2:]), what) for x in (a, b))
    out = allocate(left.name, (*batch, rows, columns), dtype)
    wide = accumulator(dtype) if dtype.is_float else I64 if dtype.bits == 64 or dtype is BOOL else I32
    side = kernels.SQUARE if current().machine.is_gpu else kernels.TILE
    cubes = ceil_div(columns, side), ceil_div(rows, side), product(batch)
    if current().machine.is_gpu:
        _launch(kernels.multiply_squares, cubes, (side, side), out, a, b, wide)
    else:
        _launch(kernels.multiply_tiles, cubes, None, out, a, b, wide, min(a.sizes[-1].const or side, side))
    sizes = batch
    if left.rank > 1:
        sizes += (rows,)
    if right.rank > 1:
        sizes += (columns,)
    return tensors.as_result(replace(out, sizes=sizes, strides=tensors.dense_strides(sizes)))
