"""Atomics on the CPU, where a locked instruction is slow, and far slower if another core wants the same line.

A cube runs on one thread, so its shared arrays need no lock. A tensor that the kernel only ever adds to, say, without
looking at what it held, is *privatised*: each worker combines into a table of its own, and applies that when it ends.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from rudac.ir.accessors import Access, Launch, view_of
from rudac.ir.arithmetic import COMBINERS, neutral
from rudac.ir.core import Op, Value
from rudac.ir.dtypes import U8, UNSIGNED, DType
from rudac.lower.cpu.code import every_lane
from rudac.lower.cpu.denormals import denormal_mode
from rudac.lower.cpu.memory import Index, Number, Point, Ramp, StridedPointer, advance
from rudac.lower.mlir.arithmetic import RULES
from rudac.lower.mlir.atomics import atomic, through_pointer
from rudac.lower.mlir.code import Code, Register, likely, select
from rudac.lower.mlir.pointers import load_word, stack_words, store_word
from rudac.lower.mlir.syntax import type_name
from rudac.targets.cpus import Cpu

#: A worker's tables share so much memory. Each stands for the start of its buffer, and the rest is updated directly.
_TABLE_BYTES = 256 << 10
#: A table is set up so many elements at a time, as far as updates reach. So a small tensor costs little.
_GROWTH = 64


def _update_locked(memory: StridedPointer, position: Number, kind: str, *operands: Register) -> Register:
    pointer = advance(memory.pointer, position, memory.dtype)
    bits = UNSIGNED[memory.dtype.bits]

    def peek() -> Register:
        order = f"atomic monotonic <alignment = {bits.itemsize}>"
        return pointer.code.value(f"llvm.load {pointer} {order} : !llvm.ptr -> {type_name(bits)}", bits)

    return atomic(partial(through_pointer, pointer), kind, *operands, peek=peek)


def _update_plainly(memory: StridedPointer, position: Number, kind: str, *operands: Register) -> Register:
    point, value = Point.scalar(position), operands[-1]
    old = memory.read(point)
    if kind == "cas":
        bits = UNSIGNED[old.dtype.bits]
        value = select(old.bitcast(bits).equals(operands[0].bitcast(bits)), value, old)
    memory.write(point, RULES[kind](old, value) if kind in COMBINERS else value)
    return old


def _combine_plainly(memory: StridedPointer, position: Index, kind: str, values: Register) -> None:
    """All the positions must exist."""
    if isinstance(position, Ramp):
        point = Point((position,), values.lanes, values.lanes)
        memory.write(point, RULES[kind](memory.read(point), values))
    elif isinstance(position, Register) and position.lanes:
        for lane in range(position.lanes):
            _update_plainly(memory, position.lane(lane), kind, values.lane(lane))
    else:
        _update_plainly(memory, position, kind, values.reduce(RULES[kind]))


class _Table(NamedTuple):
    """A worker's part of the updates to a tensor."""

    kind: str
    tensor: StridedPointer
    memory: StridedPointer
    capacity: int
    #: The address of the number of elements that have been set up.
    length: Register

    @property
    def _neutral(self) -> Register:
        dtype = self.memory.dtype
        return self.length.code.constant(neutral(self.kind, dtype), dtype)

    def covers(self, position: Index, width: int) -> Register:
        length = load_word(self.length)
        if isinstance(position, Ramp):
            start = length.code.integer(position.start)
            return start.in_range(length) & (start + (width - 1)).in_range(length)
        return every_lane(length.code.integer(position).in_range(length))

    def update(self, position: Register, value: Register) -> None:
        code = position.code

        def privately() -> None:
            length = load_word(self.length)
            with code.when(position >= length):
                longer = (position + _GROWTH) & -_GROWTH
                with code.for_loop(length, longer) as index:
                    self.memory.write(Point.scalar(index), self._neutral)
                store_word(self.length, longer)
            _update_plainly(self.memory, position, self.kind, value)

        def directly() -> None:
            _update_locked(self.tensor, position, self.kind, value)

        code.if_else(position.in_range(self.capacity), privately, directly)

    def flush(self) -> None:
        """An element that is still neutral may lie outside the tensor."""
        code, bits = self.length.code, UNSIGNED[self.memory.dtype.bits]
        with code.for_loop(0, load_word(self.length)) as index:
            total = self.memory.read(Point.scalar(index))
            with code.when(total.bitcast(bits).differs(self._neutral.bitcast(bits))):
                _update_locked(self.tensor, index, self.kind, total)


class Atomics:
    """Those of one kernel. They need `scratch_bytes` of the worker's memory."""

    def __init__(self, code: Code, launch: Launch) -> None:
        self._code = code
        ops = list(launch.body.walk())
        used = {arg for op in ops for arg in op.args}
        #: The updates that commute with others of their kind, and whose results nothing reads.
        self._blind = {
            op
            for op in ops
            if op.name in ("atomic", "scatter") and op.attrs.get("kind") in COMBINERS and used.isdisjoint(op.results)
        }
        kinds: defaultdict[Value, set[str | None]] = defaultdict(set)
        for op in ops:
            for buffer in (view_of(arg).buffer for arg in op.args if arg.type.is_view):
                kinds[buffer].add(op.attrs["kind"] if op in self._blind else None)
        self._privatised = {
            buffer: kind
            for buffer, (kind, *others) in kinds.items()
            if kind and not others and not buffer.defined_by("shared")
        }
        self._tables: dict[Value, _Table] = {}
        self.scratch_bytes = _TABLE_BYTES if self._privatised else 0

    def start(self, pointers: dict[Value, Register], scratch: Register, offset: int) -> None:
        """Before a worker's first cube. The tables go at that offset in its scratch memory."""
        for buffer, kind in self._privatised.items():
            dtype = buffer.dtype
            capacity = _TABLE_BYTES // len(self._privatised) // dtype.itemsize // _GROWTH * _GROWTH
            tensor, memory = (_elements(pointer, dtype) for pointer in (pointers[buffer], advance(scratch, offset, U8)))
            self._tables[buffer] = table = _Table(kind, tensor, memory, capacity, stack_words(self._code, 1))
            store_word(table.length, self._code.integer(0))
            offset += capacity * dtype.itemsize

    def finish(self, cpu: Cpu) -> None:
        """After its last cube."""
        for table in self._tables.values():
            with denormal_mode(self._code, cpu):
                table.flush()

    def update(
        self, op: Op, pointer: Register, position: Index, operands: Sequence[Register], enabled: Register
    ) -> Register:
        """Update the buffer at `pointer`, for each lane that the vector `enabled` picks. Returns what each found."""
        code, kind, buffer, width = self._code, op.attrs["kind"], Access(op).buffer, enabled.lanes
        memory, table = _elements(pointer, buffer.dtype), self._tables.get(buffer)
        is_shared = buffer.defined_by("shared") is not None
        nothing = code.constant(0, buffer.dtype, width)

        def update_one(place: Register, *values: Register) -> Register:
            if table is None:
                return (_update_plainly if is_shared else _update_locked)(memory, place, kind, *values)
            table.update(place, *values)
            return code.constant(0, buffer.dtype)

        def in_turn() -> list[Register]:
            places = Point((), width, width).register(code, position).broadcast(width)
            vectors = [operand.broadcast(width) for operand in operands]
            found = [nothing]
            with code.for_loop(0, width, state=found) as lane:

                def update_lane() -> list[Register]:
                    old = update_one(places.lane(lane), *(vector.lane(lane) for vector in vectors))
                    return [found[0].with_lane(lane, old)]

                found[:] = code.if_else(enabled.lane(lane), update_lane, lambda: found)
            return found

        def together() -> list[Register]:
            _combine_plainly(table.memory if table else memory, position, kind, operands[0].broadcast(width))
            return [nothing]

        if table is None and not (is_shared and op in self._blind):
            return in_turn()[0]
        is_usual = every_lane(enabled) & table.covers(position, width) if table else every_lane(enabled)
        return code.if_else(likely(is_usual), together, in_turn)[0]


def _elements(pointer: Register, dtype: DType) -> StridedPointer:
    return StridedPointer(pointer, dtype, (1,))
