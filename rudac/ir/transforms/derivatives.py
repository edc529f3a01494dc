"""Forward-mode differentiation of scalar code. Each op is emitted again, followed by the tangent of its result."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

from rudac.errors import CompileError
from rudac.ir.accessors import Branch, Loop, carried
from rudac.ir.builder import Builder
from rudac.ir.core import INDEX, Block, Op, Type, Value, constant
from rudac.ir.dtypes import accumulator
from rudac.ir.ops import COMPARISONS
from rudac.ir.transforms.broadcasting import Arithmetic, power_by_squaring

#: A partial derivative. It takes an `Arithmetic`, the op's result and the op's operands.
Partial = Callable[..., Value | float]


def _step(emit: Arithmetic, x: Value, edge: Value | float, below: float, at_edge: float) -> Value:
    """1 where `x` is above the edge, and the given numbers elsewhere."""
    is_above = emit("lt", edge, x)
    return emit("select", is_above, 1, emit("select", emit("lt", x, edge), below, constant(at_edge, x.dtype)))


def _widened(emit: Arithmetic, name: str, *operands: Value | float) -> Value:
    """An op on a value and an irrational number, which a 16-bit float would hold too coarsely. Those go through f32."""
    (value,) = (operand for operand in operands if isinstance(operand, Value))
    wide = emit.builder.apply("cast", value, dtype=accumulator(value.dtype))
    result = emit(name, *(wide if operand is value else operand for operand in operands))
    return emit.builder.apply("cast", result, dtype=value.dtype)


def _power_by_base(emit: Arithmetic, y: Value, a: Value, b: Value) -> Value:
    is_constant = emit("eq", b, 0)
    lowered = emit("sub", b, 1)
    if lowered.const in (1, 2, 3, 4):
        power = power_by_squaring(emit.builder, a, int(lowered.const))
    else:
        power = emit("pow", a, lowered)
    return emit("select", is_constant, 0, emit("mul", b, power))


def _power_by_exponent(emit: Arithmetic, y: Value, a: Value, b: Value) -> Value:
    return emit("select", emit("eq", y, 0), 0, emit("mul", y, emit("log", a)))


def _erf(emit: Arithmetic, y: Value, a: Value) -> Value:
    bell = emit("exp", emit("neg", emit("mul", a, a)))
    return _widened(emit, "mul", bell, 2 / math.sqrt(math.pi))


def _one_less_square(emit: Arithmetic, a: Value) -> Value:
    """1 - a * a, which keeps its digits near 1."""
    return emit("mul", emit("sub", 1, a), emit("add", 1, a))


def _over_squared_radius(emit: Arithmetic, numerator: Value, a: Value, b: Value) -> Value:
    """numerator / (a * a + b * b), and 0 at the origin."""
    radius = emit("hypot", a, b)
    return emit("select", emit("eq", radius, 0), 0, emit("div", emit("div", numerator, radius), radius))


def _share_of_radius(emit: Arithmetic, side: Value, radius: Value) -> Value:
    """Like that of `abs`, the slope at the origin is 0."""
    return emit("select", emit("eq", radius, 0), 0, emit("div", side, radius))


def _acosh(emit: Arithmetic, y: Value, a: Value) -> Value:
    return emit("div", 1, emit("mul", emit("sqrt", emit("sub", a, 1)), emit("sqrt", emit("add", a, 1))))


#: For each op `y = op(a, b, ...)`, its partial derivative by each operand. None is zero.
_PARTIALS: dict[str, tuple[Partial | float | None, ...]] = {
    "add": (1, 1),
    "sub": (1, -1),
    "neg": (-1,),
    "mul": (lambda emit, y, a, b: b, lambda emit, y, a, b: a),
    "fma": (lambda emit, y, a, b, c: b, lambda emit, y, a, b, c: a, 1),
    "div": (lambda emit, y, a, b: emit("div", 1, b), lambda emit, y, a, b: emit("neg", emit("div", y, b))),
    "mod": (1, lambda emit, y, a, b: emit("neg", emit("floordiv", a, b))),
    "pow": (_power_by_base, _power_by_exponent),
    "max": (lambda emit, y, a, b: _step(emit, a, b, 0, 0.5), lambda emit, y, a, b: _step(emit, b, a, 0, 0.5)),
    "min": (lambda emit, y, a, b: _step(emit, b, a, 0, 0.5), lambda emit, y, a, b: _step(emit, a, b, 0, 0.5)),
    "abs": (lambda emit, y, a: _step(emit, a, 0, -1, 0),),
    "sqrt": (lambda emit, y, a: emit("div", 0.5, y),),
    "exp": (lambda emit, y, a: y,),
    "exp2": (lambda emit, y, a: _widened(emit, "mul", y, math.log(2)),),
    "log": (lambda emit, y, a: emit("div", 1, a),),
    "log2": (lambda emit, y, a: _widened(emit, "div", 1 / math.log(2), a),),
    "log1p": (lambda emit, y, a: emit("div", 1, emit("add", a, 1)),),
    "tanh": (lambda emit, y, a: emit("sub", 1, emit("mul", y, y)),),
    "erf": (_erf,),
    "sin": (lambda emit, y, a: emit("cos", a),),
    "cos": (lambda emit, y, a: emit("neg", emit("sin", a)),),
    "expm1": (lambda emit, y, a: emit("exp", a),),
    "log10": (lambda emit, y, a: _widened(emit, "div", 1 / math.log(10), a),),
    "tan": (lambda emit, y, a: emit("add", emit("mul", y, y), 1),),
    "asin": (lambda emit, y, a: emit("div", 1, emit("sqrt", _one_less_square(emit, a))),),
    "acos": (lambda emit, y, a: emit("div", -1, emit("sqrt", _one_less_square(emit, a))),),
    "atan": (lambda emit, y, a: emit("div", 1, emit("add", emit("mul", a, a), 1)),),
    "atan2": (
        lambda emit, y, a, b: _over_squared_radius(emit, b, a, b),
        lambda emit, y, a, b: _over_squared_radius(emit, emit("neg", a), a, b),
    ),
    "sinh": (lambda emit, y, a: emit("cosh", a),),
    "cosh": (lambda emit, y, a: emit("sinh", a),),
    "asinh": (lambda emit, y, a: emit("div", 1, emit("hypot", a, 1)),),
    "acosh": (_acosh,),
    "atanh": (lambda emit, y, a: emit("div", 1, _one_less_square(emit, a)),),
    "erfc": (lambda emit, y, a: emit("neg", _erf(emit, y, a)),),
    "cbrt": (lambda emit, y, a: emit("div", 1, emit("mul", emit("mul", y, y), 3)),),
    "hypot": (lambda emit, y, a, b: _share_of_radius(emit, a, y), lambda emit, y, a, b: _share_of_radius(emit, b, y)),
    "copysign": (lambda emit, y, a, b: emit("mul", _step(emit, a, 0, -1, 0), emit("copysign", 1, b)), None),
    "gamma": (lambda emit, y, a: emit("mul", y, emit("digamma", a)),),
    "lgamma": (lambda emit, y, a: emit("digamma", a),),
    "mantissa": (lambda emit, y, a: emit("ldexp", 1, emit("neg", emit("exponent", a))),),
    "exponent": (None,),
    "ldexp": (lambda emit, y, a, b: emit("ldexp", 1, b), None),
    "nextafter": (1, None),
    "floor": (None,),
    "ceil": (None,),
    "floordiv": (None, None),
}

#: The ops that may use a value that depends on the variable.
_DIFFERENTIABLE = {*_PARTIALS, *COMPARISONS, "select", "cast", "print"}


def _active_values(block: Block, variable: Value) -> set[Value]:
    """The floats that may change with the variable."""
    active = {variable}

    def spread(sources: Sequence[Value], receivers: Sequence[Value]) -> None:
        if not active.isdisjoint(sources):
            active.update(value for value in receivers if value.dtype.is_float)

    count = 0
    while count < len(active):
        count = len(active)
        for op in block.walk():
            if op.regions:
                for value in carried(op):
                    spread(value.sources, value.receivers)
            else:
                spread(op.args, op.results)
    return active


class _Differentiator:
    """`primals` and `tangents` map the values of the original block to new ones."""

    def __init__(self, builder: Builder, block: Block, x: Value) -> None:
        (variable,) = block.params
        self.builder = builder
        self.emit = Arithmetic(builder)
        self.active = _active_values(block, variable)
        self.primals = {variable: x}
        self.tangents = {variable: constant(1, x.dtype)}

    def primal(self, old: Value) -> Value:
        return self.primals.get(old, old)

    def tangent(self, old: Value) -> Value:
        return self.tangents.get(old) or constant(0, old.dtype)

    def block(self, block: Block) -> None:
        for op in block.statements:
            self.builder.location = op.location
            if op.name == "for":
                self._loop(Loop(op))
            elif op.name == "if":
                self._branch(Branch(op))
            else:
                self._op(op)

    def _op(self, op: Op) -> None:
        is_active = not self.active.isdisjoint(op.args)
        if is_active and op.name not in _DIFFERENTIABLE:
            raise CompileError(f"'{op.name}' has no derivative", "use arithmetic, branches and loops", op.location)
        self.builder.clone(op, self.primals)
        if is_active and op.results and op.result in self.active:
            self.tangents[op.result] = self._tangent_of_result(op)

    def _tangent_of_result(self, op: Op) -> Value:
        result = self.primal(op.result)
        if op.name == "select":
            condition, yes, no = op.args
            return self.emit("select", self.primal(condition), self.tangent(yes), self.tangent(no))
        if op.name == "cast":
            return self.builder.apply("cast", self.tangent(op.args[0]), dtype=result.dtype)
        operands = [self.primal(arg) for arg in op.args]
        terms = []
        for arg, rule in zip(op.args, _PARTIALS[op.name], strict=True):
            if rule is not None and arg in self.tangents:
                factor = rule(self.emit, result, *operands) if callable(rule) else rule
                terms.append(self._chain(self.tangents[arg], factor))
        return reduce(partial(self.emit, "add"), terms) if terms else constant(0, result.dtype)

    def _chain(self, tangent: Value, factor: Value | float) -> Value:
        """`tangent * factor`. A zero tangent stays zero at an infinite factor, as in `sqrt(max(x, 0))` for x < 0."""
        if not isinstance(factor, Value):
            return tangent if factor == 1 else self.emit("mul", tangent, factor)
        if tangent.const is not None:
            return self.emit("mul", tangent, factor) if tangent.const else tangent
        return self.emit("select", self.emit("eq", tangent, 0), tangent, self.emit("mul", tangent, factor))

    # A branch or a loop carries its old values, and after them a tangent for each that is active.

    def _carried_types(self, results: list[Value]) -> list[Type]:
        return [result.type for result in results] + [result.type for result in results if result in self.active]

    def _pack(self, olds: list[Value], results: list[Value]) -> list[Value]:
        tangents = [self.tangent(old) for old, result in zip(olds, results, strict=True) if result in self.active]
        return [self.primal(old) for old in olds] + tangents

    def _unpack(self, olds: list[Value], packed: list[Value]) -> None:
        count = len(olds)
        self.primals.update(zip(olds, packed[:count], strict=True))
        self.tangents.update(zip([old for old in olds if old in self.active], packed[count:], strict=True))

    def _branch(self, branch: Branch) -> None:
        arms = []
        for old in (branch.then, branch.otherwise):
            with self.builder.inside(Block()) as arm:
                self.block(old)
                self.builder.emit("yield", self._pack(old.yields, branch.results))
            arms.append(arm)
        op = self.builder.emit("if", [self.primal(branch.condition)], self._carried_types(branch.results), arms)
        self._unpack(branch.results, op.results)

    def _loop(self, loop: Loop) -> None:
        types = self._carried_types(loop.results)
        with self.builder.inside(Block([Value(type) for type in (INDEX, *types)])) as body:
            self._unpack(loop.body.params, body.params)
            self.block(loop.body)
            self.builder.emit("yield", [self.primal(loop.condition), *self._pack(loop.updates, loop.results)])
        bounds = [self.primal(bound) for bound in loop.bounds]
        op = self.builder.emit("for", bounds + self._pack(loop.inits, loop.results), types, [body])
        self._unpack(loop.results, op.results)


def differentiate(builder: Builder, block: Block, x: Value) -> tuple[Value, Value]:
    """Emit a block of one parameter and one result, at `x`. Returns the result and its derivative."""
    location = builder.location
    differentiator = _Differentiator(builder, block, x)
    differentiator.block(block)
    builder.location = location
    (result,) = block.yields
    return differentiator.primal(result), differentiator.tangent(result)
