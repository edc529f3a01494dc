"""A program's arithmetic on whole tensors. Each operation is a launch, made where it stands, as NumPy's would be."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rudac.dsl.builtins import units
from rudac.dsl.builtins.tensor_ops import whole_kernels as kernels
from rudac.dsl.builtins.tensor_ops.whole_shapes import Sizes, common_sizes, same, stretched
from rudac.dsl.state.context import current
from rudac.dsl.tracer import calls, launching
from rudac.dsl.values import tensors
from rudac.dsl.values import typing_rules as rules
from rudac.dsl.values.operators import apply, ceil_div, product
from rudac.dsl.values.tensors import Memory, allocate, require
from rudac.errors import CompileError
from rudac.ir.core import Block, Type, Value, constant
from rudac.ir.dtypes import BOOL, I32, I64, WEAK, WEAK64, DType, accumulator
from rudac.ir.ops import ELEMENT_ACCESSES

#: The elements of a row that one cube takes.
_PIECE = 8192

Rule = Callable[..., Any]


def _launch(
    kernel: Any, cubes: Sequence[Any], shape: tuple[int, ...] | None, *args: Any, checked: bool = False
) -> None:
    for argument in args:
        for x in rules.as_tuple(argument):
            if isinstance(x, Memory):
                require(x.valid, f"an index into '{x.name}' is out of range")
    grid = launching.Grid([rules.index(count, "cubes") for count in (*cubes, 1)[:3]], shape and (*shape, 1, 1)[:3])
    launching.launch(kernel.__name__, grid, lambda: calls.call(kernel, args), checked)


def _along_rows(kernel: Any, out: Memory, rows: Sizes, length: int, *args: Any, checked: bool = False) -> None:
    machine = current().machine
    width = min(128, machine.max_units) if machine.is_gpu else machine.plane_dim
    length = max(length, width)
    _launch(kernel, (ceil_div(out.sizes[-1], length), product(rows)), (width,), out, *args, length, checked=checked)


def _layout(x: Memory) -> list[Any]:
    return [value.key for value in (x.buffer, x.offset, *x.sizes, *x.strides)]


def _is_dense(x: Memory) -> bool:
    return _layout(x) == _layout(replace(x, strides=tensors.dense_strides(x.sizes)))


def fill(out: Memory, rule: Rule, operands: Sequence[Any], what: str, checked: bool = False) -> Memory:
    """Set each element from the rule, which takes the position in the row and then an element of each operand.

    It has to be `checked` if the rule indexes anything itself.
    """
    target, arrays = out, [x for x in operands if isinstance(x, Memory)]
    is_flat = all(_is_dense(x) and [*map(same, x.sizes, out.sizes)] == [True] * len(x.sizes) for x in (out, *arrays))
    if is_flat and {len(x.sizes) for x in arrays} <= {len(out.sizes)}:
        target, *operands = (tensors.flatten(x) if isinstance(x, Memory) else x for x in (out, *operands))
    target = target if target.sizes else tensors.view_item(target, None)
    views = tuple(stretched(x, target.sizes, what, kept=1) if isinstance(x, Memory) else x for x in operands)
    _along_rows(kernels.apply_rule, target, target.sizes[:-1], _PIECE, rule, views, checked=checked)
    return out


def _try_out(rule: Rule, operands: Sequence[Any]) -> tuple[DType, bool]:
    """The type of the rule's results, and whether it needs checks. It is traced into a block that is thrown away."""
    with launching.kernel_region(Block(), (1, 1, 1)) as block:
        result = rule(*(Value(Type(x.buffer.dtype)) if isinstance(x, Memory) else x for x in operands))
    needs_checks = any(op.name in (*ELEMENT_ACCESSES, "check") for op in block.walk())
    # The rule cannot tell an element of 64 bits from a size.
    is_long = any(isinstance(x, Memory) and x.buffer.dtype is I64 for x in operands)
    if is_long and rules.dtype_of(result) is WEAK and not rules.literals_in(result):
        return WEAK64, needs_checks
    return rules.own_dtype(result), needs_checks


def _names(operands: Sequence[Any]) -> str:
    return " and ".join(f"'{x.name}'" for x in operands if isinstance(x, Memory))


def each(rule: Rule, operands: Sequence[Any]) -> Memory:
    """A new tensor of the rule's results."""
    (dtype, can_fault), what = _try_out(rule, operands), _names(operands)
    sizes = common_sizes([x.sizes for x in operands if isinstance(x, Memory)], what)
    name = next(x.name for x in operands if isinstance(x, Memory))
    out = fill(allocate(name, sizes, dtype), lambda at, *values: rule(*values), operands, what, checked=can_fault)
    return tensors.as_result(out)


def copy(x: Memory) -> Memory:
    return each(lambda value: value, [x])


def store(target: Memory, rule: Rule, operands: Sequence[Any]) -> None:
    """Write the rule's results in place, as if every operand had been read first."""
    target.require_mutable()

    def converted(*values: Any) -> Value:
        return rules.assign(rule(*values), target.buffer.dtype, f"'{target.name}'")

    def apart(x: Any) -> Any:
        overlaps = isinstance(x, Memory) and tensors.may_share(x, target) and _layout(x) != _layout(target)
        return copy(x) if overlaps else x

    _try_out(converted, operands)
    fill(target, lambda at, *values: converted(*values), [*map(apart, operands)], _names([target, *operands]))


def assign(target: Memory, value: Any) -> None:
    # `x[i] += y` has changed the view already, and then assigns it to itself.
    if not isinstance(value, Memory) or _layout(value) != _layout(target):
        store(target, lambda element: element, [value])


def _before_last(x: Memory, axis: int) -> Memory:
    """The view with that axis as the last but one. If it was the last, a new axis of size 1 follows it."""
    x = tensors.view_item(x, (..., None)) if axis == len(x.sizes) - 1 else x
    order = [other for other in range(len(x.sizes)) if other != axis]
    return tensors.permuted(x, (*order[:-1], axis, order[-1]))


def reduce_axis(kind: str, x: Memory, axis: int, dtype: DType) -> Memory:
    size, sizes, combine = x.sizes[axis], x.sizes[:axis] + x.sizes[axis + 1 :], partial(apply, kind)
    neutral = constant({"add": 0, "min": dtype.max, "max": dtype.min}[kind], dtype)
    if axis < len(sizes):
        out = allocate(x.name, sizes, dtype)
        # A CPU that walked down whole columns would take a cache miss in every row.
        length, band = (1, 4096) if current().machine.is_gpu else (512, 16)
        _along_rows(kernels.reduce_rows, out, sizes[:-1], length, _before_last(x, axis), combine, neutral, band)
        return out
    # A long row is reduced in pieces, on all cores, and then the pieces are.
    over_plane = {"add": units.plane_sum, "min": units.plane_min, "max": units.plane_max}[kind]
    pieces, plane = apply("max", ceil_div(size, _PIECE), 1), (current().machine.plane_dim,)
    for count, length in [(pieces, _PIECE)] * (pieces.const != 1) + [(constant(1), I64.max)]:
        out = allocate(x.name, (*sizes, count), dtype)
        _launch(kernels.reduce_pieces, (count, product(sizes)), plane, out, x, combine, over_plane, neutral, length)
        x = out
    return replace(x, sizes=sizes, strides=tensors.dense_strides(sizes))


def running_sum(x: Memory, axis: int) -> Memory:
    out = allocate(x.name, x.sizes, rules.summed_as(x.buffer.dtype))
    target, zero = _before_last(out, axis), constant(0, accumulator(out.buffer.dtype))
    _along_rows(kernels.sum_rows_running, target, target.sizes[:-2], 1, _before_last(x, axis), zero)
    return out


def matmul(left: Any, right: Any) -> Memory:
    if not all(isinstance(x, Memory) and x.sizes for x in (left, right)):
        raise CompileError(f"@ needs two tensors with axes, not {rules.describe(left)} and {rules.describe(right)}")
    what, dtype = _names([left, right]), rules.common_dtype(*(Value(Type(x.buffer.dtype)) for x in (left, right)))
    a = left if len(left.sizes) > 1 else tensors.view_item(left, None)
    b = right if len(right.sizes) > 1 else tensors.view_item(right, (..., None))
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
    sizes = (*batch, *[rows] * (len(left.sizes) > 1), *[columns] * (len(right.sizes) > 1))
    return tensors.as_result(replace(out, sizes=sizes, strides=tensors.dense_strides(sizes)))
