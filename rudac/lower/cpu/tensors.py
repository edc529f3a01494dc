"""Moving tiles and elements to and from tensors.

Each tile asks once whether it is clear of the tensor's edges. Only those that are not take the masked path.
"""

from functools import partial, reduce

from rudac.ir.core import Op
from rudac.ir.dtypes import accumulator
from rudac.ir.ops import view_of
from rudac.lower.cpu.memory import Index, Point, Ramp, Window, advance
from rudac.lower.cpu.tiles import Tiles
from rudac.lower.mlir.text import Register, likely, select


class _Access:
    """An op's view, and the index or offset that it gives for each axis."""

    def __init__(self, tiles: Tiles, op: Op) -> None:
        view, self.code = view_of(op.args[0]), tiles.code
        pointer = advance(tiles.scalars[view.buffer], tiles.scalar(view.offset), view.buffer.dtype)
        self.window = Window(pointer, view.buffer.dtype, tuple(map(tiles.number, view.strides)))
        self.valid, self.sizes = tiles.scalar(view.valid), [tiles.scalar(size) for size in view.sizes]
        self.offsets = () if op.name == "gather" else tuple(map(tiles.scalar, op.args[1 : 1 + len(view.sizes)]))
        self.point = Point(self.offsets, 1, 1)

    def shifted(self, point: Point) -> Point:
        return point.at(*(index + offset for index, offset in zip(point.indices, self.offsets, strict=True)))

    def contains(self, point: Point) -> Register:
        pairs = zip(point.indices, self.sizes, strict=True)
        return reduce(Register.__and__, (point.register(self.code, at).indexes(size) for at, size in pairs), self.valid)

    def nearby(self, point: Point) -> Point:
        """Moved back where it is wholly past an end. A masked access to a page that is not mapped is very slow."""
        starts = [self.code.integer(at.start if isinstance(at, Ramp) else at) for at in point.indices]
        starts = [select(start < size, start, 0) for start, size in zip(starts, self.sizes, strict=True)]
        pairs = zip(point.indices, starts, strict=True)
        return point.at(*(Ramp(start, aligned=False) if isinstance(at, Ramp) else start for at, start in pairs))

    def holds(self, shape: tuple[int, ...]) -> Register:
        """Whether a tile at the offsets is wholly inside."""
        axes = zip(self.offsets, shape, self.sizes, strict=True)
        return reduce(Register.__and__, ((at >= 0) & (at <= size - count) for at, count, size in axes), self.valid)

    def reaches_element(self) -> Register:
        return likely(self.contains(self.point))


def read(tiles: Tiles, op: Op) -> Register:
    access = _Access(tiles, op)
    if op.attrs.get("safe"):
        return access.window.read(access.point)

    def outside() -> list[Register]:
        tiles.note_fault(op)
        return [tiles.code.constant(0, accumulator(op.result.dtype))]

    return tiles.code.branch(access.reaches_element(), lambda: [access.window.read(access.point)], outside)[0]


def write(tiles: Tiles, op: Op) -> None:
    access = _Access(tiles, op)
    inside = partial(access.window.write, access.point, tiles.scalar(op.args[-1]))
    if op.attrs.get("safe"):
        inside()
    else:
        tiles.code.branch(access.reaches_element(), inside, partial(tiles.note_fault, op))


def place(tiles: Tiles, op: Op) -> Window:
    """Where an op's tile starts, inside its tensor or not."""
    access = _Access(tiles, op)
    return access.window.moved(access.offsets)


def load(tiles: Tiles, op: Op) -> None:
    access, tile = _Access(tiles, op), op.result
    inside, direct, slot = access.holds(tile.shape), access.window.moved(access.offsets), tiles.windows[tile]

    def interior() -> None:
        for point in () if op.attrs.get("borrow") else tiles.points(tile, 4):
            slot.write(point, direct.read(point))

    def edge() -> None:
        for point in tiles.points(tile):
            source = access.shifted(point)
            fill = tiles.scalar(op.args[-1])
            slot.write(point, access.window.read(access.nearby(source), access.contains(source), fill))

    tiles.code.branch(inside, interior, edge)
    if op.attrs.get("borrow"):
        pairs = zip(direct.strides, slot.strides, strict=True)
        strides = tuple(own if there == own else select(inside, tiles.code.integer(there), own) for there, own in pairs)
        tiles.windows[tile] = Window(select(inside, direct.pointer, slot.pointer), tile.dtype, strides)


def store(tiles: Tiles, op: Op) -> None:
    access, (tile, mask) = _Access(tiles, op), op.args[-2:]

    # The loops stop at the tensor's end, so only a row that is cut short needs masks.
    tiles.needed = [size - offset for size, offset in zip(access.sizes, access.offsets, strict=True)]
    row = tuple(size if axis == tile.type.lanes else 1 for axis, size in enumerate(tile.shape))

    def interior() -> None:
        tiles.copy(tile, access.window.moved(access.offsets), tiles.unrolling(op))

    def masked() -> None:
        for point in tiles.points(tile):
            target = access.shifted(point)
            access.window.write(target, tiles.at(tile, point), access.contains(target) & tiles.at(mask, point))

    if mask.type.is_tile:
        masked()
    else:
        tiles.code.branch(access.holds(row) & tiles.scalar(mask), interior, masked)


def gather(tiles: Tiles, op: Op) -> None:
    access, (_, rows, fill) = _Access(tiles, op), op.args
    for point in tiles.points(op.result):
        rest: tuple[Index, ...] = point.indices[len(rows.shape) :]
        row: Index = tiles.at(rows, point.at(*point.indices[: len(rows.shape)]))
        if not any(isinstance(index, Ramp) for index in rest):
            row = point.register(tiles.code, row).spread(tiles.width)
        source = point.at(row, *rest)
        tiles.windows[op.result].write(point, access.window.read(source, access.contains(source), tiles.scalar(fill)))
