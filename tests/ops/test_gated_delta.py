"""The gated delta rule: recurrent, chunked and backward.

`python -m tests.ops.test_gated_delta 0 50 [device]` checks larger random cases, each of which compiles.
"""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rudac as rd
from rudac import ops
from rudac.ops._delta import inputs as delta_inputs
from rudac.ops._delta.config import Config
from tests.support.delta_rule import KEY, VALUE, check, sample
from tests.support.references import assert_as_exact, delta_rule, expectations, scattered

BF16 = rd.bf16.numpy
RULES = ops.gated_delta_rule, ops.chunk_gated_delta_rule


@pytest.mark.parametrize(
    "shape", [(2, 150), (1, 0), (2, 1), (1, 10), (1, 11), (1, 63, 1, 1), (1, 64, 1, 3), (3, 65, 3, 3)], ids=str
)
def test_any_batch_length_and_heads(shape, op_device):
    check(*sample(*shape), op_device)


@pytest.mark.long
@pytest.mark.parametrize("lengths", [(70, 0, 1, 33, 0, 0, 16, 5), (3,), (1, 1, 1)], ids=str)
def test_packed_sequences_in_bf16_with_every_option(lengths, op_device):
    arrays, grads = sample(1, sum(lengths), key=72, value=136, dtype=BF16, sequences=len(lengths))
    offsets = np.cumsum((0, *lengths), dtype=np.int32)
    check(arrays, grads, op_device, "bhsd", scale=0.7, normalize_qk=True, cu_seqlens=offsets)


def test_packed_sequences_that_are_all_empty():
    check(*sample(1, 0, key=3, value=2, sequences=2), "interpret", cu_seqlens=np.zeros(3, np.int32))


@pytest.mark.long
def test_strided_views_and_an_odd_chunk(op_device):
    arrays, grads = sample(2, 23, key=5, value=3)
    check([*map(scattered, arrays)], [*map(scattered, grads)], op_device, chunk_size=7)


def random_case(seed, longest=24, widest=9):
    """Arguments for `check`, with every option drawn at random."""
    random = np.random.default_rng(seed)
    key_heads, group, batch = random.integers(1, 3, 3).tolist()
    tokens, (key, value) = int(random.integers(0, longest)), random.integers(1, widest, 2).tolist()
    options = {
        "layout": ["bshd", "bhsd"][random.integers(2)],
        "chunk_size": [None, 1, 2, 3, 8, 13, 64, 100, 10**6][random.integers(9 if longest > 24 else 6)],
        "scale": [None, -0.5][random.integers(2)],
        "stateless": bool(random.integers(2)),
        "normalize_qk": bool(random.integers(2)) and key > 1,
    }
    sequences = int(random.integers(1, 5)) if random.integers(2) else None
    if sequences:
        batch, options["cu_seqlens"] = 1, np.array([0, *sorted(random.integers(0, tokens + 1, sequences - 1)), tokens])
    dtype = [np.float32, np.float16, BF16, np.float64][random.integers(4)]
    return sample(batch, tokens, key_heads, key_heads * group, key, value, dtype, sequences, seed), options


@pytest.mark.parametrize("seed", range(10))
def test_random_options(seed):
    tensors, options = random_case(seed)
    check(*tensors, "interpret", **options)


@pytest.mark.parametrize(("dtype", "offsets"), [(np.float32, None), (BF16, np.array([0, 9, 9, 21]))])
def test_the_schedule_of_a_gpu(dtype, offsets, monkeypatch):
    """Chunks are solved ahead, value features are split among cubes, and products take the storage type."""

    def like_a_gpu(algorithm, key_size, value_size, operand, normalize_qk, max_chunk, by_channel):
        sizes = key_size, 4, 8, 4
        return Config(*sizes, rd.f32, operand, normalize_qk, presolve=True, max_recurrent_tokens=0, min_cubes=1)

    monkeypatch.setattr(delta_inputs, "configure", like_a_gpu)
    tensors = sample(2 if offsets is None else 1, 21, 1, 2, 6, 7, dtype, None if offsets is None else 3)
    check(*tensors, "interpret", normalize_qk=True, cu_seqlens=offsets, operands=dtype)


@pytest.mark.parametrize(("step", "decay"), [(1, -2), (1, -200), (9, -1e6), (9, -1e38), (9, -np.inf), (1, -np.inf)])
def test_strong_decay_among_weak_ones(step, decay, op_device):
    arrays, grads = sample(1, 70)
    arrays[3][:, 1::step] = decay
    dg = check(arrays, grads, op_device)[3]
    assert decay > -1000 or not dg[:, 1::step].any()


def scalar_rule(rule, device, tokens, v=0, g=0, beta=0, state=0, dtype=np.float32):
    """One head whose queries and keys are 1, in the first feature of the sizes that are compiled anyway."""
    (q, k, values, decays, betas, initial), _ = sample(1, tokens, 1, 1, dtype=dtype)
    q[:], k[:], initial[:] = np.arange(KEY) == 0, np.arange(KEY) == 0, state
    values[0, :, 0], decays[0, :, 0], betas[0, :, 0] = np.reshape(v, (-1, 1)), g, beta
    out, final = rule(q, k, values, decays, betas, initial_state=initial, device=device)
    return out[0, :, 0, 0] * KEY**0.5, final[0, 0, 0, 0]


@pytest.mark.parametrize("rule", RULES)
def test_known_values(rule, op_device):
    assert_allclose(scalar_rule(rule, op_device, 64, v=1, g=-2, beta=0.5)[0][[0, -1]], [0.5, 0.536289], rtol=1e-6)
    for total in -np.inf, -1e6:
        out, _ = scalar_rule(rule, op_device, 6, v=2, g=[0, total, 0] * 2, beta=0.5)
        assert_allclose(out, [1, 1, 1.5, 1.75, 1, 1.5], rtol=1e-6)
    assert_allclose(scalar_rule(rule, op_device, 64, v=range(1, 65), beta=1)[0], range(1, 65), rtol=1e-6)
    for tokens, state in (65, 0.522046), (63, 0.532592), (1, 0.990050), (0, 1):
        assert_allclose(scalar_rule(rule, op_device, tokens, g=-0.01, state=1)[1], state, rtol=5e-6)


def test_low_precision_inputs_keep_an_f32_state(op_device):
    (q, k, v, g, beta, state), _ = sample(1, 1, 1, 1, 1, 1, BF16)
    g[:], beta[:], state[:] = -0.001, 0, 1
    for _ in range(1000):
        _, state = ops.gated_delta_rule(q, k, v, g, beta, initial_state=state, device=op_device)
    assert_allclose(state, 0.367879, rtol=1e-4)


@pytest.mark.parametrize("rule", RULES)
def test_epsilon_goes_under_the_root(rule):
    k, v, beta = np.float32([[[[1e-3, 0]]] * 5]), np.ones((1, 5, 1, 1), np.float32), np.float32([[[1]] + [[0]] * 4])
    _, state = rule(k, k, v, 0 * beta, beta, normalize_qk=True, device="interpret")
    assert_allclose(state.ravel(), [0.707107, 0], rtol=1e-6)


@pytest.mark.parametrize("rule", RULES)
def test_neighbouring_value_heads_share_a_key_head(rule, op_device):
    (q, k, v, g, beta, state), _ = sample(1, 5)
    q[:], k[:], state[:], g[:], beta[:] = np.reshape([0, 1], (2, 1)), 0, 1, 0, 0
    out, _ = rule(q, k, v, g, beta, initial_state=state, device=op_device)
    assert_allclose(out[0, 4, :, 0] / KEY**0.5, [0, 0, 1, 1], rtol=1e-6)


@pytest.mark.parametrize("cuts", [(0, 50), (1, 2, 3), (17, 33), (48, 49)], ids=str)
def test_any_split_continues(cuts, op_device):
    arrays, grads = sample(2, 50)
    first, second, *rest = zip(*(np.split(x, cuts, axis=1) for x in arrays[:5]), strict=True)
    head, state = ops.chunk_gated_delta_rule(*first, initial_state=arrays[5], device=op_device)
    middle, state = ops.gated_delta_rule(*second, initial_state=state, device=op_device)
    outs = [
        head,
        middle,
        *(ops.gated_delta_rule_update(*part, state, device=op_device) for part in rest),
    ]
    assert_as_exact([np.concatenate(outs, axis=1), state], expectations(delta_rule, arrays, grads)[:2])


def test_an_update_writes_only_its_own_part_of_a_cache(op_device):
    arrays, grads = sample(2, 1)
    cache = np.full((4, 4, KEY, VALUE + 3), 7, np.float32)
    cache[::2, ..., :VALUE] = arrays[5]
    out = ops.gated_delta_rule_update(*arrays[:5], cache[::2, ..., :VALUE], device=op_device)
    assert_as_exact([out, cache[::2, ..., :VALUE]], expectations(delta_rule, arrays, grads)[:2])
    assert (cache[1::2] == 7).all() and (cache[..., VALUE:] == 7).all()


@pytest.mark.long
def test_a_nan_stays_in_its_own_sequence(op_device):
    arrays, grads = sample(1, 40, key=72, value=136, dtype=BF16, sequences=3)
    tokens, grad = [x.swapaxes(1, 2) for x in arrays[:5]], grads[0].swapaxes(1, 2)
    options = {"layout": "bhsd", "scale": 1, "normalize_qk": True, "initial_state": arrays[5], "device": op_device}
    options["cu_seqlens"] = np.int32([0, 13, 21, 40])

    def results():
        out, _ = ops.chunk_gated_delta_rule(*tokens, **options)
        gradients = ops.gated_delta_rule_backward(grad, *tokens, grad_state=grads[1], **options)
        return [np.delete(x, range(13, 21), axis=2).tobytes() for x in (out, *gradients[:5])]

    clean = results()
    for x in (*tokens, grad):
        x[:, :, 13:21] = np.nan
    assert results() == clean


@pytest.mark.parametrize("poisoned", range(5))
def test_a_nan_reaches_what_it_does_in_the_recurrence(poisoned, op_device):
    *tokens, state = sample(1, 40)[0]
    tokens[poisoned][(0, 21, 1, 2)[: tokens[poisoned].ndim]] = np.nan
    wanted, _ = delta_rule(*tokens, state)
    for rule in RULES:
        for found, plain in zip(rule(*tokens, initial_state=state, device=op_device), wanted, strict=True):
            assert_allclose(found, plain, atol=1e-5, equal_nan=True)


def test_the_backward_pass_repeats_exactly(op_device):
    (*tokens, state), (grad, grad_state) = sample(1, 100, 1, 8)
    options = {"initial_state": state, "grad_state": grad_state, "device": op_device}
    runs = (ops.gated_delta_rule_backward(grad, *tokens, **options) for _ in range(20))
    assert len({b"".join(x.tobytes() for x in run) for run in runs}) == 1


@pytest.mark.parametrize("shape", [(0, 9, 2, 4), (2, 9, 0, 0), (2, 9, 2, 0)], ids=str)
def test_nothing_to_do(shape, op_device):
    (*tokens, state), (grad, grad_state) = sample(*shape)
    for rule in RULES:
        assert [x.shape for x in rule(*tokens, initial_state=state, device=op_device)] == [grad.shape, state.shape]
    gradients = ops.gated_delta_rule_backward(
        grad, *tokens, grad_state=grad_state, initial_state=state, device=op_device
    )
    assert [x.shape for x in gradients] == [x.shape for x in (*tokens, state)]
    assert not any(x.any() for x in gradients)


def test_torch_in_gives_torch_out():
    torch = pytest.importorskip("torch")
    *tokens, state = sample(1, 20)[0]
    found = ops.chunk_gated_delta_rule(*map(torch.from_numpy, tokens), initial_state=torch.from_numpy(state))
    for tensor, wanted in zip(found, ops.chunk_gated_delta_rule(*tokens, initial_state=state), strict=True):
        assert torch.equal(tensor, torch.from_numpy(wanted))
    with pytest.raises(rd.ArgumentError, match="never fall"):
        ops.chunk_gated_delta_rule(*tokens, cu_seqlens=torch.tensor([0, 21]))


def test_an_artifact_takes_any_length_and_survives_any_offsets(tmp_path):
    shapes = [(1, "t", 1, 3)] * 2 + [(1, "t", 2, 5)] + [(1, "t", 2)] * 2
    specs, offsets = [rd.Spec(shape, rd.f32) for shape in shapes], rd.Spec(("n",), rd.i64)
    rd.compile(ops.chunk_gated_delta_rule, *specs, cu_seqlens=offsets, chunk_size=4).save(tmp_path / "rule.vmfb")
    loaded = rd.load(tmp_path / "rule.vmfb")
    for tokens in 3, 30:
        (arrays, grads), offsets = sample(1, tokens, 1, 2, 3, 5, sequences=2), np.array([0, 2, tokens])
        arrays[5][:] = 0
        assert_as_exact(loaded(*arrays[:5], offsets), expectations(delta_rule, arrays, grads, cu_seqlens=offsets)[:2])
    # The first sequence is clamped to all the tokens, and the others to none.
    clamped = loaded(*arrays[:5], np.array([-5, 2**40, 2**62, -1]))
    assert_array_equal(clamped[0], loaded(*arrays[:5], np.array([0, 30]))[0])


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
def test_gates_for_each_feature(device, layout):
    random = np.random.default_rng(0)
    q, k, v = (random.uniform(-1, 1, (2, 4, *shape)) for shape in ((1, 3), (1, 3), (2, 150)))
    g, gk, gv, beta = (random.uniform(-1, 0, (2, 4, 2, *size)) for size in ((), (3,), (150,), (150,)))
    state, rows = np.zeros((2, 2, 3, 150)), []
    for t in range(4):
        state *= np.exp(g[:, t, :, None, None] + gk[:, t, :, :, None] + gv[:, t, :, None])
        error = v[:, t] - (k[:, t, :, :, None] * state).sum(2)
        state += k[:, t, :, :, None] * (beta[:, t] * error)[:, :, None]
        rows.append((q[:, t, :, :, None] * state).sum(2))
    *inputs, gk, gv, out = (
        x.astype(np.float32).swapaxes(1, 1 if layout == "bshd" else 2)
        for x in (q, k, v, g, beta, gk, gv, np.stack(rows, 1))
    )
    found = ops.gated_delta_rule(*inputs, gk=gk, gv=gv, scale=1, layout=layout, device=device)
    assert abs(found[0] - out).max() < 1e-5 and abs(found[1] - state).max() < 1e-5
    for name, wrong in ("gk", gv), ("gv", gk), ("gv", inputs[3]):
        with pytest.raises(rd.ArgumentError, match=f"'{name}' must have the shape"):
            ops.gated_delta_rule(*inputs, **{name: wrong}, layout=layout, device="interpret")


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        tensors, options = random_case(seed, longest=300, widest=300)
        print(seed, tensors[0][0].dtype, tensors[0][0].shape, tensors[0][2].shape, options, flush=True)
        check(*tensors, sys.argv[3] if len(sys.argv) > 3 else "cpu", **options)
