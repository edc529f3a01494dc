"""A tile kernel on the CPU: one loop nest for each tile that is materialised."""

from rudac.ir.accessors import Access, Launch
from rudac.ir.core import Op, Value
from rudac.ir.dtypes import U8
from rudac.lower.cpu.atomics import Atomics
from rudac.lower.cpu.code import CpuCode
from rudac.lower.cpu.memory import Point, StridedPointer, advance
from rudac.lower.cpu.passes.nests import is_fused, product_in
from rudac.lower.cpu.passes.scratch import plan_scratch, storage_layout
from rudac.lower.cpu.tile import axes, tensors
from rudac.lower.cpu.tile.emitter import TileEmitter, unroll_factor
from rudac.lower.cpu.tile.prefetch import Prefetcher, UpcomingTile, translate_rows
from rudac.lower.cpu.tile.products import emit_product
from rudac.lower.cpu.worker import Worker
from rudac.lower.dispatch import Interface
from rudac.lower.mlir.code import Code, Register
from rudac.targets.cpus import Cpu


class _TileKernel(TileEmitter):
    def __init__(self, launch: Launch, interface: Interface, cpu: Cpu) -> None:
        super().__init__(CpuCode(cpu, launch.flushes_denormals), cpu)
        self._body = launch.body
        self._worker = Worker(self, launch, interface, cpu)
        self.scalars.update(self._worker.arguments)
        #: What the next product is to prefetch.
        self._upcoming: list[UpcomingTile] = []
        stores = (op for op in launch.body.walk() if op.name == "store" and op.attrs.get("zero_copy"))
        self._zero_copy_stores = {Access(op).tile: op for op in stores}

        plan = plan_scratch(launch, cpu)
        self._atomics = Atomics(self.code, launch)
        self._scratch = self._worker.allocate_scratch(plan.size + self._atomics.scratch_bytes)
        self._atomics.start(self.scalars, self._scratch, plan.size)
        # Tiles at one offset get the same register, which is how a copy between them is seen to be needless.
        pointers = {offset: advance(self._scratch, offset, U8) for offset in sorted(set(plan.offsets.values()))}
        for tile, offset in plan.offsets.items():
            strides = storage_layout(tile.type, self.width).strides
            self.storage[tile] = StridedPointer(pointers[offset], tile.dtype, strides, padded=True)

    def emit(self) -> Code:
        with self._worker.each_cube() as cube:
            self._cube = cube
            self.visit_block(self._body)
        self._atomics.finish(self.cpu)
        return self.code

    def visit(self, op: Op) -> None:
        if is_fused(op):
            return  # Each nest that reads it computes it.
        super().visit(op)
        if op.name != "trim":
            self.trimmed = None

    def pass_values(self, values: list[Value], receivers: list[Value]) -> list[Register]:
        for value, receiver in zip(values, receivers, strict=True):
            if value.type.is_tile:
                self.copy(value, self.storage[receiver])
        return super().pass_values(values, receivers)

    def emit_cube_pos(self, op: Op) -> None:
        self.scalars[op.result] = self._cube

    def emit_trim(self, op: Op) -> None:
        """It limits the loops of the next op."""
        self.trimmed = [self.number(limit) for limit in op.args]

    def emit_prefetch(self, op: Op) -> None:
        """The next product does it, a little at a time between its multiplications."""
        self._upcoming.append(tensors.upcoming_tile(self, op))

    def emit_prefetch_rows(self, op: Op) -> None:
        tile = tensors.upcoming_rows(self, op)
        if op.attrs.get("translate"):
            translate_rows(tile)
        elif op.attrs.get("at_once"):
            Prefetcher(tile, rounds=1).emit_round(0)
        else:
            self._upcoming.append(tile)

    def emit_materialise(self, op: Op) -> None:
        if dot := product_in(op):
            if store := self._zero_copy_stores.get(op.result):
                tensors.lend_to_nest(self, store)
            # Scratch memory opens with room for a panel.
            emit_product(self, op, dot, self._scratch, self._upcoming)
            self._upcoming = []
        else:
            self.copy(op.args[0], self.storage[op.result], unroll_factor(op))

    def emit_extract(self, op: Op) -> None:
        """Only one that gives a scalar comes here. One that gives a tile is fused."""
        self.scalars[op.result] = self.evaluate(op, Point((), count=1, width=self.width), memo={})

    def emit_insert(self, op: Op) -> None:
        tile, part, index = op.args
        axis = op.attrs["axis"]
        destination = self.storage[op.result]
        self.copy(tile, destination)
        with self.code.when(self.scalar(index).in_range(tile.shape[axis])):
            for point in self.points(part):
                destination.write(point.insert_axis(axis, self.scalar(index)), self.value_at(part, point))

    def emit_concat(self, op: Op) -> None:
        axis = op.attrs["axis"]
        start = 0
        for part in op.args:
            for point in self.points(part):
                shifted = point.replace_axis(axis, point.indices[axis] + start)
                self.storage[op.result].write(shifted, self.value_at(part, point))
            start += part.shape[axis]

    def emit_atomic(self, op: Op) -> None:
        tensors.atomic(self, op, self._atomics)

    def emit_scatter(self, op: Op) -> None:
        tensors.scatter(self, op, self._atomics)

    emit_read = tensors.read
    emit_write = tensors.write
    emit_load = tensors.load
    emit_store = tensors.store
    emit_gather = tensors.gather
    emit_reduce = axes.reduction
    emit_cumsum = axes.running_sum
    emit_take = axes.take
    emit_sort = axes.sort
    emit_relayout = axes.relayout


def emit_tile_kernel(launch: Launch, interface: Interface, cpu: Cpu) -> Code:
    return _TileKernel(launch, interface, cpu).emit()
