"""The attention ops beside torch's `scaled_dot_product_attention`."""

import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pydoc_data.topics import topics

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import rudac as rd
from benchmarks.timing import Row, case_name, race

MODEL, LAYER, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 15, 2000
HEADS, TARGET = 8, 1.1

#: Prints by how many KiB a process's peak memory exceeds what it held before and the results, for the two passes.
_MEMORY_PROBE = """if True:
    import re, sys, numpy as np
    from rudac.ops import attention, attention_backward

    def memory(field):
        return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

    def extra(op, *arguments):
        open("/proc/self/clear_refs", "w").write("5")
        before, results = memory("VmRSS"), op(*arguments, causal=True, return_lse=True)
        return results, max(memory("VmHWM") - before - sum(x.nbytes for x in results) // 1024, 0)

    for length in 1024, int(sys.argv[1]):
        x = np.ones((1, length, 2, 64), np.float32)
        saved, forward = extra(attention, x, x, x)
        backward = extra(attention_backward, x, x, x, x, *saved)[1]
    print(forward, backward)
"""


def _largest_error(results: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    return max((found - wanted).abs().max().item() for found, wanted in zip(results, exact, strict=True))


def _checked(row: Row, ours: Sequence[Tensor], peers: Sequence[Tensor], exact: Sequence[Tensor]) -> Row:
    error, peer_error = _largest_error(ours, exact), _largest_error(peers, exact)
    assert error <= 3 * peer_error, f"{row.case}: the error against f64 is {error}, and torch's is {peer_error}"
    return replace(row, error=error)


def _compare(
    case: str,
    qkv: Sequence[Tensor],
    seconds: float,
    floor: float | None,
    visible: Tensor | None = None,
    layout: str = "bhsd",
    **options: object,
) -> Row:
    """If torch needs the mask `visible`, or there is one query, the detail is times and not rates."""

    def heads_first(x: Tensor) -> Tensor:
        return x.transpose(1, 2) if layout == "bshd" else x

    def peer(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mask = visible if visible is None or visible.dtype == torch.bool else visible.to(q.dtype)
        return scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])

    q, k, v = map(heads_first, qkv)
    causal = visible is None and options.get("causal", False)
    ours = partial(rd.ops.attention, *qkv, layout=layout, **options)
    flops = 0
    if visible is None and q.shape[2] > 1:
        flops = (2 if causal else 4) * q.numel() * k.shape[2]
    row = race(case, ours, partial(peer, q, k, v), seconds, floor, flops)
    return _checked(row, [heads_first(ours())], [peer(q, k, v)], [peer(q.double(), k.double(), v.double())])


def _sweep(
    layout: str,
    sizes: Sequence[int],
    lengths: Sequence[int],
    seconds: float,
    floor: float | None,
    dtype: torch.dtype = torch.float32,
) -> Iterator[Row]:
    for size, length, causal in product(sizes, lengths, (False, True)):
        qkv = torch.randn((3, 1, HEADS, length, size) if layout == "bhsd" else (3, 1, length, HEADS, size), dtype=dtype)
        variant = "bf16" if dtype == torch.bfloat16 else layout
        case = case_name(f"attention, {variant}, size {size}, {length} tokens", causal=causal)
        yield _compare(case, qkv.unbind(), seconds, floor, causal=causal, layout=layout)


def attention(seconds: float) -> Iterator[Row]:
    yield from _sweep("bhsd", (64, 128, 256), (1031, 2053, 4099), seconds, TARGET)
    yield from _sweep("bshd", (64, 128, 256), (2053,), seconds, TARGET)
    yield from _sweep("bhsd", (128,), (37, 301), seconds, None)


def attention_bf16(seconds: float) -> Iterator[Row]:
    floor = None if torch.cpu._is_amx_tile_supported() else 1
    yield from _sweep("bhsd", (64, 128, 256), (2053,), seconds, floor, torch.bfloat16)


def _compare_backward(size: int, length: int, causal: bool, seconds: float) -> Row:
    grad, *qkv = torch.randn(4, 1, HEADS, length, size)
    options = {"layout": "bhsd", "causal": causal, "return_lse": True}
    ours = partial(rd.ops.attention_backward, grad, *qkv, *rd.ops.attention(*qkv, **options), **options)

    def differentiated(dtype: torch.dtype) -> Callable[[], Sequence[Tensor]]:
        leaves = [x.to(dtype).clone().requires_grad_() for x in qkv]
        out = scaled_dot_product_attention(*leaves, is_causal=causal)
        return partial(torch.autograd.grad, out, leaves, grad.to(dtype), retain_graph=True)

    case = case_name(f"backward, size {size}, {length} tokens", causal=causal)
    peer = differentiated(torch.float32)
    row = race(case, ours, peer, seconds, TARGET, (5 if causal else 10) * grad.numel() * length)
    return _checked(row, ours(), peer(), differentiated(torch.float64)())


def attention_backward(seconds: float) -> Iterator[Row]:
    for size, length in (*product((64, 128, 256), (1031, 2053)), (128, 4099)):
        for causal in False, True:
            yield _compare_backward(size, length, causal, seconds)


def decode(seconds: float) -> Iterator[Row]:
    """One query against the filled part of a longer cache."""
    cases = [(16, 2, 256, keys, 3) for keys in (4096, 8192, 16384)]
    cases += [(32, 8, 128, 4096, None), (8, 8, 64, 4096, None)]
    for (heads, key_heads, size, keys, floor), dtype in product(cases, (torch.float32, torch.bfloat16)):
        q = torch.randn(1, heads, 1, size, dtype=dtype)
        cache = torch.randn(2, 1, key_heads, keys + 500, size, dtype=dtype)
        case = case_name(f"decode, {heads} on {key_heads}, size {size}, {keys} keys", bf16=dtype == torch.bfloat16)
        yield _compare(case, [q, *cache[..., :keys, :]], seconds, floor if dtype == torch.float32 else None)


def attention_masks(seconds: float) -> Iterator[Row]:
    """torch is given the equivalent boolean mask."""
    at = torch.arange(4096)
    distance = at[:, None] - at
    cuts = torch.randperm(4095)[:15].sort().values
    even, uneven = at // 256, torch.bucketize(at, cuts)
    cases = {
        "window of 256": ((distance >= 0) & (distance < 256), {"causal": True, "window": (255, 0)}),
        "16 equal documents": (even[:, None] == even, {"q_documents": even[None], "k_documents": even[None]}),
        "16 random documents, causal": (
            (uneven[:, None] == uneven) & (distance >= 0),
            {"causal": True, "q_documents": uneven[None], "k_documents": uneven[None]},
        ),
    }
    for size, (name, (visible, options)) in product((64, 128), cases.items()):
        yield _compare(f"{name}, size {size}", torch.randn(3, 1, HEADS, 4096, size), seconds, 6, visible, **options)
    qkv, visible = torch.randn(3, 1, HEADS, 2048, 64), torch.rand(2048, 2048) < 0.5
    yield _compare("random mask, size 64, 2048 tokens", qkv, seconds, None, visible, mask=visible)
    bias = torch.randn(2048, 2048)
    yield _compare("bias, size 64, 2048 tokens", qkv, seconds, None, bias, bias=bias)


def attention_memory(seconds: float) -> Iterator[Row]:
    """Two heads of size 64. One head's scores would take 16,000 bytes for each token at 4k, and 160,000 at 40k."""
    if sys.platform != "linux":
        return
    for length in 4096, 40960:
        extras = map(int, subprocess.check_output([sys.executable, "-c", _MEMORY_PROBE, str(length)]).split())
        for name, extra in zip(("forward", "backward"), extras, strict=True):
            note = f"{extra} KiB beyond inputs and outputs"
            yield Row(f"memory per token, {name}, {length} tokens", extra * 1024 / length, "B", ceiling=512, note=note)


def real_layer(seconds: float) -> Iterator[Row]:
    """The q, k and v of one layer of a language model that reads Python's reference manual."""
    import transformers

    captured = []

    def capture(
        module: object, q: Tensor, k: Tensor, v: Tensor, *args: object, **kwargs: object
    ) -> tuple[Tensor, None]:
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
    case = f"attention, SmolLM2-135M layer {LAYER}, {TOKENS} tokens"
    yield _compare(case, captured[LAYER], seconds, TARGET, causal=True)
