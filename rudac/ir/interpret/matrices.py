"""What the matrix instructions compute, in NumPy. The layouts are those of PTX's `mma.m16n8k16` and `ldmatrix`.

An 8 by 8 matrix of 16-bit floats is one word in each lane of a plane: row `lane // 4`, at columns `2 * (lane % 4)` and
the next. So a plane's words, taken in order, are the matrix in C order. Each operand has an item for each unit.
"""

from collections.abc import Sequence

import numpy as np

from rudac.ir import arithmetic
from rudac.ir.arithmetic import Array
from rudac.ir.dtypes import DType


def pack(low: Array, high: Array, dtype: DType) -> Array:
    return arithmetic.cast(np.stack([low, high], axis=1), dtype).view(np.uint32)[:, 0]


def ldmatrix(rows: Array, transposed: bool) -> list[Array]:
    """`rows` has the four words that each lane points at. Each group of eight lanes gives the rows of one matrix."""
    matrices = rows.view(np.uint16).reshape(-1, 4, 8, 8)
    if transposed:
        matrices = matrices.swapaxes(2, 3)
    return [matrices[:, number].flatten().view(np.uint32) for number in range(4)]


def _unpack(words: Array, dtype: DType) -> Array:
    """An 8 by 8 matrix for each plane."""
    return words.copy().view(dtype.numpy).astype(float).reshape(-1, 8, 8)


def dp4a(left: Array, right: Array, total: Array, dtype: DType) -> Array:
    for shift in range(0, 32, 8):
        first, second = ((word >> np.uint32(shift)).astype(dtype.numpy).astype(np.int32) for word in (left, right))
        total = np.add(total, first * second)
    return total


def mma(operands: Sequence[Array], dtype: DType) -> list[Array]:
    """Four words of A, two of B, and four sums. A's matrices go down before across, and B's are held transposed."""
    words, sums = operands[:6], operands[6:]
    a0, a1, a2, a3, b0, b1 = (_unpack(word, dtype) for word in words)
    product = np.block([[a0, a2], [a1, a3]]) @ np.block([[b0, b1]]).swapaxes(1, 2)
    # A lane holds two neighbours in a row of the upper half, and the same two of the lower half.
    parts = (product[:, row : row + 8, column::2].ravel() for row in (0, 8) for column in (0, 1))
    return [(part + start).astype(np.float32) for part, start in zip(parts, sums, strict=True)]
