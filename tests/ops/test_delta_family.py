"""The delta rule with a decay for each channel or with none, and the state after each token."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rudac as rd
from rudac import ops
from rudac.ops._delta import inputs as delta_inputs
from rudac.ops._delta.config import Config
from tests.support.delta_rule import by_channel, check, sample
from tests.support.devices import GPUS, present
from tests.support.references import assert_as_exact, delta_rule, expectations, scattered

long, slow = pytest.mark.long, pytest.mark.slow
BF16 = rd.bf16.numpy
RULES = ops.gated_delta_rule, ops.chunk_gated_delta_rule
EXTREMES = [0, -1e-8, -5, -100, -1e4, -1e38, -np.inf]
#: In the last, a channel keeps its state for long enough to show what a strong decay does to the weak ones around it.
MIXES = {"mild": None, "extremes": EXTREMES, "rare extremes": [0, -1e-8, -1e-3, -0.05] * 10 + EXTREMES}
DEVICES = ["interpret", pytest.param("cpu", marks=long), *GPUS]


def small(tokens, batch=1, **options):
    return sample(batch, tokens, 1, 2, 6, 5, **options)


@pytest.mark.parametrize("name", DEVICES)
@pytest.mark.parametrize("mix", MIXES)
def test_any_mix_of_decays(mix, name):
    arrays, grads = small(35) if name == "interpret" else sample(2, 70)
    arrays = by_channel(arrays, MIXES[mix])
    dg = check(arrays, grads, present(name) if ":" in name else name)[3]
    assert not dg[arrays[3] < -1000].any()


@long
@pytest.mark.parametrize("decay", [0, -1e-8, -5, -60, -1e4, -np.inf])
def test_one_decay_everywhere(decay, op_device):
    """At -100 all of dg would be denormal, and flushed to 0."""
    arrays, grads = sample(1, 40)
    check(by_channel(arrays, [decay]), grads, op_device)


@long
@pytest.mark.parametrize("shape", [(1, 0), (2, 1), (1, 11), (1, 16, 1, 1), (3, 17, 1, 3)], ids=str)
def test_any_batch_length_and_heads(shape, op_device):
    arrays, grads = sample(*shape)
    check(by_channel(arrays), grads, op_device)


def test_a_channel_forgets_alone():
    """Both channels of the key hold 1 after the first token. Then the second is cleared, and the first is halved."""
    k, v, beta = np.ones((1, 3, 1, 2), np.float32), np.ones((1, 3, 1, 1), np.float32), np.float32([[[1], [0], [0]]])
    g = np.float32([[0, 0], [0, -np.inf], [np.log(0.5), 0]]).reshape(k.shape)
    out, state = ops.chunk_gated_delta_rule(k, k, v, g, beta, scale=1, chunk_size=4, device="interpret")
    assert_allclose([*out.ravel(), *state.ravel()], [2, 1, 0.5, 0.5, 0], rtol=1e-6)


@pytest.mark.parametrize("name", ["interpret", *(pytest.param(name, marks=slow) for name in ("cpu", "vulkan")), *GPUS])
def test_packed_sequences_in_bf16_with_every_option(name):
    sizes = (1, 2, 6, 5) if name == "interpret" else (2, 4, 72, 136)
    arrays, grads = sample(1, 21, *sizes, dtype=BF16, sequences=4)
    arrays = [scattered(x) for x in by_channel(arrays, MIXES["rare extremes"])]
    options = {"scale": 0.7, "normalize_qk": True, "cu_seqlens": np.int32([0, 15, 15, 16, 21]), "chunk_size": 7}
    check(arrays, grads, name if name in ("interpret", "cpu") else present(name), "bhsd", **options)


@slow
def test_f64():
    arrays, grads = sample(1, 40, dtype=np.float64)
    check(by_channel(arrays, MIXES["rare extremes"]), grads, "cpu")


def test_the_schedule_of_a_gpu(monkeypatch):
    def like_a_gpu(algorithm, key_size, value_size, operand, normalize_qk, max_chunk, by_channel):
        sizes = key_size, 4, 8, 4
        return Config(*sizes, rd.f32, operand, normalize_qk, presolve=True, max_recurrent_tokens=0, min_cubes=1)

    monkeypatch.setattr(delta_inputs, "configure", like_a_gpu)
    arrays, grads = small(13, dtype=BF16, sequences=2)
    options = {"normalize_qk": True, "cu_seqlens": np.array([0, 10, 13]), "operands": BF16}
    check(by_channel(arrays, MIXES["rare extremes"]), grads, "interpret", **options)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("vulkan:plane32", marks=long),
        *(pytest.param(name, marks=slow) for name in ("cuda:sm_80", "vulkan:plane8", "vulkan:plane64")),
    ],
)
def test_as_lowered_for_a_gpu(name):
    """The interpreter finds races in these."""
    tokens, size, chunk = (20, 16, 16) if "cuda" in name else (6, 4, 4)
    arrays, grads = sample(1, tokens, 1, 1, size, size, BF16)
    check(by_channel(arrays, MIXES["rare extremes"]), grads, present(name), chunk_size=chunk, normalize_qk=True)


@long
@pytest.mark.parametrize("poisoned", range(5))
def test_a_nan_reaches_what_it_does_in_the_recurrence(poisoned, op_device):
    *tokens, state = by_channel(sample(1, 40)[0])
    tokens[poisoned][(0, 21, 1, 2)[: tokens[poisoned].ndim]] = np.nan
    wanted, _ = delta_rule(*tokens, state)
    for rule in RULES:
        for found, plain in zip(rule(*tokens, initial_state=state, device=op_device), wanted, strict=True):
            assert_allclose(found, plain, atol=1e-5, equal_nan=True)


def test_an_update_continues_a_prefill():
    arrays, grads = small(14)
    arrays = by_channel(arrays, MIXES["rare extremes"])
    prompt, *steps = zip(*(np.split(x, (12, 13), axis=1) for x in arrays[:5]), strict=True)
    first, state = ops.chunk_gated_delta_rule(*prompt, initial_state=arrays[5], device="interpret")
    outs = [first, *(ops.gated_delta_rule_update(*step, state, device="interpret") for step in steps)]
    assert_as_exact([np.concatenate(outs, axis=1), state], expectations(delta_rule, arrays, grads)[:2])


@long
def test_an_artifact_takes_any_length_and_decay(tmp_path):
    shapes = [(1, "t", 1, 6)] * 2 + [(1, "t", 2, 5), (1, "t", 2, 6), (1, "t", 2)]
    specs, offsets = [rd.Spec(shape, rd.f32) for shape in shapes], rd.Spec(("n",), rd.i64)
    rd.compile(ops.chunk_gated_delta_rule, *specs, cu_seqlens=offsets, chunk_size=16).save(tmp_path / "rule.vmfb")
    loaded = rd.load(tmp_path / "rule.vmfb")
    for tokens, decays in zip((3, 30, 50), MIXES.values(), strict=True):
        (arrays, grads), offsets = small(tokens, sequences=2), np.array([0, 2, tokens])
        arrays = by_channel([*arrays[:5], 0 * arrays[5]], decays)
        assert_as_exact(loaded(*arrays[:5], offsets), expectations(delta_rule, arrays, grads, cu_seqlens=offsets)[:2])


@pytest.mark.parametrize("name", ["interpret", pytest.param("cpu", marks=slow), *GPUS])
def test_no_decay(name):
    (q, k, v, g, beta, state), (grad, grad_state) = small(19)
    expected = expectations(delta_rule, [q, k, v, 0 * g, beta, state], [grad, grad_state])
    tokens, device = (q, k, v, None, beta), present(name) if ":" in name else name
    for rule in RULES:
        assert_as_exact(rule(*tokens, initial_state=state, device=device), expected[:2])
    found = ops.gated_delta_rule_backward(grad, *tokens, grad_state=grad_state, initial_state=state, device=device)
    assert_as_exact(found, expected[2:])
    assert_as_exact([ops.gated_delta_rule_update(*tokens, state, device=device), state], expected[:2])


@pytest.mark.parametrize("axes", [None, 3, 4])
def test_gk_adds_to_g_and_has_a_gradient(axes):
    arrays, grads = small(3)
    q, k, v, g, beta, state = arrays
    gk, other = (by_channel(arrays, seed=seed)[3] for seed in (1, 2))
    g, total = {None: (None, gk), 3: (g, gk + g[..., None]), 4: (other, gk + other)}[axes]
    expected = expectations(delta_rule, [q, k, v, total, beta, state], grads)
    names = ("k", "gk") if g is None else ("k", "gk", "g")
    backward = rd.vjp(ops.gated_delta_rule, names, with_value=True)
    found = backward(*grads, q, k, v, g, beta, initial_state=state, gk=gk, device="interpret")
    dg = [x.sum(3) for x in expected[5]] if axes == 3 else expected[5]
    assert_as_exact(found, [*expected[:2], expected[3], expected[5], dg][: len(found)])


@pytest.mark.parametrize("name", ["interpret", pytest.param("cpu", marks=slow), *GPUS])
@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_the_state_after_each_token(layout, name):
    """A batch of rows with a decay for each head, and then packed sequences with one for each channel."""
    is_packed, sizes = layout == "bhsd", (1, 2, 3, 5 if name == "interpret" else 150)
    arrays, _ = sample(1, 5, *sizes, sequences=3) if is_packed else sample(2, 3, *sizes)
    *tokens, initial = by_channel(arrays) if is_packed else arrays
    spans = [(0, 0, 2), (0, 2, 2), (0, 2, 5)] if is_packed else [(0, 0, 3), (1, 0, 3)]
    options = {"cu_seqlens": np.array([0, 2, 2, 5]) if is_packed else None, "layout": layout, "initial_state": initial}
    given = [x.swapaxes(1, 1 + is_packed) for x in tokens]
    found = ops.gated_delta_rule(*given, token_states=True, device=present(name) if ":" in name else name, **options)
    out, states = (x.swapaxes(1, 1 + is_packed) for x in found)
    for sequence, (row, start, stop) in enumerate(spans):
        for token in range(start, stop):
            so_far = [*(x[row, None, start : token + 1] for x in tokens), initial[sequence, None]]
            expected = expectations(delta_rule, so_far, [so_far[2], so_far[5]])
            assert_as_exact([out[row, None, start : token + 1], states[row, None, token]], expected[:2])


@rd.program
def unchecked_states(x: rd.Tensor[rd.f32], offsets: rd.Tensor[rd.i64]) -> rd.Tensor[rd.f32]:
    return ops.gated_delta_rule(x, x, x, None, x[..., 0], cu_seqlens=offsets, token_states=True)[1]


def test_tokens_outside_every_sequence_have_a_state_of_zeros():
    states = unchecked_states(np.ones((1, 3, 2, 2), np.float32), np.array([1, 2]), device="interpret")
    assert_array_equal(states[0], np.broadcast_to(np.reshape([0, 1, 0], (3, 1, 1, 1)), (3, 2, 2, 2)))


def test_the_states_of_tokens_have_no_gradient():
    (*tokens, _), (grad, _) = small(2)
    with pytest.raises(rd.CompileError, match="'token_states' have no gradient"):
        grads = grad, np.ones((1, 2, 2, 6, 5), np.float32)
        rd.vjp(ops.gated_delta_rule, "q")(*grads, *tokens, token_states=True, device="interpret")
