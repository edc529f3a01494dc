"""The cases of the ops. Together they call every one."""

import numpy as np

from rudac import ops
from rudac.check import references
from rudac.check.comparison import Call, assert_as_exact, assert_close, expectations, normal
from rudac.ir.dtypes import BF16

#: It is no multiple of a tile's size.
_TOKENS = 150
_HEADS, _FEATURES = 2, 64
_SHAPE = 1, _TOKENS, _HEADS, _FEATURES


def attention(call: Call) -> None:
    """In bf16, for which a GPU has matrix units."""
    grad, q, k, v = normal(*[_SHAPE] * 4, dtype=BF16.numpy)
    out, lse = call(ops.attention, q, k, v, causal=True, return_lse=True)
    gradients = call(ops.attention_backward, grad, q, k, v, out, lse, causal=True)
    assert_as_exact([out, *gradients], expectations(references.causal_attention, [q, k, v], [grad]), BF16.numpy)


def paged_attention(call: Call) -> None:
    """The last token is appended to pages of 10 that lie in reverse order, and then decoded."""
    q, k, v = normal(*[_SHAPE] * 3)
    table, lengths = np.arange(_TOKENS // 10)[None, ::-1].copy(), np.array([_TOKENS - 1])
    k_pages, v_pages = [x.reshape(-1, 10, _HEADS, _FEATURES)[::-1].copy() for x in (k, v)]
    k_pages[0, -1] = v_pages[0, -1] = np.nan
    new_q, new_k, new_v = [x[:, -1:].copy() for x in (q, k, v)]
    call(ops.append_to_cache, k_pages, v_pages, new_k, new_v, lengths, block_table=table)
    (out,) = call(ops.attention, new_q, k_pages, v_pages, k_lengths=lengths + 1, block_table=table)
    (wanted,), _ = references.causal_attention(*[x.astype(np.float64) for x in (q, k, v)])
    assert_close("paged attention", out, wanted[:, -1:], absolute=1e-5)


def streamed_attention(call: Call) -> None:
    grad, q, k, v = normal(*[_SHAPE] * 4)
    options = {"k_start": 0, "k_total": _TOKENS, "causal": True}
    (state,) = call(ops.attention_start, q, v)
    call(ops.attention_step, state, q, k, v, **options)
    out, lse = call(ops.attention_finish, state)
    gradients = [np.zeros_like(x) for x in (q, k, v)]
    call(ops.attention_backward_step, *gradients, grad, q, k, v, out, lse, **options)
    assert_as_exact([out, *gradients], expectations(references.causal_attention, [q, k, v], [grad]))


def delta_rule(call: Call) -> None:
    state_shape = 1, _HEADS, _FEATURES, _FEATURES
    grad, q, k, v, g, beta, state, grad_state = normal(*[_SHAPE] * 4, *[_SHAPE[:3]] * 2, *[state_shape] * 2)
    tokens = q, k, v, -0.1 * abs(g), references.sigmoid(beta)
    expected = expectations(references.delta_rule, [*tokens, state], [grad, grad_state], normalize_qk=True)
    for op in ops.gated_delta_rule, ops.chunk_gated_delta_rule:
        assert_as_exact(call(op, *tokens, initial_state=state, normalize_qk=True), expected[:2])
    options = {"grad_state": grad_state, "initial_state": state, "normalize_qk": True}
    assert_as_exact(call(ops.gated_delta_rule_backward, grad, *tokens, **options), expected[2:])
    assert_as_exact([*call(ops.gated_delta_rule_update, *tokens, state, normalize_qk=True), state], expected[:2])


def convolution(call: Call) -> None:
    rows, latest = (2, _TOKENS, 100), (2, 3, 100)
    grad, x, weight, bias, state, grad_state = normal(rows, rows, (100, 4), 100, latest, latest)
    expected = expectations(references.convolution, [x, weight, bias, state], [grad, grad_state], activation="silu")
    options = {"activation": "silu", "initial_state": state}
    results = call(ops.causal_conv1d, x, weight, bias, **options)
    results += call(ops.causal_conv1d_backward, grad, x, weight, bias, grad_state=grad_state, **options)
    assert_as_exact(results, expected)
    assert_as_exact([*call(ops.causal_conv1d_update, x, state, weight, bias, activation="silu"), state], expected[:2])


def gates(call: Call) -> None:
    grad, x, z, per_row = normal(*[_SHAPE] * 3, _SHAPE[:3])
    results = call(ops.sigmoid_gate, x, z) + call(ops.sigmoid_gate_backward, grad, x, z)
    assert_as_exact(results, expectations(references.sigmoid_gate, [x, z], [grad]))
    results = call(ops.softplus_gate, x, per_row) + call(ops.softplus_gate_backward, grad, x, per_row)
    assert_as_exact(results, expectations(references.softplus_gate, [x, per_row], [grad]))
    q, gate = call(ops.split_q_gate, x, 40)
    assert_close("split_q_gate", np.concatenate([q, gate], axis=3), x)
    assert_close("split_q_gate_backward", call(ops.split_q_gate_backward, q, gate)[0], x)


def norms(call: Call) -> None:
    grad, x, z, weight = normal(*[_SHAPE] * 3, _FEATURES)
    assert_close("rms_norm", call(ops.rms_norm, x, weight)[0], references.rms_norm(x, weight, 1e-6), 1e-5)
    results = call(ops.gated_rms_norm, x, z, weight) + call(ops.gated_rms_norm_backward, grad, x, z, weight)
    assert_as_exact(results, expectations(references.gated_rms_norm, [x, z, weight], [grad]))


def rope(call: Call) -> None:
    (x,), start = normal(_SHAPE), 100_000
    frequencies = 1e4 ** (-np.arange(0, _FEATURES, 2) / _FEATURES)
    wanted = references.rope(x, start + np.arange(_TOKENS), frequencies)
    assert_close("rope", call(ops.rope, x, start=start)[0], wanted, absolute=1e-5)


def quantized_linear(call: Call) -> None:
    x, w = normal((_TOKENS, 128), (100, 128))
    words, scales = call(ops.quantize, w, "q4_0")
    packed = ops.Quantized(words, scales, w.shape, "q4_0")  # type: ignore[arg-type]
    (weights,) = call(ops.dequantize, packed)
    # A GPU's division may put a weight that lies between two levels on the other one.
    assert_close("the weights' error", abs(weights - w), abs(references.quantized(w, "q4_0") - w), absolute=2e-3)
    assert_close("linear", call(ops.linear, x, packed)[0], x.astype(np.float64) @ weights.T, absolute=1e-4)


CASES = attention, paged_attention, streamed_attention, delta_rule, convolution, gates, norms, rope, quantized_linear
