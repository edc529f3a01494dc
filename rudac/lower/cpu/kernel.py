"""One launch as a function that a worker calls for each cube."""

from rudac.ir.core import Op, Value
from rudac.ir.dtypes import I64, U8, U32
from rudac.lower.cpu import axes, tensors
from rudac.lower.cpu.memory import Point, Window, advance
from rudac.lower.cpu.product import keep_product
from rudac.lower.cpu.tiles import Tiles
from rudac.lower.dispatch import Interface
from rudac.lower.mlir import POINTER, Code, Register
from rudac.lower.passes.nests import is_inline, product_in
from rudac.lower.passes.scratch import arrangement, plan_scratch
from rudac.lower.targets import CACHE_LINE, Target


class _Kernel(Tiles):
    def __init__(self, launch: Op, interface: Interface, target: Target) -> None:
        super().__init__(Code(), target)
        self.checked = bool(launch.attrs.get("checked", True))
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

        def word(at: int) -> Register:
            if interface.spills:
                return Window(pointers[-1], U32, (1,)).read(Point((at,), 1, 1))
            return self.code.value(f"hal.interface.constant.load {layout} ordinal({at}) : i32", U32)

        self.scalars.update(interface.unpack(word))

    def _place_tiles(self, launch: Op) -> None:
        scratch = plan_scratch(launch, self.width)
        if not scratch.size:
            return
        # A worker's stack is only 128 KiB.
        type = f"memref<{scratch.size}xi8, #iree_codegen.workgroup_local>"
        address = self._address(f"memref.alloc() : {type}", type)
        base = ((address + (CACHE_LINE - 1)) & -CACHE_LINE).convert("llvm.inttoptr", POINTER)
        pointers = {offset: advance(base, offset, U8) for offset in sorted(set(scratch.offsets.values()))}
        for tile, offset in scratch.offsets.items():
            strides = tuple(arrangement(tile.type, self.width)[0])
            self.windows[tile] = Window(pointers[offset], tile.dtype, strides, padded=True)

    def op(self, op: Op) -> None:
        if not is_inline(op):
            super().op(op)

    def hand_over(self, values: list[Value], receivers: list[Value]) -> list[Register]:
        for value, receiver in zip(values, receivers, strict=True):
            if value.type.is_tile:
                self.copy(value, self.windows[receiver])
        return super().hand_over(values, receivers)

    def emit_cube_pos(self, op: Op) -> None:
        self.scalars[op.result] = self._integer(f"hal.interface.workgroup.id[{op.attrs['axis']}] : index")

    def emit_read(self, op: Op) -> None:
        self.scalars[op.result] = tensors.read(self, op, self.checked)

    def emit_write(self, op: Op) -> None:
        tensors.write(self, op, self.checked)

    def emit_keep(self, op: Op) -> None:
        if dot := product_in(op):
            keep_product(self, op, dot)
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
                moved = point.without_axis(axis).with_axis(axis, point.indices[axis] + start)
                self.windows[op.result].write(moved, self.at(part, point))
            start += part.shape[axis]

    emit_load, emit_store, emit_gather = tensors.load, tensors.store, tensors.gather
    emit_reduce, emit_cumsum, emit_relayout = axes.reduction, axes.running_sum, axes.relayout


def emit_kernel(launch: Op, interface: Interface, target: Target) -> str:
    """The body of the function."""
    kernel = _Kernel(launch, interface, target)
    kernel.block(launch.regions[0])
    return str(kernel.code)
