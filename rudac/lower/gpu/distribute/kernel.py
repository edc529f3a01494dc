"""The pass itself: control flow, scalars and stores. Every unit computes every scalar, so they all branch alike."""

import math
from contextlib import AbstractContextManager
from functools import partial

from rudac.errors import DeviceError
from rudac.ir.core import INDEX, Block, Op, Program, Type, Value, constant
from rudac.ir.faults import problem_of
from rudac.ir.ops import ELEMENTWISE, view_of, written_buffers
from rudac.lower import budget
from rudac.lower.gpu.distribute import barriers, folds, overflow, products
from rudac.lower.gpu.distribute.copies import Copies, reused_operands
from rudac.lower.gpu.distribute.layouts import Layouts, choose_cube, contiguous_axis
from rudac.lower.gpu.distribute.tiles import Tiles
from rudac.lower.gpu.distribute.writer import Place, Writer
from rudac.lower.passes.dead_code import remove_dead_code
from rudac.targets.machine import Machine

#: The most elements of a tile for each unit. Each is code of its own, and beyond 255 they spill from its registers.
_MAX_SHARE = 1024


class _Kernel:
    """`comfort` is 2 to load ahead, 1 only to stage the operands of products, and 0 to use the least shared memory."""

    def __init__(self, launch: Op, machine: Machine, comfort: int) -> None:
        (body,), self.written, self.comfort = launch.regions, written_buffers(launch), comfort
        self.writer = Writer(choose_cube(body, machine))
        self.tiles = Tiles(self.writer, Layouts(body, self.writer.cube), machine)
        self.copies = Copies(self.tiles, self.written, self.op)
        self.reused = reused_operands(body) if comfort else set()
        for at, op in enumerate(body.ops[:-1]):
            self.op(op)
            if op.name == "for" and any(inner.name == "dot" for inner in op.regions[0].walk()):
                self.recompute(body.ops[:at])
        self.writer.builder.emit("yield", [])

    def recompute(self, ops: list[Op]) -> None:
        """Work out positions and views again, so that they need no registers during the loop that has just ended."""
        writer = self.writer
        writer.unit = writer.pinned_unit()
        for op in ops:
            if op.name in (*ELEMENTWISE, "view", "cube_pos") and not op.result.type.is_tile:
                writer.builder.block.ops.append(copy := op.clone(self.tiles.scalars))
                copy.attrs |= {"pinned": True} if op.name == "cube_pos" else {}

    def block(self, block: Block) -> None:
        for op in block.ops[:-1]:
            self.op(op)

    def op(self, op: Op) -> None:
        tiles, writer = self.tiles, self.writer
        writer.builder.location = op.location
        tiles.depths.update(dict.fromkeys(op.results, len(writer.scopes)))
        shape = max((result.shape for result in op.results), key=math.prod, default=())
        if math.prod(shape) > _MAX_SHARE * writer.cube.units:
            raise DeviceError(
                f"a tile of shape {shape} is too large for the registers of {writer.cube.units} units",
                "use smaller tiles on a GPU: rd.ON_GPU tells a kernel where it runs",
                op.location,
            )
        if op.name in ("for", "if", "store", "write"):
            getattr(self, f"lower_{op.name}")(op)
        elif op.name == "check":
            writer.builder.block.ops.append(op.clone(tiles.scalars))
        elif op.name == "dot":
            products.multiply(tiles, self.copies, op, stages=self.comfort > 0)
        elif op.name in ("reduce", "cumsum"):
            (folds.fold if op.name == "reduce" else folds.scan)(tiles, op)
        elif op.name in ("load", "gather") and view_of(op.args[0]).buffer in self.written:
            # It cannot wait to be wanted: a store may come first.
            tiles.keep(op.result, layout := tiles.layouts.held(op.result), tiles.elements(op.result, layout))
        elif op.result in self.reused:
            self.copies.operand(op.result)
        elif op.name == "extract" and tiles.layouts[op.args[0]][op.attrs["axis"]]:
            folds.pick(tiles, op)
        elif op.name == "extract" and not op.result.shape:
            tiles.scalars[op.result] = tiles.extracted(op)
        elif not op.result.type.is_tile:
            writer.builder.block.ops.append(op.clone(tiles.scalars))

    def lower_write(self, op: Op) -> None:
        """One unit writes, but all check, so that they agree on whether there has been a fault."""
        copy, writer = op.clone(self.tiles.scalars), self.writer
        if "site" in copy.attrs:
            view = view_of(copy.args[0])
            inside = writer.all(view.valid, self.tiles.inside(copy.args[1:-1], view.sizes))
            writer.builder.emit("check", [inside], site=copy.attrs.pop("site"), problem=problem_of(copy))
        writer.branch(writer.apply("eq", writer.unit.value, 0), lambda: writer.builder.block.ops.append(copy))

    def lower_store(self, op: Op) -> None:
        tiles, writer, (view, *_, tile, mask), phase = self.tiles, self.writer, op.args, next(self.tiles.phases)

        def write(operands: list[Value]) -> None:
            writer.builder.emit("write", [tiles.scalar(view), *operands], phase=phase)

        def scatter(sharing: AbstractContextManager[list[Place]]) -> None:
            with sharing as places:
                steps = []
                for indices, guard in places:
                    operands = [*tiles.position(op, indices), tiles.element(tile, indices)]
                    steps.append((writer.all(guard, tiles.element(mask, indices)), partial(write, operands)))
                writer.guarded(steps)

        inner = contiguous_axis(tile) if view_of(view).unit_axis is None else view_of(view).unit_axis or 0
        misaligned = partial(scatter, writer.sweep(tile.shape, inner, batch=1))
        if not (self.comfort and self.copies.store(op, misaligned, phase)):
            scatter(tiles.places(tile, tile.shape, inner, 1))

    def hand_over(self, values: list[Value], receivers: list[Value]) -> list[Value]:
        """What crosses into or out of a region: a tile goes as each unit's elements."""
        tiles, pairs = self.tiles, zip(values, receivers, strict=True)
        return [element for value, to in pairs for element in tiles.elements(value, tiles.layouts.held(to))]

    def receive(self, receivers: list[Value], values: list[Value]) -> None:
        tiles, rest = self.tiles, iter(values)
        for receiver in receivers:
            if receiver.type.is_tile:
                layout = tiles.layouts.held(receiver)
                tiles.keep(receiver, layout, [next(rest) for _ in self.writer.slots(layout, receiver.shape)])
            else:
                tiles.scalars[receiver] = next(rest)

    def lower_if(self, op: Op) -> None:
        writer, arms = self.writer, [Block(), Block()]
        for region, arm in zip(op.regions, arms, strict=True):
            with writer.region(arm, is_once=True):
                self.block(region)
                writer.builder.emit("yield", self.hand_over(region.yields, op.results))
        condition, types = self.tiles.scalar(op.args[0]), [value.type for value in arms[0].yields]
        self.receive(op.results, writer.builder.emit("if", [condition], types, arms, uniform=True).results)

    def lower_for(self, op: Op) -> None:
        """With a ring, the loop also carries the number of the copy that its trip reads."""
        writer, scalar, (region,) = self.writer, self.tiles.scalar, op.regions
        ring = self.copies.open_ring(op) if self.comfort > 1 else None
        first = [*self.hand_over(op.args[3:], op.results), *[constant(0)] * bool(ring)]
        types: list[Type] = [value.type for value in first]
        with writer.region(body := Block([*map(Value, [INDEX, *types])])):
            self.receive(region.params, body.params)
            turned = [self.copies.turn_ring(ring, body.params[0], body.params[-1])] if ring else []
            self.block(region)
            state = self.hand_over(region.yields[1:], op.results)
            writer.builder.emit("yield", [scalar(region.yields[0]), *state, *turned])
        loop = writer.builder.emit("for", [*map(scalar, op.args[:3]), *first], types, [body], uniform=True)
        self.receive(op.results, loop.results)
        if ring:
            self.copies.wait(ring)


def _lower(launch: Op, machine: Machine) -> bool:
    """Returns whether its shared memory fits."""
    products.fold_sums(launch.regions[0])
    for comfort in (2, 1, 0) if machine.has_matrix_units else (1, 0):
        with budget.refusing(f"the kernel '{launch.attrs['name']}'", launch.location):
            writer = _Kernel(launch, machine, comfort).writer
        remove_dead_code(Program(launch.attrs["name"], body := writer.builder.block))
        if fits := 4 * barriers.pack(body) <= machine.shared_bytes:
            break
    barriers.insert_barriers(body)
    launch.regions = [body]
    launch.attrs |= {"units": writer.cube.units, "plane_dim": machine.plane_dim, "tiled": True}
    return fits


def distribute(program: Program, machine: Machine) -> None:
    for block in list(program.body.blocks()):
        ops, block.ops = block.ops, []
        for op in ops:
            if op.name == "launch" and "units" not in op.attrs and not _lower(op, machine):
                block.ops += overflow.move_to_tensor(op)
            block.ops.append(op)
