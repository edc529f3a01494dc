"""Positions in tiles, and reading and writing vectors at them."""

import math
from dataclasses import dataclass, replace
from typing import Any

from rudac.ir.dtypes import BOOL, I64, U8, U16, DType, accumulator
from rudac.lower import budget
from rudac.lower.mlir.arithmetic import decode, encode
from rudac.lower.mlir.text import POINTER, Code, Register, names, type_name


@dataclass(frozen=True)
class Ramp:
    """The indices start, start + step, ... across the lanes. If `aligned`, they are one whole vector of a row."""

    start: int | Register
    step: int = 1
    aligned: bool = True

    def __add__(self, offset: int | Register) -> "Ramp":
        return self if offset == 0 else Ramp(self.start + offset, self.step, False)

    def __mul__(self, factor: int) -> "Ramp":
        return self if factor == 1 else Ramp(self.start * factor, self.step * factor, False)


#: A register here is one index for all lanes, or a vector with one for each.
Index = int | Register | Ramp


@dataclass(frozen=True)
class Point:
    """A position for each of `width` lanes. Only the first `count` are inside the tile."""

    indices: tuple[Index, ...]
    count: int
    width: int

    @property
    def is_in_row(self) -> bool:
        """Whether the lanes are an aligned vector along the last axis."""
        *outer, last = self.indices
        return isinstance(last, Ramp) and last.aligned and not any(map(_varies, outer))

    def at(self, *indices: Index) -> "Point":
        return Point(indices, self.count, self.width)

    def with_axis(self, axis: int, index: Index) -> "Point":
        return self.at(*self.indices[:axis], index, *self.indices[axis:])

    def moved(self, axis: int, index: Index) -> "Point":
        return self.at(*self.indices[:axis], index, *self.indices[axis + 1 :])

    def without_axis(self, axis: int) -> "Point":
        return self.at(*self.indices[:axis], *self.indices[axis + 1 :])

    def register(self, code: Code, index: Index) -> Register:
        if isinstance(index, Ramp):
            return code.constant([lane * index.step for lane in range(self.width)], I64) + index.start
        return code.integer(index)

    def mask(self, code: Code) -> Register:
        return code.constant([lane < self.count for lane in range(self.width)], BOOL)


def _varies(index: Index) -> bool:
    return isinstance(index, Ramp) or (isinstance(index, Register) and index.lanes > 0)


def _stored_as(dtype: DType) -> DType:
    return U8 if dtype is BOOL else dtype if dtype is accumulator(dtype) else U16


def advance(pointer: Register, offset: int | Register, dtype: DType) -> Register:
    """A vector of offsets gives a vector of pointers."""
    step = pointer.code.integer(offset)
    types = f"(!llvm.ptr, {step.type}) -> {type_name(POINTER, step.lanes)}, {type_name(_stored_as(dtype))}"
    return pointer.code.value(f"llvm.getelementptr {pointer}[{step}] : {types}", POINTER, step.lanes)


@dataclass(frozen=True)
class Window:
    """Elements at strides from a pointer. If it is `padded`, its rows have room for whole vectors."""

    pointer: Register
    dtype: DType
    strides: tuple[int | Register, ...]
    padded: bool = False

    def moved(self, indices: tuple[Index, ...]) -> "Window":
        return replace(self, pointer=self._address(Point(indices, 1, 1))[0], padded=False)

    def _address(self, point: Point) -> tuple[Register, bool]:
        """The pointer or pointers of a point, and whether its lanes are adjacent elements."""
        terms: list[tuple[Any, Any]] = list(zip(point.indices, self.strides, strict=True))
        adjacent = self._ramp(point) == (1, 1)
        offset: int | Register = 0
        for index, stride in terms:
            if isinstance(index, Ramp):
                index = index.start if adjacent else point.register(self.pointer.code, index)
            offset += 0 if index == 0 else index * stride
        return advance(self.pointer, offset, self.dtype), adjacent

    def _ramp(self, point: Point) -> tuple[int, int]:
        """The step and the stride, if the lanes differ only by a ramp along a constant stride. Otherwise zeros."""
        match [(index, stride) for index, stride in zip(point.indices, self.strides, strict=True) if _varies(index)]:
            case [(Ramp() as ramp, int() as stride)]:
                return ramp.step, stride
        return 0, 0

    def _encode(self, value: Register) -> Register:
        return encode(value, self.dtype, _stored_as(self.dtype))

    def _reach(self, point: Point) -> int:
        """How many adjacent elements an access takes. A whole vector is fastest, where there is room for one."""
        aligned = all(index.aligned for index in point.indices if isinstance(index, Ramp))
        return point.width if self.padded and aligned else point.count

    def _access(self, name: str, operands: list[Register], lanes: int | None = None) -> Any:
        """With `lanes`, the instruction reads so many elements."""
        code, stored = self.pointer.code, _stored_as(self.dtype)
        if "masked" in name:
            code.grow(budget.BY_LANE if name.endswith(("gather", "scatter")) else budget.MASKED_ACCESS)
        result = "()" if lanes is None else type_name(stored, lanes)
        types = f"({names([operand.type for operand in operands])}) -> {result}"
        text = f'"llvm.{name}"({names(operands)}) <{{alignment = {stored.itemsize}}}> : {types}'
        return code.emit(text) if lanes is None else code.value(text, stored, lanes)

    def read(self, point: Point, mask: Register | None = None, fill: Register | None = None) -> Register:
        """A scalar if every lane has the same position. Lanes outside `mask` get `fill`, and touch no memory."""
        if not mask and 1 < (step := math.prod(self._ramp(point))) <= 4:
            # Reading all that lies between such near elements beats a gather.
            first = point.at(*(index.start if isinstance(index, Ramp) else index for index in point.indices))
            span = self._access("load", [self._address(first)[0]], (point.count - 1) * step + 1)
            return decode(span.shuffle([min(lane * step, span.lanes) for lane in range(point.width)]), self.dtype)
        code, (pointer, adjacent) = self.pointer.code, self._address(point)
        if mask or pointer.lanes:
            rest = self._encode((fill or code.constant(0, accumulator(self.dtype))).spread(point.width))
            operands = [pointer, mask & point.mask(code) if mask else point.mask(code), rest]
            raw = self._access("intr.masked.load" if adjacent else "intr.masked.gather", operands, point.width)
        elif adjacent:
            raw = self._access("load", [pointer], self._reach(point))
            raw = raw.shuffle([min(lane, raw.lanes) for lane in range(point.width)])
        else:
            raw = self._access("load", [pointer], 0)
        return decode(raw, self.dtype)

    def write(self, point: Point, value: Register, mask: Register | None = None) -> None:
        code, (pointer, adjacent) = self.pointer.code, self._address(point)
        raw = self._encode(value.spread(point.width if adjacent or pointer.lanes else 0))
        if mask or pointer.lanes:
            operands = [raw, pointer, mask & point.mask(code) if mask else point.mask(code)]
            self._access("intr.masked.store" if adjacent else "intr.masked.scatter", operands)
        else:
            self._access("store", [raw.shuffle(range(self._reach(point))) if adjacent else raw, pointer])
