"""A group of maps on a CPU. A cube is one plane, and takes blocks of a matrix.

The arithmetic only ever sees whole vectors of neighbouring elements. If rows are short, a block is packed: its rows are
taken end to end, as one run. An operand that does not lie that way in memory is copied to or from scratch memory.
"""

from functools import partial
from typing import NamedTuple

from rudac.ir.core import Value
from rudac.lower.tensor.fusion.groups import Group
from rudac.lower.tensor.kernels.axes import cube_offsets, grid
from rudac.lower.tensor.kernels.elements import Elements, Operand, Operands
from rudac.lower.tensor.kernels.maps import as_matrices
from rudac.lower.tensor.kernels.planes import cpu_plane_dim
from rudac.lower.tensor.writer import Expr, Writer, ceil_div

#: The elements of a block. Those of several operands fit in the first cache.
_BLOCK = 2048
#: The width of a block if an operand is transposed.
_SQUARE = 64
#: Shorter rows are packed. Up to the second length they are if that needs hardly any copying.
_SHORT_ROW = 12
_MEDIUM_ROW = 64
#: A cube takes so many blocks, one below the other. It copies an operand that is the same in all rows only once.
_BLOCKS_PER_CUBE = 8


class _Block(NamedTuple):
    #: Where each operand's first element is.
    corners: dict[Operand, Expr]
    height: Expr
    width: Expr


class _MapKernel:
    def __init__(self, w: Writer, group: Group) -> None:
        self._w = w
        self._group = group
        self._operands = Operands(w, group)
        self._plane_dim = cpu_plane_dim(group, w.machine)
        # A region that reads along a row does so by vectors only if it is plain which of its indices moves.
        has_reads = bool(group.captured())
        matrices = as_matrices(w, group, self._operands, keeps_strides=has_reads)
        self._inputs, self._outputs, self._outer, self._rows, self._columns, self._is_transposed = matrices
        self._is_packed = w(False) if has_reads or self._rows.size.const == 1 else w.on_host(self._should_pack())
        self._scratch: dict[Operand, Value] = {}

    def _should_pack(self) -> Expr:
        w, rows, columns = self._w, self._rows, self._columns
        is_cheap = w.all(stride.equals(columns.size) | stride.equals(0) for stride in rows.strides.values())
        return columns.size < w.select(is_cheap, _MEDIUM_ROW, _SHORT_ROW)

    def launch(self) -> None:
        w, rows, columns = self._w, self._rows, self._columns
        widest = w.select(rows.size > 1, _SQUARE, _BLOCK) if self._is_transposed else _BLOCK
        width = w.on_host(columns.size.min(widest).max(1))
        # A packed block is whole vectors.
        height = w.on_host(w.select(self._is_packed, (_BLOCK // width) & -self._plane_dim, _BLOCK // width))
        blocks_per_cube = 1 if rows.size.const == 1 else _BLOCKS_PER_CUBE
        cubes = grid(w, ceil_div(columns.size, width), ceil_div(rows.size, height * blocks_per_cube), self._outer)
        with w.launch(self._group.name, cubes, self._plane_dim, self._plane_dim):
            everything = [*self._inputs, *self._outputs]
            for operand in everything:
                if self._is_copied(operand).const is not False:
                    self._scratch[operand] = w.array("shared", _BLOCK, operand.dtype, uninitialised=True)
            starts = cube_offsets(w, self._outer, everything)
            left, first = w.cube_pos(0) * width, w.cube_pos(1) * blocks_per_cube
            with w.loop(first, ceil_div(rows.size, height).min(first + blocks_per_cube)) as number:
                top = number * height
                corners = {x: start + top * rows.strides[x] + left * columns.strides[x] for x, start in starts.items()}
                block = _Block(corners, (rows.size - top).min(height), (columns.size - left).min(width))
                self._take_block(block, is_first=number.equals(first))

    # How an operand lies

    def _has_step(self, operand: Operand, step: int) -> Expr:
        """Whether it moves on by that step from each element of a run to the next."""
        continues = self._rows.strides[operand].equals(self._columns.size * step)
        return self._columns.strides[operand].equals(step) & (~self._is_packed | continues)

    def _is_copied(self, operand: Operand) -> Expr:
        is_copied = ~self._has_step(operand, 1)
        return is_copied & ~self._has_step(operand, 0) if operand in self._inputs else is_copied

    # A block

    def _take_block(self, block: _Block, is_first: Expr) -> None:
        w = self._w
        for operand in self._inputs:
            if operand in self._scratch:
                with w.when(self._is_copied(operand) & (is_first | self._rows.strides[operand].differs(0))):
                    self._copy(operand, block)
        w.do("sync_plane")
        length = w.select(self._is_packed, block.height * block.width, block.width)
        with w.loop(0, w.select(self._is_packed, 1, block.height)) as run:
            starts = {x: corner + run * self._rows.strides[x] for x, corner in block.corners.items()}
            with w.loop(w.unit_pos(), length, self._plane_dim) as at:
                self._compute(starts, at, in_scratch=run * block.width + at)
        w.do("sync_plane")
        for operand in self._outputs:
            if operand in self._scratch:
                with w.when(self._is_copied(operand)):
                    self._copy(operand, block)

    def _copy(self, operand: Operand, block: _Block) -> None:
        """Element by element, with the inner loop along the block's longer side, or along a transposed operand."""
        w, scratch = self._w, self._scratch[operand]
        down, across = self._rows.strides[operand], self._columns.strides[operand]
        goes_down = (block.height > block.width) | (down.equals(1) & (block.height > _SHORT_ROW))

        def inner_and_outer(of_rows: Expr, of_columns: Expr) -> tuple[Expr, Expr]:
            return w.select(goes_down, of_rows, of_columns), w.select(goes_down, of_columns, of_rows)

        length, count = inner_and_outer(block.height, block.width)
        step, line_step = inner_and_outer(down, across)
        scratch_step, scratch_line_step = inner_and_outer(block.width, w(1))
        with w.when(w.unit_pos().equals(0)), w.loop(0, count) as line, w.loop(0, length) as at:
            position = block.corners[operand] + line * line_step + at * step
            in_scratch = line * scratch_line_step + at * scratch_step
            if operand in self._inputs:
                w.write(scratch, in_scratch, operand.read(w, position))
            else:
                operand.write(w, position, w.read(scratch, in_scratch))

    def _compute(self, starts: dict[Operand, Expr], at: Expr, in_scratch: Expr) -> None:
        w = self._w

        def fetch(operand: Operand) -> Expr:
            def otherwise() -> list[Expr]:
                is_repeated = self._has_step(operand, 0) if operand in self._scratch else True
                repeated = partial(operand.read, w, starts[operand])
                return w.branch(is_repeated, lambda: [repeated()], lambda: [w.read(self._scratch[operand], in_scratch)])

            return w.branch(self._has_step(operand, 1), lambda: [operand.read(w, starts[operand] + at)], otherwise)[0]

        def store(operand: Operand, value: Expr) -> None:
            w.branch(
                self._has_step(operand, 1),
                lambda: operand.write(w, starts[operand] + at, value),
                lambda: w.write(self._scratch[operand], in_scratch, value),
            )

        elements = Elements(w, self._operands, fetch)
        elements.fetch_for(self._group.members)
        for member, output in self._operands.outputs.items():
            store(output, elements.get(member))


def launch_map(w: Writer, group: Group) -> None:
    _MapKernel(w, group).launch()
