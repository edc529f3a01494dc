"""The builtins that take a function of scalars: `rd.elementwise`, `rd.differentiate`, `rd.scan` and `rd.reduce`.

The function is traced into a block of its own, which a transform of the IR then emits in another form.
"""

from collections.abc import Sequence

from rudac.dsl.declare.annotations import Dynamic, as_declared
from rudac.dsl.state.trace import builder, current, kernel_builder
from rudac.dsl.tracer.calls import call
from rudac.dsl.tracer.control import region
from rudac.dsl.tracer.language import Rule
from rudac.dsl.tracer.tensor_dispatch import is_tensor_op, map_elements
from rudac.dsl.values import scans, tiles
from rudac.dsl.values.comptime import comptime_int
from rudac.dsl.values.conversion import as_value, convert
from rudac.dsl.values.kinds import as_tuple, describe, is_number, is_tile, rebuild
from rudac.dsl.values.promotion import common_dtype, dtype_of
from rudac.dsl.values.shapes import as_axis, broadcast, limit_elements
from rudac.errors import CompileError
from rudac.ir.core import Block, Type, Value
from rudac.ir.transforms import derivatives, lifting
from rudac.ir.transforms.broadcasting import common_shape


def _trace_into(block: Block, rule: Rule) -> object:
    """Trace a rule on the block's parameters, and yield its results. Returns what the rule returned."""
    before = current().cells
    with region(block) as after:
        returned = rule(*block.params)
        results = as_tuple(returned)
        if not all(is_number(result) and not is_tile(result) for result in results):
            raise CompileError(f"the function must return scalars, not {describe(returned)}")
        builder().emit("yield", [as_value(result) for result in results])
    if any(after.get(cell) is not held for cell, held in before.items()):
        raise CompileError("the function cannot change a struct", "return a value instead")
    return returned


def _map_tiles(rule: Rule, operands: Sequence[object]) -> object:
    """Apply a rule for scalars to scalars, or to each element of tiles."""
    varying = [operand for operand in operands if is_tile(operand)]
    if not varying:
        return rule(*operands)

    def on_elements(*elements: Value) -> object:
        remaining = iter(elements)
        return rule(*(next(remaining) if is_tile(operand) else operand for operand in operands))

    block = Block([Value(Type(tile.dtype)) for tile in varying])
    returned = _trace_into(block, on_elements)
    shape = common_shape(*(tile.shape for tile in varying))
    limit_elements(shape)
    results = lifting.lift(builder(), block, varying, shape)
    return tuple(results) if isinstance(returned, tuple) else results[0]


def elementwise(function: object, *operands: object) -> Dynamic:
    """Call a function of scalars on each element of tiles, or of a program's tensors. It may branch and loop."""

    def rule(*elements: object) -> object:
        return call(function, elements)

    def on_copies(*elements: object) -> object:
        """Each element has its own copy of a struct, as each cube of a launch does."""
        with region(builder().block):
            return rule(*elements)

    return map_elements(on_copies, *operands) if is_tensor_op(*operands) else _map_tiles(rule, operands)


def differentiate(function: object, x: object, *others: object) -> tuple[Dynamic, Dynamic]:
    """`function(x, *others)` and its derivative by the float `x`. Tiles and tensors go as in `rd.elementwise`."""

    def value_and_derivative(point: object, *rest: object) -> tuple[Value, Value]:
        dtype = dtype_of(point)
        if not dtype.is_float:
            raise CompileError(f"a derivative is taken by a float, not by {describe(point)}")

        def of_variable(variable: Value) -> Value:
            result = call(function, [variable, *rest])
            if not is_number(result):
                raise CompileError(f"the function must return a number, not {describe(result)}")
            if isinstance(result, Value) and result.dtype.is_float and not result.dtype.is_weak:
                return result
            return convert(result, dtype)

        block = Block([Value(Type(dtype))])
        _trace_into(block, of_variable)
        return derivatives.differentiate(builder(), block, convert(point, dtype))

    if not is_tensor_op(x, *others):
        return as_declared(_map_tiles(value_and_derivative, (x, *others)))
    # An operation on whole tensors has one result.
    values = map_elements(lambda *elements: value_and_derivative(*elements)[0], x, *others)
    slopes = map_elements(lambda *elements: value_and_derivative(*elements)[1], x, *others)
    return values, slopes


def _combined_tiles(operands: object, what: str) -> list[Value]:
    """The tiles in one shape. Each round's results feed the next, so a weak float needs its type now."""
    kernel_builder(what)
    given = as_tuple(operands)
    if not any(map(is_tile, given)):
        tiles.as_tile(given[0] if given else operands, what)  # This raises the error.
    values = [convert(value, dtype_of(value).alone) for value in given]
    shape = common_shape(*(value.shape for value in values))
    limit_elements(shape)
    return [broadcast(value, shape) for value in values]


def _like(operands: object, values: Sequence[object]) -> object:
    """One value, or a tuple of the kind that `operands` is."""
    return rebuild(operands, values) if isinstance(operands, tuple) else values[0]


def _combiner(function: object, operands: object) -> scans.Combine:
    def in_own_type(result: object, operand: object) -> Value:
        dtype = dtype_of(operand)
        if common_dtype(result, operand) is not dtype:
            problem = f"the function that combines takes {dtype}, and must give that, not {describe(result)}"
            raise CompileError(problem, "convert the tile first, with .astype")
        return convert(result, dtype)

    def rule(*elements: object) -> tuple[Value, ...]:
        count = len(elements) // 2
        returned = call(function, [_like(operands, elements[:count]), _like(operands, elements[count:])])
        results = as_tuple(returned)
        if len(results) != count or not all(is_number(result) and not is_tile(result) for result in results):
            raise CompileError(f"the function that combines must return {count} scalar(s), not {describe(returned)}")
        return tuple(map(in_own_type, results, elements))

    return lambda earlier, later: list(map(as_value, as_tuple(_map_tiles(rule, [*earlier, *later]))))


def scan(combine: object, operands: object, axis: int = -1) -> Dynamic:
    """Each element of a tile, or of a tuple of tiles, combined with all that come before it along an axis.

    `combine(earlier, later)` takes two scalars or two tuples of them, and must be associative.
    """
    values = _combined_tiles(operands, "rd.scan")
    return _like(operands, scans.scan(_combiner(combine, operands), values, as_axis(axis, len(values[0].shape))))


def reduce(combine: object, operands: object, axis: int = -1, keepdims: bool = False) -> Dynamic:
    """The last element that `rd.scan` would give along the axis."""
    values = _combined_tiles(operands, "rd.reduce")
    along = as_axis(axis, len(values[0].shape))
    totals = scans.reduce(_combiner(combine, operands), values, along)
    keeps_axis = comptime_int(keepdims, "keepdims")
    return _like(operands, [total if keeps_axis else scans.without_axis(total, along) for total in totals])
