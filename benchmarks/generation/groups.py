"""The language models of examples/generate.py beside llama.cpp: the same weights, tokens and threads.

llama.cpp runs with and without its flash attention, and each row is against whichever is faster there.
"""

import time
from collections.abc import Callable, Iterator
from dataclasses import fields, is_dataclass, replace
from pathlib import Path

import numpy as np

from benchmarks.limits import fma_limit, with_fma_share, with_memory_share
from benchmarks.models import QWEN_0_8B
from benchmarks.peers import llama_cpp_peer
from benchmarks.timing import Outcome, Row
from examples import generate

#: GGUF files are slow to write, so they are kept.
STORE = Path(__file__).parents[2] / "build" / "gguf"
LONG_PROMPT, SHORT_PROMPT, CONTEXT = 512, 64, 768
#: A contender decodes so many tokens in a turn.
TURN = 8

HYBRID = QWEN_0_8B | {
    "model_type": "qwen3_5_text",
    "linear_conv_kernel_dim": 4,
    "partial_rotary_factor": 0.25,
    "mrope_section": [11, 11, 10],
    "rope_theta": 1e7,
    "rms_norm_eps": 1e-6,
}

#: Takes token ids and the position of the first, and returns the logits of the next token.
Step = Callable[[np.ndarray, int], np.ndarray]


def _random_hybrid() -> dict[str, np.ndarray]:
    """The tensors of Qwen3.5-0.8B, with random values."""
    common = {"input_layernorm": (1024,), "post_attention_layernorm": (1024,), "mlp.down_proj": (1024, 3584)}
    common |= {"mlp.gate_proj": (3584, 1024), "mlp.up_proj": (3584, 1024)}
    full = {"q_proj": (4096, 1024), "k_proj": (512, 1024), "v_proj": (512, 1024), "o_proj": (1024, 2048)}
    full |= {"q_norm": (256,), "k_norm": (256,)}
    linear = {"in_proj_qkv": (6144, 1024), "in_proj_z": (2048, 1024), "in_proj_b": (16, 1024), "in_proj_a": (16, 1024)}
    linear |= {"conv1d": (6144, 1, 4), "norm": (128,), "out_proj": (1024, 2048)}
    shapes = {"embed_tokens.weight": (HYBRID["vocab_size"], 1024), "norm.weight": (1024,)}
    for number, kind in enumerate(HYBRID["layer_types"]):
        prefix, mixer = ("self_attn", full) if kind == "full_attention" else ("linear_attn", linear)
        shapes |= {f"layers.{number}.{name}.weight": shape for name, shape in common.items()}
        shapes |= {f"layers.{number}.{prefix}.{name}.weight": shape for name, shape in mixer.items()}
        if mixer is linear:
            shapes |= {f"layers.{number}.{prefix}.{name}": (16,) for name in ("A_log", "dt_bias")}
    rng = np.random.default_rng(0)
    return {
        name: rng.integers(-127, 128, shape, np.int8) * np.float32(shape[-1] ** -0.5 / 128)
        for name, shape in shapes.items()
    }


def _bytes(value: object) -> int:
    if is_dataclass(value):
        value = tuple(getattr(value, field.name) for field in fields(value))
    return sum(map(_bytes, value)) if isinstance(value, tuple) else getattr(value, "nbytes", 0)


def _take_turns(steps: list[Step], calls: list[tuple[np.ndarray, int]], turn: int) -> Outcome:
    """Each step makes all the calls, `turn` at a time. The first step is ours, and the others are llama.cpp's."""
    times: list[list[float]] = [[] for _ in steps]
    order = list(zip(steps, times, strict=True))
    for first in range(0, len(calls), turn):
        last_logits = []
        for step, seconds in order:
            # Thread pools spin for a while after a call.
            time.sleep(0.02)
            start = time.perf_counter()
            for call in calls[first : first + turn]:
                logits = step(*call)
            seconds.append((time.perf_counter() - start) / turn)
            last_logits.append(logits)
        # llama.cpp also rounds the activations, so the logits agree only roughly.
        assert np.corrcoef(last_logits).min() > 0.95, "the contenders do not run the same model"
        order.reverse()
    return Outcome.against_fastest(times[0], [("llama.cpp", theirs) for theirs in times[1:]])


def _compare(
    name: str, config: dict, tensors: dict[str, np.ndarray], weights: str, seconds: float, floor: float | None
) -> Iterator[Row]:
    path = STORE / f"{name}-{weights}.gguf"
    if not path.exists():
        STORE.mkdir(parents=True, exist_ok=True)
        llama_cpp_peer.write_gguf(path.with_suffix(".partial"), config, tensors, weights)
        path.with_suffix(".partial").rename(path)
    model, cache = generate.Builder(config, dict(tensors), weights).model(), generate.empty_cache(config, CONTEXT)
    ours = generate.forward.bind(model=model, cache=cache)

    def row(case: str, outcome: Outcome, tokens: int, floor: float | None) -> Row:
        rates = {"ours": round(tokens / outcome.our_time), "peer": round(tokens / outcome.peer_time)}
        return replace(outcome.row(f"{name}, {weights}, {case}", floor), **rates, measure="tokens/s")

    def decode(steps: list[Step], start: int, count: int, floor: float | None) -> Row:
        outcome = _take_turns(steps, [(ids[at : at + 1], at) for at in range(start, start + count)], TURN)
        attended = (cache.keys.nbytes + cache.values.nbytes) * (start + count / 2) / CONTEXT
        read = _bytes(model) + attended + _bytes(cache.states)
        return with_memory_share(row(f"decode after {start}", outcome, 1, floor), read / outcome.our_time)

    ids = np.random.default_rng(0).integers(100, 10000, CONTEXT)
    with llama_cpp_peer.contexts(path, CONTEXT) as peers:
        steps = [ours, *peers]
        for step in steps:
            step(ids[: SHORT_PROMPT - 1], 0)
            start = time.perf_counter()
            step(ids[SHORT_PROMPT - 1 : SHORT_PROMPT], SHORT_PROMPT - 1)
        turns = int(np.clip(seconds / 2 / (len(steps) * TURN * (time.perf_counter() - start)), 3, 16))
        yield decode(steps, SHORT_PROMPT, turns * TURN, floor)

        # Only the products with the layers' matrices are counted, which is nearly all of the work.
        flops = 2 * LONG_PROMPT * sum(x.size for key, x in tensors.items() if x.ndim == 2 and "layers" in key)
        rounds = max(1, int(seconds / len(steps) * fma_limit() / flops))
        outcome = _take_turns(steps, [(ids[:LONG_PROMPT], 0)] * rounds, 1)
        yield with_fma_share(row(f"prefill of {LONG_PROMPT}", outcome, LONG_PROMPT, floor), flops / outcome.our_time)
        yield decode(steps, LONG_PROMPT, max(3, turns // 2) * TURN, floor)


def generation(seconds: float) -> Iterator[Row]:
    folder = generate.find_folder(generate.SMOL)
    config, tensors = generate.read_config(folder), generate.read_tensors(folder)
    for weights in generate.FORMATS:
        yield from _compare("SmolLM2-135M", config, tensors, weights, seconds, 1.0)


def generation_hybrid(seconds: float) -> Iterator[Row]:
    tensors = _random_hybrid()
    for weights in "q8_0", "q4_0":
        yield from _compare("Qwen3.5-0.8B", HYBRID, tensors, weights, seconds, None)
