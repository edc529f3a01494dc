"""Values with operators, so that a formula reads as one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from rudac.ir.core import Value, constant
from rudac.ir.dtypes import DType
from rudac.ir.transforms.broadcasting import Arithmetic

Operand: TypeAlias = "Term | float"


def _operator(name: str, swap: bool = False) -> Callable[["Term", Operand], "Term"]:
    return lambda self, other: apply(name, other, self) if swap else apply(name, self, other)


@dataclass(frozen=True, eq=False)
class Term:
    """A scalar or a tile, whose operators append ops."""

    emit: Arithmetic
    value: Value

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__ = _operator("sub")
    __rsub__ = _operator("sub", swap=True)
    __truediv__ = _operator("div")
    __rtruediv__ = _operator("div", swap=True)
    __lt__ = _operator("lt")
    __gt__ = _operator("lt", swap=True)
    __and__ = _operator("and")
    __or__ = _operator("or")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("shr")
    equals = _operator("eq")

    def __neg__(self) -> "Term":
        return apply("neg", self)

    def __abs__(self) -> "Term":
        return apply("abs", self)

    def constant(self, number: float) -> "Term":
        """A number of this term's type."""
        return Term(self.emit, constant(number, self.dtype))

    def cast(self, dtype: DType) -> "Term":
        return Term(self.emit, self.emit.builder.apply("cast", self.value, dtype=dtype))

    def bitcast(self, dtype: DType) -> "Term":
        return Term(self.emit, self.emit.builder.apply("bitcast", self.value, dtype=dtype))


def apply(name: str, *operands: Operand) -> Term:
    """Python numbers take the type of the last term."""
    emit = next(operand.emit for operand in operands if isinstance(operand, Term))
    return Term(emit, emit(name, *(x.value if isinstance(x, Term) else x for x in operands)))


def select(condition: Term, yes: Operand, no: Operand) -> Term:
    return apply("select", condition, yes, no)


def polynomial(x: Term, table: dict[DType, list[float]]) -> Term:
    """Horner's rule."""
    first, second, *others = table[x.dtype]
    total = x * first + second
    for coefficient in others:
        total = total * x + coefficient
    return total
