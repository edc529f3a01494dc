"""Element types."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Union

import numpy as np

#: A Python bool, int or float. Which it is follows from a dtype, and so is not known to the type checker.
Number = Any


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. `kind` is "b" (bool), "i" (signed), "u" (unsigned) or "f" (float).

    A weak type exists only while tracing. It has no width yet, and `stands_for` is the type that it has on its own.
    """

    name: str
    kind: str
    bits: int
    stands_for: "DType | None" = None

    @cached_property
    def is_weak(self) -> bool:
        return self.stands_for is not None

    @cached_property
    def alone(self) -> "DType":
        """The type that this one takes if it meets no other."""
        return self.stands_for or self

    @cached_property
    def numpy_name(self) -> str:
        """Unlike `numpy`, this never needs ml_dtypes, which is slow to import."""
        return "bfloat16" if self.name == "bf16" else self.numpy.name

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self.name == "bf16":
            import ml_dtypes  # It is slow to import.

            return np.dtype(ml_dtypes.bfloat16)
        return np.dtype(f"{self.kind}{self.itemsize}")

    @property
    def dtype(self) -> np.dtype[Any]:
        """NumPy looks for this, so it takes an element type for a dtype, as in `TABLE.astype(x.dtype)`."""
        return self.alone.numpy

    @cached_property
    def itemsize(self) -> int:
        return max(1, self.bits // 8)

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "f"

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in "iu"

    @cached_property
    def min(self) -> Number:
        """The lowest value: minus infinity for floats."""
        if self.is_float:
            return -math.inf
        return -(1 << (self.bits - 1)) if self.kind == "i" else 0

    @cached_property
    def max(self) -> Number:
        """The highest value: infinity for floats."""
        if self.is_float:
            return math.inf
        value_bits = self.bits - 1 if self.kind == "i" else self.bits
        return (1 << value_bits) - 1

    def __call__(self, value: object) -> Any:
        """Outside a kernel, `f32(x)` is the NumPy scalar of that type. Inside one, it converts a number or a tile."""
        return self.numpy.type(value)

    def __or__(self, other: object) -> object:
        return Union[self, other]  # noqa: UP007 - this method is what makes `f32 | None` work

    __ror__ = __or__

    def __reduce__(self) -> tuple[Callable[[str], "DType"], tuple[str]]:
        return by_name, (self.name,)

    def __repr__(self) -> str:
        return self.alone.name


BOOL = DType("bool", "b", 1)
I8, I16, I32, I64 = (DType(f"i{bits}", "i", bits) for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (DType(f"u{bits}", "u", bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = (DType(f"f{bits}", "f", bits) for bits in (16, 32, 64))
BF16 = DType("bf16", "f", 16)

#: Like Python's float: made of literals and sizes, it is exact to f64 until it takes the type of a float that it meets.
WEAK = DType("weak", "f", 64, F32)
#: The same, but with a 16-bit float these two give f32. The second is what 32- and 64-bit elements give.
WEAK32 = DType("weak32", "f", 64, F32)
WEAK64 = DType("weak64", "f", 64, F64)
WEAK_TYPES = WEAK, WEAK32, WEAK64

ALL = {dtype.name: dtype for dtype in (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64)}
UNSIGNED = {dtype.bits: dtype for dtype in (U8, U16, U32, U64)}


def by_name(name: str) -> DType:
    return ALL[name]


def from_numpy(dtype: np.dtype[Any]) -> DType | None:
    """The element type of a NumPy dtype in either byte order, or None if there is none."""
    if dtype.name == BF16.numpy_name:
        return BF16
    if not issubclass(dtype.type, np.number | np.bool_):
        return None
    return BOOL if dtype.kind == "b" else ALL.get(f"{dtype.kind}{8 * dtype.itemsize}")


def lookup(name: object) -> DType | None:
    """The element type that a rudac dtype, a Python number type or a NumPy dtype stands for."""
    if isinstance(name, DType):
        return name
    if isinstance(name, np.dtype):
        return from_numpy(name)
    if not isinstance(name, type):
        return None
    if issubclass(name, np.generic):
        try:
            return from_numpy(np.dtype(name))
        except TypeError:  # An abstract class, such as np.floating.
            return None
    return {bool: BOOL, int: I64, float: F32}.get(name)


def accumulator(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is carried out: f32 for the 16-bit floats."""
    return F32 if dtype in (F16, BF16) else dtype
