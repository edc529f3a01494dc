"""What a unit kernel is on any GPU: one thread for each unit. Memory holds plain integers, whatever they stand for."""

from abc import ABC, abstractmethod
from enum import StrEnum
from functools import partial
from typing import NamedTuple

from rudac.ir.accessors import Access, Launch, Loop
from rudac.ir.core import Op
from rudac.ir.dtypes import BOOL, U32, U64, UNSIGNED, DType
from rudac.ir.ops import ARRAYS
from rudac.lower.dispatch import GRID_ROW, Interface
from rudac.lower.kernel import KernelEmitter
from rudac.lower.mlir.arithmetic import decode, encode
from rudac.lower.mlir.atomics import atomic
from rudac.lower.mlir.code import Code, Register, select
from rudac.lower.mlir.syntax import type_name
from rudac.targets.machine import Machine

#: A binding has to state a length. It is never used, since views have the real sizes.
_BINDING_LENGTH = 2**31 - 1


class Space(StrEnum):
    """An address space, by PTX's name for it."""

    GLOBAL = "global"
    SHARED = "shared"
    LOCAL = "local"


class Memref(NamedTuple):
    name: str
    type: str
    space: Space
    #: The unsigned integer type that holds each element.
    element: DType
    #: None for a tensor.
    size: int | None


class _Element(NamedTuple):
    """What an access reaches: a memref, a position in it, and whether that is inside the view."""

    memref: Memref
    position: Register
    in_bounds: Register


def _storage_type(dtype: DType) -> DType:
    return UNSIGNED[8 * dtype.itemsize]


class GpuKernel(KernelEmitter, ABC):
    """A driver's subclass supplies atomics and barriers."""

    #: The attributes that keep the driver's compiler from unrolling a loop, if it has any.
    no_unroll_attributes = ""

    def __init__(self, code: Code, launch: Launch, interface: Interface, machine: Machine) -> None:
        super().__init__(code)
        self.launch = launch
        self.interface = interface
        self.machine = machine
        self.memrefs = {buffer: self._binding(number, buffer.dtype) for number, buffer in enumerate(interface.buffers)}
        if interface.has_control:
            self._control = self._binding(len(interface.buffers), U32)
        read_constant = partial(interface.constant, code)
        self.scalars.update(interface.unpack(read_constant, lambda position: self._load(self._control, position)))
        for op in launch.body.walk():
            if op.name in ARRAYS:
                self.memrefs[op.result] = self._allocate(op)

    def emit(self) -> Code:
        x, y = (self.code.from_index(f"hal.interface.workgroup.id[{axis}] : index") for axis in (0, 1))
        self._cube = y * GRID_ROW + x
        if self.interface.can_fault:
            self.watch_for_faults(self._fault_atomic, self.scalars.get(self.interface.first_site))
        # The grid's last row may have more cubes than the launch asks for.
        with self.code.when(self._cube < self.scalars[self.interface.cubes]):
            self.visit_block(self.launch.body)
            if self.interface.can_fault:
                self.report_fault()
        return self.code

    def _fault_atomic(self, position: int, kind: str, *operands: Register) -> Register:
        return self.native_atomic(self._control, self.code.integer(position), kind, *operands)

    @abstractmethod
    def native_atomic(self, memref: Memref, position: Register, kind: str, *operands: Register) -> Register:
        """An atomic on integers. Returns what the element held."""

    @abstractmethod
    def emit_sync_cube(self, op: Op) -> None: ...

    @abstractmethod
    def emit_sync_plane(self, op: Op) -> None: ...

    def emit_prefetch_element(self, op: Op) -> None:
        """A GPU runs other planes while one waits for memory."""

    # Positions and loops

    def emit_cube_pos(self, op: Op) -> None:
        self.scalars[op.result] = self._cube

    def emit_unit_pos(self, op: Op) -> None:
        self.scalars[op.result] = self.code.from_index("gpu.thread_id x")

    def emit_for(self, op: Op) -> None:
        """A `no_unroll` loop has small bounds and no early exit. Unrolling it would only take registers."""
        if not op.attrs.get("no_unroll"):
            super().emit_for(op)
            return
        loop = Loop(op)
        start, stop, _ = map(self.scalar, loop.bounds)
        state = [self.scalar(init) for init in loop.inits]
        with self.code.for_loop(start, stop, loop.step.const, state, self.no_unroll_attributes) as index:
            _, *updates = self.visit_iteration(op, [index, *state])
            state[:] = updates
        self.bind(op.results, state)

    # Memory

    def _binding(self, number: int, dtype: DType) -> Memref:
        element = _storage_type(dtype)
        type = f"memref<?x{type_name(element)}, #hal.descriptor_type<storage_buffer>>"
        name = self.code.handle(f"{self.interface.binding(number)} : {type}{{{self.code.to_index(_BINDING_LENGTH)}}}")
        return Memref(name, type, Space.GLOBAL, element, None)

    def _allocate(self, array: Op) -> Memref:
        if array.name == "local":
            space, instruction, annotation = Space.LOCAL, "memref.alloca", self.local_space
        else:
            # A shared array made with `alloca` silently loses its stores on CUDA.
            space, instruction, annotation = Space.SHARED, "memref.alloc", ", #gpu.address_space<workgroup>"
        element, size = _storage_type(array.result.dtype), array.attrs["size"]
        type = f"memref<{size}x{type_name(element)}{annotation}>"
        return Memref(self.code.handle(f"{instruction}() : {type}"), type, space, element, size)

    def _load(self, memref: Memref, position: int | Register) -> Register:
        text = f"memref.load {memref.name}[{self.code.to_index(position)}] : {memref.type}"
        return self.code.value(text, memref.element)

    def _store(self, memref: Memref, position: Register, bits: Register) -> None:
        self.code.emit(f"memref.store {bits}, {memref.name}[{self.code.to_index(position)}] : {memref.type}")

    def emit_shared(self, op: Op) -> None:
        """It was allocated at the top of the function."""

    def emit_local(self, op: Op) -> None:
        """It starts as zeros: a compiler may take an index read from unset memory to be whatever passes its check."""
        memref = self.memrefs[op.result]
        with self.code.for_loop(0, op.attrs["size"]) as position:
            self._store(memref, position, self.code.constant(0, memref.element))

    def _locate(self, op: Op) -> _Element:
        """Find an access's element, and note a fault if there is none."""
        access = Access(op)
        view = access.view
        indices = [self.scalar(index) for index in access.indices]
        if op.attrs.get("in_bounds"):
            in_bounds = self.code.constant(True, BOOL)
        else:
            in_bounds = self.scalar(view.valid)
            for index, size in zip(indices, view.sizes, strict=True):
                in_bounds &= index.in_range(self.scalar(size))
        if "site" in op.attrs:
            self.note_fault(op, ~in_bounds)
        position = self.scalar(view.offset)
        for index, stride in zip(indices, view.strides, strict=True):
            position += index * self.number(stride)
        return _Element(self.memrefs[view.buffer], position, in_bounds)

    def emit_read(self, op: Op) -> None:
        memref, position, in_bounds = self._locate(op)
        if op.attrs.get("in_bounds"):
            bits = self._load(memref, position)
        else:
            # A branch would make each load wait for the one before, so one that is out of range reads element 0.
            bits = select(in_bounds, self._load(memref, select(in_bounds, position, 0)), 0)
        self.scalars[op.result] = decode(bits, op.result.dtype)

    def emit_write(self, op: Op) -> None:
        memref, position, in_bounds = self._locate(op)
        value = Access(op).value
        with self.code.when(in_bounds):
            self._store(memref, position, encode(self.scalar(value), value.dtype, memref.element))

    def emit_read_line(self, op: Op) -> None:
        memref, position, _ = self._locate(op)
        words = self.load_line(memref, position, len(op.results))
        self.bind(op.results, [decode(bits, op.result.dtype) for bits in words])

    def emit_write_line(self, op: Op) -> None:
        memref, position, _ = self._locate(op)
        values = Access(op).operands
        self.store_line(memref, position, [encode(self.scalar(x), x.dtype, memref.element) for x in values])

    def load_line(self, memref: Memref, position: Register, length: int) -> list[Register]:
        """A driver may read the neighbouring elements with fewer instructions, here and in `store_line`."""
        return [self._load(memref, position + step) for step in range(length)]

    def store_line(self, memref: Memref, position: Register, elements: list[Register]) -> None:
        for step, bits in enumerate(elements):
            self._store(memref, position + step, bits)

    def emit_atomic(self, op: Op) -> None:
        memref, position, in_bounds = self._locate(op)
        operands = [self.scalar(operand) for operand in Access(op).operands]
        zero = self.code.constant(0, op.result.dtype)

        def update() -> list[Register]:
            return [self.any_atomic(memref, position, op.attrs["kind"], *operands)]

        self.bind(op.results, self.code.if_else(in_bounds, update, lambda: [zero]))

    def any_atomic(self, memref: Memref, position: Register, kind: str, *operands: Register) -> Register:
        """An atomic on any type. Those on floats are made from compare-and-swap."""
        return atomic(partial(self.native_atomic, memref, position), kind, *operands)

    # Planes

    def emit_shuffle(self, op: Op) -> None:
        code, plane_dim = self.code, self.launch.plane_dim
        value = self.scalar(op.args[0])
        lane = self.scalar(op.args[1]).resize(U32) & (plane_dim - 1)
        mode = "xor" if op.attrs.get("xor") else "idx"

        def shuffle_word(bits: Register) -> Register:
            """The instruction moves 32 bits at a time."""
            word, is_valid = code.fresh(U32), code.fresh(BOOL)
            operands = f"{bits.resize(U32)}, {lane}, {code.constant(plane_dim, U32)}"
            code.emit(f"gpu.shuffle {mode} {operands} : i32", [word, is_valid])
            return word

        dtype = value.dtype
        bits = value.bitcast(UNSIGNED[dtype.bits]) if dtype.is_float else value
        result = shuffle_word(bits)
        if dtype.bits == 64:
            result = result.resize(U64) | shuffle_word(bits >> 32).resize(U64) << 32
        self.scalars[op.result] = result.bitcast(dtype) if dtype.is_float else result.resize(dtype)
