"""`ops.attention` beside torch's `scaled_dot_product_attention`, in f32."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pydoc_data.topics import topics
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

import rudac as rd
from benchmarks.timing import Row, race

MODEL, LAYER, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 15, 2000
HEADS, TARGET = 8, 1.1


def _compare(case: str, qkv: Any, causal: bool, layout: str, seconds: float, floor: float | None) -> Row:
    heads_first = [x if layout == "bhsd" else x.transpose(1, 2) for x in qkv]

    def ours() -> Any:
        return rd.ops.attention(*qkv, causal=causal, layout=layout)

    def peer(inputs: Any = heads_first) -> Any:
        return scaled_dot_product_attention(*inputs, is_causal=causal, enable_gqa=qkv[0].shape != qkv[1].shape)

    exact, found = peer([x.double() for x in heads_first]), ours() if layout == "bhsd" else ours().transpose(1, 2)
    error, peer_error = ((result - exact).abs().max().item() for result in (found, peer()))
    assert error <= 3 * peer_error, f"{case}: the error against f64 is {error}, and torch's is {peer_error}"
    flops = (2 if causal else 4) * heads_first[0].numel() * heads_first[1].shape[2]
    row = race(case, ours, peer, seconds, floor, flops)
    return replace(row, detail=f"{row.detail}, error {error:.0e}")


def _sweep(layout: str, sizes: tuple[int, ...], lengths: tuple[int, ...], seconds: float, floor: Any) -> Iterator[Row]:
    for size, length, causal in product(sizes, lengths, (False, True)):
        qkv = torch.randn(3, 1, HEADS, length, size) if layout == "bhsd" else torch.randn(3, 1, length, HEADS, size)
        case = f"attention, {layout}, size {size}, {length} tokens{', causal' * causal}"
        yield _compare(case, qkv.unbind(), causal, layout, seconds, floor)


def attention(seconds: float) -> Iterator[Row]:
    yield from _sweep("bhsd", (64, 128, 256), (1031, 2053, 4099), seconds, TARGET)
    yield from _sweep("bshd", (64, 128, 256), (2053,), seconds, TARGET)
    yield from _sweep("bhsd", (128,), (37, 301), seconds, None)


def real_layer(seconds: float) -> Iterator[Row]:
    """The q, k and v of one layer of a language model that reads Python's reference manual."""
    import transformers

    captured = []

    def capture(module: Any, q: Any, k: Any, v: Any, *args: Any, **kwargs: Any) -> Any:
        captured.append((q, k, v))
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2), None

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.AttentionInterface.register("capture", capture)
    model = transformers.AutoModel.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="capture")
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(topics["specialnames"], return_tensors="pt").input_ids
    assert tokens.shape[1] >= TOKENS
    with torch.no_grad():
        model(tokens[:, :TOKENS])
    yield _compare(
        f"attention, SmolLM2-135M layer {LAYER}, {TOKENS} tokens", captured[LAYER], True, "bhsd", seconds, TARGET
    )
