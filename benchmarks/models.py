"""Whole transformers models with and without `rudac.torch`, and its calls in turn with torch's own."""

import copy
import time
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType

import torch

from benchmarks.timing import Row, contest, race
from rudac.torch import accelerate, scaled_dot_product_attention

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER, SPEECH = "sentence-transformers/all-MiniLM-L6-v2", "openai/whisper-tiny"
#: Four layers of Qwen3.5-0.8B.
QWEN = {
    "vocab_size": 1024,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
}
#: The whole of it.
QWEN_0_8B = QWEN | {
    "vocab_size": 248320,
    "num_hidden_layers": 24,
    "layer_types": QWEN["layer_types"] * 6,
    "tie_word_embeddings": True,
}
TYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
#: A contender decodes so many tokens in a turn.
TURN = 4

#: A model after `accelerate`, and before it.
Models = tuple[torch.nn.Module, torch.nn.Module]


def _transformers() -> ModuleType:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _after_and_before(model: torch.nn.Module, weights: str | None = None) -> Models:
    """They share their weights, so that neither is favoured by where those lie."""
    ours = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    assert accelerate(ours, weights)
    return ours, model


def _ids(tokens: int, batch: int = 1) -> torch.Tensor:
    return torch.randint(1024, (batch, tokens))


@torch.no_grad()
def _row(case: str, calls: list[Callable[[], torch.Tensor]], seconds: float, floor: float | None, turn: int = 1) -> Row:
    """The results need only be alike, as bf16 rounds differently at every step, and quantised weights are others."""
    ours, peer = calls
    assert torch.cosine_similarity(ours().double().ravel(), peer().double().ravel(), 0) > 0.8
    return contest(ours, {"sdpa": peer}, seconds, turn).row(case, floor)


def _prefill(name: str, models: Models, tokens: int, seconds: float, floor: float | None) -> Row:
    """As `generate` does it: it fills a cache, and gives the last token's logits."""
    ids = _ids(tokens)

    def prefill(model: torch.nn.Module) -> torch.Tensor:
        return model(ids, logits_to_keep=1).logits

    return _row(f"{name}, prefill of {tokens}", [partial(prefill, model) for model in models], seconds, floor)


def _decode(name: str, models: Models, tokens: int, seconds: float, batch: int = 1) -> Row:
    """Each call adds a token to its model's cache, so both grow alike."""
    with torch.no_grad():
        cache = models[0](_ids(tokens, batch), logits_to_keep=1).past_key_values
    token = _ids(1, batch)

    def step(model: torch.nn.Module, own_cache: object) -> torch.Tensor:
        return model(token, cache=own_cache).logits

    case = f"{name}, decode after {tokens}" + (f", batch of {batch}" if batch > 1 else "")
    return _row(case, [partial(step, model, copy.deepcopy(cache)) for model in models], seconds, 1.3, TURN)


def _language_model(
    name: str,
    load: Callable[[torch.dtype], torch.nn.Module],
    prompts: dict[str, list[int]],
    formats: list[str],
    seconds: float,
) -> Iterator[Row]:
    """`prompts` has the lengths for each type. Without bf16 instructions, torch would take minutes over long ones."""
    has_bf16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    for type_name, dtype in TYPES.items():
        models, case = _after_and_before(load(dtype)), f"{name} in {type_name}"
        for tokens in prompts[type_name]:
            yield _prefill(case, models, tokens, seconds, 4.0 if type_name == "bf16" and not has_bf16 else 1.0)
        for tokens in 64, 2048:
            yield _decode(case, models, tokens, seconds)
        yield _decode(case, models, 64, seconds, batch=8)
    for weights in formats:
        yield _decode(f"{name} in {weights} beside bf16", _after_and_before(models[1], weights), 64, seconds)


def smol(seconds: float) -> Iterator[Row]:
    def load(dtype: torch.dtype) -> torch.nn.Module:
        return _transformers().AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, attn_implementation="sdpa")

    prompts = {"f32": [16, 128, 512, 2048], "bf16": [64, 256]}
    yield from _language_model("SmolLM2-135M", load, prompts, ["q8_0", "q4_0"], seconds)


def _random_qwen(sizes: dict[str, object], dtype: torch.dtype) -> torch.nn.Module:
    transformers = _transformers()
    config = transformers.Qwen3_5TextConfig(**sizes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa").eval()


def qwen(seconds: float) -> Iterator[Row]:
    """Random layers amplify the rounding to four bits until the logits cannot be checked, so there is no such row."""
    prompts = {"f32": [16, 128, 512], "bf16": [64]}
    yield from _language_model("Qwen3.5-0.8B", partial(_random_qwen, QWEN_0_8B), prompts, ["q8_0"], seconds)


def qwen_training(seconds: float) -> Iterator[Row]:
    ids = _ids(512)

    def step(model: torch.nn.Module) -> None:
        model.train().zero_grad()
        model(ids, use_cache=False).last_hidden_state.square().mean().backward()

    steps = [partial(step, model) for model in _after_and_before(_random_qwen(QWEN, torch.float32).model)]
    yield race("Qwen3.5, 4 layers, forward and backward of 512", *steps, seconds, None)


def encoders(seconds: float) -> Iterator[Row]:
    transformers = _transformers()
    models = _after_and_before(transformers.AutoModel.from_pretrained(ENCODER, attn_implementation="sdpa"))

    def embed(model: torch.nn.Module, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return model(ids, attention_mask=mask).last_hidden_state[:, 0]

    for batch, tokens in (1, 6), (1, 16), (8, 16), (32, 24):
        lengths = torch.randint(tokens // 3, tokens + 1, (batch, 1))
        lengths[0] = tokens
        ids, mask = _ids(tokens, batch), (torch.arange(tokens) < lengths).long()
        calls = [partial(embed, model, ids, mask) for model in models]
        yield _row(f"all-MiniLM-L6-v2, {batch} of up to {tokens} tokens", calls, seconds, 1.0, TURN)

    models = _after_and_before(
        transformers.AutoModelForSpeechSeq2Seq.from_pretrained(SPEECH, attn_implementation="sdpa")
    )
    sound = torch.randn(1, 80, 3000) / 4

    def encode(model: torch.nn.Module) -> torch.Tensor:
        return model.get_encoder()(sound).last_hidden_state

    def transcribe(model: torch.nn.Module) -> torch.Tensor:
        return model.generate(sound, min_new_tokens=48, max_new_tokens=48, language="en")

    for case, call in ("encoding 30 s", encode), ("30 s to 48 tokens", transcribe):
        yield _row(f"whisper-tiny, {case}", [partial(call, model) for model in models], seconds, 1.0)


def _time_calls(calls: list[Callable[[], object]]) -> float:
    start = time.perf_counter()
    for call in calls:
        call()
    return time.perf_counter() - start


def alternating(seconds: float) -> Iterator[Row]:
    """A product in torch and then our attention, over and over, beside as many of each in a row."""
    x = torch.randn(384, 384)
    for tokens in 256, 1024:
        q = torch.randn(1, 8, tokens, 64)
        product = partial(torch.matmul, x, x)
        attention = partial(scaled_dot_product_attention, q, q, q, is_causal=True)
        attention()
        in_turn = in_a_row = 0.0
        while in_turn + in_a_row < seconds:
            in_turn += _time_calls([product, attention] * 30)
            in_a_row += _time_calls([product] * 30 + [attention] * 30)
        case = f"in turn with torch, {tokens} tokens"
        yield Row(case, in_a_row / in_turn, "x", floor=0.85, note="speed beside each in a row")
