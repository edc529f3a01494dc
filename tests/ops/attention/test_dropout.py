"""Dropout drops the weights that its documented addressing names."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.fuzz.random_attention import in_one_call, multipliers, philox
from tests.support.attention import SIZE, normal


def test_the_reference_generator_gives_the_published_words():
    assert philox(0, np.uint64([0])).tolist() == [[0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]]
    assert philox(0x0123456789ABCDEF, np.uint64([2**32])).tolist() == [[0xD9412D6A, 0x59DD3F68, 0x9D46A012, 0x5D27DDD9]]


@pytest.mark.parametrize("offset", [2**32 - 4, 2**64 - 4])
@pytest.mark.parametrize("length", [15, 37])
def test_dropout_follows_the_indexed_addressing(op_device, offset, length):
    """With identities for v and the gradient, the result is the mask, and dv is its transpose."""
    eye = np.broadcast_to(np.eye(length, 40, dtype=np.float32)[:, None], (2, length, 3, 40))
    options = {"dropout": 0.3, "seed": 0x0123456789ABCDEF, "offset": offset}
    wanted = multipliers((2, 3, length, length), **options) / length
    for device in op_device, "interpret":
        out, *_, dv = in_one_call(eye, 0 * eye[..., :8], eye[..., :8], eye, **options, device=device)
        assert_allclose(out.swapaxes(1, 2)[..., :length], wanted, rtol=1e-5)
        assert_allclose(dv.swapaxes(1, 2)[..., :length], wanted.swapaxes(2, 3), rtol=1e-5)


def test_dropping_everything():
    out, lse, *gradients = in_one_call(*normal(*[(1, 3, 1, SIZE)] * 4), dropout=1, device="interpret")
    assert np.isfinite(lse).all() and not np.any([out, *gradients])
