"""What the kernels for a group of maps share: its axes, as matrices of rows and columns."""

from typing import NamedTuple

from rudac.lower.tensor.groups import Group
from rudac.lower.tensor.kernels.axes import Axis, contiguous_axis, group_axis, merge, with_last
from rudac.lower.tensor.kernels.elements import Operand, Operands
from rudac.lower.tensor.writer import Writer


class Matrices(NamedTuple):
    """A matrix for each place along the `outer` axes. The result is contiguous along a row, if it is along any axis."""

    inputs: list[Operand]
    outputs: list[Operand]
    outer: list[Axis]
    rows: Axis
    columns: Axis
    #: Whether some operand is contiguous down the columns, so that blocks had better be square.
    is_transposed: bool


def _is_dense(w: Writer, operand: Operand, axes: list[Axis]) -> bool:
    expected = w(1)
    for axis in reversed(axes):
        if not axis.strides[operand].equals(expected).const:
            return False
        expected *= axis.size
    return True


def as_matrices(w: Writer, group: Group, operands: Operands, keeps_strides: bool = False) -> Matrices:
    """With `keeps_strides`, what is known now of the strides along a row stays known."""
    inputs, outputs = operands.sources(group.members), list(operands.outputs.values())
    everything = [*outputs[::-1], *inputs]
    numbers = with_last(group.rows, contiguous_axis(everything[:1], group.rows))
    # An operand that is broadcast along a row is read once for the row, in whatever order it lies.
    matrices = [x for x in everything if x.buffer is not None and numbers and numbers[-1] in x.layout]
    down = contiguous_axis(matrices, numbers[:-1])
    numbers[:-1] = with_last(numbers[:-1], down)
    axes = [group_axis(w, number, group.last.sizes[number], everything) for number in numbers]

    columns, rest = merge(w, axes, everything, skips_single=not keeps_strides)
    rows, outer = merge(w, rest, everything, skips_single=True)
    rows, columns = rows.on_host(), columns.on_host()
    for operand in everything:
        if _is_dense(w, operand, axes):
            rows.strides[operand], columns.strides[operand] = columns.size, w(1)
    return Matrices(inputs, outputs, [axis.on_host() for axis in outer], rows, columns, down is not None)
