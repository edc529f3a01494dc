"""One launch as a function that each worker calls once, and that runs cubes until none is left."""

from rudac.ir.core import Block, Op, Value
from rudac.ir.dtypes import BOOL, I64, U8, U32
from rudac.lower.cpu import axes, tensors
from rudac.lower.cpu.memory import Point, Window, advance
from rudac.lower.cpu.product import Product
from rudac.lower.cpu.sweeps import Upcoming
from rudac.lower.cpu.tiles import Tiles
from rudac.lower.dispatch import CONTROL_WORDS, Interface
from rudac.lower.mlir import POINTER, Code, Register, select
from rudac.lower.passes.nests import is_inline, product_in
from rudac.lower.passes.scratch import arrangement, plan_scratch
from rudac.lower.targets import CACHE_LINE, Target

#: A worker takes this fraction of its even share of the remaining cubes.
_SHARES = 16


class _Kernel(Tiles):
    def __init__(self, launch: Op, interface: Interface, target: Target) -> None:
        super().__init__(Code(), target)
        self.checked = bool(launch.attrs.get("checked", True))
        self.upcoming: list[Upcoming] = []
        self._take_arguments(interface)
        self._place_tiles(launch)

    def _address(self, memref: str, type: str) -> Register:
        """Memory is reached through plain pointers, because IREE takes a memref to be aligned to 64 bytes."""
        return self._integer(f"memref.extract_aligned_pointer_as_index {self.code.handle(memref)} : {type} -> index")

    def _integer(self, index: str) -> Register:
        return self.code.value(f"arith.index_castui {self.code.handle(index)} : index to i64", I64)

    def _take_arguments(self, interface: Interface) -> None:
        layout, type = f"layout({interface.layout})", "memref<1xi8>"
        spans = (f"hal.interface.binding.subspan {layout} binding({at}) : {type}" for at in range(interface.bindings))
        pointers = [self._address(span, type).convert("llvm.inttoptr", POINTER) for span in spans]
        self.scalars.update(zip(interface.buffers, pointers, strict=False))
        self.control = pointers[-1]

        def word(at: int) -> Register:
            if interface.spills:
                return Window(self.control, U32, (1,)).read(Point((CONTROL_WORDS + at,), 1, 1))
            return self.code.value(f"hal.interface.constant.load {layout} ordinal({at}) : i32", U32)

        self.scalars.update(interface.unpack(word))

    def _place_tiles(self, launch: Op) -> None:
        scratch = plan_scratch(launch, self.target)
        if not scratch.size:
            return
        # A worker's stack is only 128 KiB.
        type = f"memref<{scratch.size}xi8, #iree_codegen.workgroup_local>"
        address = self._address(f"memref.alloc() : {type}", type)
        base = ((address + (CACHE_LINE - 1)) & -CACHE_LINE).convert("llvm.inttoptr", POINTER)
        self.panel = base
        pointers = {offset: advance(base, offset, U8) for offset in sorted(set(scratch.offsets.values()))}
        for tile, offset in scratch.offsets.items():
            strides = tuple(arrangement(tile.type, self.width)[0])
            self.windows[tile] = Window(pointers[offset], tile.dtype, strides, padded=True)

    def run(self, body: Block, cubes: Register) -> None:
        """Workers take runs of cubes that shrink towards the end, so that they finish together.

        IREE would hand out eight at a time, which leaves cores idle when cubes are few and long.
        """
        code = self.code
        shares = self._integer("hal.interface.workgroup.count[0] : index") * _SHARES
        state = [code.constant(True, BOOL), cubes]
        with code.repeat(state):
            count = state[1] // shares + 1
            first = code.value(f"llvm.atomicrmw add {self.control}, {count} monotonic : !llvm.ptr, i64", I64)
            left = cubes - first - count
            with code.loop(first, select(left < 0, cubes, first + count)) as self.cube:
                self.block(body)
            state[:] = left > 0, left

    def op(self, op: Op) -> None:
        if not is_inline(op):
            super().op(op)
            self.needed = [self.number(limit) for limit in op.args] if op.name == "trim" else []

    def hand_over(self, values: list[Value], receivers: list[Value]) -> list[Register]:
        for value, receiver in zip(values, receivers, strict=True):
            if value.type.is_tile:
                self.copy(value, self.windows[receiver])
        return super().hand_over(values, receivers)

    def emit_cube_pos(self, op: Op) -> None:
        self.scalars[op.result] = self.cube

    def emit_read(self, op: Op) -> None:
        self.scalars[op.result] = tensors.read(self, op, self.checked)

    def emit_write(self, op: Op) -> None:
        tensors.write(self, op, self.checked)

    def emit_trim(self, op: Op) -> None:
        """The next op reads it."""

    def emit_prefetch(self, op: Op) -> None:
        """The next product does it, a line at a time between its multiplications."""
        self.upcoming.append(Upcoming(tensors.place(self, op), op.attrs["shape"]))

    def emit_keep(self, op: Op) -> None:
        if dot := product_in(op):
            Product(self, op, dot, self.panel).emit(self.upcoming)
            self.upcoming = []
        else:
            self.copy(op.args[0], self.windows[op.result], self.unrolling(op))

    def emit_extract(self, op: Op) -> None:
        self.scalars[op.result] = self.evaluate(op, Point((), 1, self.width), {})

    def emit_insert(self, op: Op) -> None:
        (whole, part, index), axis, window = op.args, op.attrs["axis"], self.windows[op.result]
        self.copy(whole, window)
        with self.code.when(self.scalar(index).indexes(whole.shape[axis])):
            for point in self.points(part):
                window.write(point.with_axis(axis, self.scalar(index)), self.at(part, point))

    def emit_concat(self, op: Op) -> None:
        axis, start = op.attrs["axis"], 0
        for part in op.args:
            for point in self.points(part):
                moved = point.moved(axis, point.indices[axis] + start)
                self.windows[op.result].write(moved, self.at(part, point))
            start += part.shape[axis]

    emit_load, emit_store, emit_gather = tensors.load, tensors.store, tensors.gather
    emit_reduce, emit_cumsum, emit_relayout = axes.reduction, axes.running_sum, axes.relayout


def emit_kernel(launch: Op, interface: Interface, target: Target) -> str:
    """The body of the function."""
    kernel = _Kernel(launch, interface, target)
    kernel.run(launch.regions[0], kernel.scalars[interface.cubes])
    return str(kernel.code)
