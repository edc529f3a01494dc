"""Random arguments for the causal convolution, and a check of its ops on them."""

import numpy as np
from numpy.testing import assert_array_equal

from rudac import ops
from tests.support.references import assert_as_exact, convolution, expectations


def sample(batch, tokens, channels, taps=4, dtype=np.float32, sequences=None):
    """x, weight, bias and state, and gradients for the two results."""
    random = np.random.default_rng(0)
    rows, state = (batch, tokens, channels), (sequences or batch, taps - 1, channels)
    shapes = rows, (channels, taps), channels, state, rows, state
    arrays = [random.standard_normal(shape).astype(dtype) for shape in shapes]
    return arrays[:4], arrays[4:]


def check(arrays, grads, device, bare=False, **options):
    """Both passes against the reference. If `bare`, the ops get no bias and no state."""
    x, weight, bias, state = arrays
    if bare:
        arrays, grads = [x, weight, 0 * bias, 0 * state], [grads[0], 0 * grads[1]]
        bias = state = None
    expected = expectations(convolution, arrays, grads, **options)
    options |= {"initial_state": state, "device": device}
    results = ops.causal_conv1d(x, weight, bias, **options)
    results += ops.causal_conv1d_backward(grads[0], x, weight, bias, grad_state=None if bare else grads[1], **options)
    assert {result.dtype for result in results} == {x.dtype}
    assert_as_exact(results, expected)
    assert_array_equal(results[1], expected[1][0])
