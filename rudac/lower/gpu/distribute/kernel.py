"""The pass itself: control flow, scalars and stores. Every unit computes every scalar, so they all branch alike."""

import math
from dataclasses import replace
from enum import IntEnum
from functools import partial

from rudac.errors import DeviceError
from rudac.ir.accessors import Access, Branch, Dot, Launch, Loop
from rudac.ir.core import INDEX, Block, Op, Program, Type, Value, constant
from rudac.ir.effects import written_buffers
from rudac.ir.faults import problem_of
from rudac.ir.ops import ELEMENTWISE
from rudac.ir.rewriter import Rewriter
from rudac.lower import budget
from rudac.lower.dispatch import WORD_BYTES
from rudac.lower.gpu.distribute import arena, barriers, products, reductions
from rudac.lower.gpu.distribute.builder import GuardedAction
from rudac.lower.gpu.distribute.copies import Copies
from rudac.lower.gpu.distribute.cube import choose_cube, late_addresses
from rudac.lower.gpu.distribute.layouts import contiguous_axis
from rudac.lower.gpu.distribute.pipelining import SoftwarePipeline, loads_to_pipeline
from rudac.lower.gpu.distribute.propagation import Layouts
from rudac.lower.gpu.distribute.shared import SharedTile, to_words
from rudac.lower.gpu.distribute.tiles import Tiles
from rudac.lower.gpu.distribute.units import UnitBuilder, WorkItem
from rudac.lower.passes.dead_code import remove_dead_code
from rudac.targets.capabilities import Capability
from rudac.targets.machine import Machine

#: The most elements of a tile for each unit. Each is code of its own, and beyond 255 they spill from its registers.
_MAX_ELEMENTS_PER_UNIT = 1024


class Staging(IntEnum):
    """How much shared memory is spent on speed. Each level includes those below it."""

    #: Only tiles that have to move between units go through it.
    MINIMAL = 0
    #: So do the operands of products, and the results of the matrix units on their way out.
    OPERANDS = 1
    #: Loops load their operands some trips ahead.
    PIPELINED = 2


def distribute(program: Program, machine: Machine) -> None:
    for block in list(program.body.blocks()):
        for launch in [Launch(op) for op in block.ops if op.name == "launch"]:
            if launch.units is None:
                _distribute(launch, machine, Rewriter(block, before=launch.op))


def _distribute(launch: Launch, machine: Machine, host: Rewriter) -> None:
    """Lower the kernel with less and less staging, until its shared memory fits."""
    levels = [Staging.OPERANDS, Staging.MINIMAL]
    if machine.has(Capability.ASYNC_COPY):
        levels.insert(0, Staging.PIPELINED)
    attempts = [(machine, staging) for staging in levels]
    if machine.matrix_shapes:
        # The sums of cooperative matrices take shared memory too.
        attempts.insert(1, (replace(machine, matrix_shapes=()), Staging.OPERANDS))
    for variant, staging in attempts:
        with budget.refusing(f"the kernel '{launch.name}'", launch.op.location):
            lowering = _Lowering(launch, variant, staging)
            body = lowering.run()
        remove_dead_code(Program(launch.name, body))
        fits = arena.pack_arena(body) * WORD_BYTES <= machine.shared_budget
        if fits:
            break
    barriers.insert_barriers(body)
    launch.body = body
    launch.op.attrs.update(units=lowering.cube.units, plane_dim=machine.plane_dim, from_tiles=True)
    if not fits:
        arena.move_arena_to_tensor(launch, host)


class _Lowering:
    """Writes the unit kernel for a tile kernel, and leaves that as it is."""

    def __init__(self, launch: Launch, machine: Machine, staging: Staging) -> None:
        self.cube = choose_cube(launch.body, machine)
        self._body = launch.body
        self._staging = staging
        self._written = written_buffers(launch)
        self._builder = UnitBuilder(self.cube)
        self._tiles = Tiles(self._builder, Layouts(launch.body, self.cube), machine)
        self._copies = Copies(self._tiles, self._written)
        self._staged_early = products.reused_operands(launch.body) if staging >= Staging.OPERANDS else set()
        self._late_addresses = late_addresses(launch.body)

    def run(self) -> Block:
        statements = self._body.statements
        for position, op in enumerate(statements):
            self._lower(op)
            if op.name == "for" and any(inner.name == "dot" for inner in op.walk()):
                self._rematerialise(statements[:position])
        self._builder.ir.emit("yield", [])
        return self._builder.ir.block

    def _copy(self, op: Op) -> Op:
        """An op on scalars is the same in every unit."""
        return self._builder.ir.clone(op, self._tiles.scalars)

    def _rematerialise(self, ops: list[Op]) -> None:
        """Work out positions and views again, so that they need no registers during the loop that has just ended."""
        self._builder.reread_unit()
        for op in ops:
            if op.name == "cube_pos":
                self._copy(op).attrs["no_hoist"] = True
            elif op.name == "view" or (op.name in ELEMENTWISE and not op.result.type.is_tile):
                self._copy(op)

    def _lower(self, op: Op) -> None:
        """An op that only computes a tile from others gives no code here, but where its elements are wanted."""
        tiles = self._tiles
        self._builder.ir.location = op.location
        tiles.depths.update(dict.fromkeys(op.results, self._builder.depth))
        self._refuse_large_results(op)
        if op in self._late_addresses:
            self._builder.reread_unit()
        match op.name:
            case "for":
                self._lower_for(Loop(op))
            case "if":
                self._lower_if(Branch(op))
            case "store":
                self._lower_store(Access(op))
            case "scatter":
                self._lower_scatter(Access(op))
            case "write" | "atomic":
                self._lower_write(op)
            case "materialise":
                layout = tiles.layouts.in_registers(op.result)
                tiles.define_in_registers(op.result, layout, tiles.held(op.args[0], layout))
            case "sort":
                reductions.lower_sort(tiles, op)
            case "load" | "gather":
                self._lower_load(Access(op))
            case "dot":
                products.lower_dot(tiles, self._copies, Dot(op), stage_operands=self._staging >= Staging.OPERANDS)
            case "reduce":
                reductions.lower_reduce(tiles, op)
            case "cumsum":
                reductions.lower_cumsum(tiles, op)
            case "extract" if tiles.layouts[op.args[0]][op.attrs["axis"]]:
                reductions.lower_distributed_extract(tiles, op)
            case "extract" if not op.result.shape:
                tiles.scalars[op.result] = tiles.extract_scalar(op)
            case "check":
                self._copy(op)
            case _ if not op.result.type.is_tile:
                self._copy(op)

    def _refuse_large_results(self, op: Op) -> None:
        shape = max((result.shape for result in op.results), key=math.prod, default=())
        if math.prod(shape) > _MAX_ELEMENTS_PER_UNIT * self.cube.units:
            raise DeviceError(
                f"a tile of shape {shape} is too large for the registers of {self.cube.units} units",
                "use smaller tiles on a GPU: rd.ON_GPU tells a kernel where it runs",
                op.location,
            )

    # Tensors

    def _lower_load(self, load: Access) -> None:
        tiles, tile = self._tiles, load.tile
        if load.buffer in self._written:
            # It cannot wait to be wanted: a store may come first.
            layout = tiles.layouts.in_registers(tile)
            tiles.define_in_registers(tile, layout, tiles.held(tile, layout))
        elif tile in self._staged_early:
            self._copies.stage(tile)

    def _lower_write(self, op: Op) -> None:
        """One unit writes, but all check, so that they agree on whether there has been a fault."""
        builder = self._builder
        write = op.clone(self._tiles.scalars)
        if "site" in write.attrs:
            access = Access(write)
            in_bounds = builder.all(access.view.valid, builder.in_bounds(access.indices, access.view.sizes))
            builder.ir.emit("check", [in_bounds], site=write.attrs.pop("site"), problem=problem_of(write))
        is_first = builder.apply("eq", builder.unit.value, 0)
        if not any(result in other.args for result in op.results for other in self._body.walk()):
            builder.branch(is_first, lambda: builder.ir.insert(write))
            return
        # What an atomic found reaches the other units through shared memory.
        found = SharedTile.allocate(builder, self._tiles.machine, Type(op.result.dtype, (1,)), inner_axis=0)
        place, group = (builder.constant_index(),), self._tiles.new_write_group()
        builder.branch(is_first, lambda: found.write(place, to_words(builder, builder.ir.insert(write).result), group))
        self._tiles.scalars[op.result] = found.read(place)

    def _lower_scatter(self, scatter: Access) -> None:
        tiles, builder, tile = self._tiles, self._builder, scatter.tile
        rows, *offsets = scatter.indices
        rank, group = len(rows.shape), tiles.new_write_group()

        def write(operands: list[Value]) -> None:
            args = [tiles.scalar(scatter.view_value), *operands]
            if kind := scatter.op.attrs.get("kind"):
                builder.ir.value("atomic", args, Type(tile.dtype), kind=kind, write_group=group)
            else:
                builder.ir.emit("write", args, write_group=group)

        with tiles.work_items(tile, tile.shape, contiguous_axis(tile)) as items:
            writes = []
            for indices, guard in items:
                axes = zip(offsets, indices[rank:], strict=True)
                within_row = [builder.apply("add", tiles.scalar(offset), index.value) for offset, index in axes]
                operands = [tiles.element(rows, indices[:rank]), *within_row, tiles.element(tile, indices)]
                is_wanted = builder.all(guard, tiles.element(scatter.mask, indices))
                writes.append(GuardedAction(is_wanted, partial(write, operands)))
            builder.guarded(writes)

    def _lower_store(self, store: Access) -> None:
        tiles, builder, tile = self._tiles, self._builder, store.tile
        group = tiles.new_write_group()
        unit_axis = store.view.unit_axis
        inner_axis = contiguous_axis(tile) if unit_axis is None else unit_axis

        def write(operands: list[Value]) -> None:
            builder.ir.emit("write", [tiles.scalar(store.view_value), *operands], write_group=group)

        def write_elements(items: list[WorkItem]) -> None:
            writes = []
            for indices, guard in items:
                operands = [*tiles.position(store, indices), tiles.element(tile, indices)]
                is_wanted = builder.all(guard, tiles.element(store.mask, indices))
                writes.append(GuardedAction(is_wanted, partial(write, operands)))
            builder.guarded(writes)

        def write_one_by_one() -> None:
            with builder.cooperative_loop(tile.shape, inner_axis, unroll=1) as items:
                write_elements(items)

        if self._staging >= Staging.OPERANDS and self._copies.can_copy_out(store):
            self._copies.copy_out(store, group, if_misaligned=write_one_by_one)
        else:
            with tiles.work_items(tile, tile.shape, inner_axis) as items:
                write_elements(items)

    # Control flow

    def _flatten(self, values: list[Value], receivers: list[Value]) -> list[Value]:
        """What crosses into or out of a region. A tile goes as the unit's elements, in its receiver's layout."""
        scalars = []
        for value, receiver in zip(values, receivers, strict=True):
            scalars += self._tiles.held(value, self._tiles.layouts.in_registers(receiver))
        return scalars

    def _bind(self, receivers: list[Value], scalars: list[Value]) -> None:
        """The inverse of `_flatten`. It ignores any scalars that are left over."""
        tiles = self._tiles
        remaining = iter(scalars)
        for receiver in receivers:
            if receiver.type.is_tile:
                layout = tiles.layouts.in_registers(receiver)
                elements = [next(remaining) for _ in self._builder.held_elements(layout, receiver.shape)]
                tiles.define_in_registers(receiver, layout, elements)
            else:
                tiles.scalars[receiver] = next(remaining)

    def _lower_if(self, branch: Branch) -> None:
        builder = self._builder

        def lower_arm(arm: Block) -> Block:
            block = Block()
            with builder.region(block, is_uniform_branch=True):
                for op in arm.statements:
                    self._lower(op)
                builder.ir.emit("yield", self._flatten(arm.yields, branch.results))
            return block

        then, otherwise = lower_arm(branch.then), lower_arm(branch.otherwise)
        condition = self._tiles.scalar(branch.condition)
        lowered = builder.ir.emit(
            "if", [condition], [value.type for value in then.yields], [then, otherwise], uniform=True
        )
        self._bind(branch.results, lowered.results)

    def _start_pipeline(self, loop: Loop) -> SoftwarePipeline | None:
        loads = loads_to_pipeline(loop, self._copies) if self._staging is Staging.PIPELINED else []
        if not loads:
            return None
        pipeline = SoftwarePipeline(self._tiles, self._copies, loop, loads, self._lower)
        pipeline.prologue()
        return pipeline

    def _lower_for(self, loop: Loop) -> None:
        """A loop that is pipelined carries one more value, last: the stage that its trip reads."""
        builder, scalar = self._builder, self._tiles.scalar
        pipeline = self._start_pipeline(loop)
        inits = self._flatten(loop.inits, loop.results)
        if pipeline:
            inits.append(constant(0))
        index, params = Value(INDEX), [Value(init.type) for init in inits]
        body = Block([index, *params])
        with builder.region(body):
            self._bind(loop.body.params, body.params)
            next_stage = [pipeline.begin_trip(index, stage=params[-1])] if pipeline else []
            for op in loop.body.statements:
                self._lower(op)
            updates = self._flatten(loop.updates, loop.results)
            builder.ir.emit("yield", [scalar(loop.condition), *updates, *next_stage])
        operands = [*map(scalar, loop.bounds), *inits]
        lowered = builder.ir.emit("for", operands, [init.type for init in inits], [body], uniform=True)
        self._bind(loop.results, lowered.results)
        if pipeline:
            pipeline.epilogue()
