"""The interpreter's model of the matrix instructions."""

import numpy as np
from numpy.testing import assert_array_equal

import rudac as rd
from rudac.ir.interpret import matrices


def test_fragments_are_those_of_the_ptx_manual():
    """Element i of a lane, by the manual's formulas for m16n8k16."""
    random = np.random.default_rng(0)
    a, b, c = (random.integers(-3, 4, shape).astype(float) for shape in ((16, 16), (16, 8), (16, 8)))
    group, thread = divmod(np.arange(32), 4)
    of_a = [a[group + 8 * (i in (2, 3, 6, 7)), thread * 2 + (i & 1) + 8 * (i >= 4)] for i in range(8)]
    of_b = [b[thread * 2 + (i & 1) + 8 * (i >= 2), group] for i in range(4)]
    of_c, wanted = ([x[group + 8 * (i >= 2), thread * 2 + (i & 1)] for i in range(4)] for x in (c, a @ b + c))
    words = [matrices.pack(*(of_a + of_b)[at : at + 2], rd.f16) for at in range(0, 12, 2)]
    assert_array_equal(matrices.mma([*words, *of_c], "f16"), wanted)


def test_fragments_of_bytes_are_those_of_the_ptx_manual():
    """By its formulas for m16n8k32. The sums wrap."""
    random = np.random.default_rng(0)
    a, b, c = random.integers(0, 256, (16, 32)), random.integers(-128, 128, (32, 8)), np.full((16, 8), 2**31 - 1)
    group, thread = divmod(np.arange(32), 4)
    of_a = [a[group + 8 * (i // 4 % 2), thread * 4 + (i & 3) + 16 * (i >= 8)] for i in range(16)]
    of_b = [b[thread * 4 + (i & 3) + 16 * (i >= 4), group] for i in range(8)]
    of_c, wanted = ([x[group + 8 * (i >= 2), thread * 2 + (i & 1)] for i in range(4)] for x in (c, a @ b + c))
    words = np.stack(of_a + of_b, axis=1).astype(np.uint8).view(np.uint32).T
    assert_array_equal(matrices.mma([*words, *of_c], "u8", "i8"), np.array(wanted).astype(np.int32))


def test_fragments_of_tf32_are_those_of_the_ptx_manual():
    """By its formulas for m16n8k8."""
    random = np.random.default_rng(0)
    a, b, c = (random.integers(-3, 4, shape).astype(np.float32) for shape in ((16, 8), (8, 8), (16, 8)))
    group, thread = divmod(np.arange(32), 4)
    of_a = [a[group + 8 * (i & 1), thread + 4 * (i >= 2)] for i in range(4)]
    of_b = [b[thread + 4 * i, group] for i in range(2)]
    of_c, wanted = ([x[group + 8 * (i >= 2), thread * 2 + (i & 1)] for i in range(4)] for x in (c, a @ b + c))
    assert_array_equal(matrices.mma([*(x.view(np.uint32) for x in of_a + of_b), *of_c], "tf32"), wanted)


def test_ldmatrix_gives_each_lane_its_pair_of_a_row():
    group, thread = divmod(np.arange(32), 4)
    rows = np.arange(256, dtype=np.uint16).reshape(32, 8)
    for transposed in False, True:
        for matrix, word in zip(
            rows.reshape(4, 8, 8), matrices.ldmatrix(rows.view(np.uint32), transposed), strict=True
        ):
            matrix = matrix.T if transposed else matrix
            assert_array_equal([word & 0xFFFF, word >> 16], [matrix[group, thread * 2], matrix[group, thread * 2 + 1]])
