"""Vulkan's cooperative matrices, in SPIR-V. `rudac.lower.spirv_upgrade` finishes the modules that have them."""

import itertools
from typing import NamedTuple

from rudac.ir.accessors import view_of
from rudac.ir.core import Op
from rudac.ir.dtypes import F32, U32, by_name
from rudac.lower.gpu.kernel import GpuKernel
from rudac.lower.mlir.code import Register

_POINTER = "!spirv.ptr<i32, Workgroup>"


class _Matrix(NamedTuple):
    """A matrix in shared memory, as blocks of the size that an instruction takes."""

    #: The pointer to the array of words, and its type.
    array: str
    array_type: str
    start: Register
    #: The words from one block to the next, down and across.
    steps: tuple[int, int]
    #: The operands that say how a block lies in memory.
    stride: str
    layout: str
    block_type: str


class CooperativeMatrices(GpuKernel):
    def _matrix(self, op: Op, number: int, block: tuple[int, int], use: str) -> _Matrix:
        """The op's result, left operand or right operand, by its number among those."""
        code = self.code
        words, index = op.args[2 * number : 2 * number + 2]
        view = view_of(words)
        memref = self.memrefs[view.buffer]
        dtype = by_name(op.attrs["dtype"]) if number else F32
        code.dtypes.add(dtype)
        stride, inner_axis = op.attrs["strides"][number], op.attrs["inner_axes"][number]
        down, across = (
            size * dtype.bits // 32 if axis == inner_axis else size * stride for axis, size in enumerate(block)
        )
        array_type = f"!spirv.ptr<!spirv.struct<(!spirv.array<{memref.size} x i32>)>, Workgroup>"
        return _Matrix(
            code.handle(f"builtin.unrealized_conversion_cast {memref.name} : {memref.type} to {array_type}"),
            array_type,
            (self.scalar(index) + self.number(view.offset)).resize(U32),
            (down, across),
            code.handle(f"spirv.Constant {stride} : i32"),
            "RowMajor" if inner_axis == 1 else "ColumnMajor",
            f"!spirv.coopmatrix<{block[0]}x{block[1]}x{dtype.name}, Subgroup, {use}>",
        )

    def _block_pointer(self, matrix: _Matrix, row: int, column: int) -> str:
        word = matrix.start + (row * matrix.steps[0] + column * matrix.steps[1])
        indices = f"{self.code.handle('spirv.Constant 0 : i32')}, {word}"
        types = f"{matrix.array_type}, i32, i32 -> {_POINTER}"
        return self.code.handle(f"spirv.AccessChain {matrix.array}[{indices}] : {types}")

    def _load_block(self, matrix: _Matrix, row: int, column: int) -> str:
        operands = f"{self._block_pointer(matrix, row, column)}, {matrix.stride}, <{matrix.layout}>"
        return self.code.handle(f"spirv.KHR.CooperativeMatrixLoad {operands} : {_POINTER}, i32 -> {matrix.block_type}")

    def _store_block(self, matrix: _Matrix, row: int, column: int, block: str) -> None:
        operands = f"{self._block_pointer(matrix, row, column)}, {block}, {matrix.stride}, <{matrix.layout}>"
        self.code.emit(f"spirv.KHR.CooperativeMatrixStore {operands} : {_POINTER}, {matrix.block_type}, i32")

    def emit_cooperative_product(self, op: Op) -> None:
        code = self.code
        height, width, depth = op.attrs["shape"]
        rows, columns, steps = map(range, op.attrs["counts"])
        out = self._matrix(op, 0, (height, width), "MatrixAcc")
        left = self._matrix(op, 1, (height, depth), "MatrixA")
        right = self._matrix(op, 2, (depth, width), "MatrixB")
        types = f"{left.block_type}, {right.block_type} -> {out.block_type}"

        zeros = code.handle(f"spirv.CompositeConstruct {code.constant(0, F32)} : (f32) -> {out.block_type}")
        sums = dict.fromkeys(itertools.product(rows, columns), zeros)
        for step in steps:
            lefts = [self._load_block(left, row, step) for row in rows]
            rights = [self._load_block(right, step, column) for column in columns]
            for (row, column), total in sums.items():
                operands = f"{lefts[row]}, {rights[column]}, {total}"
                sums[row, column] = code.handle(f"spirv.KHR.CooperativeMatrixMulAdd {operands} : {types}")
        for (row, column), total in sums.items():
            self._store_block(out, row, column, total)
