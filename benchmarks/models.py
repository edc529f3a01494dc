"""Whole transformers models with and without `rudac.torch`, and its calls in turn with torch's own."""

import copy
import time
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.timing import Row, race
from rudac.torch import accelerate, scaled_dot_product_attention

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: Qwen3.5-0.8B, but for the vocabulary: no head is timed, as it would be most of so few layers' work.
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


def _transformers() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _after_and_before(model: Any) -> tuple[Any, Any]:
    """They share their weights, so that neither is favoured by where those lie."""
    ours = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    assert accelerate(ours)
    return ours, model


def _qwens() -> tuple[Any, Any]:
    transformers = _transformers()
    config = transformers.Qwen3_5TextConfig(**QWEN)
    return _after_and_before(transformers.AutoModel.from_config(config, attn_implementation="sdpa").eval())


def _ids(tokens: int) -> torch.Tensor:
    return torch.randint(1024, (1, tokens))


def _prefill(name: str, models: Any, tokens: int, seconds: float, floor: float) -> Row:
    ids = _ids(tokens)
    with torch.no_grad():
        return race(
            f"{name}, prefill of {tokens}", *(lambda model=model: model(ids) for model in models), seconds, floor
        )


def _decode(name: str, models: Any, tokens: int, seconds: float) -> Row:
    """Each call adds a token to its model's cache, so both grow alike."""
    with torch.no_grad():
        cache, token = models[0](_ids(tokens)).past_key_values, _ids(1)
        caches = cache, copy.deepcopy(cache)
        steps = (
            lambda model=model, own=own: model(token, cache=own) for model, own in zip(models, caches, strict=True)
        )
        return race(f"{name}, decode after {tokens}", *steps, seconds, None, pause=0)


def qwen_prefill(seconds: float) -> Iterator[Row]:
    yield _prefill("Qwen3.5, 4 layers", _qwens(), 2048, seconds, 1.3)


def qwen_decode(seconds: float) -> Iterator[Row]:
    yield _decode("Qwen3.5, 4 layers", _qwens(), 2048, seconds)


def qwen_training(seconds: float) -> Iterator[Row]:
    ids = _ids(512)

    def step(model: Any) -> None:
        model.train().zero_grad()
        model(ids, use_cache=False).last_hidden_state.square().mean().backward()

    steps = (lambda model=model: step(model) for model in _qwens())
    yield race("Qwen3.5, 4 layers, forward and backward of 512", *steps, seconds, None)


def _smols() -> tuple[Any, Any]:
    load = _transformers().AutoModel.from_pretrained
    return _after_and_before(load(MODEL, dtype=torch.float32, attn_implementation="sdpa"))


def smol_prefill(seconds: float) -> Iterator[Row]:
    yield _prefill("SmolLM2-135M", _smols(), 4096, seconds, 1.0)


def smol_decode(seconds: float) -> Iterator[Row]:
    models = _smols()
    for tokens in 64, 2048:
        yield _decode("SmolLM2-135M", models, tokens, seconds)


def alternating(seconds: float) -> Iterator[Row]:
    """A product in torch and then our attention, over and over, beside as many of each in a row."""
    x = torch.randn(384, 384)
    for tokens in 256, 1024:
        q = torch.randn(1, 8, tokens, 64)
        calls = (lambda: x @ x, lambda q=q: scaled_dot_product_attention(q, q, q, is_causal=True))
        spent = [0.0, 0.0]
        calls[1]()
        while sum(spent) < seconds:
            for at, order in enumerate(([0, 1] * 30, [0] * 30 + [1] * 30)):
                start = time.perf_counter()
                for which in order:
                    calls[which]()
                spent[at] += time.perf_counter() - start
        yield Row(f"in turn with torch, {tokens} tokens", "speed beside each in a row", spent[1] / spent[0], "x", 0.85)
