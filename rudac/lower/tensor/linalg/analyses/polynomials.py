"""Polynomials in the IR's integers. They show that sizes, strides and offsets are equal, however they were computed."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from rudac.ir.core import Value

#: A product of values, with the newest first.
Monomial = tuple[Value, ...]
Operand: TypeAlias = "Polynomial | int"


class Term(NamedTuple):
    factors: Monomial
    coefficient: int


def age(factors: Monomial) -> list[int]:
    """The key that orders monomials. The greatest has the newest value."""
    return [factor.serial for factor in factors]


def _monomial(factors: Iterable[Value]) -> Monomial:
    return tuple(sorted(factors, key=lambda factor: -factor.serial))


@dataclass(frozen=True)
class Polynomial:
    """`terms` has the greatest monomial first, and no coefficient of 0."""

    terms: tuple[Term, ...] = ()

    @classmethod
    def of(cls, operand: "Operand | Value") -> "Polynomial":
        """A value is taken as a variable, whatever computes it."""
        if isinstance(operand, Polynomial):
            return operand
        if isinstance(operand, Value):
            return cls((Term((operand,), 1),)) if operand.const is None else cls.of(int(operand.const))
        return cls.from_terms([Term((), operand)])

    @classmethod
    def from_terms(cls, terms: Iterable[Term]) -> "Polynomial":
        sums: Counter[Monomial] = Counter()
        for factors, coefficient in terms:
            sums[factors] += coefficient
        return cls(tuple(Term(factors, sums[factors]) for factors in sorted(sums, key=age)[::-1] if sums[factors]))

    @property
    def const(self) -> int | None:
        if not self.terms:
            return 0
        return None if self.leading.factors else self.leading.coefficient

    @property
    def leading(self) -> Term:
        return self.terms[0]

    @property
    def variables(self) -> set[Value]:
        return {factor for term in self.terms for factor in term.factors}

    def __add__(self, other: Operand) -> "Polynomial":
        return Polynomial.from_terms([*self.terms, *Polynomial.of(other).terms])

    def __neg__(self) -> "Polynomial":
        return self * -1

    def __sub__(self, other: Operand) -> "Polynomial":
        return self + -other

    def __mul__(self, other: Operand) -> "Polynomial":
        return Polynomial.from_terms(
            Term(_monomial(a.factors + b.factors), a.coefficient * b.coefficient)
            for a in self.terms
            for b in Polynomial.of(other).terms
        )

    def __divmod__(self, divisor: "Polynomial") -> tuple["Polynomial", "Polynomial"]:
        """Long division. Only a constant term is split between the quotient and the remainder."""
        quotient, rest = ZERO, self
        while divisor.terms:
            parts = (_term_quotient(term, divisor.leading) for term in rest.terms)
            part = next((part for part in parts if part.terms), None)
            if part is None:
                break
            quotient += part
            rest -= part * divisor
        return quotient, rest

    def over(self, divisor: "Polynomial") -> "Polynomial | None":
        """The quotient, if there is no remainder."""
        quotient, rest = divmod(self, divisor)
        return quotient if divisor.terms and not rest.terms else None

    def substitute(self, values: Mapping[Value, "Polynomial"]) -> "Polynomial":
        if not any(variable in values for variable in self.variables):
            return self
        total = ZERO
        for factors, coefficient in self.terms:
            total += product(values.get(factor, Polynomial.of(factor)) for factor in factors) * coefficient
        return total


ZERO = Polynomial()
ONE = Polynomial.of(1)

#: The sizes of a tensor's axes.
Shape = tuple[Polynomial, ...]


def _term_quotient(term: Term, divisor: Term) -> Polynomial:
    """Zero if the one does not divide the other."""
    have, needed = Counter(term.factors), Counter(divisor.factors)
    if needed - have or (term.factors and term.coefficient % divisor.coefficient):
        return ZERO
    return Polynomial.from_terms([Term(_monomial((have - needed).elements()), term.coefficient // divisor.coefficient)])


def product(factors: Iterable[Polynomial]) -> Polynomial:
    total = ONE
    for factor in factors:
        total *= factor
    return total


def dense_strides(shape: Shape) -> Shape:
    """The strides of C order."""
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def squeezed(shape: Iterable[Polynomial]) -> Shape:
    return tuple(size for size in shape if size != ONE)
