"""transformers models with our ops, against the same models without."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref

import pytest

import rudac as rd

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from rudac.torch import accelerate, register_transformers  # noqa: E402
from tests.support import small_models, torch_references  # noqa: E402

interpreted, always_fused = torch_references.interpreted, torch_references.always_fused
assert_close = torch_references.assert_close_to_largest
pytestmark = pytest.mark.usefixtures("interpreted", "always_fused")
slow = pytest.mark.slow

SMALL = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "initializer_range": 0.3}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
SMALL |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 3},
    "gemma2": {"sliding_window": 3, "attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 8},
    "gpt_oss": {"sliding_window": 3, "num_local_experts": 2, "num_experts_per_tok": 2},
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | EXPERTS,
    "qwen3_next": HYBRID | EXPERTS,
}
NAMES = [name if name in ("mistral", "qwen3_5_text") else pytest.param(name, marks=slow) for name in MODELS]
IDS = torch.tensor([[3, 9, 27, 31, 43, 29, 37], [0, 0, 0, 5, 25, 26, 30]])
PADDED = {"input_ids": IDS, "attention_mask": (IDS > 0).long()}


def build(name, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SMALL | MODELS[name])
    return transformers.AutoModelForCausalLM.from_config(config, **{"attn_implementation": "eager"} | options).eval()


def pair(name, **options):
    ours = build(name, **options)
    assert accelerate(ours)
    return ours, build(name, **options)


def ops_used(model, *args, **inputs):
    with torch.profiler.profile() as profile:
        model(*args, **inputs)
    return {event.name.removeprefix("rudac::") for event in profile.events() if event.name.startswith("rudac::")}


def small(name, implementation=None):
    config = next(small_models.configs(name))()
    return small_models.build(small_models.model_class(name), config, implementation)


def switched(model):
    ours = copy.deepcopy(model)
    return ours, mixers(accelerate(ours))


def mixers(changes):
    """Those of attention and of linear attention."""
    return {kind: names for kind, names in changes.items() if kind not in ("linear", "norm", "mlp", "block")}


def trained(model, **inputs):
    """Padding's own logits are left out: they mean nothing, and differ between transformers' implementations too."""
    logits = model.train()(**inputs).logits[inputs["input_ids"] > 0]
    return logits, *torch.autograd.grad(logits.logsumexp(1).sum(), list(model.parameters()))


@pytest.mark.parametrize("inputs", [PADDED, pytest.param({"input_ids": IDS[:1]}, marks=slow)], ids=["padded", "whole"])
@pytest.mark.parametrize("name", NAMES)
def test_logits_and_gradients(name, inputs):
    """The model cannot run in f64, so its own error is how far its results move when its weights are rounded anew."""
    models = pair(name)
    results = [trained(model, **inputs) for model in models]
    for _ in range(4):
        for weight in (nudged := copy.deepcopy(models[1])).parameters():
            weight.detach().mul_(1 + torch.finfo(weight.dtype).eps * torch.randn_like(weight))
        results.append(trained(nudged, **inputs))
    for ours, theirs, *others in zip(*results, strict=True):
        assert (ours - theirs).abs().max() <= 4 * (torch.stack(others) - theirs).abs().max()


def assert_generates_alike(models, inputs, **options):
    options |= {"max_new_tokens": 3, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    ours, theirs = (model.generate(**inputs, **options) for model in models)
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))


@pytest.mark.parametrize("name", NAMES)
def test_generation(name):
    assert_generates_alike(pair(name), PADDED)


@slow
@pytest.mark.parametrize("name", ["llama", "qwen3_5_text", "qwen3_next"])
@pytest.mark.parametrize(
    "options", [{"cache_implementation": "static"}, {"num_beams": 2}, {"prefill_chunk_size": 3}], ids=str
)
def test_other_ways_to_generate(name, options):
    for inputs in (PADDED, {"input_ids": IDS[:1]}, {"input_ids": IDS[:1, :1]}):
        assert_generates_alike(pair(name), inputs, **options)


@slow
def test_speculative_decoding_rolls_the_cache_back():
    assert_generates_alike(pair("qwen3_5_text"), {"input_ids": IDS[:1].repeat(1, 2)}, prompt_lookup_num_tokens=3)


@pytest.mark.parametrize("gradients", [False, pytest.param(True, marks=slow)])
def test_continuing_from_a_cache(gradients):
    (ours, theirs), cache, parts = pair("qwen3_5_text"), None, []
    with torch.set_grad_enabled(gradients):
        for ids in IDS[:1].split([2, 1, 3, 1], 1):
            result = ours(ids, cache=cache, use_cache=True)
            cache, parts = result.past_key_values, [*parts, result.logits]
    assert_close(torch.cat(parts, 1), theirs(IDS[:1]).logits)
    if gradients:
        found = torch.autograd.grad(parts[-1].sum(), list(ours.parameters()))
        expected = torch.autograd.grad(theirs(IDS[:1]).logits[:, -1].sum(), list(theirs.parameters()))
        assert_close(*(torch.cat([x.ravel() for x in grads]) for grads in (found, expected)))


@torch.no_grad()
def test_packed_sequences_stay_apart():
    (ours, theirs), offsets = pair("qwen3_5_text"), torch.tensor([0, 3, 7], dtype=torch.int32)
    packing = {
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
        "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]]),
    }
    expected = torch.cat([theirs(ids).logits for ids in IDS[:1].split([3, 4], 1)], 1)
    assert_close(ours(IDS[:1], **packing).logits, expected)


def test_only_that_model_changes():
    other = build("qwen3_5_text")
    model, before = type(other)(other.config).eval(), other(IDS).logits
    names, layer = list(model.state_dict()), "model.layers.0.linear_attn"
    assert mixers(accelerate(torch.nn.ModuleDict({"inner": model}))) == {
        "attention": ["inner.model.layers.1.self_attn"],
        "delta_rule": [f"inner.{layer}"],
        "convolution": [f"inner.{layer}.conv1d"],
        "gated_norm": [f"inner.{layer}.norm"],
    }
    assert accelerate(model) == {} and list(model.state_dict()) == names
    assert other.config._attn_implementation == "eager" and torch.equal(other(IDS).logits, before)

    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(twin.get_submodule(layer)) is type(model.get_submodule(layer))
    assert ops_used(twin, IDS[:1]) == {"attention", "chunk_gated_delta_rule", "causal_conv1d", "gated_rms_norm"}


def test_loading_with_the_name():
    register_transformers()
    model = build("mistral", attn_implementation="rudac")
    assert_close(model(**PADDED).logits, build("mistral", attn_implementation="sdpa")(**PADDED).logits)
    with pytest.raises(rd.ArgumentError, match="output_attentions"):
        model(IDS, output_attentions=True)


@slow
@pytest.mark.parametrize("name", ["bert", "t5"])
def test_encoders_and_cross_attention(name):
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "d_kv": 8}
    theirs = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **sizes)).eval()
    ours, more = copy.deepcopy(theirs), {"decoder_input_ids": IDS[:, :5]} if name == "t5" else {}
    assert accelerate(ours)["attention"]
    for inputs in (PADDED, {"input_ids": IDS}):
        assert_close(*(model(**inputs, **more).last_hidden_state for model in (ours, theirs)))


@slow
def test_a_model_with_images():
    text = SMALL | HYBRID | {"head_dim": 32, "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
    vision = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 8, "out_hidden_size": 16}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision | {"patch_size": 2}, image_token_id=49)
    theirs = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    ours = type(theirs)(config).eval()
    ours.load_state_dict(theirs.state_dict())
    assert len(accelerate(ours)["attention"]) == 2 and config.text_config._attn_implementation == "sdpa"
    ids = torch.tensor([[3, 49, 49, 49, 49, 5]])
    image = {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    assert_generates_alike((ours, theirs), {"input_ids": ids, "mm_token_type_ids": (ids == 49).int(), **image})


@slow
def test_checkpointing_compiling_and_low_precision():
    ours, theirs = pair("qwen3_5_text")
    expected = trained(theirs, **PADDED)
    compiled = trained(torch.compile(ours, fullgraph=True, backend="aot_eager"), **PADDED, use_cache=False)
    with torch.autocast("cpu", torch.bfloat16):
        errors = [(trained(model, **PADDED)[0] - expected[0]).abs().max() for model in (ours, theirs)]
    assert errors[0] <= 2 * errors[1]
    ours.activation_checkpointing_enable()
    for found in (compiled, trained(ours, **PADDED, use_cache=False)):
        for mine, wanted in zip(found, expected, strict=True):
            assert_close(mine, wanted)
    for model in (ours, theirs):
        model.eval().bfloat16()
    errors = [(model(IDS[:1]).logits - expected[0][:7]).abs().max() for model in (ours, theirs)]
    assert errors[0] <= 2 * errors[1] and ours.generate(**PADDED, max_new_tokens=3).shape == (2, 10)


@slow
def test_a_real_model_generates_the_same_tokens():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        theirs = transformers.AutoModelForCausalLM.from_pretrained(
            name, attn_implementation="sdpa", dtype=torch.float32
        )
    except OSError as error:
        pytest.skip(f"the model is out of reach: {error}")
    register_transformers()
    ours = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="rudac", dtype=torch.float32)
    prompts = [
        "Hello",
        "The capital of France is",
        "Here is a short account of why the sky looks blue on a clear day:" * 3,
    ]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    assert torch.equal(*(model.generate(**inputs, max_new_tokens=32, do_sample=False) for model in (ours, theirs)))


@torch.no_grad()
def test_a_decoder_that_relies_on_its_mask_stays_causal():
    """Pegasus-X's modules do not say that they are causal, and its encoder has attention of its own."""
    register_transformers()
    theirs, inputs = small("pegasus_x"), {"input_ids": IDS[:1], "decoder_input_ids": IDS[:1]}
    ours, changes = switched(theirs)
    assert {name.split(".")[1] for name in changes["attention"]} == {"decoder"}
    for model in ours, small("pegasus_x", "rudac"):
        assert_close(model(**inputs).logits, theirs(**inputs).logits)


@torch.no_grad()
@pytest.mark.parametrize("part", ["", "model.vision_tower"])
def test_the_offsets_of_the_text_are_not_those_of_an_image(part):
    ours, theirs, image = small("llava"), small("llava"), torch.randn(1, 3, 32, 32)
    assert accelerate(ours.get_submodule(part))
    rows = [[theirs.config.image_token_id] * 16, [7]]  # As many tokens as the tower has, with its class token.
    batch = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)([{"input_ids": x} for x in rows])
    apart = theirs(torch.tensor(rows[:1]), pixel_values=image).logits, theirs(torch.tensor(rows[1:])).logits
    assert_close(ours(**batch, pixel_values=image, use_cache=False).logits, torch.cat(apart, 1))


@torch.no_grad()
@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_sparse_attention(implementation):
    """Its code makes a mask for "sdpa" by name, and gives any other name that of "eager"."""
    theirs = small("deepseek_v32", implementation)
    ours, changes = switched(theirs)
    assert bool(changes) == (implementation == "eager") == bool(ops_used(ours, IDS[:1]))
    assert_close(ours(**PADDED).logits, theirs(**PADDED).logits)


@torch.no_grad()
def test_an_eager_model_still_gives_its_attention_weights():
    ours, theirs = pair("llama")
    assert_close(*(model(IDS, output_attentions=True).attentions[0] for model in (ours, theirs)))
    theirs.config.output_attentions = True
    assert mixers(accelerate(theirs)) == {} and len(theirs(IDS).attentions) == 1


def test_attention_of_a_models_own_is_not_reported_and_cannot_be_named():
    register_transformers()
    for name in "sam_vision_model", "deberta-v2", "bloom":
        model = small(name)
        before = model.config._attn_implementation
        assert mixers(accelerate(model)) == {} and model.config._attn_implementation == before
        with pytest.raises(rd.ArgumentError, match=name):
            small(name, "rudac")


@slow
@torch.no_grad()
def test_setting_the_name_on_a_loaded_model():
    register_transformers()
    inputs = {"input_ids": IDS[:1], "decoder_input_ids": IDS[:1]}
    checked, assigned, theirs = (small("pegasus_x") for _ in range(3))
    checked.set_attn_implementation("rudac")
    assigned.config._attn_implementation = "rudac"
    for model in checked, assigned:
        assert ops_used(model, **inputs) == {"attention"}
        assert_close(model(**inputs).logits, theirs(**inputs).logits)
    checked.set_attn_implementation("eager")
    assert not ops_used(checked, **inputs)


@torch.no_grad()
def test_an_eager_function_that_computes_something_else_is_left_alone(monkeypatch):
    source = transformers.models.llama.modeling_llama
    plain = source.eager_attention_forward

    def eager_attention_forward(module, query, key, value, attention_mask, scaling, dropout=0.0, **kwargs):
        return plain(module, query.clamp(-5, 5), key, value, attention_mask, scaling, dropout)

    monkeypatch.setattr(source, "eager_attention_forward", eager_attention_forward)
    assert mixers(accelerate(build("llama"))) == {}


@torch.no_grad()
def test_classes_without_source_are_switched():
    scope = {"__name__": "notebook", "llama": transformers.models.llama.modeling_llama}
    cell = """
class Model(llama.LlamaForCausalLM):
    pass

class Doubled(llama.LlamaAttention):
    def forward(self, *args, **kwargs):
        return 2 * super().forward(*args, **kwargs)[0], None

class Silent(llama.LlamaAttention):
    def forward(self, hidden_states, **kwargs):
        return hidden_states, None
"""
    exec(cell, scope)
    theirs = scope["Model"](transformers.LlamaConfig(**SMALL | {"num_hidden_layers": 2}))
    for layer, kind in zip(theirs.model.layers, ["Doubled", "Silent"], strict=True):
        layer.self_attn.__class__ = scope[kind]
    ours, changes = switched(theirs)
    assert changes == {"attention": ["model.layers.0.self_attn"]}
    assert_close(ours(IDS).logits, theirs(IDS).logits)


@torch.no_grad()
def test_a_model_that_skips_post_init_is_switched_at_its_first_call():
    class Hasty(transformers.LlamaModel):
        def post_init(self):
            pass

    register_transformers()
    assert ops_used(Hasty(transformers.LlamaConfig(**SMALL, attn_implementation="rudac")), IDS[:1]) == {"attention"}


@torch.no_grad()
def test_wrappers_stay():
    def halve(module):
        inner = module.forward
        module.forward = lambda *args, **kwargs: inner(*args, **kwargs) / 2

    before, after, theirs = (build("qwen3_5_text") for _ in range(3))
    assert "delta_rule" in accelerate(after)
    for model in before, after, theirs:
        halve(model.model.layers[0].linear_attn)
    # The wrapper holds the function that it found, so the layer in it cannot be switched.
    assert mixers(accelerate(before)).keys() == {"attention", "gated_norm"}
    assert ops_used(before, IDS) == {"attention", "gated_rms_norm"}
    for model in before, after:
        assert_close(model(IDS).logits, theirs(IDS).logits)


@torch.no_grad()
def test_a_model_in_a_wrapper_that_holds_its_config():
    wrapper = torch.nn.Sequential(build("llama"))
    wrapper.config = wrapper[0].config
    assert mixers(accelerate(wrapper)) == {"attention": ["0.model.layers.0.self_attn"]}
    assert wrapper.config is wrapper[0].config
    assert_close(wrapper(IDS).logits, build("llama")(IDS).logits)


@torch.no_grad()
def test_a_replica_uses_its_own_weights():
    ours, theirs = (model.model.layers[0].linear_attn for model in pair("qwen3_5_text"))
    replica, x = ours._replicate_for_data_parallel(), torch.randn(1, 5, 16)
    replica.A_log, replica.dt_bias = theirs.A_log.add_(1).detach(), theirs.dt_bias.detach()
    assert_close(replica(x), theirs(x))
    assert "chunk_gated_delta_rule" in ops_used(replica, x)


def test_del_frees_the_weights_without_the_collector():
    model = pair("qwen3_5_text")[0]
    weights = [weakref.ref(weight) for weight in model.parameters()]
    gc.disable()
    try:
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


@slow
def test_a_pickle_runs_in_a_process_that_has_not_imported_rudac(tmp_path):
    ours, theirs = pair("qwen3_5_text")
    torch.save((ours, IDS, theirs(IDS).logits.detach()), tmp_path / "saved.pt")
    code = """
import sys, torch
model, ids, expected = torch.load(sys.argv[1], weights_only=False)
with torch.profiler.profile() as profile:
    torch.testing.assert_close(model(ids).logits, expected, atol=1e-4, rtol=1e-4)
assert {"rudac::attention", "rudac::causal_conv1d"} <= {event.name for event in profile.events()}
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "saved.pt"], check=True, timeout=300)


@torch.no_grad()
def test_a_hook_sees_the_mask_of_eager():
    masks = []
    for model in pair("llama"):
        layer = model.model.layers[0]
        layer.register_forward_hook(lambda _, args, named, out: masks.append(named["attention_mask"]), with_kwargs=True)
        model(IDS)
    ours, theirs = masks
    assert ours.elements is None and ours.tolist() == theirs.tolist()
    assert torch.equal(pickle.loads(pickle.dumps(ours)), theirs) and torch.equal(ours[:, :, 1:], theirs[:, :, 1:])


@slow
@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_layers_compiled_one_by_one(implementation):
    ours, theirs = pair("llama", attn_implementation=implementation)
    ours.model.layers[0].compile(fullgraph=True, backend="aot_eager")
    for inputs in PADDED, {"input_ids": IDS}:
        assert_close(*(model(**inputs, use_cache=False).logits for model in (ours, theirs)))
