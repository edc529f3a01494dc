"""What a unit kernel is on any GPU: one thread for each unit. Memory holds plain integers, whatever they stand for."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

from rudac.ir.core import Op
from rudac.ir.dtypes import BOOL, U32, U64, UNSIGNED, DType
from rudac.ir.ops import view_of, written_buffers
from rudac.lower.dispatch import Interface
from rudac.lower.kernel import KernelEmitter
from rudac.lower.mlir.arithmetic import decode, encode
from rudac.lower.mlir.atomics import atomic
from rudac.lower.mlir.text import ROLLED, Code, Register, names, select, type_name
from rudac.targets.machine import Machine

#: Cubes are laid out in rows of this many, which is the least that Vulkan allows along an axis.
GRID_ROW = 65535


class Memref(NamedTuple):
    """`space` is "global", "shared" or "local"."""

    name: str
    type: str
    space: str
    bits: DType
    size: int | None


def _bits_of(dtype: DType) -> DType:
    return UNSIGNED[8 * dtype.itemsize]


class GpuKernel(KernelEmitter, ABC):
    keep_rolled = ""

    def __init__(self, code: Code, launch: Op, interface: Interface, machine: Machine) -> None:
        super().__init__(code)
        self.launch, self.interface, self.machine = launch, interface, machine
        self.plane_dim = launch.attrs["plane_dim"]
        self.memrefs = {buffer: self._binding(at, buffer.dtype) for at, buffer in enumerate(interface.buffers)}
        self._control = self._binding(len(interface.buffers), U32) if interface.has_control else None
        self.scalars.update(interface.unpack(code, partial(self._load, self._control)))
        for op in launch.regions[0].walk():
            if op.name in ("local", "shared"):
                self.memrefs[op.result] = self._array(op)

    def _binding(self, number: int, dtype: DType) -> Memref:
        type = f"memref<?x{type_name(_bits_of(dtype))}, #hal.descriptor_type<storage_buffer>>"
        name = self.code.handle(f"{self.interface.binding(number)} : {type}{{{self.code.to_index(2**31 - 1)}}}")
        return Memref(name, type, "global", _bits_of(dtype), None)

    def _array(self, op: Op) -> Memref:
        # A shared array made with `alloca` silently loses its stores on CUDA.
        maker = "alloca" if op.name == "local" else "alloc"
        space = self.local_space if op.name == "local" else ", #gpu.address_space<workgroup>"
        bits, size = _bits_of(op.result.dtype), op.attrs["size"]
        type = f"memref<{size}x{type_name(bits)}{space}>"
        return Memref(self.code.handle(f"memref.{maker}() : {type}"), type, op.name, bits, size)

    def _load(self, memref: Memref | None, place: int | Register) -> Register:
        assert memref
        return self.code.value(f"memref.load {memref.name}[{self.code.to_index(place)}] : {memref.type}", memref.bits)

    def _store(self, memref: Memref, place: Register, bits: Register) -> None:
        self.code.emit(f"memref.store {bits}, {memref.name}[{self.code.to_index(place)}] : {memref.type}")

    def emit(self) -> Code:
        x, y = (self.code.from_index(f"hal.interface.workgroup.id[{axis}] : index") for axis in (0, 1))
        self.cube = y * GRID_ROW + x
        if self.interface.can_fault:
            self.watch_for_faults()
        with self.code.when(self.cube < self.scalars[self.interface.cubes]):
            self.block(self.launch.regions[0])
            if self.interface.can_fault:
                assert self._control
                self.report_fault(partial(self.primitive, self._control, self.code.integer(0), "min"))
        return self.code

    def emit_for(self, op: Op) -> None:
        """A `rolled` loop has small bounds and no early exit. Unrolling it would only take registers."""
        if not op.attrs.get("rolled"):
            return super().emit_for(op)
        start, stop, _, *state = map(self.scalar, op.args)
        with self.code.loop(start, stop, op.args[2].const, state, self.keep_rolled) as index:
            state[:] = self.trip(op, [index, *state])[1:]
        self.receive(op.results, state)

    def emit_cube_pos(self, op: Op) -> None:
        self.scalars[op.result] = self.cube

    def emit_unit_pos(self, op: Op) -> None:
        self.scalars[op.result] = self.code.from_index("gpu.thread_id x")

    def emit_shared(self, op: Op) -> None:
        """It has its place already."""

    def emit_local(self, op: Op) -> None:
        """It starts as zeros: a compiler may take an index read from unset memory to be whatever passes its check."""
        memref = self.memrefs[op.result]
        with self.code.loop(0, op.attrs["size"]) as place:
            self._store(memref, place, self.code.constant(0, memref.bits))

    def _element(self, op: Op) -> tuple[Memref, Register, Register]:
        """The memory, the place in it, and whether that is inside the view."""
        view = view_of(op.args[0])
        indices = [self.scalar(index) for index in op.args[1 : 1 + len(view.sizes)]]
        terms = (index * self.number(stride) for index, stride in zip(indices, view.strides, strict=True))
        tests = (index.indexes(self.scalar(size)) for index, size in zip(indices, view.sizes, strict=True))
        safe = op.attrs.get("safe")
        inside = self.code.constant(True, BOOL) if safe else reduce(Register.__and__, tests, self.scalar(view.valid))
        if "site" in op.attrs:
            self.note_fault(op, ~inside)
        return self.memrefs[view.buffer], sum(terms, self.scalar(view.offset)), inside

    def emit_read(self, op: Op) -> None:
        """A branch would make each load wait for the one before, so one that is out of range reads element 0."""
        memref, place, inside = self._element(op)
        is_safe = op.attrs.get("safe")
        bits = self._load(memref, place) if is_safe else select(inside, self._load(memref, select(inside, place, 0)), 0)
        self.scalars[op.result] = decode(bits, op.result.dtype)

    def emit_write(self, op: Op) -> None:
        memref, place, inside = self._element(op)
        with self.code.when(inside):
            self._store(memref, place, encode(self.scalar(op.args[-1]), op.args[-1].dtype, memref.bits))

    def emit_atomic(self, op: Op) -> None:
        memref, place, inside = self._element(op)
        operands = [self.scalar(arg) for arg in op.args[1 + len(op.args[0].shape) :]]
        zero = self.code.constant(0, op.result.dtype)
        arms = lambda: [self.update(memref, place, op.attrs["kind"], operands)], lambda: [zero]
        self.receive(op.results, self.code.branch(inside, *arms))

    def update(self, memref: Memref, place: Register, kind: str, operands: list[Register]) -> Register:
        return atomic(partial(self.primitive, memref, place), kind, *operands)

    def emit_shuffle(self, op: Op) -> None:
        """It moves 32 bits at a time."""
        code, value, lane = self.code, self.scalar(op.args[0]), self.scalar(op.args[1]).resize(U32) & self.plane_dim - 1
        bits = value.bitcast(UNSIGNED[value.dtype.bits]) if value.dtype.is_float else value
        mode = "xor" if op.attrs.get("xor") else "idx"

        def moved(word: Register) -> Register:
            results = [code.fresh(U32), code.fresh(BOOL)]
            code.emit(
                f"gpu.shuffle {mode} {word.resize(U32)}, {lane}, {code.constant(self.plane_dim, U32)} : i32", results
            )
            return results[0]

        result = moved(bits) if bits.dtype.bits < 64 else moved(bits).resize(U64) | moved(bits >> 32).resize(U64) << 32
        self.scalars[op.result] = result.bitcast(value.dtype) if value.dtype.is_float else result.resize(value.dtype)

    @abstractmethod
    def primitive(self, memref: Memref, place: Register, kind: str, *operands: Register) -> Register:
        """An atomic on integers."""

    @abstractmethod
    def emit_sync_cube(self, op: Op) -> None: ...

    @abstractmethod
    def emit_sync_plane(self, op: Op) -> None: ...


class LlvmKernel(GpuKernel):
    """A GPU whose code goes through LLVM. `constraints` has its inline assembly's letter for each type."""

    constraints: dict[str, str]
    keep_rolled = ROLLED

    def __init__(self, launch: Op, interface: Interface, machine: Machine) -> None:
        super().__init__(Code(launch.attrs.get("flush_denormals", False)), launch, interface, machine)
        if any(op.name in ("sync_cube", "sync_plane") for op in launch.regions[0].walk()):
            # MLIR would search the whole of a nest for each barrier, to see whether that is needed.
            self.code.nests_long_blocks = False
            # IREE marks buffers `noalias`, so LLVM may move an access across a barrier unless they escape.
            for buffer in filter(written_buffers(launch).__contains__, interface.buffers):
                self.assemble("", [self.address(self.memrefs[buffer])])

    def address(self, memref: Memref) -> Register:
        return self.code.from_index(f"memref.extract_aligned_pointer_as_index {memref.name} : {memref.type} -> index")

    def assemble(
        self, assembly: str, operands: list[Register], results: Sequence[Register] = (), is_pure: bool = False
    ) -> None:
        letters = [f"={self.constraints[x.type]}" for x in results] + [self.constraints[x.type] for x in operands]
        inputs, outputs = (names([register.type for register in group]) for group in (operands, results))
        constraints = ",".join(letters if is_pure else [*letters, "~{memory}"])
        text = f'llvm.inline_asm {"has_side_effects" * (not is_pure)} "{assembly}", "{constraints}" {names(operands)}'
        self.code.emit(f"{text} : ({inputs}) -> ({outputs})", results)

    def emit_sync_cube(self, op: Op) -> None:
        self.code.emit("gpu.barrier")
