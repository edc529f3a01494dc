"""The drop-ins for FLA's KDA and plain delta rule, against their definitions."""

from itertools import pairwise

import pytest

import rudac as rd

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402

import rudac.torch  # noqa: E402
from rudac.torch import (  # noqa: E402
    chunk_delta_rule,
    chunk_kda,
    fused_recurrent_delta_rule,
    fused_recurrent_kda,
    ops,
)
from tests.support import torch_references as plain  # noqa: E402
from tests.support.torch_references import HEADS, SIZE, assert_matches, delta_inputs, random  # noqa: E402

interpreted = plain.interpreted
pytestmark = pytest.mark.usefixtures("interpreted")
slow = pytest.mark.slow

KEPT = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}


def kda_inputs(batch=1, tokens=3, sequences=None):
    q, k, v, _, beta, state = delta_inputs(batch, tokens, sequences)
    return [q, k, v, F.logsigmoid(random(*v.shape, seed=5)).detach().requires_grad_(), beta, state]


def decay(g, a_log, dt_bias, lower_bound):
    g, rates = g + dt_bias.view(HEADS, SIZE), 1 if a_log is None else a_log.exp()[:, None]
    return -rates * F.softplus(g) if lower_bound is None else lower_bound * (rates * g).sigmoid()


@pytest.mark.parametrize(
    ("rule", "lower_bound", "has_rates"),
    [
        (chunk_kda, None, True),
        (fused_recurrent_kda, -5.0, True),
        pytest.param(chunk_kda, -0.5, False, marks=slow),
        pytest.param(fused_recurrent_kda, None, True, marks=slow),
    ],
)
def test_kda_with_packed_sequences_and_gates_in_the_kernel(rule, lower_bound, has_rates):
    def ours(q, k, v, g, beta, state, dt_bias, a_log=None):
        gates = {"use_gate_in_kernel": True, "A_log": a_log, "dt_bias": dt_bias, "lower_bound": lower_bound}
        gates |= {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True}
        states = {"initial_state": state, "state_v_first": True, "cu_seqlens": torch.tensor([0, 1, 4])}
        return rule(q, k, v, g, beta, **gates, **states, **KEPT)

    def reference(q, k, v, g, beta, state, dt_bias, a_log=None):
        inputs = q, k, v, decay(g, a_log, dt_bias, lower_bound), 2 * beta.sigmoid()
        cuts = enumerate((slice(0, 1), slice(1, 4)))
        outs, states = zip(
            *(plain.delta_rule(*(x[:, cut] for x in inputs), state[at, None].mT) for at, cut in cuts), strict=True
        )
        return torch.cat(outs, 1), torch.cat(states).mT

    inputs, dt_bias = kda_inputs(1, 4, sequences=2), random(HEADS * SIZE)
    with torch.no_grad():
        inputs[3][0, 2, 0, :4], dt_bias[:4] = torch.tensor([0, 200, -200, 30]), 0
    assert_matches(ours, reference, [*inputs, dt_bias, *[random(HEADS)] * has_rates])


@pytest.mark.parametrize("rule", [chunk_delta_rule, pytest.param(fused_recurrent_delta_rule, marks=slow)])
def test_the_rule_without_a_decay(rule):
    q, k, v, _, beta, state = delta_inputs(1, 3)
    assert_matches(
        lambda q, k, v, beta, state: rule(q, k, v, beta, None, state, True, True),
        lambda q, k, v, beta, state: plain.delta_rule(q, k, v, 0 * beta, beta, state),
        [q, k, v, beta, state],
    )


def test_the_old_name_of_state_v_first():
    *tokens, state = kda_inputs(1, 2)
    with pytest.warns(DeprecationWarning, match="state_v_first"):
        _, final = fused_recurrent_kda(*tokens, initial_state=state.mT, transpose_state_layout=True, **KEPT)
    torch.testing.assert_close(final.mT, plain.delta_rule(*tokens, state)[1])


def test_defaults_and_other_names():
    q, k, v, g, beta, state = delta_inputs(1, 2)
    out, final = fused_recurrent_delta_rule(q, k, v, use_qk_l2norm_in_kernel=True)
    torch.testing.assert_close(out, plain.delta_rule(q, k, v, 0 * g, beta**0, 0 * state)[0])
    assert final is None
    assert rudac.torch.chunk_gdn is rudac.torch.chunk_gated_delta_rule
    assert rudac.torch.fused_recurrent_gdn is rudac.torch.fused_recurrent_gated_delta_rule


@pytest.mark.parametrize("offsets", [[0, 3, 3, 8], pytest.param(None, marks=slow)], ids=["packed", "rows"])
@torch.inference_mode()
def test_kda_returns_the_state_at_the_start_of_each_chunk(offsets):
    *tokens, state = kda_inputs(1, 8, sequences=3) if offsets else kda_inputs(2, 5)
    options = {"cu_seqlens": torch.tensor(offsets), "initial_state": state.mT} if offsets else {}
    *_, found = chunk_kda(*tokens, return_intermediate_states=True, state_v_first=True, chunk_size=2, **KEPT, **options)
    expected = []
    for sequence, (start, stop) in enumerate(pairwise(offsets or [0, 5])):
        initial = state[sequence, None] if offsets else 0 * state
        for end in range(start, stop, 2):
            expected.append(
                plain.delta_rule(*(x[:, start:end] for x in tokens), initial)[1] if end > start else initial
            )
    torch.testing.assert_close(found, torch.stack(expected, 1).mT)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"g": torch.zeros(1, 3, HEADS)}, "'g' must have 4 axes"),
        ({"g": torch.zeros(1, 3, HEADS, 1)}, "'g' must have the shape"),
        ({"use_gate_in_kernel": True}, "needs 'A_log'"),
        ({"use_gate_in_kernel": True, "A_log": torch.zeros(HEADS + 1)}, "'A_log' must hold"),
        ({"use_gate_in_kernel": True, "lower_bound": -5, "dt_bias": torch.zeros(HEADS)}, "'dt_bias' must hold"),
        ({"use_gate_in_kernel": True, "A_log": torch.zeros(HEADS), "safe_gate": True}, "safe_gate"),
        ({"allow_neg_eigval": True}, "allow_neg_eigval"),
        ({"return_intermediate_states": True}, "return_intermediate_states"),
        ({"state_v_first": True, "transpose_state_layout": True}, "not both"),
        ({"cp_context": object()}, "cp_context"),
        ({"ssm_state_indices": torch.zeros(1)}, "ssm_state_indices"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_kda_refusals(change, message):
    arguments = dict(zip(("q", "k", "v", "g", "beta"), kda_inputs(), strict=False))
    for rule in chunk_kda, fused_recurrent_kda:
        with pytest.raises(rd.ArgumentError, match=message):
            rule(**arguments | change)


def test_a_decay_for_each_channel_is_refused_where_the_original_has_none():
    q, k, v, g, beta, _ = kda_inputs()
    for rule in rudac.torch.chunk_gdn, rudac.torch.fused_recurrent_gdn:
        with pytest.raises(rd.ArgumentError, match="'g' must have 3 axes"):
            rule(q, k, v, g=g, beta=beta)
    with pytest.raises(rd.ArgumentError, match="does not support 'g'"):
        chunk_delta_rule(q, k, v, beta, g=g)


@pytest.mark.parametrize("has_g", [True, pytest.param(False, marks=slow)])
def test_gk_has_a_gradient(has_g):
    def ours(q, k, v, gk, beta, state, g=None):
        return rudac.torch.fused_recurrent_gdn(q, k, v, g, gk, beta=beta, initial_state=state, **KEPT)

    def reference(q, k, v, gk, beta, state, g=None):
        return plain.delta_rule(q, k, v, gk if g is None else gk + g[..., None], beta, state)

    assert_matches(ours, reference, [*kda_inputs(1, 2), *[delta_inputs(1, 2)[3]] * has_g])


def test_the_states_of_tokens():
    *tokens, state = kda_inputs(1, 2)
    _, states = ops.gated_delta_rule(*tokens, initial_state=state, normalize_qk=True, token_states=True)
    expected = [plain.delta_rule(*(x[:, :stop] for x in tokens), state)[1] for stop in (1, 2)]
    torch.testing.assert_close(states, torch.stack(expected, 1))
    with pytest.raises(rd.ArgumentError, match="no gradient"):
        states.sum().backward()


def every_rule(q, k, v, g, beta, state, a_log):
    gates = {"use_gate_in_kernel": True, "A_log": a_log, "use_beta_sigmoid_in_kernel": True}
    return (
        *chunk_kda(q, k, v, g, beta, initial_state=state, **gates, **KEPT),
        *fused_recurrent_kda(q, k, v, g, beta, initial_state=state, lower_bound=-5.0, **gates, **KEPT),
        *chunk_delta_rule(q, k, v, beta, initial_state=state, **KEPT),
        *fused_recurrent_delta_rule(q, k, v, beta, initial_state=state, **KEPT),
        ops.gated_delta_rule(q, k, v, g, beta, normalize_qk=True, token_states=True)[0],
    )


@slow
def test_they_compile_to_one_graph_for_all_lengths():
    compiled = torch.compile(every_rule, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((5, "default"), (7, "fail_on_recompile")):
        inputs = [*kda_inputs(1, tokens), random(HEADS)]
        with torch.compiler.set_stance(stance):
            found = plain.results_and_gradients(compiled, inputs)
        torch.testing.assert_close(found, plain.results_and_gradients(every_rule, inputs))
