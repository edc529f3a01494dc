"""The kernels behind the operations. Their callers have made every index safe.

A cube takes one piece of one row: `CUBE_POS_X` numbers the piece, and the next axis of the grid numbers the row.
"""

from rudac.dsl.builtins.maths import cast
from rudac.dsl.builtins.staging import unroll
from rudac.dsl.builtins.units import shared, sync_cube
from rudac.dsl.builtins.variables import CUBE_DIM, CUBE_POS_X, CUBE_POS_Y, CUBE_POS_Z, UNIT_POS, UNIT_POS_X, UNIT_POS_Y
from rudac.dsl.declare.annotations import Dynamic
from rudac.dsl.declare.definitions import func
from rudac.dsl.tracer.language import Rule
from rudac.dsl.values import tiles
from rudac.dsl.values.kinds import TensorView

#: The side of the square of results that a cube multiplies out, on a CPU and on a GPU.
TILE, SQUARE = 128, 16


def _call(rule: Rule, *values: object) -> Dynamic:
    return rule(*values)


def _is_tensor(value: object) -> bool:
    return isinstance(value, TensorView)


def _zeros(shape: object, dtype: object) -> Dynamic:
    return tiles.full(shape, 0, dtype)


#: The builtins that only these kernels use.
BUILTINS: list[Rule] = [_call, _is_tensor, _zeros]


@func
def _place(number: int, sizes: Dynamic) -> Dynamic:
    """The indices of the element of that number, in C order."""
    place: Dynamic = ()
    for size in reversed(sizes[1:]):
        number, place = number // size, (number % size, *place)
    return (number, *place) if sizes else ()


@func
def _piece(size: int, length: Dynamic) -> Dynamic:
    """This unit's positions in its cube's piece of a row."""
    start = CUBE_POS_X * length
    return range(start + UNIT_POS, min(start + length, size), CUBE_DIM)


@func
def _element(row: Dynamic, at: int, size: int) -> Dynamic:
    """A branch, and not a stride of 0, stretches a row of one element, so that the others are still read as vectors."""
    return (row[at] if len(row) == size else row[0]) if _is_tensor(row) else row


@func
def apply_rule(out: Dynamic, rule: Dynamic, operands: Dynamic, length: Dynamic) -> None:
    place, size = _place(CUBE_POS_Y, out.shape[:-1]), out.shape[-1]
    rows = [x[place] if _is_tensor(x) else x for x in operands]
    for at in _piece(size, length):
        out[place][at] = _call(rule, at, *[_element(row, at, size) for row in rows])


@func
def reduce_pieces(
    out: Dynamic, x: Dynamic, combine: Dynamic, over_plane: Dynamic, neutral: Dynamic, length: Dynamic
) -> None:
    """Each piece of a row of `x` becomes one element of that row of `out`."""
    place, total = _place(CUBE_POS_Y, x.shape[:-1]), neutral
    for at in _piece(x.shape[-1], length):
        total = _call(combine, total, cast(x[place][at], out.dtype))
    total = over_plane(total)
    if UNIT_POS == 0:
        out[place][CUBE_POS_X] = total


@func
def reduce_rows(out: Dynamic, x: Dynamic, combine: Dynamic, neutral: Dynamic, band: Dynamic, length: Dynamic) -> None:
    """Reduce the last axis but one, a band of rows at a time."""
    place, height = _place(CUBE_POS_Y, out.shape[:-1]), x.shape[-2]
    for top in range(0, max(height, 1), band):
        for at in _piece(out.shape[-1], length):
            total = neutral
            for row in range(top, top + min(band, height - top)):
                total = _call(combine, total, cast(x[place][row, at], out.dtype))
            out[place][at] = _call(combine, out[place][at], total) if top else total


@func
def sum_rows_running(out: Dynamic, x: Dynamic, zero: Dynamic, length: Dynamic) -> None:
    """Running sums along the last axis but one."""
    place = _place(CUBE_POS_Y, out.shape[:-2])
    for at in _piece(out.shape[-1], length):
        total = zero
        for row in range(x.shape[-2]):
            total += cast(x[place][row, at], zero.dtype)
            out[place][row, at] = total


@func
def multiply_tiles(out: Dynamic, a: Dynamic, b: Dynamic, wide: Dynamic, depth: Dynamic) -> None:
    place, top, left = _place(CUBE_POS_Z, out.shape[:-2]), CUBE_POS_Y * TILE, CUBE_POS_X * TILE
    total = _zeros((TILE, TILE), wide)
    for start in range(0, a.shape[-1], depth):
        rows, columns = a[place].load((top, start), (TILE, depth)), b[place].load((start, left), (depth, TILE))
        total += (rows.astype(wide) @ columns.astype(wide)).astype(wide)
    out[place].store((top, left), total.astype(out.dtype))


@func
def multiply_squares(out: Dynamic, a: Dynamic, b: Dynamic, wide: Dynamic) -> None:
    place, x, y = _place(CUBE_POS_Z, out.shape[:-2]), UNIT_POS_X, UNIT_POS_Y
    row, column = CUBE_POS_Y * SQUARE + y, CUBE_POS_X * SQUARE + x
    height, width = out.shape[-2:]
    depth = a.shape[-1]
    rows, columns, total = shared((SQUARE, SQUARE), wide), shared((SQUARE, SQUARE), wide), cast(0, wide)
    for start in range(0, depth, SQUARE):
        rows[y, x] = cast(a[place][row, start + x], wide) if row < height and start + x < depth else 0
        columns[y, x] = cast(b[place][start + y, column], wide) if start + y < depth and column < width else 0
        sync_cube()
        for step in unroll(SQUARE):
            total += rows[y, step] * columns[step, x]
        sync_cube()
    if row < height and column < width:
        out[place][row, column] = cast(total, out.dtype)
