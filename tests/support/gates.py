"""Random arguments for the gates and the norm, and checks of both their passes."""

import numpy as np

from rudac import ops
from tests.support import references
from tests.support.references import assert_as_exact, expectations


def normal(*shapes, dtype=np.float32):
    random = np.random.default_rng(0)
    return [np.asarray(3 * random.standard_normal(shape)).astype(dtype) for shape in shapes]


def _check(forward, backward, reference, grad, arrays, device, **options):
    results = [forward(*arrays, device=device, **options), *backward(grad, *arrays, device=device, **options)]
    assert [x.dtype for x in results] == [x.dtype for x in (arrays[0], *arrays)]
    assert_as_exact(results, expectations(reference, arrays, [grad], **options))


def check_sigmoid(grad, x, gate, device):
    _check(ops.sigmoid_gate, ops.sigmoid_gate_backward, references.sigmoid_gate, grad, [x, gate], device)


def check_softplus(grad, x, gate, device):
    _check(ops.softplus_gate, ops.softplus_gate_backward, references.softplus_gate, grad, [x, gate], device)


def check_norm(grad, x, gate, weight, device, **options):
    arrays = [x, gate, weight]
    _check(ops.gated_rms_norm, ops.gated_rms_norm_backward, references.gated_rms_norm, grad, arrays, device, **options)
