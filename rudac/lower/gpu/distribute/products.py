"""Products: on the matrix units, or as a block of multiply-adds in each unit."""

from collections import Counter

from rudac.ir.core import Block, Op, Type, Value, constant
from rudac.ir.dtypes import F32, U32
from rudac.lower.gpu.distribute.copies import Copies, untransposed
from rudac.lower.gpu.distribute.layouts import DEPTH, Axis, uses_matrix_units
from rudac.lower.gpu.distribute.shared import to_words
from rudac.lower.gpu.distribute.tiles import Tiles
from rudac.lower.gpu.distribute.writer import Index

#: Steps of the depth in a trip of the multiply-add loop: as many f32 as one read of shared memory can bring.
_UNROLL = 4


def fold_sums(body: Block) -> None:
    """Make `x + a @ b` a product with a third operand, which its sums start from."""
    uses = Counter(arg for op in body.walk() for arg in op.args)
    for block in list(body.blocks()):
        for op in [op for op in block.ops if op.name == "add"]:
            for product, other in op.args[::-1], op.args:
                dot = product.op
                if dot and dot.name == "dot" and len(dot.args) == 2 and uses[product] == 1 and dot in block.ops:
                    op.name, op.args = "dot", [*dot.args, other]
                    block.ops.remove(dot)
                    break


def multiply(tiles: Tiles, copies: Copies, dot: Op, stages: bool) -> None:
    """Without `stages`, multiply-adds read a loaded operand from its tensor."""
    writer = tiles.writer
    layout = writer.cube.rows, writer.cube.columns
    start = dot.args[2] if len(dot.args) > 2 else constant(0, dot.result.dtype)
    if uses_matrix_units(dot, tiles.machine) and stages:
        sums = _on_matrix_units(tiles, copies, dot, start)
    else:
        sums = [tiles.element(start, indices) for indices in writer.slots(layout, dot.result.shape)]
        for tile in dot.args[:2]:
            if stages or any(tiles.layouts[tile]):
                copies.operand(untransposed(tile)[0])
        _in_units(tiles, dot, sums)
    tiles.keep(dot.result, layout, sums)


def _in_units(tiles: Tiles, dot: Op, sums: list[Value]) -> None:
    writer, (left, right), dtype = tiles.writer, dot.args[:2], dot.result.dtype
    (height, depth), width = left.shape, right.shape[1]
    rows, columns = writer.slots((writer.cube.rows,), [height]), writer.slots((writer.cube.columns,), [width])

    def steps(first: Index, count: int) -> None:
        for at in map(first.__add__, range(count)):
            lefts = [writer.apply("cast", tiles.element(left, (*row, at)), dtype=dtype) for row in rows]
            rights = [writer.apply("cast", tiles.element(right, (at, *column)), dtype=dtype) for column in columns]
            pairs = zip(((a, b) for a in lefts for b in rights), sums, strict=True)
            if dtype.is_float:
                sums[:] = [writer.apply("fma", *pair, total) for pair, total in pairs]
            else:
                sums[:] = [writer.apply("add", writer.apply("mul", *pair), total) for pair, total in pairs]

    unroll = _UNROLL if len(sums) <= 64 and tiles.machine.has_matrix_units else 2 if len(sums) <= 16 else 1
    looped = depth - depth % unroll
    if looped:
        with writer.loop(constant(0), looped, unroll, sums) as index:
            steps(writer.index(index, looped - unroll, unroll), unroll)
    steps(writer.index(looped), depth - looped)


def _fragments(
    tiles: Tiles, copies: Copies, tile: Value, is_left: bool, axis: Axis, block: int, at: int
) -> list[Value]:
    """Four 8 by 8 matrices: this plane's two blocks of 8 rows or columns from `block` on, at 16 of the depth."""
    writer, (source, swapped) = tiles.writer, untransposed(tile)
    if is_left and any(layout := tiles.layouts[tile]) and layout[0] in (None, axis) and layout[1] in (None, DEPTH):
        row, column = writer.first(axis) + block * axis.period, writer.first(DEPTH) + at
        corners = [(row + down, column + across) for across in (0, 8) for down in (0, axis.period)]
        pairs = ([tiles.padded(tile, (row, column + step)) for step in (0, 1)] for row, column in corners)
        return [to_words(writer, tiles.machine, *pair)[0] for pair in pairs]
    shared, outer_axis = copies.operand(source), int(is_left == swapped)
    outer_bit, depth_bit = (3, 4) if is_left else (4, 3)
    eighths = writer.field([*(bit for bit in axis.bits if bit >= 5), outer_bit]) + block * axis.period // 8
    outer, depth = eighths.clamped(shared.extents[outer_axis] // 8) * 8, writer.field([depth_bit]) * 8 + at
    indices = [depth, outer] if outer_axis else [outer, depth]
    indices[1 - shared.inner] += writer.field(range(3))
    operands = [shared.view, shared.word(tuple(indices))[0].value]
    return writer.builder.emit("ldmatrix", operands, [Type(U32)] * 4, transposed=shared.inner == outer_axis).results


def _on_matrix_units(tiles: Tiles, copies: Copies, dot: Op, start: Value) -> list[Value]:
    """An `mma` takes any two of a unit's rows, and a run of two of its columns."""
    writer, (left, right), zero = tiles.writer, dot.args[:2], constant(0, F32)
    down, across = writer.cube.rows, writer.cube.columns
    height, width = len(down.slots(left.shape[0])), len(across.slots(right.shape[1]))
    places = {divmod(at, width): x for at, x in enumerate(writer.slots((down, across), dot.result.shape))}
    sums: dict[tuple[int, int], Value] = {}

    def so_far(slot: tuple[int, int]) -> Value:
        return sums.get(slot) or (tiles.element(start, places[slot]) if slot in places else zero)

    for at in range(0, left.shape[1], 16):
        lefts = {row: _fragments(tiles, copies, left, True, down, row, at) for row in range(0, height, 2)}
        for column in range(0, width, 2):
            if column % 4 == 0:
                rights = _fragments(tiles, copies, right, False, across, column // 2, at)
            for row, fragments in lefts.items():
                slots = [(row + below, column + beside) for below in (0, 1) for beside in (0, 1)]
                operands = [*fragments, *rights[column % 4 :][:2], *map(so_far, slots)]
                mma = writer.builder.emit("mma", operands, [Type(F32)] * 4, dtype=left.dtype.name)
                sums.update(zip(slots, mma.results, strict=True))
    return [sums[slot] for slot in places]
