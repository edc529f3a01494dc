"""The function's scalars. Each is computed where it is first wanted, so one that only made a view leaves no trace.

IREE runs them on its virtual machine, which lacks some conversions of `arith` and gets others wrong. `lower/host` keeps
clear of that with IREE's own ops. Here standard ops do, wherever they can.
"""

from collections import ChainMap
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial, reduce

from rudac.ir.core import Op, Value
from rudac.ir.dtypes import BOOL, F32, F64, I32, I64, U64, DType, accumulator
from rudac.ir.ops import DIVISIONS, TRANSCENDENTALS
from rudac.ir.transforms.slicing import backward_slice
from rudac.lower.host.virtual_machine import compute_on_host
from rudac.lower.mlir.arithmetic import compute
from rudac.lower.mlir.code import Code, Register, select
from rudac.lower.tensor.linalg.analyses.polynomials import Polynomial, Term

_MANTISSA_BITS = 52


def _fields(x: Register) -> tuple[Register, Register, Register]:
    """Whether an f64 is negative, its exponent without the bias, and its mantissa with the leading 1."""
    bits = x.bitcast(I64)
    exponent = ((bits >> _MANTISSA_BITS) & 0x7FF) - 1023
    return bits < 0, exponent, (bits & (2**_MANTISSA_BITS - 1)) | 2**_MANTISSA_BITS


def _is_nan(exponent: Register, mantissa: Register) -> Register:
    return exponent.equals(1024) & mantissa.differs(2**_MANTISSA_BITS)


def _clamp(x: Register, low: int, high: int) -> Register:
    return x.apply("arith.maxsi", low).apply("arith.minsi", high)


def _narrow(x: Register) -> Register:
    """`arith.truncf`, to the nearest f32 and with ties to even."""
    is_negative, exponent, mantissa = _fields(x)
    dropped = _clamp(-126 - exponent, 0, 30) + (_MANTISSA_BITS - 23)
    half = x.code.integer(1) << (dropped - 1)
    kept = (mantissa + (half - 1) + ((mantissa >> dropped) & 1)) >> dropped
    # The leading 1 that is kept adds to the exponent's field, and so does a carry from rounding.
    magnitude = _clamp((_clamp(exponent + 126, 0, 255) << 23) + kept, 0, 0x7F800000)
    magnitude = select(_is_nan(exponent, mantissa), 0x7FC00000, magnitude)
    return select(is_negative, magnitude - 2**31, magnitude).resize(I32).bitcast(F32)


def _to_integer(x: Register, dtype: DType) -> Register:
    """`arith.fptosi` of an f64. It saturates, and a NaN gives 0."""
    is_negative, exponent, mantissa = _fields(x)
    magnitude = mantissa >> _clamp(_MANTISSA_BITS - exponent, 0, 63) << _clamp(exponent - _MANTISSA_BITS, 0, 63)
    inside = select(_is_nan(exponent, mantissa), 0, select(is_negative, -magnitude, magnitude)).resize(dtype)
    return select(x >= float(dtype.max + 1), dtype.max, select(x <= float(dtype.min), dtype.min, inside))


def _is_misread(op: Op) -> bool:
    """Whether IREE would simplify the op wrongly: `x * n // n` although it wraps, or floats as if they were exact."""
    first, last = op.args[0], op.args[-1]
    if op.name in DIVISIONS:
        product = first.defined_by("mul")
        return product is not None and any(factor.key == last.key for factor in product.args)
    if op.name == "cast":
        return op.result.dtype.is_float and not first.dtype.is_float and first.dtype not in (I64, U64)
    if not last.dtype.is_float or op.name not in ("add", "sub", "mul", "div", "eq", "ne", "lt", "le"):
        return False
    has_zero = op.name in ("add", "sub", "mul", "div") and any(arg.const == 0 for arg in op.args)
    return has_zero or (first is last and op.name not in ("add", "mul"))


def _is_positive(value: Value) -> bool:
    greater = value.defined_by("max")
    return any((bound.const or 0) > 0 for bound in (greater.args if greater else [value]))


def _compute(op: Op, operands: list[Register]) -> Register:
    dtype = op.result.dtype
    if _is_misread(op):
        return compute_on_host(op, operands)
    if op.name in ("min", "max") and dtype is I64:
        return operands[0].apply(f"arith.{op.name}si", operands[1])
    if op.name in DIVISIONS and dtype is I64 and _is_positive(op.args[1]):
        dividend, divisor = operands
        quotient = dividend.apply("arith.floordivsi", divisor)
        return quotient if op.name == "floordiv" else dividend - quotient * divisor
    if op.name in TRANSCENDENTALS or op.name == "fma":
        first, *others = (x.resize(F64) for x in operands)
        result = first.apply("math.powf" if op.name == "pow" else f"math.{op.name}", *others)
    elif op.name == "cast" and operands[0].dtype.is_float and dtype is not BOOL:
        result = operands[0].resize(F64)
    else:
        return compute(op, operands)
    if dtype.is_integer:
        return _to_integer(result, dtype)
    return _narrow(result) if dtype is F32 else result


class Scalars:
    """What is computed in a `scope` is forgotten after it."""

    def __init__(self, code: Code) -> None:
        self.code = code
        self._registers: ChainMap[Value, Register] = ChainMap()
        self._indices: ChainMap[Polynomial, str] = ChainMap()
        #: For the sizes of tensors, the instruction that gives each as an `index`.
        self._dimensions: dict[Value, str] = {}

    @contextmanager
    def scope(self) -> Iterator[None]:
        outer = self._registers, self._indices
        self._registers, self._indices = self._registers.new_child(), self._indices.new_child()
        yield
        self._registers, self._indices = outer

    def bind(self, value: Value, register: Register) -> None:
        self._registers[value] = register

    def bind_dimension(self, value: Value, tensor: Register, axis: int) -> None:
        self._dimensions[value] = f"tensor.dim {tensor}, {self.code.to_index(axis)} : {tensor.type}"

    def register(self, value: Value) -> Register:
        if value.const is not None:
            return self.code.constant(value.const, accumulator(value.dtype))
        if value in self._dimensions and value not in self._registers:
            index = self.index(Polynomial.of(value))
            self.bind(value, self.code.value(f"arith.index_cast {index} : index to i64", I64))
        for op in backward_slice([value], stop_at=lambda op: op.result in self._registers).ops:
            self.bind(op.result, _compute(op, [self.register(arg) for arg in op.args]))
        return self._registers[value]

    def is_made_of_dimensions(self, polynomial: Polynomial) -> bool:
        """Whether it depends on nothing but the sizes of arguments."""
        return backward_slice(list(polynomial.variables)).inputs <= self._dimensions.keys()

    def integer(self, polynomial: Polynomial) -> Register:
        """As an i64."""
        if polynomial.const is not None:
            return self.code.integer(polynomial.const)
        return self.code.value(f"arith.index_cast {self.index(polynomial)} : index to i64", I64)

    def index(self, polynomial: Polynomial) -> str:
        """As an `index`."""
        if polynomial.const is not None:
            return self.code.to_index(polynomial.const)
        if polynomial not in self._indices:
            self._indices[polynomial] = self._compute_index(polynomial)
        return self._indices[polynomial]

    def _compute_index(self, polynomial: Polynomial) -> str:
        def apply(name: str, left: str, right: str) -> str:
            return self.code.handle(f"{name} {left}, {right} : index")

        if len(polynomial.terms) > 1:
            terms = (self.index(Polynomial((term,))) for term in polynomial.terms)
            return reduce(partial(apply, "arith.addi"), terms)
        (first, *others), coefficient = polynomial.leading
        if others or coefficient != 1:
            rest = Polynomial((Term(tuple(others), coefficient),))
            return apply("arith.muli", self.index(Polynomial.of(first)), self.index(rest))
        if first in self._dimensions:
            return self.code.handle(self._dimensions[first])
        return self.code.to_index(self.register(first))
