"""The builtins that take a function of scalars: `rd.elementwise` and `rd.differentiate`."""

from collections.abc import Callable, Sequence
from typing import Any

from rudac.dsl.derivatives import with_derivative
from rudac.dsl.lifting import lifted
from rudac.dsl.state.context import current
from rudac.dsl.tracer import calls, objects
from rudac.dsl.tracer.control import region
from rudac.dsl.values import typing_rules as rules
from rudac.errors import CompileError
from rudac.ir.core import Block, Type, Value

Rule = Callable[..., Any]


def _traced(rule: Rule, params: list[Value]) -> tuple[Block, bool]:
    """The rule's code as a block that nothing holds yet, and whether it returns a tuple."""
    block, before = Block(params), current().cells
    with region(block, before) as after:
        returned = rule(*params)
        results = rules.as_tuple(returned)
        if not all(rules.is_number(result) and not rules.is_tile(result) for result in results):
            raise CompileError(f"the function must return scalars, not {rules.describe(returned)}")
        current().builder.emit("yield", [rules.convert(result, rules.dtype_of(result)) for result in results])
    if any(after.get(cell) is not held for cell, held in before.items()):
        raise CompileError("the function cannot change a struct", "return a value instead")
    return block, isinstance(returned, tuple)


def _on_each(rule: Rule, operands: Sequence[Any]) -> Any:
    """Apply a rule for scalars to scalars, or to each element of tiles."""
    tiles = [operand for operand in operands if rules.is_tile(operand)]
    if not tiles:
        return rule(*operands)

    def on_elements(*elements: Value) -> Any:
        remaining = iter(elements)
        return rule(*(next(remaining) if rules.is_tile(operand) else operand for operand in operands))

    block, is_tuple = _traced(on_elements, [Value(Type(tile.dtype)) for tile in tiles])
    results = lifted(block, tiles, rules.common_shape(*(tile.shape for tile in tiles)))
    return tuple(results) if is_tuple else results[0]


@calls.builtin
def elementwise(function: Any, *operands: Any) -> Any:
    """Call a function of scalars on each element of tiles, or of a program's tensors. It may branch and loop."""

    def rule(*elements: Any) -> Any:
        return calls.call(function, elements)

    return objects.each(rule, *operands) if objects.has_tensors(*operands) else _on_each(rule, operands)


@calls.builtin
def differentiate(function: Any, x: Any, *others: Any) -> tuple[Any, Any]:
    """`function(x, *others)` and its derivative by the float `x`. Tiles and tensors go as in `rd.elementwise`."""

    def rule(at: Any, *rest: Any) -> tuple[Value, Value]:
        if not (dtype := rules.dtype_of(at)).is_float:
            raise CompileError(f"a derivative is taken by a float, not by {rules.describe(at)}")

        def of_first(first: Value) -> Value:
            result = calls.call(function, [first, *rest])
            if not rules.is_number(result):
                raise CompileError(f"the function must return a number, not {rules.describe(result)}")
            is_typed = isinstance(result, Value) and result.dtype.is_float and not result.dtype.is_weak
            return result if is_typed else rules.convert(result, dtype)

        return with_derivative(_traced(of_first, [Value(Type(dtype))])[0], rules.convert(at, dtype))

    if objects.has_tensors(x, *others):
        return objects.each(lambda *at: rule(*at)[0], x, *others), objects.each(lambda *at: rule(*at)[1], x, *others)
    return _on_each(rule, (x, *others))
