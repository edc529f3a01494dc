"""Random arguments for the gated delta rule, and a check of its ops on them."""

import numpy as np

import rudac as rd
from rudac import ops
from rudac.targets.capabilities import Capability
from tests.support.references import assert_as_exact, delta_rule, expectations

KEY, VALUE = 24, 40


def sample(batch, tokens, key_heads=2, heads=4, key=KEY, value=VALUE, dtype=np.float32, sequences=None, seed=0):
    """The six inputs, and gradients for the two results. Keys are about a unit long, which keeps the state bounded."""
    random = np.random.default_rng(seed)
    compute = np.float64 if dtype == np.float64 else np.float32
    q, k = random.standard_normal((2, batch, tokens, key_heads, key))
    v, grad = random.standard_normal((2, batch, tokens, heads, value))
    g, beta = random.random((2, batch, tokens, heads))
    state, grad_state = random.standard_normal((2, sequences or batch, heads, key, value)).astype(compute)
    k = k / np.linalg.norm(k, axis=3, keepdims=True) * random.uniform(0.5, 1.2, (*k.shape[:3], 1))
    q, k, v, beta, grad = (x.astype(dtype) for x in (q, k, v, beta, grad))
    return [q, k, v, (-0.3 * g).astype(compute), beta, state], [grad, grad_state]


def by_channel(arrays, decays=None, seed=0):
    """The inputs with a `g` for each key feature, which is mild, or else drawn from `decays`."""
    q, k, v, g, *others = arrays
    random, shape = np.random.default_rng(seed), (*g.shape, k.shape[3])
    logs = -0.3 * random.random(shape) if decays is None else random.choice(decays, shape)
    return [q, k, v, logs.astype(g.dtype), *others]


def check(arrays, grads, device, layout="bshd", chunk_size=None, stateless=False, operands=None, **options):
    """All three ops against the recurrence."""
    if stateless:
        arrays, grads = [*arrays[:5], 0 * arrays[5]], [grads[0], 0 * grads[1]]
    expected = expectations(delta_rule, arrays, grads, **options)
    if operands is None:
        operands = arrays[0].dtype if rd.device(device).machine.has(Capability.MMA) else np.float64

    def in_layout(tensors):
        return [x.swapaxes(1, 2) if layout == "bhsd" else x for x in tensors]

    before = [x.copy() for x in (*arrays, *grads)]
    tokens = in_layout(arrays[:5])
    options |= {"layout": layout, "initial_state": None if stateless else arrays[5], "device": device}
    out, state = ops.gated_delta_rule(*tokens, **options)
    assert_as_exact([*in_layout([out]), state], expected[:2])
    out, state = ops.chunk_gated_delta_rule(*tokens, chunk_size=chunk_size, **options)
    assert (out.dtype, state.dtype) == (arrays[2].dtype, arrays[5].dtype)
    assert_as_exact([*in_layout([out]), state], expected[:2], operands)
    *gradients, dstate = ops.gated_delta_rule_backward(
        *in_layout(grads[:1]), *tokens, grad_state=None if stateless else grads[1], chunk_size=chunk_size, **options
    )
    assert [x.dtype for x in (*gradients, dstate)] == [x.dtype for x in arrays]
    assert_as_exact([*in_layout(gradients), dstate], expected[2:], operands)
    for found, wanted in zip((*arrays, *grads), before, strict=True):
        assert found.tobytes() == wanted.tobytes()
    return gradients
