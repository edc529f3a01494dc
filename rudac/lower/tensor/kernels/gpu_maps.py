"""A group of maps on a GPU. A cube takes a block of a matrix, whose elements go to its units in turn."""

from rudac.ir.dtypes import I64, U32
from rudac.lower.tensor.groups import Group
from rudac.lower.tensor.kernels.axes import cube_offsets, grid
from rudac.lower.tensor.kernels.elements import Elements, Operand, Operands
from rudac.lower.tensor.kernels.maps import as_matrices
from rudac.lower.tensor.writer import Expr, Writer, ceil_div

#: A unit reads for so many elements before it computes any, or too few loads would be in flight.
_ELEMENTS_PER_UNIT = 4
#: Code that costs more is bound by arithmetic, and is not repeated.
_MAX_REPEATED_COST = 100
#: The width of a block if an operand is transposed. Its reads then share cache lines with those of the next rows.
_SQUARE = 32


def launch_map(w: Writer, group: Group) -> None:
    operands = Operands(w, group)
    inputs, outputs, outer, rows, columns, is_transposed = as_matrices(w, group, operands)
    units = w.machine.default_units
    repeats = _ELEMENTS_PER_UNIT if group.cost <= _MAX_REPEATED_COST and units % _SQUARE == 0 else 1
    capacity = units * repeats
    widest = w.select(rows.size >= _SQUARE, min(_SQUARE, capacity), capacity) if is_transposed else capacity
    width = w(capacity) if rows.size.const == 1 else w.on_host(columns.size.min(widest).max(1))
    height = w.on_host(capacity // width)

    with w.launch(group.name, grid(w, ceil_div(columns.size, width), ceil_div(rows.size, height), outer), units):
        left, top = w.cube_pos(0) * width, w.cube_pos(1) * height
        corners = {
            x: start + top * rows.strides[x] + left * columns.strides[x]
            for x, start in cube_offsets(w, outer, [*inputs, *outputs]).items()
        }
        # The elements that are inside the matrix come first in the block.
        count = (rows.size - top).min(height) * (columns.size - left).min(width)
        inside = (columns.size - left).min(width).cast(U32)

        def positions(number: Expr) -> dict[Operand, Expr]:
            row = w(0) if rows.size.const == 1 else (number.cast(U32) // inside).cast(I64)
            column = number - row * inside.cast(I64)
            return {x: corner + row * rows.strides[x] + column * columns.strides[x] for x, corner in corners.items()}

        unit = w.unit_pos()
        with w.when(unit < count):
            # Past the block's end, a unit reads its first element again. A branch would make the reads wait.
            exists = [w(True), *(unit + step * units < count for step in range(1, repeats))]
            places = [positions(w.select(exists[step], unit + step * units, unit)) for step in range(repeats)]
            fetched = [{x: x.read(w, place[x]) for x in inputs} for place in places]
            for is_inside, place, values in zip(exists, places, fetched, strict=True):
                with w.when(is_inside):
                    elements = Elements(w, operands, values.__getitem__)
                    for member, output in operands.outputs.items():
                        output.write(w, place[output], elements.get(member))
