"""A group of maps on a CPU. A cube is one plane, and takes blocks of a matrix.

The arithmetic only ever sees whole vectors of neighbouring elements. If rows are short, a block is packed: its rows are
taken end to end, as one run. An operand that does not lie that way in memory is copied to or from scratch memory.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from rudac.ir.core import Value
from rudac.lower.tensor.groups import Group
from rudac.lower.tensor.kernels.axes import cube_offsets, grid
from rudac.lower.tensor.kernels.elements import Elements, Operand, Operands
from rudac.lower.tensor.kernels.maps import as_matrices
from rudac.lower.tensor.kernels.planes import cpu_plane_dim
from rudac.lower.tensor.writer import Expr, Writer, ceil_div

#: The elements of a block. Those of several operands fit in the first cache.
_BLOCK = 2048
#: If an operand is transposed, a block has several cache lines along both its sides.
_TRANSPOSED_BLOCK = 10240
_TRANSPOSED_WIDTH = 160
#: Shorter rows are packed, unless they are whole vectors. Longer ones lose little in their last vector.
_SHORT_ROW = 64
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
        length = self._columns.size
        return (length < _SHORT_ROW) & (length & (self._plane_dim - 1)).differs(0)

    def launch(self) -> None:
        w, rows, columns = self._w, self._rows, self._columns
        capacity = _TRANSPOSED_BLOCK if self._is_transposed else _BLOCK
        widest = w.select(rows.size > 1, _TRANSPOSED_WIDTH, capacity) if self._is_transposed else capacity
        width = w.on_host(columns.size.min(widest).max(1))
        # A packed block is whole vectors.
        height = w.on_host(w.select(self._is_packed, (capacity // width) & -self._plane_dim, capacity // width))
        blocks = w.on_host(ceil_div(rows.size, height))
        blocks_per_cube = 1 if rows.size.const == 1 or self._is_transposed else _BLOCKS_PER_CUBE
        cubes = grid(w, ceil_div(columns.size, width), ceil_div(blocks, blocks_per_cube), self._outer)
        with w.launch(self._group.name, cubes, self._plane_dim, self._plane_dim):
            everything = [*self._inputs, *self._outputs]
            size = capacity + w.machine.plane_dim
            for operand in everything:
                if self._is_copied(operand).const is not False:
                    self._scratch[operand] = w.array("shared", size, operand.dtype, uninitialised=True)
            starts = cube_offsets(w, self._outer, everything)
            left, first = w.cube_pos(0) * width, w.cube_pos(1) * blocks_per_cube
            with w.loop(first, blocks.min(first + blocks_per_cube)) as number:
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
        w, across = self._w, self._columns.strides[operand]
        is_run = across.equals(1) & (block.width >= w.machine.plane_dim)
        copy = partial(
            w.branch, is_run, partial(self._copy_rows, operand, block), partial(self._copy_elements, operand, block)
        )
        w.branch(across.equals(0) & (operand in self._inputs), partial(self._fill_rows, operand, block), copy)

    def _move(self, operand: Operand, position: Expr, in_scratch: Expr) -> None:
        w, scratch = self._w, self._scratch[operand]
        if operand in self._inputs:
            w.write(scratch, in_scratch, operand.read(w, position))
        else:
            operand.write(w, position, w.read(scratch, in_scratch))

    @contextmanager
    def _each_register(self, operand: Operand, block: _Block) -> Iterator[tuple[Expr, Expr, Expr]]:
        """Gives where a row starts, in the operand and in scratch memory, and a column. One register's lanes work."""
        w, lanes = self._w, self._w.machine.plane_dim
        with w.loop(0, block.width, lanes) as column, w.loop(0, block.height) as row:
            with w.when(w.unit_pos() < lanes):
                yield block.corners[operand] + row * self._rows.strides[operand], row * block.width, column
            w.do("sync_plane")

    def _copy_rows(self, operand: Operand, block: _Block) -> None:
        """A row's last register overlaps the one before it."""
        with self._each_register(operand, block) as (start, in_scratch, column):
            at = column.min(block.width - self._w.machine.plane_dim) + self._w.unit_pos()
            self._move(operand, start + at, in_scratch + at)

    def _fill_rows(self, operand: Operand, block: _Block) -> None:
        """If rows are shorter than a register, each spills into the next ones, which are filled later."""
        with self._each_register(operand, block) as (start, in_scratch, column):
            at = column.min(block.width - self._w.machine.plane_dim).max(0) + self._w.unit_pos()
            self._move(operand, start, in_scratch + at)

    def _copy_elements(self, operand: Operand, block: _Block) -> None:
        """The inner loop goes along the block's longer side, or along a transposed operand."""
        w = self._w
        down, across = self._rows.strides[operand], self._columns.strides[operand]
        goes_down = (block.height > block.width) | (down.equals(1) & (block.height >= w.machine.plane_dim))

        def inner_and_outer(of_rows: Expr, of_columns: Expr) -> tuple[Expr, Expr]:
            return w.select(goes_down, of_rows, of_columns), w.select(goes_down, of_columns, of_rows)

        length, count = inner_and_outer(block.height, block.width)
        step, line_step = inner_and_outer(down, across)
        scratch_step, scratch_line_step = inner_and_outer(block.width, w(1))
        with w.when(w.unit_pos().equals(0)), w.loop(0, count) as line, w.loop(0, length) as at:
            position = block.corners[operand] + line * line_step + at * step
            self._move(operand, position, line * scratch_line_step + at * scratch_step)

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
