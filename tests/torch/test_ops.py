"""The custom ops: gradients, `opcheck`, `torch.compile`, seeds and threads."""

import subprocess
import sys

import pytest

import rudac as rd

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import rudac.torch as drop_ins  # noqa: E402
from rudac.torch import ops  # noqa: E402
from tests.support import torch_references as plain  # noqa: E402
from tests.support.torch_references import assert_matches, delta_inputs, qkv, random, results_and_gradients  # noqa: E402

interpreted = plain.interpreted
pytestmark = pytest.mark.usefixtures("interpreted")


@rd.func
def tilt(score, b, h, i, j):
    return score - abs(i - j) / 8.0


def distances(q, k):
    return (torch.arange(q.shape[1])[:, None] - torch.arange(k.shape[1])).abs()


def split(packed):
    groups = packed.unflatten(-1, (2, 5))
    return groups[..., :3].flatten(-2), groups[..., 3:].flatten(-2)


CASES = {
    "attention": (
        lambda q, k, v, bias: ops.attention(q, k, v, bias=bias, softcap=2.0, score_mod=tilt, return_lse=True),
        lambda q, k, v, bias: plain.attention(q, k, v, bias=bias - distances(q, k) / 8, softcap=2.0),
        lambda: [*qkv(), random(4, 1, 23)],
    ),
    "gated_delta_rule": (
        lambda *x: ops.gated_delta_rule(*x[:5], initial_state=x[5], normalize_qk=True),
        plain.delta_rule,
        lambda: delta_inputs(1, 5),
    ),
    "chunk_gated_delta_rule": (
        lambda *x: ops.chunk_gated_delta_rule(*x[:5], initial_state=x[5], normalize_qk=True, chunk_size=4),
        plain.delta_rule,
        lambda: delta_inputs(1, 7),
    ),
    "causal_conv1d": (
        lambda x, weight, bias, state: ops.causal_conv1d(x, weight, bias, activation="silu", initial_state=state),
        plain.convolution,
        lambda: [random(2, 7, 5), random(5, 4), random(5), random(2, 3, 5)],
    ),
    "gated_rms_norm": (
        lambda x, gate, weight: ops.gated_rms_norm(x, gate, weight, eps=0.1),
        lambda x, gate, weight: F.rms_norm(x, (8,), weight, 0.1) * F.silu(gate),
        lambda: [random(3, 8), random(3, 8, seed=1), random(8)],
    ),
    "sigmoid_gate": (ops.sigmoid_gate, lambda x, z: x * z.sigmoid(), lambda: [random(3, 8), random(3, 8, seed=1)]),
    "softplus_gate": (
        ops.softplus_gate,
        lambda x, gate: x * F.softplus(gate)[..., None],
        lambda: [random(3, 2, 8), random(3, 2)],
    ),
    "split_q_gate": (lambda packed: ops.split_q_gate(packed, 6, 3), split, lambda: [random(3, 10)]),
}


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args, kwargs))
        return op(*args, **kwargs or {})


def recorded(function, inputs):
    """The calls of our ops in a forward and a backward pass."""
    with Recorder() as recorder:
        results_and_gradients(function, inputs)
    return [call for call in recorder.calls if call[0].namespace == "rudac"]


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(name):
    function, reference, inputs = CASES[name]
    assert_matches(function, reference, inputs())


@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize("name", ["attention", "gated_delta_rule", "causal_conv1d", "split_q_gate"])
def test_only_one_result_is_used(name, used):
    function, reference, inputs = CASES[name]
    assert_matches(lambda *x: function(*x)[used], lambda *x: reference(*x)[used], inputs())


def opcheck(name, dtype, **options):
    function, _, inputs = CASES[name]
    inputs = [x.detach().to(dtype if at < 3 else x.dtype).requires_grad_() for at, x in enumerate(inputs())]
    if name == "causal_conv1d":
        inputs[3] = inputs[3].to(dtype)
    calls = [call for call in recorded(function, inputs) if not call[0].name().startswith("rudac::_")]
    assert [op.name().endswith("_backward") for op, _, _ in calls[:2]] == [False, True]
    for at, (op, args, kwargs) in enumerate(calls[:2]):
        args = [x.detach() if isinstance(x, torch.Tensor) else x for x in args]
        for x in args:
            if isinstance(x, torch.Tensor) and x.is_floating_point():
                x.requires_grad_(at == 0)
        torch.library.opcheck(op, args, kwargs, **options)


@pytest.mark.parametrize("name", CASES)
def test_schemas_and_fakes(name):
    opcheck(name, torch.bfloat16, test_utils=("test_schema", "test_autograd_registration", "test_faketensor"))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_all_of_opcheck(name):
    opcheck(name, torch.float32)


@torch.no_grad()
def test_updates_advance_their_state_in_place():
    *inputs, state = (x.detach() for x in delta_inputs(1, 2))
    x, weight, bias, past = (x.detach() for x in CASES["causal_conv1d"][2]())
    torch.library.opcheck(torch.ops.rudac.gated_delta_rule_update, (*inputs, state))
    torch.library.opcheck(torch.ops.rudac.causal_conv1d_update, (x, past, weight))
    expected = plain.delta_rule(*inputs, state), plain.convolution(x, weight, bias, past)

    def step():
        out = ops.gated_delta_rule_update(*inputs, state, normalize_qk=True)
        return (out, state), (ops.causal_conv1d_update(x, past, weight, bias, activation="silu"), past)

    torch.testing.assert_close(torch.compile(step, fullgraph=True, backend="aot_eager")(), expected)


def test_an_update_refuses_to_lose_a_gradient():
    *inputs, state = delta_inputs()
    before = state.clone()
    with pytest.raises(rd.ArgumentError, match="no gradient"):
        ops.gated_delta_rule_update(*inputs, state.detach())
    assert torch.equal(state, before)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_compiles_to_one_graph(name, backend):
    function, reference, inputs = CASES[name]
    assert_matches(torch.compile(function, fullgraph=True, backend=backend), reference, inputs())


@torch.no_grad()
def test_modes_profilers_and_tracers_see_calls_that_need_no_gradient():
    x = torch.ones(3, 8)
    with Recorder() as recorder:
        ops.sigmoid_gate(x, x)
    with torch.profiler.profile() as profile:
        ops.sigmoid_gate(x, x)
    assert recorder.calls[0][0].name() == "rudac::sigmoid_gate" in [event.name for event in profile.events()]
    assert "rudac.sigmoid_gate" in make_fx(lambda x: ops.sigmoid_gate(x, x), pre_dispatch=True)(x).code
    assert ops.sigmoid_gate(x.to("meta"), x.to("meta")).is_meta
    torch.testing.assert_close(ops.sigmoid_gate(x, x), x.sigmoid())


def test_nothing_is_copied():
    packed, grad = random(2, 19, 3, 4, 8), torch.ones(2, 19, 4, 8)
    q, k, v = packed.unbind(2)
    with Recorder() as recorder:
        torch.autograd.grad(ops.attention(q, k, v), (q, k, v), grad)
    calls = [call for call in recorder.calls if not call[0].is_view]
    assert [op.name() for op, _, _ in calls] == ["rudac::attention", "rudac::attention_backward"]
    assert [x.data_ptr() for x in calls[0][1][:3]] == [x.data_ptr() for x in (q, k, v)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_result_may_be_changed_in_place(dtype):
    x = random(3, 8, dtype=dtype)
    ops.sigmoid_gate(x, torch.zeros_like(x)).mul_(2).sum().backward()
    assert (x.grad == 1).all()


def dropped(q, k, v):
    return ops.attention(q, k, v, dropout=0.5)


@pytest.mark.parametrize("how", ["eager", "checkpoint", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_dropout_follows_torchs_seed(how):
    def twice(*inputs):
        return dropped(*inputs), dropped(*inputs)

    if how == "checkpoint":
        function = lambda *inputs: checkpoint(twice, *inputs, use_reentrant=False)  # noqa: E731
    else:
        function = twice if how == "eager" else torch.compile(twice, fullgraph=True, backend=how)
    # With the identity as values, the result is the weights, and so is the transpose of their gradient.
    q, k, v = random(1, 8, 1, 8), random(1, 8, 1, 8, seed=1), torch.eye(8).view(1, 8, 1, 8).requires_grad_()
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        first, second = function(q, k, v)
        assert not torch.equal(first, second) and not torch.equal(first, function(q, k, v)[0])
        torch.testing.assert_close(torch.autograd.grad(first, v, v.detach())[0].transpose(1, 3), first)
        runs.append(first)
    assert torch.equal(runs[0], runs[1]) and not torch.equal(runs[0], runs[2])


def test_a_given_seed_and_no_dropout_leave_the_generator_alone():
    inputs, before = [x.detach() for x in qkv()], torch.get_rng_state()
    options = {"dropout": 0.5, "seed": 2**64 - 3, "offset": 2**63 + 1}
    assert torch.equal(ops.attention(*inputs, **options), rd.ops.attention(*inputs, **options))
    ops.attention(*inputs)
    assert torch.equal(torch.get_rng_state(), before)


def test_autocast():
    q, k, v = qkv()
    with torch.autocast("cpu", torch.bfloat16):
        out = ops.attention(q, k, v.bfloat16())
    assert torch.equal(out, ops.attention(q.bfloat16(), k.bfloat16(), v.bfloat16()))


def test_other_devices_are_kept():
    out, lse = ops.attention(*(x.to("meta") for x in qkv()), dropout=0.1, return_lse=True)
    assert out.is_meta and out.shape == (2, 19, 4, 8) and lse.shape == (2, 4, 19)


def test_a_second_derivative_is_refused():
    q, k, v = qkv()
    (dq,) = torch.autograd.grad(ops.attention(q, k, v).square().sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="attention_backward"):
        dq.sum().backward()


def test_forward_mode_is_refused():
    inputs = tuple(x.detach() for x in qkv())
    with pytest.raises(rd.ArgumentError, match="forward-mode"):
        torch.func.jvp(ops.attention, inputs, inputs)


@pytest.mark.parametrize(
    "options",
    [
        {"window": 3},
        {"window": (1.5, 0)},
        {"seed": -1},
        {"offset": 2**64},
        {"mask": [True]},
        {"dropout": 1.5},
        {"layout": "sbhd"},
        {"score_mod": abs},
        {"causal": True},
    ],
    ids=str,
)
def test_bad_options(options):
    with pytest.raises(rd.ArgumentError, match=next(iter(options))):
        ops.attention(*qkv(), **options)


def square():
    return qkv(1, 3, 3)


@pytest.mark.parametrize(
    ("function", "inputs", "name"),
    [
        *((ops.attention, square, name) for name in ("scale", "softcap", "dropout")),
        *((drop_ins.flash_attn_func, square, name) for name in ("softmax_scale", "softcap", "dropout_p")),
        *((drop_ins.scaled_dot_product_attention, lambda: [random(2, 3, 8)] * 3, x) for x in ("scale", "dropout_p")),
        (ops.gated_delta_rule, lambda: delta_inputs(1, 2)[:5], "scale"),
        (drop_ins.chunk_gated_delta_rule, lambda: delta_inputs(1, 2)[:5], "scale"),
        (ops.gated_rms_norm, CASES["gated_rms_norm"][2], "eps"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_number_that_needs_a_gradient_is_refused(function, inputs, name):
    def call(number):
        torch.manual_seed(0)
        return function(*inputs(), **{name: number})

    learned, wanted = torch.tensor(0.5, requires_grad=True), call(0.5)
    with pytest.raises(rd.ArgumentError, match=f"'{name}' needs a gradient"):
        call(learned * 1)
    torch.testing.assert_close(call(learned.detach()), wanted)
    with torch.no_grad():
        torch.testing.assert_close(call(learned), wanted)


def test_slopes_and_a_bias_get_gradients_from_both_results():
    def ours(q, k, v, bias, slopes):
        return ops.attention(q, k, v, bias=bias, alibi_slopes=slopes / 8, align="top_left", return_lse=True)

    def reference(q, k, v, bias, slopes):
        return plain.attention(q, k, v, bias=bias - slopes[:, None, None] / 8 * distances(q, k))

    assert_matches(ours, reference, [*qkv(1, 5, 7), random(7), random(4)])


def test_the_dispatcher_names_an_option_of_the_wrong_type():
    with pytest.raises(RuntimeError, match="argument 'scale'"):
        ops.attention(*qkv(), scale="1")


def test_rudac_alone_imports_no_torch():
    check = "import sys, rudac; assert 'torch' not in sys.modules; sys.modules['torch'] = None; import rudac.torch"
    assert "rudac[torch]" in subprocess.run([sys.executable, "-c", check], capture_output=True, text=True).stderr
