"""The language models of the examples, against transformers."""

import copy
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file, save_file

from examples import generate

SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "head_dim": 32}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [2, 1, 1]},
}
IDS = np.random.default_rng(0).integers(0, 96, 45)
#: A false start, a prompt, a second turn, and then one token at a time.
STEPS = [(0, 2), (0, 37), (37, 42), (42, 43), (43, 44), (44, 45)]


def randomised(model):
    """transformers starts with small matrices and neutral norms, which would hide mistakes."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    for parameter in model.requires_grad_(False).parameters():
        parameter.normal_(0, parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.7)
    return model.eval()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(**SIZES, num_hidden_layers=2, tie_word_embeddings=True, rms_norm_eps=1e-2)
    reference, folder = randomised(transformers.LlamaForCausalLM(config)), tmp_path_factory.mktemp("llama")
    reference.save_pretrained(folder)
    return reference, folder


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """As the published checkpoints are: in shards, beside a vision tower, and with a nested config."""
    transformers = pytest.importorskip("transformers")
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.Qwen3_5Config(text_config=SIZES | HYBRID | {"num_hidden_layers": 3}, vision_config=vision)
    reference = randomised(transformers.Qwen3_5ForConditionalGeneration(config))
    folder = tmp_path_factory.mktemp("hybrid")
    reference.save_pretrained(folder, max_shard_size="200KB")
    assert (folder / "model.safetensors.index.json").exists()
    return reference, folder


def logits_of(reference, ids):
    return reference(pytest.importorskip("torch").tensor(ids)[None]).logits[0].numpy()


def assert_steps_match(config, model, expected, device):
    step = generate.forward.bind(model=model, cache=generate.empty_cache(config, len(IDS)), device=device)
    for start, end in STEPS:
        assert_allclose(step(IDS[start:end], start), expected[end - 1], atol=2e-4)


@pytest.mark.parametrize(
    ("name", "device"),
    [("llama", "cpu"), ("hybrid", "interpret"), pytest.param("hybrid", "cpu", marks=pytest.mark.slow)],
)
def test_prefill_and_decoding_give_transformers_logits(name, device, request):
    reference, folder = request.getfixturevalue(name)
    assert_steps_match(*generate.load(folder), logits_of(reference, IDS), device)


def rounded(reference, weights):
    """A copy whose matrices hold the values that the format does."""
    torch, reference = pytest.importorskip("torch"), copy.deepcopy(reference)
    for matrix in (parameter for parameter in reference.parameters() if parameter.ndim == 2):
        if weights == "bf16":
            matrix.copy_(matrix.bfloat16())
        elif weights != "f32":
            gguf = pytest.importorskip("gguf")
            kind = gguf.GGMLQuantizationType[weights.upper()]
            matrix.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(matrix.numpy(), kind), kind)))
    return reference


@pytest.mark.parametrize(
    ("weights", "device"), [("bf16", "interpret"), pytest.param("q8_0", "cpu", marks=pytest.mark.slow)]
)
def test_narrow_weights_give_the_logits_of_their_rounded_values(llama, weights, device):
    reference, folder = llama
    assert_steps_match(*generate.load(folder, weights), logits_of(rounded(reference, weights), IDS), device)


def test_the_command_prints_the_greedy_continuation(llama, capsys):
    tokenizers = pytest.importorskip("tokenizers")
    reference, folder = llama
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{number}": number for number in range(96)}))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    ids = [5, 17, 60]
    for _ in range(4):
        ids.append(int(logits_of(reference, ids)[-1].argmax()))
    generate.main(["w5 w17 w60", "--model", str(folder), "--weights", "f32", "--tokens", "4"])
    assert capsys.readouterr().out.split() == [f"w{number}" for number in ids[3:]]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "weights"), [("llama", "q4_0"), ("hybrid", "f32")])
def test_irees_runner_decodes_with_the_export(name, weights, request, tmp_path):
    reference, folder = request.getfixturevalue(name)
    generate.main(["--model", str(folder), "--weights", weights, "--export", str(tmp_path / "model.vmfb")])
    cache = generate.empty_cache(generate.read_config(folder), len(IDS))
    parts = {f"{name}.npy": array for name, array in vars(cache).items() if array is not None}
    for file, array in parts.items():
        np.save(tmp_path / file, array)
    for start, end in (0, 44), (44, 45):
        np.save(tmp_path / "ids.npy", IDS[start:end])
        command = [shutil.which("iree-run-module", path=Path(sys.executable).parent), "--device=local-task"]
        command += ["--module=model.vmfb", "--parameters=model.irpa", "--function=forward"]
        command += ["--task_worker_local_memory=8392704"]
        command += ["--input=@ids.npy", f"--input={start}", *(f"--input=@{file}" for file in parts)]
        subprocess.run([*command, *(f"--output=@{file}" for file in ["logits.npy", *parts])], cwd=tmp_path, check=True)
    assert_allclose(np.load(tmp_path / "logits.npy"), logits_of(rounded(reference, weights), IDS)[-1], atol=2e-4)


def test_tokens_past_the_cache_are_refused(llama):
    config, model = generate.load(llama[1])
    with pytest.raises(generate.rd.ArgumentError, match="no room"):
        generate.forward(IDS[:3], 6, model, generate.empty_cache(config, 8))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gemma"}, "model_type is 'gemma'"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"attention_bias": True}, "attention_bias"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_type is 'linear'"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "rope_type is 'llama3'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ({"layer_types": ["sliding_attention"]}, "sliding_attention"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused(change, message, tmp_path):
    config = SIZES | {"model_type": "llama", "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(generate.ModelError, match=message):
        generate.load(tmp_path)


def test_a_tensor_too_many_or_too_few_is_refused(llama, tmp_path):
    shutil.copy(llama[1] / "config.json", tmp_path)
    tensors = load_file(llama[1] / "model.safetensors")
    save_file(tensors | {"model.norm.bias": np.ones(64, np.float32)}, tmp_path / "model.safetensors")
    with pytest.raises(generate.ModelError, match=r"would ignore: norm\.bias"):
        generate.load(tmp_path)
    del tensors["model.norm.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(generate.ModelError, match=r"no tensor named norm\.weight"):
        generate.load(tmp_path)


def test_a_missing_package_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(SystemExit, match="pip install tokenizers"):
        generate.main(["--model", str(tmp_path)])


@pytest.mark.slow
def test_smollm2_gives_transformers_greedy_tokens():
    transformers, torch = pytest.importorskip("transformers"), pytest.importorskip("torch")
    prompt = transformers.AutoTokenizer.from_pretrained(generate.SMOL)("The three largest cities of Europe").input_ids
    reference = transformers.AutoModelForCausalLM.from_pretrained(generate.SMOL, dtype=torch.float32)
    expected = reference.generate(torch.tensor([prompt]), max_new_tokens=48, do_sample=False)[0, len(prompt) :].tolist()
    assert len(expected) > 20
    config, model = generate.load(generate.find_folder(generate.SMOL))
    assert list(generate.generate(config, model, prompt, len(expected))) == expected
