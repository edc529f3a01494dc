"""Layers that `accelerate` fuses, against the same layers in torch."""

import copy
import gc
import pickle
import weakref

import pytest

import rudac as rd

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from torch.nn import functional  # noqa: E402

from rudac.torch import accelerate  # noqa: E402
from rudac.torch._transformers.fusion import modules, race, segments, watching  # noqa: E402
from rudac.torch._transformers.layers import fusing_class  # noqa: E402
from tests.support import quantization, small_models, torch_references  # noqa: E402

interpreted, always_fused = torch_references.interpreted, torch_references.always_fused
pytestmark = pytest.mark.usefixtures("interpreted", "always_fused", "without_gradients")
slow = pytest.mark.slow

SIZES = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "initializer_range": 0.2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "pad_token_id": 0, "eos_token_id": None}
IDS = torch.tensor([[3, 9, 27, 31, 13], [0, 0, 5, 25, 26]])


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def launched(monkeypatch):
    """The operations of each segment that has run in rudac."""
    found, call = [], segments.Segment.__call__

    def noting(segment, *arguments):
        results = call(segment, *arguments)
        if segment._in_rudac in segment._chosen.values():
            found.append([result.operation for result in segment._results])
        return results

    monkeypatch.setattr(segments.Segment, "__call__", noting)
    return found


def pair(name="llama", **sizes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES | sizes)
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    ours = copy.deepcopy(theirs)
    accelerate(ours)
    return ours, theirs


def assert_close(ours, theirs):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    torch_references.assert_close_to_largest(ours, theirs)


def assert_alike(models, ids=IDS[:1, :2]):
    assert_close(*(model(ids).logits for model in models))


def test_what_is_reported():
    model, layer = pair()[1], "model.layers.0"
    before = {name: weight.data_ptr() for name, weight in model.state_dict().items()}
    linear = [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("gate", "up", "down")]
    linear = [*(f"{layer}.{name}" for name in linear), "lm_head"]
    assert accelerate(model) == {
        "attention": [f"{layer}.self_attn"],
        "linear": linear,
        "norm": [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm", "model.norm"],
        "mlp": [f"{layer}.mlp"],
        "block": [layer, f"{layer}.self_attn"],
    }
    assert accelerate(model) == {}
    # The keys and values have fewer rows than a panel.
    assert accelerate(model, "q8_0") == {"quantized": [x for x in linear if not x.endswith(("k_proj", "v_proj"))]}
    assert accelerate(model, "q8_0") == {}
    assert {name: weight.data_ptr() for name, weight in model.state_dict().items()} == before
    with pytest.raises(rd.ArgumentError, match="q8_0"):
        accelerate(model, "int8")


def test_one_trace_serves_every_length(launched):
    models = ours, _ = pair()
    for ids in IDS[:, :2], IDS, IDS.T:
        launched.clear()
        assert_alike(models, ids)
        # Before attention and after it, then the last norm and the head.
        assert len(launched) == 4
    assert sum(map(len, ours.model.layers[0]._rudac_plans.plans._plans.values())) == 1


def _hook(model):
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda module, args, out: 3 * out)


def _wrap(model):
    norm = model.model.layers[0].input_layernorm
    norm.forward = lambda x, inner=norm.forward: inner(x) + 1


def _subclass(model):
    class Tripled(torch.nn.Linear):
        def forward(self, x):
            return 3 * super().forward(x)

    model.model.layers[0].mlp.up_proj.__class__ = Tripled


CHANGES = {
    "hook": _hook,
    "wrapper": _wrap,
    "class": _subclass,
    "attribute": lambda model: setattr(model.model.layers[0].input_layernorm, "variance_epsilon", 0.5),
    "child": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "elements": lambda model: model.model.layers[0].mlp.up_proj.weight.mul_(3),
    "data": lambda model: setattr(model.model.layers[0].mlp.up_proj.weight, "data", torch.eye(32)),
    "bias": lambda model: setattr(model.model.layers[0].mlp.up_proj, "bias", torch.nn.Parameter(torch.ones(32))),
    "type": lambda model: [setattr(weight, "data", weight.data.double()) for weight in model.parameters()],
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_trace_shows(change):
    models = pair()
    assert_alike(models)
    for model in models:
        CHANGES[change](model)
    assert_alike(models)


@pytest.mark.parametrize("patched", ["rotate_half", "LlamaMLP.forward"])
def test_a_patch_of_transformers_shows(patched, monkeypatch):
    models, calls = pair(), []
    assert_alike(models)

    def counted(*args):
        calls.append(len(calls))
        return args[-1] * 2

    monkeypatch.setattr(f"transformers.models.llama.modeling_llama.{patched}", counted)
    for _ in range(2):
        assert_alike(models)
    assert len(calls) == (8 if patched == "rotate_half" else 4)


def test_hidden_states_are_still_collected():
    ours, theirs = (model(IDS[:1], output_hidden_states=True).hidden_states for model in pair())
    assert_close(torch.stack(ours), torch.stack(theirs))


def test_what_torch_observes_is_left_to_torch(launched):
    models = pair()
    with torch.enable_grad():
        ours, theirs = (torch.autograd.grad(x(IDS).logits.sum(), x.model.norm.weight)[0] for x in models)
    assert_close(ours, theirs)
    with torch.autocast("cpu", torch.bfloat16):
        assert models[0](IDS).logits.dtype == torch.bfloat16
    assert not launched


def test_a_wrong_input_gets_torchs_error():
    layer = pair()[0].lm_head
    layer(torch.ones(2, 32))
    for x in torch.ones(2, 31), torch.ones(2, 32).double(), torch.ones(2, 32).long():
        with pytest.raises(RuntimeError):
            layer(x)
    assert layer(torch.ones(0, 32)).shape == (0, 40)
    assert layer(torch.ones(32)).shape == (40,)


class Formula(torch.nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula, self.weight = formula, torch.nn.Parameter(torch.linspace(0.5, 2, 6))

    def forward(self, x):
        return self.formula(x, self.weight)


def fused_formula(formula, monkeypatch):
    monkeypatch.setattr(watching, "_KNOWN_PACKAGES", watching._KNOWN_PACKAGES | {"tests"})
    module = Formula(formula)
    module.__class__ = fusing_class(Formula)
    return module


FORMULAS = {
    "arithmetic": lambda x, w: (1 - x) / w + 2 / (x.square() + 1) - 0.5 * -x + x.pow(3) + (x * x + 1) ** 0.3,
    "functions": lambda x, w: x.tanh() + x.erf() + (x * x).sqrt() + x.exp() + x.clamp(-0.5, 1) + x.clamp(max=0),
    "activations": lambda x, w: functional.gelu(x) + functional.relu(x) + functional.softplus(15 * x) + x.sigmoid(),
    "tanh_gelu": lambda x, w: functional.gelu(3 * x, approximate="tanh"),
    "norms": lambda x, w: functional.layer_norm(x, (6,), w, w, 0.1) + functional.rms_norm(x, (6,), w, 0.1),
    "reductions": lambda x, w: x.sum(1) * x.mean(-1, keepdim=True)[:, :].mean(1),
    "promotion": lambda x, w: (x.float() * w).to(torch.float64) + x.type_as(w),
    "pairs": lambda x, w: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2),
    "parts": lambda x, w: (
        torch.cat([*x.chunk(4, -1)[::-1], x.split([1, 5], 2)[0], x[..., 6:], x[..., -1, None]], 2) * 2
    ),
    "axes": lambda x, w: (x * w).unflatten(2, (2, -1)).permute(3, 0, 2, 1).unbind(0)[2].mT.reshape(-1, 2) + 1,
    "sizes": lambda x, w: (x.view(x.shape[0] * x.size(1), 3, -1) * 2).view(-1, x.shape[1], 6)[None].squeeze(0),
    "expand": lambda x, w: torch.cat([x, x.mean(1, True).expand(-1, x.shape[1], 6)], -1),
    "repeat": lambda x, w: x[..., :3].repeat_interleave(2, dim=-1) * w,
    "branch": lambda x, w: x * (2 if x.shape[1] > 3 else 5),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", FORMULAS)
def test_operations(name, dtype, launched, monkeypatch):
    module = fused_formula(FORMULAS[name], monkeypatch).to(dtype)
    for shape in (2, 3, 6), (3, 4, 6), (1, 1, 6):
        x = torch.randn(shape).to(dtype)
        expected = FORMULAS[name](x, module.weight)
        tolerance = 8 * torch.finfo(dtype).eps
        torch.testing.assert_close(module(x), expected, rtol=tolerance, atol=tolerance)
    assert len(launched) == 3
    # Where torch wins, a segment makes torch's own calls.
    monkeypatch.setattr(segments.Segment, "_choose", lambda segment, *_: segment._in_torch)
    modules.forget(module)
    assert torch.equal(module(x), expected)


GLOBAL = torch.ones(6)
UNTRACEABLE = {
    "elements": lambda x, w: x * 2 if x.sum() > 0 else x * 3,
    "in_place": lambda x, w: (y := x * w, y[..., :2].mul_(2))[0],
    "augmented": lambda x, w: (y := x * w, y.__iadd__(1))[0],
    "size_as_number": lambda x, w: x / x.shape[1],
    "loop_over_size": lambda x, w: sum(x * 2 for _ in range(x.shape[1])),
    "last_token": lambda x, w: x[:, -1] * w,
    "global": lambda x, w: x * GLOBAL.add_(1) / GLOBAL,
    "option": lambda x, w: torch.add(x, w, alpha=3) + torch.div(x, w, rounding_mode="floor"),
    "dropout": lambda x, w: functional.dropout(x, 1.0, True) + w,
    "bits": lambda x, w: x.view(torch.int32).float(),
}


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_what_cannot_be_traced_runs_as_it_did(name, launched, monkeypatch):
    module = fused_formula(UNTRACEABLE[name], monkeypatch)
    for x in torch.rand(2, 3, 6), -torch.rand(2, 4, 6):
        torch.testing.assert_close(module(x), UNTRACEABLE[name](x, module.weight))
    assert not launched


def test_code_that_sets_an_attribute_runs_each_time(monkeypatch):
    module = fused_formula(lambda x, w: setattr(module, "last", x * w) or x, monkeypatch)
    for x in torch.rand(2, 2, 6):
        assert module(x) is x and torch.equal(module.last, x * module.weight)


@pytest.mark.parametrize("faster", ["rudac", "torch"])
def test_the_faster_side_runs(faster, launched, monkeypatch):
    """The clock is a counter, which the slower side advances further."""
    clock, seconds = [0.0], race._seconds

    def counted(call):
        is_ours = call.func.__name__ == "run"
        return seconds(lambda: clock.append(clock[-1] + (1 if is_ours == (faster == "rudac") else 2)))

    torch.use_deterministic_algorithms(False)
    monkeypatch.setattr(race, "perf_counter", lambda: clock[-1])
    monkeypatch.setattr(race, "_seconds", counted)
    monkeypatch.setattr(race, "_verdicts", {})
    models = pair(num_hidden_layers=2)
    assert_alike(models)
    # The second layer takes the verdicts of the first.
    assert len(race._verdicts) == 4 and len(launched) == (6 if faster == "rudac" else 0)
    ticks = len(clock)
    assert torch.equal(models[0](IDS[:1, :3]).logits, models[0](IDS[:1, :3]).logits) and len(clock) == ticks


def rounded(model, names, format):
    """The same model in torch, with the weights that GGUF's format holds."""
    for name in names:
        layer = model.get_submodule(name)
        weight = layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T
        weight.copy_(torch.from_numpy(quantization.rounded(weight.numpy(), format)))
    return model


@pytest.mark.parametrize(("name", "format"), [("llama", "q4_0"), pytest.param("gpt2", "q8_0", marks=slow)])
def test_quantised_weights(name, format):
    ours, floats = pair(name, tie_word_embeddings=False)
    names = accelerate(ours, format)["quantized"]
    ids = IDS[:1, :1]
    for _ in range(2):
        theirs = rounded(copy.deepcopy(floats), names, format)
        assert_alike((ours, theirs), ids)
        # New weights are quantised anew.
        floats.load_state_dict(
            {key: weight + 0.1 * torch.randn_like(weight) for key, weight in floats.state_dict().items()}
        )
        ours.load_state_dict(floats.state_dict())
    for model in ours, floats:
        model.lm_head.weight.mul_(3)
    theirs = rounded(copy.deepcopy(floats), names, format)
    for twin in ours, pickle.loads(pickle.dumps(copy.deepcopy(ours))):
        assert_alike((twin, theirs), ids)
    with torch.enable_grad():
        assert_alike((ours, floats))


def test_no_weight_outlives_its_model_or_a_conversion():
    """The collector is off throughout, so that a cycle which tracing leaves behind shows in every run."""
    model = pair()[0]
    gc.collect()
    gc.disable()
    try:
        accelerate(model.lm_head, "q8_0")
        model(IDS[:1, :1])
        storages = [torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage()) for x in model.parameters()]
        model.double()
        assert all(storage.expired() for storage in storages)
        model(IDS[:1, :1])
        weights = [weakref.ref(weight) for weight in model.parameters()]
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_a_model_whose_hook_holds_it_is_collected():
    model = pair()[0]
    model.lm_head.register_forward_hook(lambda *_, held=model: None)
    model.lm_head(torch.ones(32))
    weight = weakref.ref(model.lm_head.weight)
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("name", ["whisper", pytest.param("t5", marks=slow), pytest.param("bart", marks=slow)])
def test_decoders_with_two_caches(name, launched):
    theirs = small_models.build(small_models.model_class(name), next(small_models.configs(name))(), None)
    ours, batch = copy.deepcopy(theirs), next(small_models.inputs(theirs))
    accelerate(ours)
    if name == "whisper":
        batch["input_features"] = torch.randn(2, 80, 2 * theirs.config.max_source_positions)
    results = []
    for model in ours, theirs:
        cache = None
        for ids in IDS[:, 1:].split([2, 1, 1], 1):
            result = model(**batch | {"decoder_input_ids": ids}, cache=cache, use_cache=True)
            cache = result.past_key_values
        results.append(result[0])
    assert launched
    assert_close(*results)


@slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_real_model_is_as_accurate_as_in_torch(dtype):
    """Each is measured against the same weights in f64."""
    try:
        theirs = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=dtype)
    except OSError as error:
        pytest.skip(f"the model is out of reach: {error}")
    ours, exact, ids = copy.deepcopy(theirs), copy.deepcopy(theirs).double(), torch.arange(300, 324)[None]
    accelerate(ours)

    def logits(model):
        first = model(ids[:, :-1])
        return torch.cat([first.logits, model(ids[:, -1:], cache=first.past_key_values).logits], 1).double()

    errors = [(logits(model) - logits(exact)).square().mean().sqrt() for model in (ours, theirs)]
    assert errors[0] <= 2 * errors[1]
