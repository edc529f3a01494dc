"""The causal depthwise convolution, against the plain algorithm in NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rudac as rd
from rudac import ops
from tests.support.convolution import check, sample
from tests.support.references import assert_as_exact, convolution, expectations, scattered

BF16 = rd.bf16.numpy


@pytest.mark.parametrize("shape", [(2, 70, 300), (1, 0, 5), (3, 1, 256), (1, 2, 7), (1, 33, 1), (1, 131, 520)], ids=str)
def test_any_batch_length_and_channels(shape, op_device):
    check(*sample(*shape), op_device, activation="silu")


@pytest.mark.long
def test_packed_sequences_in_strided_views(op_device):
    offsets = np.cumsum([0, 40, 0, 1, 2, 0, 33, 3])
    arrays, grads = sample(1, offsets[-1], 20, 3, BF16, len(offsets) - 1)
    check([*map(scattered, arrays)], [*map(scattered, grads)], op_device, cu_seqlens=offsets)


@pytest.mark.parametrize("seed", range(8))
def test_random_options(seed):
    random = np.random.default_rng(seed)
    dtype, taps = [np.float32, np.float16, BF16, np.float64][seed % 4], [1, 2, 4, 5, 9, 1, 40, 3][seed]
    tokens, sequences = int(random.integers(1, 70)), [None, 3][random.integers(2)]
    offsets = sequences and np.array([0, *sorted(random.integers(0, tokens, 2)), tokens], np.int32)
    options = {
        "activation": [None, "silu"][random.integers(2)],
        "cu_seqlens": offsets,
        "bare": bool(random.integers(2)),
    }
    check(*sample(1 if sequences else 2, tokens, 3, taps, dtype, sequences), "interpret", **options)


def test_decoding_continues_in_a_cache_that_has_channels_first(op_device):
    (x, weight, bias, state), grads = sample(2, 12, 300)
    wanted = expectations(convolution, (x, weight, bias, state), grads, activation="silu")[0]
    cache = np.zeros((2, 300, 4), np.float32)
    cache.mT[:, 1:] = state
    parts = np.split(x, [1, 1, 3, 11], axis=1)
    outs = [
        ops.causal_conv1d_update(part, cache.mT, weight, bias, activation="silu", device=op_device) for part in parts
    ]
    assert_as_exact([np.concatenate(outs, axis=1)], [wanted])
    assert_array_equal(cache.mT, x[:, -4:])


def test_a_nan_reaches_only_the_next_few_tokens(op_device):
    (x, weight, bias, state), _ = sample(1, 70, 5)
    x[0, 30] = np.nan
    out, _ = ops.causal_conv1d(x, weight, bias, activation="silu", initial_state=state, device=op_device)
    assert np.isnan(out).any(axis=2).nonzero()[1].tolist() == [30, 31, 32, 33]


@pytest.mark.parametrize("shape", [(0, 5, 3), (2, 5, 0)], ids=str)
def test_nothing_to_do(shape, op_device):
    (x, weight, bias, state), (grad, grad_state) = sample(*shape)
    options = {"activation": "silu", "initial_state": state, "device": op_device}
    assert [result.shape for result in ops.causal_conv1d(x, weight, bias, **options)] == [x.shape, state.shape]
    gradients = ops.causal_conv1d_backward(grad, x, weight, bias, grad_state=grad_state, **options)
    for found, like in zip(gradients, (x, weight, bias, state), strict=True):
        assert_array_equal(found, np.zeros_like(like), strict=True)


def floats(*shape):
    return np.zeros(shape, np.float32)


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        (ops.causal_conv1d, {"x": floats(6, 3)}, "'x' must have 3 axes"),
        (ops.causal_conv1d, {"weight": floats(3, 1, 4)}, "'weight' must be"),
        (ops.causal_conv1d, {"weight": floats(4, 3)}, "'weight' must be"),
        (ops.causal_conv1d, {"weight": floats(3, 0)}, "between 1 and"),
        (ops.causal_conv1d, {"bias": floats(4)}, "'bias'"),
        (ops.causal_conv1d, {"activation": "relu"}, "'activation'"),
        (ops.causal_conv1d, {"initial_state": floats(1, 4, 3)}, "'initial_state' must have the shape"),
        (ops.causal_conv1d, {"cu_seqlens": np.int32([0, 5])}, "'cu_seqlens' must"),
        (ops.causal_conv1d_update, {"state": floats(1, 2, 3)}, "'state' must hold"),
        (ops.causal_conv1d_update, {"state": floats(2, 3, 3)}, "'state' must have the shape"),
        (ops.causal_conv1d_backward, {"grad": floats(1, 5, 3)}, "'grad' must have the shape"),
        (ops.causal_conv1d_backward, {"grad": floats(1, 6, 3), "grad_state": floats(3, 3)}, "'grad_state'"),
    ],
)
def test_refusals(op, changes, message):
    with pytest.raises(rd.ArgumentError, match=message):
        op(**{"x": floats(1, 6, 3), "weight": floats(3, 4)} | changes, device="interpret")
