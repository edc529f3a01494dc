"""What a program's checks, loops and branches say about its integers, and a small prover for what follows."""

from collections import ChainMap
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from rudac.ir.accessors import Loop
from rudac.ir.core import INDEX, Op, Value
from rudac.ir.dtypes import BOOL
from rudac.lower.passes.bounds import implied_operands, inequality
from rudac.lower.tensor.linalg.analyses.polynomials import ONE, ZERO, Monomial, Polynomial, Term

#: A sum or a product with more terms or factors than this stays a variable. Expanding it could take exponential time.
_MAX_EXPANSION = 12
#: The steps that one proof may take.
_MAX_STEPS = 200


class Consequences(NamedTuple):
    """What follows from a condition: polynomials that are not negative, and others that are 0."""

    bounds: list[Polynomial]
    zeros: list[Polynomial]


class _Case(NamedTuple):
    """One value that a variable may have, and the polynomials that are then not negative."""

    value: Polynomial
    bounds: list[Polynomial]


def _solved(zero: Polynomial) -> dict[Value, Polynomial]:
    """An equation, solved for a variable that stands alone in it. Empty if none does."""
    for factors, coefficient in zero.terms:
        if len(factors) == 1 and abs(coefficient) == 1:
            rest = Polynomial.of(factors[0]) - zero * coefficient
            if factors[0] not in rest.variables:
                return {factors[0]: rest}
    return {}


class Facts:
    """Follows a walk through a program. What is assumed in a `scope` is forgotten after it."""

    def __init__(self) -> None:
        self._expanded: dict[Value, Polynomial] = {}
        #: Polynomials that are not negative, by their leading monomials.
        self._bounds: ChainMap[Monomial, list[Polynomial]] = ChainMap()
        self._solutions: ChainMap[Value, Polynomial] = ChainMap()
        #: Equations that have no solution for one variable, such as the one that a reshape requires.
        self._unsolved: ChainMap[Polynomial, None] = ChainMap()
        #: Each quotient, by the keys of its operands.
        self._quotients: dict[tuple[Hashable, ...], Value] = {}
        self._steps = 0

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer = self._bounds, self._solutions, self._unsolved
        self._bounds = self._bounds.new_child()
        self._solutions = self._solutions.new_child()
        self._unsolved = self._unsolved.new_child()
        yield
        self._bounds, self._solutions, self._unsolved = outer

    # Values as polynomials

    def define(self, op: Op) -> None:
        """Note an op. Each has to be noted before its result is used."""
        if op.name not in ("add", "sub", "mul", "neg", "floordiv") or op.result.type != INDEX:
            return
        left, right = self.expanded(op.args[0]), self.expanded(op.args[-1])
        if op.name == "floordiv":
            self._quotients[tuple(arg.key for arg in op.args)] = op.result
            return
        if op.name == "neg":
            result = -left
        elif op.name == "mul":
            result = left * right
        else:
            result = left + right if op.name == "add" else left - right
        is_small = all(len(term.factors) <= _MAX_EXPANSION and abs(term.coefficient) < 2**62 for term in result.terms)
        if is_small and len(result.terms) <= _MAX_EXPANSION:
            self._expanded[op.result] = result

    def expanded(self, value: Value) -> Polynomial:
        """The polynomial that a value is in any scope."""
        return self._expanded.get(value) or Polynomial.of(value)

    def normal(self, polynomial: Polynomial) -> Polynomial:
        """Without the variables that are known to equal something else."""
        while (rewritten := polynomial.substitute(self._solutions)) is not polynomial:
            polynomial = rewritten
        return polynomial

    def polynomial(self, value: Value) -> Polynomial:
        return self.normal(self.expanded(value))

    def solutions_unless_zero(self, count: Polynomial) -> Mapping[Value, Polynomial]:
        """What else is equal unless the count is 0. With n elements, `n * d == n * h * e` means `d == h * e`."""
        for unsolved in self._unsolved:
            zero = self.normal(unsolved)
            for variable in map(Polynomial.of, count.leading.factors if count.terms else ()):
                if count.over(variable) and (quotient := zero.over(variable)):
                    zero = quotient
            if (solution := _solved(zero)) and count.variables & solution.keys():
                return solution
        return {}

    # Assumptions

    def consequences(self, condition: Value, holds: bool = True) -> Consequences:
        found = Consequences([], [])
        pending = [(condition, holds)]
        seen = set()
        while pending:
            flag, holds = pending.pop()
            op = flag.op
            if op is None or flag in seen:
                continue
            seen.add(flag)
            if op.name in ("lt", "le") and op.args[0].type == INDEX:
                less, more, is_strict = inequality(op, holds)
                found.bounds.append(self.polynomial(more) - self.polynomial(less) - int(is_strict))
            elif op.name == ("eq" if holds else "ne") and op.args[0].type == INDEX:
                found.zeros.append(self.polynomial(op.args[0]) - self.polynomial(op.args[1]))
            elif op.name == "select" and holds and op.args[2].const is False:
                pending += [(arg, True) for arg in op.args[:2]]
            else:
                pending += implied_operands(op, holds)
        return found

    def assume(self, condition: Value, holds: bool = True) -> None:
        bounds, zeros = self.consequences(condition, holds)
        for zero in map(self.normal, zeros):
            if solution := _solved(zero):
                self._solutions.update(solution)
            elif zero.terms:
                self._unsolved[zero] = None
        self.assume_not_negative(bounds)

    def assume_not_negative(self, polynomials: Iterable[Polynomial]) -> None:
        for bound in map(self.normal, polynomials):
            if bound.const is None:
                known = self._bounds.get(bound.leading.factors, [])
                self._bounds[bound.leading.factors] = known if bound in known else [*known, bound]

    def assume_inside(self, loop: Loop) -> None:
        index = Polynomial.of(loop.index)
        self.assume_not_negative([index - self.polynomial(loop.start), self.polynomial(loop.stop) - index - 1])

    # Proofs. Each step takes the newest variable out of the goal.

    def is_not_negative(self, goal: Polynomial, given: Sequence[Polynomial] = ()) -> bool:
        """False if that could not be proved."""
        self._steps = _MAX_STEPS
        goal = self.normal(goal)
        return self._prove(goal, list(given)) or self._prove_product(goal, list(given))

    def _prove(self, goal: Polynomial, given: list[Polynomial]) -> bool:
        if goal.const is not None:
            return goal.const >= 0
        self._steps -= 1
        if self._steps < 0:
            return False
        factors, coefficient = goal.leading
        newest = factors[0]
        for bound in [*given, *self._bounds.get(factors, ()), *self._bounds_by_definition(newest)]:
            is_useful = bound.terms and bound.leading.factors == factors and bound.leading.coefficient * coefficient > 0
            if is_useful and self._prove(goal * abs(bound.leading.coefficient) - bound * abs(coefficient), given):
                return True
        cases = self._cases(newest)
        return bool(cases) and all(self._prove(goal.substitute({newest: x}), given + more) for x, more in cases)

    def _prove_product(self, goal: Polynomial, given: list[Polynomial]) -> bool:
        """Multiply a bound on one factor of the leading term by the others, as for `(n - 1) * m`."""
        factors, coefficient = goal.leading
        for at, factor in enumerate(factors if len(factors) > 1 else ()):
            others = factors[:at] + factors[at + 1 :]
            if not all(self._prove(Polynomial.of(other), given) for other in others):
                continue
            scale = Polynomial((Term(others, abs(coefficient)),))
            for bound in self._bounds.get((factor,), ()):
                weight = bound.leading.coefficient
                if weight * coefficient > 0 and self._prove(goal * abs(weight) - bound * scale, given):
                    return True
        return False

    def _bounds_by_definition(self, variable: Value) -> list[Polynomial]:
        op = variable.defined_by("min", "max", "floordiv", "mod")
        if op is None:
            return []
        result = Polynomial.of(variable)
        left, right = map(self.polynomial, op.args)
        if op.name in ("min", "max"):
            return [(result - operand) * (1 if op.name == "max" else -1) for operand in (left, right)]
        if not self._prove(right, []):
            return []
        # A division by zero has been refused.
        rest = result if op.name == "mod" else left - result * right
        return [rest, right - ONE - rest]

    def _cases(self, variable: Value) -> list[_Case]:
        if op := variable.defined_by("select"):
            condition, yes, no = op.args
            return [
                _Case(self.polynomial(value), self.consequences(condition, holds).bounds)
                for value, holds in ((yes, True), (no, False))
            ]
        if op := variable.defined_by("min", "max"):
            left, right = map(self.polynomial, op.args)
            lead = left - right if op.name == "max" else right - left
            return [_Case(left, [lead]), _Case(right, [-lead])]
        if (op := variable.defined_by("cast")) and op.args[0].dtype is BOOL:
            return [_Case(ZERO, []), _Case(ONE, self._bounds_if_inexact(op.args[0]))]
        return []

    def _bounds_if_inexact(self, flag: Value) -> list[Polynomial]:
        """A slice with a step has `n // step + (n % step != 0)` elements."""
        test = flag.defined_by("ne")
        if test and test.args[1].const == 0 and (rest := test.args[0].defined_by("mod")):
            dividend, divisor = rest.args
            if (divisor.const or 0) > 0 and (quotient := self._quotients.get((dividend.key, divisor.key))):
                return [self.polynomial(dividend) - Polynomial.of(quotient) * divisor.const - 1]
        return []
