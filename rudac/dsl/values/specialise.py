"""`rd.static`: turning a run-time value into a comptime one by specialising on the arguments it came from."""

from collections import Counter
from typing import Any

from rudac.dsl.state.context import builder, current, in_program
from rudac.dsl.values.typing_rules import describe
from rudac.errors import CompileError, Location
from rudac.ir.builder import fold
from rudac.ir.core import Op, Value, constant
from rudac.ir.ops import ELEMENTWISE

#: A sum of products of values. Each product is a tuple, in the order in which its factors were made.
Polynomial = Counter[tuple[Value, ...]]

#: How many ops deep the bounds of a slice are multiplied out, and the most terms that a product of sums may have.
_MAX_DEPTH, _MAX_TERMS = 8, 64


class _Varies(Exception):
    """The call's sizes and scalars do not decide this value."""


def _refusal(value: Value, location: Location | None = None) -> CompileError:
    return CompileError(
        f"cannot specialise on {describe(value)}: it is not fixed by the call's sizes and scalars",
        "rd.static takes sizes, scalar arguments and arithmetic on them; for rd.compile, give those as numbers",
        location,
    )


def _expanded(value: Value, depth: int = _MAX_DEPTH) -> Polynomial:
    if value.const is not None:
        return Counter({(): value.const})
    if depth and value.op and value.op.name in ("add", "sub", "mul", "neg"):
        name, operands = value.op.name, [_expanded(arg, depth - 1) for arg in value.op.args]
        result = operands[0] if name in ("add", "sub") else Polynomial()
        if name != "mul":
            (result.update if name == "add" else result.subtract)(operands[-1])
            return result
        if len(operands[0]) * len(operands[1]) <= _MAX_TERMS:
            for left, a in operands[0].items():
                for right, b in operands[1].items():
                    result[tuple(sorted(left + right, key=lambda factor: factor.serial))] += a * b
            return result
    return Counter({(value,): 1})


class _Examples:
    """What values are in the call being compiled. The parameters that decide this are pinned."""

    def __init__(self, whole_slices: bool = False) -> None:
        #: Whether a slice at a run-time place may be taken to be clear of its tensor's ends, and the lengths that were.
        self.whole_slices, self.guessed = whole_slices, set[Value]()
        #: What loops that are still being traced carry, and is taken to be what it was on their first trip.
        self.assumed: set[Value] = set()
        self.found: dict[Value, Value | None] = {}

    def of(self, value: Value) -> Value:
        if value.const is not None:
            return value
        if value not in self.found:
            self.found[value] = None
            self.found[value] = self._compute(value)
        if (example := self.found[value]) is None:
            raise _Varies
        return example

    def attempt(self, value: Value) -> Value | None:
        try:
            return self.of(value)
        except _Varies:
            return None

    def _compute(self, value: Value) -> Value:
        trace, op = current(), value.op
        if value in trace.examples:
            trace.pinned.add(value)
            return constant(trace.examples[value], value.dtype)
        if value in trace.firsts:
            self.assumed.add(value)
            return self.of(trace.firsts[value])
        if op is None or not value.type.is_scalar:
            raise _Varies
        if op.name == "for":
            return self._after_loop(op, op.results.index(value))
        if op.name in ("if", "select"):
            arms = [region.yields[op.results.index(value)] for region in op.regions] or op.args[1:]
            return self._chosen(op.args[0], arms)
        if op.name not in ELEMENTWISE:
            raise _Varies
        if self.whole_slices and value in trace.slices and None in map(self.attempt, op.args):
            length = constant(self.whole_length(value))
            self.guessed.add(value)
            return length
        return fold(op.name, [*map(self.of, op.args)], value.dtype) or constant(0, value.dtype)

    def _chosen(self, condition: Value, arms: list[Value]) -> Value:
        if flag := self.attempt(condition):
            return self.of(arms[0] if flag.const else arms[1])
        yes, no = map(self.of, arms)
        if yes.key != no.key:
            raise _Varies
        return yes

    def _after_loop(self, loop: Op, at: int) -> Value:
        """It has to be the same after every trip, or after every trip but the first."""
        first = _Trip(self, loop, None)
        if first.is_steady(at):
            return first.carried(at)
        start, stop = map(self.of, loop.args[:2])
        if start.const >= stop.const:
            return first.carried(at)
        if (second := _Trip(self, loop, first)).is_steady(at):
            return second.carried(at)
        raise _Varies

    def whole_length(self, size: Value) -> int:
        """The length that a slice has where its tensor's ends do not cut it short."""
        start, stop, step = current().slices[size]
        # A careful stop is min(start + length, size).
        for end in [stop, *(stop.op.args if stop.op and stop.op.name == "min" else ())]:
            terms = _expanded(end)
            terms.subtract(_expanded(start))
            try:
                distance = sum(self._product(count, factors) for factors, count in terms.items() if count)
            except _Varies:
                continue
            if distance * step > 0:
                return len(range(0, distance, step))
        raise _Varies

    def _product(self, count: int, factors: tuple[Value, ...]) -> int:
        for factor in factors:
            count *= self.of(factor).const
        return count


class _Trip(_Examples):
    """The values of a finished loop on its first trip, or on the one after `previous`."""

    def __init__(self, outer: _Examples, loop: Op, previous: "_Trip | None") -> None:
        super().__init__(outer.whole_slices)
        self.guessed = outer.guessed
        self.outer, self.loop, self.previous = outer, loop, previous
        self.index, *self.params = loop.regions[0].params
        self.yields = loop.regions[0].yields[1:]
        self.used: list[int] = []

    def carried(self, at: int) -> Value:
        return self.of(self.params[at])

    def _compute(self, value: Value) -> Value:
        if value.serial < self.index.serial:
            return self.outer.of(value)
        if value not in self.params:
            return super()._compute(value)
        self.used.append(at := self.params.index(value))
        return self.previous.of(self.yields[at]) if self.previous else self.outer.of(self.loop.args[3 + at])

    def is_steady(self, at: int) -> bool:
        """Whether the next trip starts with the same, in this place and in all that lead to it."""
        try:
            self.carried(at)
            # The list grows as the yields ask for more.
            return all(self.of(self.yields[place]).key == self.carried(place).key for place in self.used)
        except _Varies:
            return False


def _note(examples: _Examples, value: Value, location: Location | None) -> None:
    for param in examples.assumed:
        current().assumed.setdefault(param, (value, location))


def _check_guess(value: Value, guess: Value) -> None:
    holds = builder().apply("eq", value, guess)
    problem = "code is specialised on the length of a slice, which the end of its tensor has cut short"
    if in_program():
        builder().emit("require", [holds], message=problem)
    else:
        builder().emit("check", [holds], problem=problem)


def confirm_steady(loop: Op) -> None:
    """Refuse a finished loop if code in it was specialised on something that it changes."""
    trace = current()
    (body,) = loop.regions
    for at, param in enumerate(body.params[1:]):
        if param in trace.assumed:
            examples = _Examples(whole_slices=True)
            if not _Trip(examples, loop, None).is_steady(at):
                raise _refusal(*trace.assumed[param])
            _note(examples, *trace.assumed[param])
            if examples.guessed:
                ending = body.ops.pop()
                with builder().inside(body):
                    _check_guess(ending.args[1 + at], param)
                body.ops.append(ending)


def longest(size: Value) -> int | None:
    """For the length of a slice such as `x[at : at + 16]`, which is shorter only at its tensor's ends, the 16."""
    examples = _Examples()
    if size not in current().slices or examples.attempt(size):
        return None
    try:
        length = examples.whole_length(size)
    except _Varies:
        return None
    _note(examples, size, builder().location)
    return length


def static(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(static, value))
    if not isinstance(value, Value):
        return value
    examples = _Examples(whole_slices=True)
    if (example := examples.attempt(value)) is None:
        raise _refusal(value)
    _note(examples, value, builder().location)
    if examples.guessed:
        _check_guess(value, example)
    return example.const
