"""The attention ops beside the fastest of torch, ONNX Runtime, OpenVINO and ggml. Only torch has a backward pass.

`forward_row`, `decode_row` and `backward_row` each time one case, and `paged_rows` one shape.
"""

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
from benchmarks.limits import with_fma_share, with_memory_share
from benchmarks.peers.cases import Attention
from benchmarks.peers.checked import attention_peers
from benchmarks.timing import Row, case_name, contest

MODEL, LAYER, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 15, 2000
HEADS, TARGET, BACKWARD_TARGET, SPARSE_TARGET = 8, 1, 1.1, 6
#: Pages may take 10% longer than dense caches. The capacity is a multiple of each size of page.
PAGED_TARGET, PAGED_CAPACITY = 0.91, 1792
#: A short forward pass is repeated until a turn has this much work, or else waking the threads is most of the time.
_TURN_FLOPS = 500_000_000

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


def _check_error(name: str, error: float, torch_error: float) -> None:
    assert error <= 3 * torch_error, f"{name}: the error against f64 is {error}, and torch's is {torch_error}"


def _compare(
    name: str,
    case: Attention,
    seconds: float,
    floor: float | None,
    repeats: int = 1,
    layout: str = "bhsd",
    **options: object,
) -> Row:
    """`options` tell rudac what the case's `causal` and `mask` tell the peers."""
    qkv = [case.q, case.k, case.v]
    if layout == "bshd":
        qkv = [x.transpose(1, 2).contiguous() for x in qkv]
    ours = partial(rd.ops.attention, *qkv, layout=layout, **options)
    peers, errors = attention_peers(case, ours().transpose(1, 2) if layout == "bshd" else ours())
    _check_error(name, errors["rudac"], errors["torch"])
    outcome = contest(ours, peers, seconds, repeats)
    if case.q.shape[2] == 1:
        row = with_memory_share(outcome.row(name, floor), (case.k.nbytes + case.v.nbytes) / outcome.our_time)
    else:
        row = outcome.row(name, floor, case.flops if case.mask is None else 0)
        row = with_fma_share(row, case.flops / outcome.our_time)
    return replace(row, error=errors["rudac"])


def forward_row(
    size: int, length: int, causal: bool, seconds: float, layout: str = "bhsd", dtype: torch.dtype = torch.float32
) -> Row:
    case = Attention(*torch.randn(3, 1, HEADS, length, size, dtype=dtype), causal=causal)
    is_bf16 = dtype == torch.bfloat16
    name = case_name(f"attention, {'bf16' if is_bf16 else layout}, size {size}, {length} tokens", causal=causal)
    floor = None if is_bf16 and torch.cpu._is_amx_tile_supported() else TARGET
    return _compare(name, case, seconds, floor, max(_TURN_FLOPS // case.flops, 1), layout, causal=causal)


def attention(seconds: float) -> Iterator[Row]:
    shapes = [*product((64, 128), (40, 128, 301)), *product((64, 128, 256), (1031, 2053)), (64, 4099)]
    for (size, length), causal in product(sorted(shapes), (False, True)):
        yield forward_row(size, length, causal, seconds)
    for causal in False, True:
        yield forward_row(128, 2053, causal, seconds, layout="bshd")


def attention_bf16(seconds: float) -> Iterator[Row]:
    for size, causal in product((64, 128, 256), (False, True)):
        yield forward_row(size, 2053, causal, seconds, dtype=torch.bfloat16)


def backward_row(size: int, length: int, causal: bool, seconds: float) -> Row:
    grad, *qkv = torch.randn(4, 1, HEADS, length, size)
    options = {"layout": "bhsd", "causal": causal, "return_lse": True}
    ours = partial(rd.ops.attention_backward, grad, *qkv, *rd.ops.attention(*qkv, **options), **options)

    def differentiated(dtype: torch.dtype) -> Callable[[], Sequence[Tensor]]:
        leaves = [x.to(dtype).clone().requires_grad_() for x in qkv]
        out = scaled_dot_product_attention(*leaves, is_causal=causal)
        return partial(torch.autograd.grad, out, leaves, grad.to(dtype), retain_graph=True)

    name = case_name(f"backward, size {size}, {length} tokens", causal=causal)
    peer, exact = differentiated(torch.float32), differentiated(torch.float64)()
    error = _largest_error(ours(), exact)
    _check_error(name, error, _largest_error(peer(), exact))
    outcome, flops = contest(ours, {"torch": peer}, seconds), (5 if causal else 10) * grad.numel() * length
    return replace(with_fma_share(outcome.row(name, BACKWARD_TARGET, flops), flops / outcome.our_time), error=error)


def attention_backward(seconds: float) -> Iterator[Row]:
    for size, length in (*product((64, 128, 256), (1031, 2053)), (128, 4099)):
        for causal in False, True:
            yield backward_row(size, length, causal, seconds)


def decode_row(
    heads: int,
    key_heads: int,
    size: int,
    keys: int,
    seconds: float,
    dtype: torch.dtype = torch.float32,
    repeats: int = 1,
) -> Row:
    """One query against the filled part of a longer cache."""
    q = torch.randn(1, heads, 1, size, dtype=dtype)
    cache = torch.randn(2, 1, key_heads, keys + 500, size, dtype=dtype)
    name = case_name(f"decode, {heads} on {key_heads}, size {size}, {keys} keys", bf16=dtype == torch.bfloat16)
    return _compare(name, Attention(q, *cache[..., :keys, :]), seconds, TARGET, repeats)


def decode(seconds: float) -> Iterator[Row]:
    shapes = [(16, 2, 256, keys) for keys in (4096, 8192, 16384)]
    shapes += [(32, 8, 128, 4096), (8, 8, 64, 3000), (8, 8, 64, 4096)]
    for shape, dtype in product(shapes, (torch.float32, torch.bfloat16)):
        yield decode_row(*shape, seconds, dtype)


def _torch_paged_decoding(q: Tensor, pools: Tensor, table: Tensor, lengths: Tensor) -> dict[str, Callable[[], Tensor]]:
    """torch has no paged kernel for a CPU, so it gathers the pages first: for all sequences at once, or for each."""
    key_heads, page_size = pools.shape[3], pools.shape[2]
    # The heads that share their keys pass as that head's queries, which is faster than `enable_gqa`.
    queries = q.reshape(len(q), key_heads, -1, q.shape[3])
    used = [(row[: -(-length // page_size)], length) for row, length in zip(table, lengths.tolist(), strict=True)]
    mask = (torch.arange(table.shape[1] * page_size) < lengths[:, None])[:, None, None]

    def each_sequence() -> Tensor:
        outs = []
        for own, (pages, length) in zip(queries, used, strict=True):
            k, v = (pool.index_select(0, pages).flatten(0, 1)[None, :length].transpose(1, 2) for pool in pools)
            outs.append(scaled_dot_product_attention(own[None], k, v))
        return torch.cat(outs).reshape(q.shape)

    def whole_batch() -> Tensor:
        k, v = (pool[table].flatten(1, 2).transpose(1, 2) for pool in pools)
        return scaled_dot_product_attention(queries, k, v, mask).reshape(q.shape)

    return {"torch, each sequence": each_sequence, "torch, whole batch": whole_batch}


def paged_rows(heads: int, key_heads: int, dtype: torch.dtype, seconds: float) -> Iterator[Row]:
    """One query for each of 32 sequences of mixed lengths, on shuffled pages and on dense caches of the same keys."""
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(32, PAGED_CAPACITY, (32,), generator=generator, dtype=torch.int32)
    q = torch.randn(len(lengths), 1, heads, 128, generator=generator, dtype=dtype)
    caches = torch.empty(2, len(lengths), PAGED_CAPACITY, key_heads, 128, dtype=dtype).uniform_(-1, 1)
    # Memory that is first written in a random order would lie scattered, unlike a server's pool or the dense caches.
    pools = torch.zeros_like(caches)
    dense = partial(rd.ops.attention, q, *caches, k_lengths=lengths)
    for page_size in 1, 7, 16, 256:
        pages = pools.view(2, -1, page_size, key_heads, 128)
        table = torch.randperm(pages.shape[1], generator=generator).reshape(len(lengths), -1)
        pages[:, table.ravel()] = caches.view(pages.shape)
        ours = partial(rd.ops.attention, q, *pages, k_lengths=lengths, block_table=table.int())
        torch.testing.assert_close(ours(), dense())
        name = case_name(f"paged, {heads} on {key_heads}, pages of {page_size}", bf16=dtype == torch.bfloat16)
        outcome = contest(ours, {"dense caches": dense}, seconds)
        row = outcome.row(name, PAGED_TARGET)
        yield with_memory_share(row, int(lengths.sum()) * caches[:, 0, 0].nbytes / outcome.our_time)
        if page_size == 16:
            peers = _torch_paged_decoding(q, pages, table, lengths)
            for peer in peers.values():
                torch.testing.assert_close(peer(), ours(), atol=1e-2 if dtype == torch.bfloat16 else 1e-5, rtol=0)
            yield contest(ours, peers, seconds).row(f"{name}, beside torch", TARGET)


def paged_decode(seconds: float) -> Iterator[Row]:
    for (heads, key_heads), dtype in product(((8, 8), (32, 8), (16, 2)), (torch.float32, torch.bfloat16)):
        yield from paged_rows(heads, key_heads, dtype, seconds)


def attention_masks(seconds: float) -> Iterator[Row]:
    """The peers are given the equivalent dense mask, or the window if they take one."""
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
        window = options["window"][0] + 1 if "window" in options else None
        case = Attention(*torch.randn(3, 1, HEADS, 4096, size), mask=visible, window=window)
        yield _compare(f"{name}, size {size}", case, seconds, SPARSE_TARGET, **options)
    qkv, visible = torch.randn(3, 1, HEADS, 2048, 64), torch.rand(2048, 2048) < 0.5
    yield _compare("random mask, size 64, 2048 tokens", Attention(*qkv, mask=visible), seconds, None, mask=visible)
    # ggml takes a bias in f16, which has to hold the same values.
    bias = torch.randn(2048, 2048).half().float()
    yield _compare("bias, size 64, 2048 tokens", Attention(*qkv, mask=bias), seconds, None, bias=bias)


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
    name = f"attention, SmolLM2-135M layer {LAYER}, {TOKENS} tokens"
    yield _compare(name, Attention(*captured[LAYER], causal=True), seconds, TARGET, causal=True)
