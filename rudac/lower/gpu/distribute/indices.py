"""Indices into tiles, with a known range and alignment, so that most checks and divisions on them fold away."""

import math
from dataclasses import dataclass, field, replace

from rudac.ir.core import Value, constant
from rudac.ir.dtypes import BOOL, I64, U32
from rudac.lower.gpu.distribute.builder import ScopedBuilder
from rudac.lower.gpu.distribute.layouts import Axis


@dataclass(frozen=True)
class Index:
    """`base + offset`, where the base is a multiple of `multiple` from `low` to `high`. With no base it is a constant.

    With an `axis`, the base is a unit's first element along it, and so the offset names one of the unit's slots.
    Arithmetic on an index writes IR, through `builder`.
    """

    builder: ScopedBuilder = field(compare=False)
    offset: int = 0
    base: Value | None = None
    low: int = 0
    high: int = 0
    multiple: int = 0
    axis: Axis | None = None

    @classmethod
    def of(cls, builder: ScopedBuilder, value: Value, high: int, multiple: int = 1) -> "Index":
        """A value that is known to lie between 0 and `high`, and to be a multiple of `multiple`."""
        if value.const is not None:
            return cls(builder, offset=value.const)
        return cls(builder, base=value, high=high, multiple=multiple)

    @classmethod
    def nearest(cls, builder: ScopedBuilder, value: Value, size: int) -> "Index":
        """The index below `size` that is nearest to any value."""
        if size <= 1:
            return cls(builder)
        return cls.of(builder, builder.apply("min", builder.apply("max", value, 0), size - 1), high=size - 1)

    @property
    def value(self) -> Value:
        return self.builder.apply("add", self.base or constant(0), self.offset)

    def __add__(self, other: "Index | int") -> "Index":
        if isinstance(other, int):
            return replace(self, offset=self.offset + other)
        if other.base is None:
            return self + other.offset
        return Index(
            self.builder,
            offset=self.offset + other.offset,
            base=self.builder.apply("add", self.base or constant(0), other.base),
            low=self.low + other.low,
            high=self.high + other.high,
            multiple=math.gcd(self.multiple, other.multiple),
        )

    def __sub__(self, other: int) -> "Index":
        return self + -other

    def __mul__(self, factor: int) -> "Index":
        base = self.builder.apply("mul", self.base, factor) if self.base and factor else None
        low, high = sorted((self.low * factor, self.high * factor))
        return Index(self.builder, self.offset * factor, base, low, high, self.multiple * abs(factor))

    def __divmod__(self, divisor: int) -> tuple["Index", "Index"]:
        """The index must not be negative."""
        builder = self.builder
        offset_quotient, offset_remainder = divmod(self.offset, divisor)
        rest = replace(self, offset=offset_remainder)
        if self.base is None or (self.low >= 0 and self.high + offset_remainder < divisor):
            return Index(builder, offset_quotient), rest
        if self.low < 0:
            return divmod(Index.of(builder, self.value, high=self.high + self.offset), divisor)
        highest = (self.high + offset_remainder) // divisor
        if self.multiple % divisor == 0:
            quotient, _ = self._divide(self.base, divisor)
            exact = Index.of(builder, quotient, highest, self.multiple // divisor)
            return exact + offset_quotient, Index(builder, offset_remainder)
        quotient, remainder = self._divide(rest.value, divisor)
        common = math.gcd(self.multiple, offset_remainder, divisor)
        return (
            Index.of(builder, quotient, highest) + offset_quotient,
            Index.of(builder, remainder, high=divisor - common, multiple=common),
        )

    def _divide(self, value: Value, divisor: int) -> tuple[Value, Value]:
        """By a shift and a mask if it can, and otherwise in 32 bits."""
        apply = self.builder.apply
        if divisor.bit_count() == 1:
            return apply("shr", value, divisor.bit_length() - 1), apply("and", value, divisor - 1)
        narrow = apply("cast", value, dtype=U32)
        quotient = apply("cast", apply("floordiv", narrow, divisor), dtype=I64)
        return quotient, apply("cast", apply("mod", narrow, divisor), dtype=I64)

    def below(self, size: int) -> Value:
        """Whether the index is less than `size`. That is a constant if its range decides it."""
        if self.high + self.offset < size:
            return constant(True, BOOL)
        if self.low + self.offset >= size:
            return constant(False, BOOL)
        assert self.base
        return self.builder.apply("lt", self.base, size - self.offset)

    def clamped(self, size: int) -> "Index":
        """The nearest index that is in range."""
        if self.low + self.offset >= 0 and self.high + self.offset < size:
            return self
        return Index.nearest(self.builder, self.value, size)


#: An index for each axis of a tile.
Indices = tuple[Index, ...]


def each_below(indices: Indices, shape: tuple[int, ...]) -> list[Value]:
    return [index.below(size) for index, size in zip(indices, shape, strict=True)]


def clamp(indices: Indices, shape: tuple[int, ...]) -> Indices:
    return tuple(index.clamped(size) for index, size in zip(indices, shape, strict=True))


def insert_axis(indices: Indices, axis: int, index: Index) -> Indices:
    return *indices[:axis], index, *indices[axis:]


def replace_axis(indices: Indices, axis: int, index: Index) -> Indices:
    return *indices[:axis], index, *indices[axis + 1 :]
