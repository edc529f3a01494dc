"""Which keys a query sees: causal masks, windows, documents and positions."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from rudac import ops
from tests.support.attention import FAR, SIZE, firsts, normal, tokens


def test_no_visible_key(run):
    out, lse, dq, _, dv = run(tokens(0, 0, 0), tokens(1), tokens(5), causal=True)
    assert (firsts(out), lse.ravel().tolist()) == ([0, 0, 5], [-math.inf, -math.inf, 0])
    assert not dq.any() and (dv == 1).all()


def test_alignment_and_window(run):
    v = tokens(1, 2, 3, 4)
    assert firsts(run(tokens(0, 0), v, v, causal=True)[0]) == pytest.approx([2, 2.5])
    assert firsts(run(tokens(0, 0), v, v, causal=True, align="top_left")[0]) == pytest.approx([1, 1.5])
    assert firsts(run(0 * v, v, v, causal=True, window=(1, None))[0]) == pytest.approx([1, 1.5, 2.5, 3.5])


@pytest.mark.long
@pytest.mark.parametrize("poisoned", ["q", "k", "v", "grad"])
@pytest.mark.parametrize(("copies", "other"), [(1, 1), (1, -1), (70, 1)])
def test_nan_in_another_document(run, poisoned, copies, other):
    arrays = {"q": tokens(0, 0, 0, 0), "k": tokens(1, 2, 3, 4), "v": tokens(1, 3, 5, 7), "grad": tokens(1, 1, 1, 1)}
    arrays = {name: x.repeat(copies, axis=1) for name, x in arrays.items()}
    labels = dict.fromkeys(("q_documents", "k_documents"), np.repeat([[0, 0, other, other]], copies, axis=1))
    clean = run(**arrays, **labels)
    arrays[poisoned][:, 2 * copies :] = tokens(math.nan, math.inf).repeat(copies, axis=1)
    found, kept = run(**arrays, **labels), slice(None if other < 0 else 2 * copies)
    assert firsts(found[0])[: 2 * copies] == pytest.approx([2] * 2 * copies)
    for at in 0, 2, 3, 4:
        assert_allclose(found[at][:, kept], clean[at][:, kept], atol=1e-5, equal_nan=False)
    assert other < 0 or not np.isfinite(found[2][:, 2 * copies :]).all()


def test_empty_packed_sequences(run):
    labels = {"q_documents": np.array([[1, 1, 2]]), "k_documents": np.array([[0, 0, 2]])}
    out, *_, dv = run(tokens(0, 0, 0), tokens(1, 1, 1), tokens(1, 2, 7), **labels)
    assert (firsts(out), firsts(dv)) == ([0, 0, 7], [0, 0, 1])


def test_positions_at_the_ends_of_their_range(run):
    places, v = np.array([[-FAR - 1, -1, 0, FAR]]), tokens(1, 2, 3, 4)
    out = run(0 * v, v, v, causal=True, window=(FAR, None), q_positions=places, k_positions=places)[0]
    assert firsts(out) == pytest.approx([1, 1.5, 2.5, 3.5])


def test_unsigned_documents_are_never_padding():
    v, labels = tokens(1, 3, 5), dict.fromkeys(("q_documents", "k_documents"), np.uint64([[2**63, 2**63, 0]]))
    assert firsts(ops.attention(0 * v, v, v, **labels, device="interpret")) == [2, 2, 5]


def test_documents_without_keys_or_queries(run):
    """Whole blocks on each side have nothing to meet."""
    labels = {"q_documents": np.repeat([[5, -1, 7]], 70, axis=1), "k_documents": np.repeat([[7, 3, -1]], 70, axis=1)}
    v = tokens(1, 2, 3).repeat(70, axis=1)
    out, *_, dv = run(0 * v, v, v, **labels)
    assert firsts(out) == pytest.approx([0] * 140 + [1] * 70)
    # On CUDA, `exp2` may be 2 ulp off in each pass, on top of the rounding of `lse`.
    assert firsts(dv) == pytest.approx([1] * 70 + [0] * 140, rel=2e-6)


@pytest.mark.parametrize("shape", [(0, 3, 2, SIZE), (1, 0, 2, SIZE), (1, 3, 0, SIZE)])
def test_no_queries(run, shape):
    q, k = normal(shape, (shape[0], 5, 2, SIZE))
    *_, dq, dk, dv = run(q, k, k)
    assert (dq.shape, dk.shape) == (q.shape, k.shape) and not np.any([dk, dv])
