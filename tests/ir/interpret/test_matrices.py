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
    assert_array_equal(matrices.mma([*words, *of_c], rd.f16), wanted)


def test_ldmatrix_gives_each_lane_its_pair_of_a_row():
    group, thread = divmod(np.arange(32), 4)
    rows = np.arange(256, dtype=np.uint16).reshape(32, 8)
    for transposed in False, True:
        for matrix, word in zip(
            rows.reshape(4, 8, 8), matrices.ldmatrix(rows.view(np.uint32), transposed), strict=True
        ):
            matrix = matrix.T if transposed else matrix
            assert_array_equal([word & 0xFFFF, word >> 16], [matrix[group, thread * 2], matrix[group, thread * 2 + 1]])
