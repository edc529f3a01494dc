"""Forward differentiation of traced scalar code: each op is emitted again, with the rate of change of its result."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from rudac.dsl.state.context import builder
from rudac.dsl.values.operators import apply, select
from rudac.dsl.values.typing_rules import convert
from rudac.errors import CompileError
from rudac.ir.core import Block, Op, Value, constant
from rudac.ir.ops import carried

_add, _sub, _mul, _div, _less = (partial(apply, name) for name in ("add", "sub", "mul", "div", "lt"))


def _step(low: Any, high: Any, below: float, equal: float, like: Value) -> Value:
    """1 where `high` is the larger."""
    return select(_less(low, high), 1, select(_less(high, low), below, constant(equal, like.dtype)))


def _power_base(y: Value, a: Value, b: Value) -> Value:
    return select(apply("eq", b, 0), 0, _mul(b, apply("pow", a, _sub(b, 1))))


#: For each operand of an op, the partial derivative, from the result and the operands. None is zero.
_PARTIALS: dict[str, tuple[Callable[..., Any] | None, ...]] = {
    "add": (lambda y, a, b: 1, lambda y, a, b: 1),
    "sub": (lambda y, a, b: 1, lambda y, a, b: -1),
    "mul": (lambda y, a, b: b, lambda y, a, b: a),
    "fma": (lambda y, a, b, c: b, lambda y, a, b, c: a, lambda y, a, b, c: 1),
    "div": (lambda y, a, b: _div(1, b), lambda y, a, b: apply("neg", _div(y, b))),
    "mod": (lambda y, a, b: 1, lambda y, a, b: apply("neg", apply("floordiv", a, b))),
    "pow": (_power_base, lambda y, a, b: select(apply("eq", y, 0), 0, _mul(y, apply("log", a)))),
    "max": (lambda y, a, b: _step(b, a, 0, 0.5, y), lambda y, a, b: _step(a, b, 0, 0.5, y)),
    "min": (lambda y, a, b: _step(a, b, 0, 0.5, y), lambda y, a, b: _step(b, a, 0, 0.5, y)),
    "neg": (lambda y, a: -1,),
    "abs": (lambda y, a: _step(0, a, -1, 0, y),),
    "sqrt": (lambda y, a: _div(0.5, y),),
    "exp": (lambda y, a: y,),
    "exp2": (lambda y, a: _mul(y, math.log(2)),),
    "log": (lambda y, a: _div(1, a),),
    "log2": (lambda y, a: _div(1 / math.log(2), a),),
    "log1p": (lambda y, a: _div(1, _add(a, 1)),),
    "tanh": (lambda y, a: _sub(1, _mul(y, y)),),
    "erf": (lambda y, a: _mul(apply("exp", apply("neg", _mul(a, a))), 2 / math.sqrt(math.pi)),),
    "sin": (lambda y, a: apply("cos", a),),
    "cos": (lambda y, a: apply("neg", apply("sin", a)),),
    **dict.fromkeys(("floor", "ceil"), (None,)),
    "floordiv": (None, None),
}


def _chain(rate: Value, factor: Any) -> Value:
    """What does not change stays so where its factor is infinite, as the root of `max(x, 0)` is for a negative x."""
    if not isinstance(factor, Value):
        return rate if factor == 1 else _mul(rate, factor)
    if rate.const is not None:
        return _mul(rate, factor) if rate.const else rate
    return select(apply("eq", rate, 0), rate, _mul(rate, factor))


def _dependents(block: Block, source: Value) -> set[Value]:
    """The floats that may change with `source`."""
    found, known = {source}, 0
    while known < len(found):
        known = len(found)
        for op in block.walk():
            for group in carried(op) if op.regions else [[*op.results, *op.args]]:
                if not found.isdisjoint(group):
                    receivers = group[:3:2] if op.name == "for" else group[:1] if op.regions else op.results
                    found.update(value for value in receivers if value.dtype.is_float)
    return found


class _Replay:
    def __init__(self, block: Block, x: Value) -> None:
        (source,) = block.params
        self.dependents = _dependents(block, source)
        self.values, self.rates = {source: x}, {source: constant(1, x.dtype)}

    def value(self, old: Value) -> Value:
        return self.values.get(old, old)

    def rate(self, old: Value) -> Value:
        return self.rates.get(old) or constant(0, old.dtype)

    def _sent(self, olds: list[Value], receivers: list[Value]) -> list[Value]:
        """What crosses the edge of a region: the values, and then the rates that their receivers need."""
        rates = [self.rate(old) for old, receiver in zip(olds, receivers, strict=True) if receiver in self.dependents]
        return [*map(self.value, olds), *rates]

    def _receive(self, receivers: list[Value], news: list[Value]) -> None:
        self.values.update(zip(receivers, news, strict=False))
        self.rates.update(
            zip((old for old in receivers if old in self.dependents), news[len(receivers) :], strict=True)
        )

    def _control(self, op: Op) -> None:
        types = [value.type for value in (*op.results, *(old for old in op.results if old in self.dependents))]
        is_loop, regions = op.name == "for", []
        for old in op.regions:
            regions.append(Block([Value(type) for type in (old.params[0].type, *types)] if is_loop else []))
            with builder().inside(regions[-1]):
                self._receive(old.params, regions[-1].params)
                self.block(old)
                more = [self.value(old.yields[0])] if is_loop else []
                builder().emit("yield", [*more, *self._sent(old.yields[is_loop:], op.results)])
        args = [*map(self.value, op.args[:3]), *(self._sent(op.args[3:], op.results) if is_loop else ())]
        self._receive(op.results, builder().emit(op.name, args, types, regions).results)

    def _result_rate(self, op: Op) -> Value:
        result, args = self.value(op.result), [*map(self.value, op.args)]
        if op.name == "select":
            return select(args[0], *map(self.rate, op.args[1:]))
        if op.name == "cast":
            return convert(self.rate(op.args[0]), result.dtype)
        pairs = zip(op.args, _PARTIALS[op.name], strict=True)
        terms = [_chain(self.rates[old], rule(result, *args)) for old, rule in pairs if rule and old in self.rates]
        return reduce(_add, terms) if terms else constant(0, result.dtype)

    def block(self, block: Block) -> None:
        for op in block.ops[:-1]:
            builder().location = op.location
            if op.regions:
                self._control(op)
                continue
            changes = not self.dependents.isdisjoint(op.args)
            if changes and op.name not in (*_PARTIALS, "select", "cast", "eq", "ne", "lt", "le", "print"):
                raise CompileError(f"'{op.name}' has no derivative", "use arithmetic, branches and loops", op.location)
            builder().block.ops.append(op.clone(self.values))
            if changes and op.results and op.result in self.dependents:
                self.rates[op.result] = self._result_rate(op)


def with_derivative(block: Block, x: Value) -> tuple[Value, Value]:
    """Emit a block of one parameter and one result, at `x`. Returns the result and its derivative."""
    replay, location = _Replay(block, x), builder().location
    replay.block(block)
    builder().location = location
    return replay.value(block.yields[0]), replay.rate(block.yields[0])
