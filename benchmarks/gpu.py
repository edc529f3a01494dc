"""Ops on a GPU, beside torch and Triton on the same card. Each call is timed until the card is idle again."""

import importlib.util
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import rudac as rd
from benchmarks.timing import Row, case_name, race
from examples.matmul import matmul as matmul_kernel
from rudac import ops

Call = Callable[[], object]


@dataclass(frozen=True)
class Bench:
    """A `rehearsal` only makes our calls, on small CPU tensors, which compiles them."""

    device: str
    seconds: float
    rehearsal: bool = False

    def size(self, count: int) -> int:
        return min(count, 2) if self.rehearsal else count

    def random(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device="cpu" if self.rehearsal else "cuda")

    def call(self, function: Callable[..., object], *arguments: object, **options: object) -> Call:
        """CUDA takes torch's tensors as they are. Vulkan gets copies, made here."""
        if self.device != "cuda":
            arguments = tuple(rd.to_device(x, self.device) if torch.is_tensor(x) else x for x in arguments)
        return partial(function, *arguments, **options, device=self.device)

    def race(self, case: str, ours: Call, peer: Call, flops: float = 0, floor: float | None = None) -> Iterator[Row]:
        """The first result of each must agree, to within the rounding of bf16."""
        found = ours()
        if self.rehearsal:
            return
        found, wanted = (result[0] if isinstance(result, tuple) else result for result in (found, peer()))
        if isinstance(found, rd.DeviceArray):
            found = torch.from_numpy(found.numpy().astype("f4")).cuda()
        error = (found.float() - wanted.float()).norm() / wanted.float().norm()
        assert error < 0.02, f"{case} differs from its peer by {error:.3g}"
        floor = floor if self.device == "cuda" else None

        def peer_until_idle() -> None:
            peer()
            torch.cuda.synchronize()

        yield race(f"{self.device}: {case}", ours, peer_until_idle, self.seconds, floor, flops, pause=0)


def _flash(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, causal: bool = False) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True).transpose(1, 2)


def _sequences(bench: Bench, tokens: int, size: int, count: int) -> list[torch.Tensor]:
    """Always 16k tokens of 2,048 features."""
    batch, length, heads = bench.size(16384 // tokens), bench.size(tokens), bench.size(2048 // size)
    return [bench.random(batch, length, heads, size) for _ in range(count)]


def _name(tokens: int, size: int, causal: bool) -> str:
    return case_name(f"size {size}, {tokens} tokens", causal=causal)


def attention(bench: Bench) -> Iterator[Row]:
    cases = [(4096, 128), (4096, 64)]
    if bench.device == "cuda":
        cases += [(4096, 256), (1024, 128), (16384, 128)]
    for (tokens, size), causal in product(cases, (False, True)):
        q, k, v = _sequences(bench, tokens, size, 3)
        ours = bench.call(ops.attention, q, k, v, causal=causal)
        flops = (2 if causal else 4) * q.numel() * tokens
        name = f"attention, {_name(tokens, size, causal)}"
        is_headline = (tokens, size) == (4096, 128)
        yield from bench.race(name, ours, partial(_flash, q, k, v, causal), flops, 0.8 if is_headline else None)
        if is_headline and bench.device == "cuda" and not bench.rehearsal and importlib.util.find_spec("triton"):
            from benchmarks.peers import triton_peer

            yield from bench.race(
                f"{name}, against Triton", ours, partial(triton_peer.attention, q, k, v, causal), flops
            )


def attention_backward(bench: Bench) -> Iterator[Row]:
    cases = [(128, True)]
    if bench.device == "cuda":
        cases += [(128, False), (64, True)]
    for size, causal in cases:
        grad, q, k, v = _sequences(bench, 4096, size, 4)
        saved = bench.call(ops.attention, q, k, v, causal=causal, return_lse=True)()
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        out = None if bench.rehearsal else _flash(*leaves, causal)
        yield from bench.race(
            f"backward, {_name(4096, size, causal)}",
            bench.call(ops.attention_backward, grad, q, k, v, *saved, causal=causal),
            partial(torch.autograd.grad, out, leaves, grad, retain_graph=True),
            (5 if causal else 10) * q.numel() * 4096,
        )


def decode(bench: Bench) -> Iterator[Row]:
    for batch in 1, 32:
        q = bench.random(bench.size(batch), 1, 16, 256)
        k, v = (bench.random(bench.size(batch), bench.size(16384), 2, 256) for _ in range(2))
        name = f"decode, batch {batch}, 16384 keys"
        yield from bench.race(name, bench.call(ops.attention, q, k, v), partial(_flash, q, k, v))


@rd.program
def _product(a: rd.Tensor, b: rd.Tensor, bm: rd.Comptime[int], bn: rd.Comptime[int], bk: rd.Comptime[int]) -> rd.Tensor:
    c = rd.empty((a.shape[0], b.shape[1]), a.dtype)
    matmul_kernel(a, b, c, bm, bn, bk, cubes=(rd.cdiv(a.shape[0], bm), rd.cdiv(b.shape[1], bn)))
    return c


def matmul(bench: Bench) -> Iterator[Row]:
    for dtype, tile in (torch.bfloat16, (128, 128, 32)), (torch.float32, (128, 128, 16)):
        a, b = (bench.random(bench.size(8192), bench.size(8192), dtype=dtype) for _ in range(2))
        name = f"matmul, {str(dtype).removeprefix('torch.')}, 8192 cubed"
        yield from bench.race(name, bench.call(_product, a, b, *tile), partial(torch.mm, a, b), 2 * 8192**3)


def delta(bench: Bench) -> Iterator[Row]:
    """The peer is the fallback in transformers, so these rows need that installed."""
    if not (bench.rehearsal or importlib.util.find_spec("transformers")):
        return
    q, k, v, grad = (bench.random(1, bench.size(8192), bench.size(32), 128) for _ in range(4))
    g = -bench.random(*v.shape[:3], dtype=torch.float32).abs() / 8
    beta = bench.random(*v.shape[:3]).sigmoid()
    leaves = [x.detach().requires_grad_() for x in (q, k, v, g, beta)]
    forward = bench.call(ops.chunk_gated_delta_rule, q, k, v, g, beta, normalize_qk=True)
    backward = bench.call(ops.gated_delta_rule_backward, grad, q, k, v, g, beta, normalize_qk=True)

    def peer(*inputs: torch.Tensor) -> torch.Tensor:
        from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

        return torch_chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)[0]

    def both_passes() -> object:
        forward()
        return backward()

    def peer_both_passes() -> object:
        return torch.autograd.grad(peer(*leaves), leaves, grad)

    yield from bench.race("delta rule, 8192 tokens", forward, partial(peer, q, k, v, g, beta))
    yield from bench.race("delta rule and its backward", both_passes, peer_both_passes)


def gates(bench: Bench) -> Iterator[Row]:
    x, gate = (bench.random(bench.size(65536), 4096) for _ in range(2))
    yield from bench.race(
        "sigmoid gate, 256M elements", bench.call(ops.sigmoid_gate, x, gate), lambda: x * gate.sigmoid()
    )


GROUPS = attention, attention_backward, decode, matmul, delta, gates


def gpu(seconds: float) -> Iterator[Row]:
    """Nothing, without a card that torch can use."""
    if not torch.cuda.is_available():
        return
    for device in rd.devices():
        if device.name in ("cuda", "vulkan"):
            for group in GROUPS:
                yield from group(Bench(device.name, seconds))
