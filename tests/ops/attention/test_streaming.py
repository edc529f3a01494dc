"""Keys that come a block at a time."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rudac as rd
from rudac import ops
from tests.fuzz.random_attention import check, in_blocks
from tests.support.attention import SIZE, normal


@pytest.mark.long
def test_streaming_equals_one_call(op_device):
    random = np.random.default_rng(3)
    for lengths in (230, 301), (5, 100), (120, 1):
        arrays = normal(*[(2, lengths[0], 4, SIZE)] * 2, *[(2, lengths[1], 2, SIZE)] * 2)
        options = {"causal": True, "align": "bottom_right", "dropout": 0.2, "seed": 7, "offset": 2**32 - 4}
        cuts = [[slice(0, 1), slice(1, 2)]]
        for side, length in zip("qk", lengths, strict=True):
            options[f"{side}_documents"] = np.cumsum(random.random((2, length)) < 0.01, axis=1)
            cuts.append([slice(length // 3, length), slice(0, 0), slice(0, length // 3)])
        check(arrays, options, op_device, partial(in_blocks, cuts))


def test_a_stream_of_one_key_at_a_time_that_is_rounded_at_the_end():
    q, k, v = normal(*[(1, 9, 1, SIZE)] * 3, dtype=np.float16)
    state = ops.attention_start(q, v, device="interpret")
    for at in range(9):
        ops.attention_step(state, q, k[:, at, None], v[:, at, None], k_start=at, k_total=9, device="interpret")
    out, _ = ops.attention_finish(state, dtype=rd.f16, device="interpret")
    assert_allclose(out, ops.attention(q, k, v, device="interpret"), rtol=1e-3, strict=True)
