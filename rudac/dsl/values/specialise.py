"""`rd.static`: turning a run-time value into a comptime one, by specialising on the arguments that it came from.

The value is evaluated for the call being compiled. Each parameter that this reads is *pinned*: the code then serves
only calls in which that parameter has the same value.
"""

from collections import Counter
from collections.abc import Hashable

from rudac.dsl.state.trace import StaticUse, builder, current, in_program
from rudac.dsl.values.kinds import describe
from rudac.errors import CompileError
from rudac.ir.accessors import Branch, Loop
from rudac.ir.builder import fold
from rudac.ir.core import Value, constant
from rudac.ir.ops import ELEMENTWISE

#: A sum of products of values: the coefficient of each product, whose factors are in the order of their creation.
Polynomial = Counter[tuple[Value, ...]]

#: How many ops deep the bounds of a slice are multiplied out.
_MAX_DEPTH = 8
#: The most terms that a product of sums may have.
_MAX_TERMS = 64


class _Varies(Exception):
    """The call's sizes and scalars do not decide this value."""


class Unshareable(Exception):
    """This call cannot be traced as a function that others share."""


def _refusal(use: StaticUse) -> CompileError:
    return CompileError(
        f"cannot specialise on {describe(use.value)}: it is not fixed by the call's sizes and scalars",
        "rd.static takes sizes, scalar arguments and arithmetic on them; for rd.compile, give those as numbers",
        use.location,
    )


def _polynomial(value: Value, depth: int = _MAX_DEPTH) -> Polynomial:
    """The value multiplied out, so that `(i + 1) * n - i * n` can be seen to be `n`."""
    if value.const is not None:
        return Counter({(): value.const})
    op = value.defined_by("add", "sub", "mul", "neg")
    if op is None or depth == 0:
        return Counter({(value,): 1})
    operands = [_polynomial(arg, depth - 1) for arg in op.args]
    if op.name == "neg":
        return Counter({factors: -coefficient for factors, coefficient in operands[0].items()})
    left, right = operands
    # The operators of a `Counter` would drop negative terms.
    if op.name == "add":
        left.update(right)
        return left
    if op.name == "sub":
        left.subtract(right)
        return left
    if len(left) * len(right) > _MAX_TERMS:
        return Counter({(value,): 1})
    result = Polynomial()
    for left_factors, a in left.items():
        for right_factors, b in right.items():
            result[tuple(sorted(left_factors + right_factors, key=lambda factor: factor.serial))] += a * b
    return result


class _Evaluator:
    """Finds the constant that a value is in the call being compiled."""

    def __init__(self, may_guess: bool) -> None:
        #: Whether a slice at a run-time place may be taken to be clear of its tensor's ends.
        self.may_guess = may_guess
        #: The lengths of the slices for which that was done.
        self.guessed: set[Value] = set()
        #: The values, carried by loops that are still being traced, that were taken to keep their initial values.
        self.assumed_invariant: set[Value] = set()
        #: None is for a value that varies, or that is still being evaluated.
        self._results: dict[Value, Value | None] = {}

    def evaluate(self, value: Value) -> Value:
        if value.const is not None:
            return value
        if value not in self._results:
            self._results[value] = None
            self._results[value] = self._compute(value)
        if (result := self._results[value]) is None:
            raise _Varies
        return result

    def try_evaluate(self, value: Value) -> Value | None:
        try:
            return self.evaluate(value)
        except _Varies:
            return None

    def record_assumptions(self, use: StaticUse) -> None:
        """Leave them for `confirm_invariants`, which checks each when its loop is finished."""
        for param in self.assumed_invariant:
            current().specialisation.assumed_invariant.setdefault(param, use)

    def _compute(self, value: Value) -> Value:
        state = current().specialisation
        if value in state.examples:
            state.pinned.add(value)
            return constant(state.examples[value], value.dtype)
        if value in state.arguments:
            result = _settled(state.arguments[value])
            state.static_keys[value] = result and result.key
            if result is None:
                raise _Varies
            return result
        if value in state.initial_values:
            self.assumed_invariant.add(value)
            return self.evaluate(state.initial_values[value])
        op = value.op
        if op is None or not value.type.is_scalar:
            raise _Varies
        position = op.results.index(value)
        if op.name == "for":
            return self._after_loop(Loop(op), position)
        if op.name == "if":
            branch = Branch(op)
            return self._chosen(branch.condition, branch.then.yields[position], branch.otherwise.yields[position])
        if op.name == "select":
            return self._chosen(*op.args)
        if op.name not in ELEMENTWISE:
            raise _Varies
        if self.may_guess and value in state.slices and not all(map(self.try_evaluate, op.args)):
            length = self.unclamped_length(value)
            self.guessed.add(value)
            return constant(length)
        # What does not fold is a fault, such as a division by zero, so any result will do.
        return fold(op.name, [self.evaluate(arg) for arg in op.args], value.dtype) or constant(0, value.dtype)

    def _chosen(self, condition: Value, yes: Value, no: Value) -> Value:
        if flag := self.try_evaluate(condition):
            return self.evaluate(yes if flag.const else no)
        result = self.evaluate(yes)
        if result.key != self.evaluate(no).key:
            raise _Varies
        return result

    def _after_loop(self, loop: Loop, position: int) -> Value:
        """A loop's result. It has to be the same before every trip, or before every trip but the first."""
        first = _Trip(self, loop, previous=None)
        if first.is_fixed_point(position):
            return first.carried(position)
        if self.evaluate(loop.start).const >= self.evaluate(loop.stop).const:
            return first.carried(position)
        second = _Trip(self, loop, previous=first)
        if second.is_fixed_point(position):
            return second.carried(position)
        raise _Varies

    def unclamped_length(self, size: Value) -> int:
        """The length that a slice has where its tensor's ends do not cut it short."""
        start, stop, step = current().specialisation.slices[size]
        # Careful code writes the stop as min(start + length, size).
        minimum = stop.defined_by("min")
        for end in [stop, *minimum.args] if minimum else [stop]:
            difference = _polynomial(end)
            difference.subtract(_polynomial(start))
            try:
                distance = self._evaluate_polynomial(difference)
            except _Varies:
                continue
            if distance * step > 0:
                return len(range(0, distance, step))
        raise _Varies

    def _evaluate_polynomial(self, polynomial: Polynomial) -> int:
        total = 0
        for factors, term in polynomial.items():
            if term:
                for factor in factors:
                    term *= self.evaluate(factor).const
                total += term
        return total


class _Trip(_Evaluator):
    """Evaluates the body of a finished loop on its first trip, or on the one after `previous`."""

    def __init__(self, outer: _Evaluator, loop: Loop, previous: "_Trip | None") -> None:
        super().__init__(outer.may_guess)
        self.guessed = outer.guessed
        self.outer = outer
        self.loop = loop
        self.previous = previous
        #: The positions of the carried values that have been read.
        self.read: list[int] = []

    def carried(self, position: int) -> Value:
        """What the trip starts with."""
        return self.evaluate(self.loop.params[position])

    def _compute(self, value: Value) -> Value:
        loop = self.loop
        if value.serial < loop.index.serial:
            return self.outer.evaluate(value)
        if value not in loop.params:
            return super()._compute(value)
        position = loop.params.index(value)
        self.read.append(position)
        if self.previous:
            return self.previous.evaluate(loop.updates[position])
        return self.outer.evaluate(loop.inits[position])

    def is_fixed_point(self, position: int) -> bool:
        """Whether the next trip starts with the same, in this position and in all that lead to it."""
        try:
            self.carried(position)
            # The list grows as the updates read more.
            return all(self.evaluate(self.loop.updates[read]).key == self.carried(read).key for read in self.read)
        except _Varies:
            return False


def _settled(value: Value) -> Value | None:
    """The constant that an argument is, or None if it varies. It must not rest on what only its caller can check."""
    evaluator = _Evaluator(may_guess=True)
    result = evaluator.try_evaluate(value)
    if evaluator.guessed or evaluator.assumed_invariant:
        raise Unshareable
    return result


def static_key(value: Value) -> Hashable:
    """Equal for two arguments if `rd.static` makes the same of them."""
    result = _settled(value)
    return result and result.key


def _check_guess(value: Value, guess: Value) -> None:
    holds = builder().apply("eq", value, guess)
    problem = "code is specialised on the length of a slice, which the end of its tensor has cut short"
    if in_program():
        builder().emit("require", [holds], message=problem)
    else:
        builder().emit("check", [holds], problem=problem)


def confirm_invariants(loop: Loop) -> None:
    """Refuse a finished loop if code in it was specialised on something that it changes."""
    for position, param in enumerate(loop.params):
        use = current().specialisation.assumed_invariant.get(param)
        if use is None:
            continue
        evaluator = _Evaluator(may_guess=True)
        if not _Trip(evaluator, loop, previous=None).is_fixed_point(position):
            raise _refusal(use)
        evaluator.record_assumptions(use)
        if evaluator.guessed:
            update = loop.updates[position]
            terminator = loop.body.ops.pop()
            with builder().inside(loop.body):
                _check_guess(update, param)
                builder().insert(terminator)


def unclamped_length(size: Value) -> int | None:
    """The 16 of a slice such as `x[at : at + 16]`, which is shorter only at its tensor's ends. None for other sizes."""
    evaluator = _Evaluator(may_guess=False)
    if size not in current().specialisation.slices or evaluator.try_evaluate(size):
        return None
    try:
        length = evaluator.unclamped_length(size)
    except _Varies:
        return None
    evaluator.record_assumptions(StaticUse(size, builder().location))
    return length


def _example(value: Value) -> Value:
    evaluator = _Evaluator(may_guess=True)
    example = evaluator.try_evaluate(value)
    if example is None:
        raise _refusal(StaticUse(value, location=None))
    evaluator.record_assumptions(StaticUse(value, builder().location))
    if evaluator.guessed:
        _check_guess(value, example)
    return example


def static_size(size: Value) -> int:
    return int(_example(size).const)


def static(value: object) -> object:
    if isinstance(value, tuple):
        return tuple(map(static, value))
    return _example(value).const if isinstance(value, Value) else value
