"""A tile kernel on the CPU: one loop nest for each tile that is stored."""

from rudac.ir.core import Op, Value
from rudac.ir.dtypes import U8
from rudac.lower.cpu import axes, tensors
from rudac.lower.cpu.code import CpuCode
from rudac.lower.cpu.memory import Point, Window, advance
from rudac.lower.cpu.passes.nests import is_inline, product_in
from rudac.lower.cpu.passes.scratch import arrangement, plan_scratch
from rudac.lower.cpu.product import Product
from rudac.lower.cpu.sweeps import Upcoming
from rudac.lower.cpu.tiles import Tiles
from rudac.lower.cpu.worker import Worker
from rudac.lower.dispatch import Interface
from rudac.lower.mlir.text import Code, Register
from rudac.targets.cpus import Target


class _TileKernel(Tiles):
    def __init__(self, launch: Op, interface: Interface, target: Target) -> None:
        super().__init__(CpuCode(launch.attrs.get("flush_denormals", False)), target)
        self.body, self.upcoming = launch.regions[0], list[Upcoming]()
        self.worker, plan = Worker(self, launch, interface, target), plan_scratch(launch, target)
        self.scalars.update(self.worker.arguments)
        self.panel = self.worker.scratch(plan.size)
        pointers = {offset: advance(self.panel, offset, U8) for offset in sorted(set(plan.offsets.values()))}
        for tile, offset in plan.offsets.items():
            strides = tuple(arrangement(tile.type, self.width)[0])
            self.windows[tile] = Window(pointers[offset], tile.dtype, strides, padded=True)

    def emit(self) -> Code:
        for cube in self.worker.cubes():
            self.cube = cube
            self.block(self.body)
        return self.code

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
        self.scalars[op.result] = tensors.read(self, op)

    def emit_write(self, op: Op) -> None:
        tensors.write(self, op)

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


def emit_tile_kernel(launch: Op, interface: Interface, target: Target) -> Code:
    return _TileKernel(launch, interface, target).emit()
