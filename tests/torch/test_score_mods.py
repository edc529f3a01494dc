"""A `score_mod` between the forward and backward passes, in graphs, and after its call."""

import contextlib
import gc
import weakref

import pytest

import rudac as rd

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from rudac.torch import ops  # noqa: E402
from tests.support import torch_references as plain  # noqa: E402

interpreted = plain.interpreted
pytestmark = pytest.mark.usefixtures("interpreted")

SETTINGS = {"gain": 1.0, "unread": 0}


@rd.func
def amplify(score, b, h, i, j):
    return score * SETTINGS["gain"]


def times(gain):
    @rd.func
    def score_mod(score, b, h, i, j):
        return score * gain

    return score_mod


def attend(x, score_mod=amplify):
    return ops.attention(x, x, x, layout="bhsd", scale=1.0, score_mod=score_mod)


def sample():
    return torch.linspace(-1, 1, 40).reshape(1, 1, 5, 8).requires_grad_()


def assert_gradient(out, x, gain):
    exact = x.detach().double().requires_grad_()
    (wanted,) = torch.autograd.grad(((gain * exact @ exact.mT).softmax(-1) @ exact).square().sum(), exact)
    torch.testing.assert_close(torch.autograd.grad(out.square().sum(), x)[0], wanted.float(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("how", ["eager", "offloaded", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_backward_never_uses_other_globals_than_forward(how, monkeypatch):
    function = attend if how in ("eager", "offloaded") else torch.compile(attend, fullgraph=True, backend=how)
    copying = torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone)
    x, outs = sample(), {}
    for gain in 0.5, 2.0:
        monkeypatch.setitem(SETTINGS, "gain", gain)
        with copying if how == "offloaded" else contextlib.nullcontext():
            outs[gain] = function(x)
    with pytest.raises(rd.ArgumentError, match="'amplify' reads something that has changed since the forward pass"):
        outs[0.5].sum().backward()
    monkeypatch.setitem(SETTINGS, "unread", 1)
    assert_gradient(outs[2.0], x, 2.0)


def test_one_made_for_a_call_lives_until_its_backward_pass_and_no_longer():
    x, score_mod = sample(), times(0.5)
    out, alive = attend(x, score_mod), weakref.ref(score_mod)
    del score_mod
    gc.collect()
    assert_gradient(out, x, 0.5)
    del out
    gc.collect()
    assert alive() is None


def test_a_compiled_function_tells_closures_apart():
    compiled, x = torch.compile(attend, fullgraph=True, backend="aot_eager"), sample()
    for gain, out in [(gain, compiled(x, times(gain))) for gain in (0.5, 2.0)]:
        gc.collect()
        assert_gradient(out, x, gain)


def test_one_graph_holds_several():
    mods, x = [times(0.5), times(2.0)], sample().detach()
    compiled = torch.compile(lambda x: [attend(x, mod) for mod in mods], fullgraph=True, backend="eager", dynamic=True)
    torch.testing.assert_close(compiled(x), [(gain * x @ x.mT).softmax(-1) @ x for gain in (0.5, 2.0)])


GAIN = 1.0


class Layer(torch.nn.Module):
    """It keeps its gain in the place that `how` names."""

    def __init__(self, how):
        super().__init__()
        self.how, self.gain, self.calls, gain = how, 1.0, 0, 1.0

        def set_cell(value):
            nonlocal gain
            gain = value

        def read():
            return {"global": GAIN, "item": SETTINGS["gain"], "attribute": self.gain, "cell": gain}[how]

        @rd.func
        def score_mod(score, b, h, i, j):
            return score * read()

        self.set_cell, self.score_mod = set_cell, score_mod

    def forward(self, x, gain):
        global GAIN
        self.calls += 1
        if gain is None:
            pass
        elif self.how == "global":
            GAIN = gain
        elif self.how == "item":
            SETTINGS["gain"] = gain
        elif self.how == "attribute":
            self.gain = gain
        else:
            self.set_cell(gain)
        return attend(x, self.score_mod)


@pytest.mark.parametrize("how", ["global", "item", "attribute", "cell"])
def test_it_sees_what_compiled_code_has_just_changed(how, monkeypatch):
    monkeypatch.setitem(SETTINGS, "gain", 1.0)
    torch.compiler.reset()
    layer, x = Layer(how), sample().detach()
    found = torch.compile(lambda x: (layer(x, 0.5), layer(x, 2.0)), backend="eager")(x)
    torch.testing.assert_close(found, [(gain * x @ x.mT).softmax(-1) @ x for gain in (0.5, 2.0)])
    # A change to anything else does not break the graph.
    torch.testing.assert_close(torch.compile(layer, backend="eager", fullgraph=True)(x, None), found[1])


def test_a_recorded_graph_keeps_its_own():
    graph, x = make_fx(lambda x: attend(x, times(0.5)))(sample().detach()), sample().detach()
    gc.collect()
    torch.testing.assert_close(graph(x), (0.5 * x @ x.mT).softmax(-1) @ x)


def test_export_is_refused():
    class Model(torch.nn.Module):
        def forward(self, x):
            return attend(x)

    with pytest.raises(rd.ArgumentError, match=r"torch\.export cannot carry a 'score_mod'"):
        torch.export.export(Model(), (sample(),))
