"""transformers' continuous batching gives the tokens of plain generation."""

import pytest

import rudac as rd

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from rudac.torch import register_transformers  # noqa: E402
from rudac.torch._transformers.batching import PagedStates  # noqa: E402
from tests.support import torch_references  # noqa: E402
from tests.torch.switched_attention.language_models import build, pair  # noqa: E402

interpreted = torch_references.interpreted
pytestmark = pytest.mark.usefixtures("interpreted")
slow = pytest.mark.slow

#: The first takes two batches, and the last waits for a place and then shares the first one's pages.
PROMPTS = [[3, 9, 27, 31, 43, 29, 37, 11, 33, 49], [5], [25, 26, 30], [3, 9, 27, 31, 43, 29, 37, 11, 7]]
GREEDY = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": -1, "pad_token_id": 0}
BATCHING = {"page_size": 4, "num_blocks": 24, "max_batch_tokens": 8, "max_requests_per_batch": 3}
ALTERNATING = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
LATENT = {"num_key_value_heads": 2, "kv_lora_rank": 8, "q_lora_rank": 8, "first_k_dense_replace": 1}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}


def configs(**batching):
    return {
        "generation_config": transformers.GenerationConfig(**GREEDY),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(**BATCHING, **batching),
    }


def assert_generates_alike(ours, theirs, **batching):
    """A tiny model's tokens hardly depend on its attention, so their probabilities are compared too."""
    results = ours.generate_batch(PROMPTS, **configs(return_logprobs=True, **batching), progress_bar=False)
    for prompt, result in zip(PROMPTS, results.values(), strict=True):
        plain = theirs.generate(torch.tensor([prompt]), **GREEDY, return_dict_in_generate=True, output_logits=True)
        assert result.error is None and result.generated_tokens == plain.sequences[0, len(prompt) :].tolist()
        wanted = torch.cat(plain.logits).log_softmax(1).amax(1)
        torch.testing.assert_close(torch.tensor(result.logprobs), wanted, atol=1e-4, rtol=0)


def test_attention_reads_the_pages(monkeypatch):
    ours, theirs = pair("llama", "sdpa")
    copies = []
    monkeypatch.setattr(torch, "index_select", lambda *_: copies.append("by transformers"))
    monkeypatch.setattr(PagedStates, "compute", lambda _: copies.append("by rudac"))
    assert_generates_alike(ours, theirs)
    assert not copies and ours.config._attn_implementation == "rudac"


@slow
@pytest.mark.parametrize(
    ("name", "implementation", "settings"),
    [
        ("llama", "eager", {"num_hidden_layers": 2}),
        ("mistral", "sdpa", {"sliding_window": 6}),
        ("gemma2", "eager", ALTERNATING | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 8}),
        ("gpt_oss", "eager", ALTERNATING | {"num_local_experts": 2, "num_experts_per_tok": 2}),
        ("deepseek_v3", "sdpa", LATENT),
        # It takes its values apart after the cache has given them.
        ("diffllama", "sdpa", {"num_key_value_heads": 2}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_attention(name, implementation, settings, monkeypatch):
    torch_references.run_ops_on(monkeypatch, "interpret")
    assert_generates_alike(*pair(name, implementation, **settings))


@slow
@pytest.mark.parametrize("kinds", [["decode"], ["decode", "varlen"]], ids=str)
def test_padded_and_compiled_batches(kinds):
    compiling = {"backend": "eager", "mode": None, "fullgraph": False, "dynamic": True}
    options = {f"{kind}_compile_config": transformers.CompileConfig(**compiling) for kind in kinds}
    assert_generates_alike(*pair("llama", "sdpa"), **options, q_padding_interval_size=4, kv_padding_interval_size=16)


def test_a_manager_of_a_model_that_was_loaded_with_the_name():
    register_transformers()
    manager = build("llama", "rudac").init_continuous_batching(**configs())
    manager.start()
    try:
        manager.add_request(PROMPTS[2])
        result = manager.get_result(timeout=300)
    finally:
        manager.stop()
    plain = build("llama", "sdpa").generate(torch.tensor([PROMPTS[2]]), **GREEDY)
    assert PROMPTS[2] + result.generated_tokens == plain[0].tolist()


@slow
def test_other_models_batch_as_before():
    register_transformers()
    assert_generates_alike(build("llama", "sdpa"), build("llama", "sdpa"))


def test_what_could_mix_requests_up_is_refused(monkeypatch):
    model, _ = pair("llama", "sdpa")
    with monkeypatch.context() as patch, pytest.raises(rd.ArgumentError, match="CUDA graphs"):
        patch.setattr(transformers.ContinuousBatchingConfig, "cuda_graph_booleans", (False, True))
        model.init_continuous_batching(**configs())
    model._supports_attention_backend = model._supports_flash_attn = False
    with pytest.raises(rd.ArgumentError, match="offsets"):
        model.init_continuous_batching(**configs())
