"""Kimi Linear and OLMo hybrid with our linear attention, against the same models without."""

import copy
import importlib
import pickle

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from rudac.torch import accelerate  # noqa: E402
from tests.support import torch_references  # noqa: E402

interpreted = torch_references.interpreted
assert_close = torch_references.assert_close_to_largest
pytestmark = pytest.mark.usefixtures("interpreted")
slow = pytest.mark.slow

SMALL = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "initializer_range": 0.3}
SMALL |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
SMALL |= {"bos_token_id": None, "eos_token_id": None}
KIMI = {"linear_num_heads": 2, "linear_head_dim": 8, "mlp_layer_types": ["dense"] * 2, "kv_lora_rank": 8}
KIMI |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
OLMO = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 6, "linear_value_head_dim": 12}
MODELS = {"kimi_linear": KIMI, "olmo_hybrid": OLMO}
NAMES = ["kimi_linear", pytest.param("olmo_hybrid", marks=slow)]
IDS = torch.tensor([[3, 9, 27, 31, 43, 29, 37] * 2, [0, 0, 0, 5, 25, 26, 30, 1, 2, 3, 5, 8, 13, 21]])
PADDED = {"input_ids": IDS, "attention_mask": (IDS > 0).long()}


def build(name, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SMALL | MODELS[name])
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="sdpa", **options).eval()


def pair(name, **options):
    """Attention is switched back, since it has tests of its own."""
    ours = build(name, **options)
    accelerate(ours)
    ours.set_attn_implementation("sdpa")
    return ours, build(name, **options)


@pytest.mark.parametrize(("name", "attribute"), [("kimi_linear", "self_attn"), ("olmo_hybrid", "linear_attn")])
def test_what_is_reported(name, attribute):
    model, layer = build(name), f"model.layers.0.{attribute}"
    names, changes = list(model.state_dict()), accelerate(model)
    assert changes["delta_rule"] == [layer] and changes["attention"] == ["model.layers.1.self_attn"]
    assert changes["convolution"] == [f"{layer}.conv1d"] and changes["gated_norm"] == [f"{layer}.o_norm"]
    assert accelerate(model) == {} and list(model.state_dict()) == names
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        for part in layer, f"{layer}.o_norm":
            assert type(twin.get_submodule(part)) is type(model.get_submodule(part))


@slow
@pytest.mark.parametrize(
    ("name", "norm"),
    [("kimi_linear", "rudac_internal::sigmoid_gated_rms_norm"), ("olmo_hybrid", "rudac::gated_rms_norm")],
)
@torch.no_grad()
def test_what_is_reported_runs(name, norm):
    model = pair(name)[0]
    with torch.profiler.profile() as profile:
        model.generate(IDS[:1], max_new_tokens=2)
    names = "chunk_gated_delta_rule", "gated_delta_rule", "causal_conv1d", "causal_conv1d_update"
    assert {event.name for event in profile.events()} >= {norm, *(f"rudac::{name}" for name in names)}


@pytest.mark.parametrize("name", NAMES)
def test_logits_and_gradients(name):
    def trained(model):
        logits = model.train()(**PADDED).logits[IDS > 0]
        return logits, *torch.autograd.grad(logits.logsumexp(1).sum(), list(model.parameters()))

    for ours, theirs in zip(*map(trained, pair(name)), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"num_beams": 2}, marks=slow),
        pytest.param({"prefill_chunk_size": 3}, marks=slow),
        pytest.param({"cache_implementation": "static"}, marks=slow),
        pytest.param({"input_ids": IDS[:1], "attention_mask": None, "prompt_lookup_num_tokens": 3}, marks=slow),
    ],
    ids=["greedy", "beams", "chunked prefill", "static cache", "speculative"],
)
@pytest.mark.parametrize("name", NAMES)
def test_generation(name, options):
    options = PADDED | options | {"max_new_tokens": 3, "return_dict_in_generate": True, "output_logits": True}
    ours, theirs = (model.generate(do_sample=False, **options) for model in pair(name))
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_packed_sequences_stay_apart(name):
    ours, theirs, offsets = build(name), build(name), torch.tensor([0, 3, 7], dtype=torch.int32)
    accelerate(ours)
    ids, positions = IDS[:1, :7], torch.tensor([[0, 1, 2, 0, 1, 2, 3]])
    found = ours(ids, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets, position_ids=positions).logits
    assert_close(found, torch.cat([theirs(part).logits for part in ids.split([3, 4], 1)], 1))


@slow
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_bf16_is_as_near_to_f32_as_the_model_s_own(name):
    ours, theirs = pair(name, dtype=torch.bfloat16)
    exact = copy.deepcopy(theirs).float()(IDS[:1]).logits
    assert (ours(IDS[:1]).logits - exact).abs().mean() <= 2 * (theirs(IDS[:1]).logits - exact).abs().mean()
    assert ours.generate(IDS[:1], max_new_tokens=2).shape == (1, 16)


@slow
@pytest.mark.parametrize(
    ("folder", "layer", "config"),
    [
        ("bailing_hybrid", "BailingHybridDeltaAttention", "BailingHybridConfig"),
        ("glm5_next", "Glm5NextTextLinearAttention", "Glm5NextTextConfig"),
        ("qwen4_exp", "Qwen4ExpTextGatedDeltaNet", "Qwen4ExpTextConfig"),
    ],
)
def test_a_layer_of_a_model_that_the_sweep_cannot_run(folder, layer, config):
    code = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
    config = getattr(code, config)()
    vars(config).update(OLMO, hidden_size=16, linear_num_heads=2, linear_head_dim=8)
    torch.manual_seed(0)
    theirs, x = getattr(code, layer)(config, 0), torch.randn(2, 14, 16)
    for weight in theirs.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    ours = copy.deepcopy(theirs)
    assert accelerate(ours).keys() >= {"delta_rule", "convolution", "gated_norm"}

    def trained(module):
        out = module(x)
        return out, *torch.autograd.grad(out.square().sum(), list(module.parameters()))

    for found, wanted in zip(trained(ours), trained(theirs), strict=True):
        assert_close(found, wanted)
