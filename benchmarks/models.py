"""Whole transformers models with and without `rudac.torch`, and its calls in turn with torch's own."""

import copy
import time
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType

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

#: A model after `accelerate`, and before it.
Models = tuple[torch.nn.Module, torch.nn.Module]


def _transformers() -> ModuleType:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _after_and_before(model: torch.nn.Module) -> Models:
    """They share their weights, so that neither is favoured by where those lie."""
    ours = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})
    assert accelerate(ours)
    return ours, model


def _qwens() -> Models:
    transformers = _transformers()
    config = transformers.Qwen3_5TextConfig(**QWEN)
    return _after_and_before(transformers.AutoModel.from_config(config, attn_implementation="sdpa").eval())


def _ids(tokens: int) -> torch.Tensor:
    return torch.randint(1024, (1, tokens))


def _prefill(name: str, models: Models, tokens: int, seconds: float, floor: float) -> Row:
    ids = _ids(tokens)
    ours, peer = models
    with torch.no_grad():
        return race(f"{name}, prefill of {tokens}", partial(ours, ids), partial(peer, ids), seconds, floor)


def _decode(name: str, models: Models, tokens: int, seconds: float) -> Row:
    """Each call adds a token to its model's cache, so both grow alike."""
    ours, peer = models
    with torch.no_grad():
        cache = ours(_ids(tokens)).past_key_values
        token = _ids(1)
        our_step = partial(ours, token, cache=cache)
        peer_step = partial(peer, token, cache=copy.deepcopy(cache))
        return race(f"{name}, decode after {tokens}", our_step, peer_step, seconds, None, pause=0)


def qwen_prefill(seconds: float) -> Iterator[Row]:
    yield _prefill("Qwen3.5, 4 layers", _qwens(), 2048, seconds, 1.3)


def qwen_decode(seconds: float) -> Iterator[Row]:
    yield _decode("Qwen3.5, 4 layers", _qwens(), 2048, seconds)


def qwen_training(seconds: float) -> Iterator[Row]:
    ids = _ids(512)

    def step(model: torch.nn.Module) -> None:
        model.train().zero_grad()
        model(ids, use_cache=False).last_hidden_state.square().mean().backward()

    steps = [partial(step, model) for model in _qwens()]
    yield race("Qwen3.5, 4 layers, forward and backward of 512", *steps, seconds, None)


def _smols() -> Models:
    load = _transformers().AutoModel.from_pretrained
    return _after_and_before(load(MODEL, dtype=torch.float32, attn_implementation="sdpa"))


def smol_prefill(seconds: float) -> Iterator[Row]:
    yield _prefill("SmolLM2-135M", _smols(), 4096, seconds, 1.0)


def smol_decode(seconds: float) -> Iterator[Row]:
    models = _smols()
    for tokens in 64, 2048:
        yield _decode("SmolLM2-135M", models, tokens, seconds)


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
