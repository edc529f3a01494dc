"""Positions in tiles, and reading and writing vectors at them."""

from dataclasses import dataclass, replace

from rudac.ir.dtypes import BOOL, I64, U8, U16, DType, accumulator
from rudac.lower import budget
from rudac.lower.mlir.arithmetic import decode, encode
from rudac.lower.mlir.code import Code, Register
from rudac.lower.mlir.pointers import as_pointer
from rudac.lower.mlir.syntax import POINTER, commas, type_name

#: An integer that is known now, or one that is computed as the kernel runs.
Number = int | Register

#: Up to this distance between lanes, loading everything between them and shuffling beats a gather.
_MAX_SHUFFLED_DISTANCE = 4


@dataclass(frozen=True)
class Ramp:
    """The indices start, start + step, ... across the lanes. If `aligned`, they are one whole vector of a row."""

    start: Number
    step: int = 1
    aligned: bool = True

    def __add__(self, offset: Number) -> "Ramp":
        return self if offset == 0 else Ramp(self.start + offset, self.step, aligned=False)

    def __mul__(self, factor: int) -> "Ramp":
        return self if factor == 1 else Ramp(self.start * factor, self.step * factor, aligned=False)


#: An index along one axis. A register is one index for all lanes, or a vector with one for each.
Index = int | Register | Ramp


def start_of(index: Index) -> Number:
    """The first index of a ramp. Any other index is returned as it is."""
    return index.start if isinstance(index, Ramp) else index


def _varies_by_lane(index: Index) -> bool:
    return isinstance(index, Ramp) or (isinstance(index, Register) and index.lanes > 0)


@dataclass(frozen=True)
class Point:
    """A position in a tile for each of `width` lanes. Only the first `count` lanes are inside the tile."""

    indices: tuple[Index, ...]
    count: int
    width: int

    @classmethod
    def scalar(cls, *indices: Index) -> "Point":
        return cls(indices, count=1, width=1)

    @property
    def is_row_vector(self) -> bool:
        """Whether the lanes are an aligned vector along the last axis."""
        *outer, last = self.indices
        return isinstance(last, Ramp) and last.aligned and not any(map(_varies_by_lane, outer))

    def with_indices(self, *indices: Index) -> "Point":
        return Point(indices, self.count, self.width)

    def insert_axis(self, axis: int, index: Index) -> "Point":
        return self.with_indices(*self.indices[:axis], index, *self.indices[axis:])

    def replace_axis(self, axis: int, index: Index) -> "Point":
        return self.with_indices(*self.indices[:axis], index, *self.indices[axis + 1 :])

    def drop_axis(self, axis: int) -> "Point":
        return self.with_indices(*self.indices[:axis], *self.indices[axis + 1 :])

    def register(self, code: Code, index: Index) -> Register:
        """An index as an MLIR value. A ramp becomes a vector of this point's width."""
        if isinstance(index, Ramp):
            return code.constant([lane * index.step for lane in range(self.width)], I64) + index.start
        return code.integer(index)

    def mask(self, code: Code) -> Register:
        """The lanes that are inside the tile."""
        return code.constant([lane < self.count for lane in range(self.width)], BOOL)


def _storage_type(dtype: DType) -> DType:
    """Memory holds a boolean as a byte, and a 16-bit float as its bits."""
    if dtype is BOOL:
        return U8
    return dtype if dtype is accumulator(dtype) else U16


def advance(pointer: Register, offset: Number, dtype: DType) -> Register:
    """Move a pointer on by so many elements. A vector of offsets gives a vector of pointers."""
    step = pointer.code.integer(offset)
    types = f"(!llvm.ptr, {step.type}) -> {type_name(POINTER, step.lanes)}, {type_name(_storage_type(dtype))}"
    return pointer.code.value(f"llvm.getelementptr {pointer}[{step}] : {types}", POINTER, step.lanes)


def prefetch(pointer: Register, level: int) -> None:
    """Read a line into the first or the second cache. An address that holds nothing is no fault."""
    hints = f"rw = 0 : i32, hint = {4 - level} : i32, cache = 1 : i32"
    pointer.code.emit(f'"llvm.intr.prefetch"({pointer}) <{{{hints}}}> : (!llvm.ptr) -> ()')


@dataclass(frozen=True)
class StridedPointer:
    """Elements at strides from a pointer. If it is `padded`, its rows have room for whole vectors."""

    pointer: Register
    dtype: DType
    strides: tuple[Number, ...]
    padded: bool = False

    def starting_at(self, *indices: Number) -> "StridedPointer":
        return replace(self, pointer=self._address(Point.scalar(*indices)), padded=False)

    def read(self, point: Point, mask: Register | None = None, fill: Register | None = None) -> Register:
        """A scalar if every lane has the same position. Lanes outside `mask` get `fill`, and touch no memory."""
        distance = self._lane_distance(point)
        if mask is None and 1 < distance <= _MAX_SHUFFLED_DISTANCE:
            return decode(self._load_and_shuffle(point, distance), self.dtype)
        pointer = self._address(point)
        if mask is not None or pointer.lanes:
            raw = self._masked_load(pointer, point, mask, fill)
        elif self.is_contiguous(point):
            raw = self._load("load", [pointer], self._access_length(point))
            raw = raw.shuffle([min(lane, raw.lanes) for lane in range(point.width)])
        else:
            raw = self._load("load", [pointer], lanes=0)
        return decode(raw, self.dtype)

    def write(self, point: Point, value: Register, mask: Register | None = None) -> None:
        pointer = self._address(point)
        is_contiguous = self.is_contiguous(point)
        raw = self._encode(value.broadcast(point.width) if is_contiguous or pointer.lanes else value)
        if mask is not None or pointer.lanes:
            self._masked_store(raw, pointer, point, mask)
        elif is_contiguous:
            self._store("store", [raw.shuffle(range(self._access_length(point))), pointer])
        else:
            self._store("store", [raw, pointer])

    # Addresses

    def _lone_ramp(self, point: Point) -> tuple[int, int] | None:
        """The step and the stride, if the lanes differ only by one ramp, along an axis whose stride is constant."""
        axes = zip(point.indices, self.strides, strict=True)
        match [(index, stride) for index, stride in axes if _varies_by_lane(index)]:
            case [(Ramp(step=step), int(stride))]:
                return step, stride
        return None

    def is_contiguous(self, point: Point) -> bool:
        return self._lone_ramp(point) == (1, 1)

    def _lane_distance(self, point: Point) -> int:
        """How many elements apart neighbouring lanes are. 0 unless that is a constant."""
        step, stride = self._lone_ramp(point) or (0, 0)
        return step * stride

    def _address(self, point: Point) -> Register:
        """One pointer if the lanes are contiguous or equal, and otherwise a vector of pointers."""
        is_contiguous = self.is_contiguous(point)
        offset: Number = 0
        for index, stride in zip(point.indices, self.strides, strict=True):
            if isinstance(index, Ramp):
                index = index.start if is_contiguous else point.register(self.pointer.code, index)
            if index != 0:
                offset += index * stride
        return advance(self.pointer, offset, self.dtype)

    def _access_length(self, point: Point) -> int:
        """How many contiguous elements an access takes. A whole vector is fastest, where there is room for one."""
        is_aligned = all(index.aligned for index in point.indices if isinstance(index, Ramp))
        return point.width if self.padded and is_aligned else point.count

    # Instructions

    def _encode(self, value: Register) -> Register:
        return encode(value, self.dtype, _storage_type(self.dtype))

    def _load_and_shuffle(self, point: Point, distance: int) -> Register:
        first = point.with_indices(*map(start_of, point.indices))
        span = self._load("load", [self._address(first)], lanes=(point.count - 1) * distance + 1)
        return span.shuffle([min(lane * distance, span.lanes) for lane in range(point.width)])

    def _enabled(self, point: Point, mask: Register | None) -> Register:
        inside = point.mask(self.pointer.code)
        return inside if mask is None else mask & inside

    def _masked_load(self, pointer: Register, point: Point, mask: Register | None, fill: Register | None) -> Register:
        code = self.pointer.code
        if fill is None:
            fill = code.constant(0, accumulator(self.dtype))
        passthrough = self._encode(fill.broadcast(point.width))
        operands = [pointer, self._enabled(point, mask), passthrough]
        is_contiguous = self.is_contiguous(point)
        code.charge(budget.MASKED_ACCESS if is_contiguous else budget.BY_LANE)
        return self._load("intr.masked.load" if is_contiguous else "intr.masked.gather", operands, point.width)

    def _masked_store(self, raw: Register, pointer: Register, point: Point, mask: Register | None) -> None:
        operands = [raw, pointer, self._enabled(point, mask)]
        is_contiguous = self.is_contiguous(point)
        self.pointer.code.charge(budget.MASKED_ACCESS if is_contiguous else budget.BY_LANE)
        self._store("intr.masked.store" if is_contiguous else "intr.masked.scatter", operands)

    def _load(self, name: str, operands: list[Register], lanes: int) -> Register:
        stored = _storage_type(self.dtype)
        return self.pointer.code.value(self._instruction(name, operands, type_name(stored, lanes)), stored, lanes)

    def _store(self, name: str, operands: list[Register]) -> None:
        self.pointer.code.emit(self._instruction(name, operands, "()"))

    def _instruction(self, name: str, operands: list[Register], result_type: str) -> str:
        types = commas([operand.type for operand in operands])
        alignment = _storage_type(self.dtype).itemsize
        return f'"llvm.{name}"({commas(operands)}) <{{alignment = {alignment}}}> : ({types}) -> {result_type}'


@dataclass(frozen=True)
class RowPointers(StridedPointer):
    """A matrix whose rows may lie anywhere. `pointer` leads to the address of each, and `strides` are (0, 1)."""

    def _address(self, point: Point) -> Register:
        row, column = point.indices
        start = as_pointer(StridedPointer(self.pointer, I64, (1,)).read(point.with_indices(row)))
        if not start.lanes:
            return StridedPointer(start, self.dtype, (1,))._address(point.with_indices(column))
        offsets = point.register(start.code, column).broadcast(point.width) * self.dtype.itemsize
        return as_pointer(start.convert("llvm.ptrtoint", I64) + offsets)
