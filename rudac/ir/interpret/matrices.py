"""What the matrix instructions compute, in NumPy. The layouts are those of PTX's `mma` and `ldmatrix`.

An 8 by 8 matrix of 16-bit floats is one word in each lane of a plane: row `lane // 4`, at columns `2 * (lane % 4)` and
the next. So a plane's words, taken in order, are the matrix in C order. The same holds for 8 by 16 bytes, and for
8 by 4 of tf32. Each operand has an item for each unit.
"""

from collections.abc import Sequence

import numpy as np

from rudac.ir import arithmetic
from rudac.ir.arithmetic import Array
from rudac.ir.core import Op
from rudac.ir.dtypes import DType, by_name

#: The low bits of an f32, which a tf32 lacks.
_DROPPED_BITS = 13


def pack(low: Array, high: Array, dtype: DType) -> Array:
    return arithmetic.cast(np.stack([low, high], axis=1), dtype).view(np.uint32)[:, 0]


def ldmatrix(rows: Array, transposed: bool) -> list[Array]:
    """`rows` has the four words that each lane points at. Each group of eight lanes gives the rows of one matrix."""
    matrices = rows.view(np.uint16).reshape(-1, 4, 8, 8)
    if transposed:
        matrices = matrices.swapaxes(2, 3)
    return [matrices[:, number].flatten().view(np.uint32) for number in range(4)]


def round_to_tf32(words: Array) -> Array:
    """The bits of f32 as the nearest tf32, with ties away from zero, as by `cvt.rna`."""
    rounded = (words + np.uint32(1 << _DROPPED_BITS - 1)) >> _DROPPED_BITS << _DROPPED_BITS
    return np.where(np.isnan(words.view(np.float32)), np.float32(np.nan), rounded.view(np.float32))


def _unpack(words: Array, dtype: str) -> Array:
    """A matrix of 8 rows for each plane."""
    elements = round_to_tf32(words.copy()) if dtype == "tf32" else words.copy().view(by_name(dtype).numpy)
    return elements.astype(float).reshape(len(words) // 32, 8, -1)


def dp4a(left: Array, right: Array, total: Array, dtype: DType) -> Array:
    for shift in range(0, 32, 8):
        first, second = ((word >> np.uint32(shift)).astype(dtype.numpy).astype(np.int32) for word in (left, right))
        total = np.add(total, first * second)
    return total


def mma(operands: Sequence[Array], dtype: str, right_dtype: str | None = None) -> list[Array]:
    """Four words of A, two of B, and four sums. A's matrices go down before across, and B's are held transposed."""
    words, sums = operands[:6], operands[6:]
    a0, a1, a2, a3 = (_unpack(word, dtype) for word in words[:4])
    b0, b1 = (_unpack(word, right_dtype or dtype) for word in words[4:])
    product = np.block([[a0, a2], [a1, a3]]) @ np.block([[b0, b1]]).swapaxes(1, 2)
    # A lane holds two neighbours in a row of the upper half, and the same two of the lower half.
    parts = (product[:, row : row + 8, column::2].ravel() for row in (0, 8) for column in (0, 1))
    totals = [part + start for part, start in zip(parts, sums, strict=True)]
    if dtype in ("i8", "u8"):
        return [total.astype(np.int64).astype(np.int32) for total in totals]
    return [total.astype(np.float32) for total in totals]


class CooperativeProduct:
    """Its matrices are numbered as its operands are: the result, the left and the right. `starts` has their indices.

    Vulkan does not say which lane holds what. Here the lanes take a matrix's words in turn.
    """

    def __init__(self, op: Op, plane_dim: int, starts: Sequence[Array]) -> None:
        self._dtype = by_name(op.attrs["dtype"])
        self._strides, self._inner_axes = op.attrs["strides"], op.attrs["inner_axes"]
        self._plane_dim = plane_dim
        self._starts = starts
        rows, columns, depth = np.multiply(op.attrs["shape"], op.attrs["counts"])
        shapes = [(rows, columns), (rows, depth), (depth, columns)]
        #: With the contiguous axis last.
        self._shapes = [shape if axis else shape[::-1] for shape, axis in zip(shapes, self._inner_axes, strict=True)]

    def is_misplaced(self) -> Array:
        """For each unit, whether a matrix is not aligned to 16 bytes, or is not where its plane's first lane says."""
        starts = np.reshape(self._starts, (3, -1, self._plane_dim))
        is_misaligned = (starts | np.reshape(self._strides, (3, 1, 1))) % 4 != 0
        return (is_misaligned | (starts != starts[:, :, :1])).any(axis=0).ravel()

    def words(self, matrix: int) -> list[Array]:
        """For each turn, the word that each unit takes."""
        lines, length = self._shapes[matrix]
        offsets = np.arange(lines)[:, None] * self._strides[matrix] + np.arange(length // 2 if matrix else length)
        start = self._starts[matrix]
        return [start + np.resize(turn, len(start)) for turn in offsets.reshape(-1, self._plane_dim)]

    def _operand(self, matrix: int, turns: Sequence[Array]) -> Array:
        by_plane = np.reshape(turns, (len(turns), -1, self._plane_dim)).swapaxes(0, 1).flatten()
        lines = by_plane.view(self._dtype.numpy).astype(float).reshape(-1, *self._shapes[matrix])
        return lines if self._inner_axes[matrix] else lines.swapaxes(1, 2)

    def multiply(self, lefts: Sequence[Array], rights: Sequence[Array]) -> list[Array]:
        """From the operands' words in each turn, the result's."""
        product = (self._operand(1, lefts) @ self._operand(2, rights)).astype(np.float32)
        lines = product if self._inner_axes[0] else product.swapaxes(1, 2)
        turns = lines.reshape(len(lines), -1, self._plane_dim).swapaxes(0, 1)
        return [turn.flatten().view(np.uint32) for turn in turns]
