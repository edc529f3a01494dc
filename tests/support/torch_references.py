"""The ops in plain torch, in f64, and comparing results and gradients with them."""

import os
from functools import partial, partialmethod

import pytest
import torch
import torch.nn.functional as F

import rudac as rd
from rudac.jit.bound import Bound
from rudac.jit.kernel import Kernel

#: All tests share these sizes, and so the compiled code.
HEADS, KEY_HEADS, SIZE = 4, 2, 8


def random(*shape, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).to(dtype).requires_grad_()


def qkv(batch=2, queries=19, keys=23, dtype=torch.float32):
    shapes = (queries, HEADS), (keys, KEY_HEADS), (keys, KEY_HEADS)
    return [random(batch, *shape, SIZE, seed=at, dtype=dtype) for at, shape in enumerate(shapes)]


def delta_inputs(batch=2, tokens=21, sequences=None):
    q, k = (random(batch, tokens, KEY_HEADS, SIZE, seed=seed) for seed in (1, 2))
    g, beta = (random(batch, tokens, HEADS, seed=seed).detach().sigmoid() for seed in (3, 4))
    state = random(sequences or batch, HEADS, SIZE, SIZE)
    return [q, k, random(batch, tokens, HEADS, SIZE), g.log().requires_grad_(), beta.requires_grad_(), state]


def attention(q, k, v, visible=None, bias=0, scale=None, softcap=None):
    """`(out, lse)`, on [batch, token, head, feature]."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * (q.shape[3] ** -0.5 if scale is None else scale)
    weights = ((softcap * torch.tanh(scores / softcap) if softcap else scores) + bias).exp()
    weights = weights if visible is None else weights * visible
    total = weights.sum(3, keepdim=True)
    return torch.einsum("bhij,bjhd->bihd", weights / (total + (total == 0)), v), total[..., 0].log()


def delta_rule(q, k, v, g, beta, state):
    q, k = ((x * (x.square().sum(3, True) + 1e-6).rsqrt()).repeat_interleave(HEADS // KEY_HEADS, 2) for x in (q, k))
    rows = []
    for t in range(q.shape[1]):
        state = state * (g if g.ndim == 4 else g[..., None])[:, t, ..., None].exp()
        error = v[:, t] - torch.einsum("bhkv,bhk->bhv", state, k[:, t])
        state = state + torch.einsum("bh,bhk,bhv->bhkv", beta[:, t], k[:, t], error)
        rows.append(torch.einsum("bhkv,bhk->bhv", state, q[:, t]) * SIZE**-0.5)
    return torch.stack(rows, 1), state


def convolution(x, weight, bias, state):
    joined = torch.cat([state, x], 1)
    return F.silu(F.conv1d(joined.mT, weight[:, None], bias, groups=len(weight))).mT, joined[:, -state.shape[1] :]


def results_and_gradients(function, inputs):
    results = function(*inputs)
    results = list(results) if isinstance(results, tuple) else [results]
    grads = [random(*x.shape, seed=9).detach().to(x) for x in results]
    wanted = [x for x in inputs if x.requires_grad]
    return [*results, *torch.autograd.grad(results, wanted, grads, materialize_grads=True)]


def assert_matches(function, reference, inputs):
    """The error against f64 is at most a few times the reference's own in the inputs' type, or a few roundings."""
    wide = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in inputs]
    runs = (results_and_gradients(*run) for run in ((function, inputs), (reference, inputs), (reference, wide)))
    for ours, plain, exact in zip(*runs, strict=True):
        assert (ours.shape, ours.dtype) == (plain.shape, plain.dtype)
        if exact.numel():
            # With one key, a gradient is the difference of two equal terms, which are of the inputs' size.
            size = exact.abs().max() if exact.any() else 1
            allowed = 4 * (plain - exact).abs().max() + 8 * torch.finfo(ours.dtype).eps * size
            assert (ours - exact).abs().max() <= allowed


def assert_close_to_largest(ours, theirs, tolerance=1e-4):
    """For a model's results. Rounding errors pass through several layers, and scale with the largest element."""
    assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()


def run_bound_calls_on(monkeypatch, device):
    """Such as those of fused layers."""
    monkeypatch.setattr(Bound, "__call__", partialmethod(Bound.__call__, device=device))


def run_ops_on(monkeypatch, device):
    monkeypatch.setattr(Kernel, "__call__", partialmethod(Kernel.__call__, device=device))
    run_bound_calls_on(monkeypatch, device)
    for op in filter(lambda op: hasattr(op, "_call"), vars(rd.ops).values()):
        monkeypatch.setattr(op, "_call", partial(op._call, device=device))


@pytest.fixture
def interpreted(request, monkeypatch):
    """Compiling every variant would take minutes, so ops run on the interpreter, unless `RUDAC_TEST_DEVICE` is set."""
    device = os.environ.get("RUDAC_TEST_DEVICE", "cpu" if request.node.get_closest_marker("slow") else "interpret")
    if device != "cpu":
        run_ops_on(monkeypatch, device)


@pytest.fixture
def always_fused():
    """A switched layer then runs in rudac, however fast torch is."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
