"""The gated delta rule and its neighbours, beside the plain torch of transformers' Qwen3.5, in f32."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.timing import Row, case_name, race
from rudac import ops

KEY_HEADS, VALUE_HEADS, SIZE = 16, 32, 128
STEPS = 50

Tensors = Sequence[Tensor]


def _qwen(name: str) -> Callable:
    """On a CPU, transformers' functions fall back to plain torch, and say so."""
    import transformers
    from transformers.models.qwen3_5 import modeling_qwen3_5

    transformers.logging.set_verbosity_error()
    return getattr(modeling_qwen3_5, name)


def _tokens(length: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """q, k, v, g and beta."""
    q, k = torch.randn(2, 1, length, KEY_HEADS, SIZE, dtype=dtype)
    v = torch.randn(1, length, VALUE_HEADS, SIZE, dtype=dtype)
    rows = (1, length, VALUE_HEADS)
    return [q, k, v, -0.1 * torch.rand(rows), torch.rand(rows, dtype=dtype)]


def _check(case: str, results: Tensors, peers: Tensors) -> None:
    for found, wanted in zip(results, peers, strict=False):
        tolerance = 1e-4 if wanted.dtype == torch.float32 else 3e-2
        assert (found - wanted).abs().max() <= tolerance * wanted.abs().max(), f"{case}: the results differ"


def _compare(
    case: str, ours: Callable[[], Tensors], peer: Callable[[], Tensors], seconds: float, floor: float | None = None
) -> Row:
    """Each contender returns its results in a tuple, and they have to agree."""
    _check(case, ours(), peer())
    return race(case, ours, peer, seconds, floor)


def _with_gradients(function: Callable[..., Tensor], inputs: Tensors, grad: Tensor) -> Tensors:
    leaves = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(function(*leaves), leaves, grad)


def _chunked(*inputs: Tensor) -> Tensors:
    return _qwen("torch_chunk_gated_delta_rule")(*inputs, output_final_state=True, use_qk_l2norm_in_kernel=True)


def _forward(length: int, dtype: torch.dtype, seconds: float, floor: float | None) -> Row:
    inputs = _tokens(length, dtype)
    case = case_name(f"delta rule, {length} tokens", bf16=dtype == torch.bfloat16)
    ours = partial(ops.chunk_gated_delta_rule, *inputs, normalize_qk=True)
    return _compare(case, ours, partial(_chunked, *inputs), seconds, floor)


def _training(length: int) -> Row:
    """The peer's backward pass is quadratic in the length, and takes most of a minute at 8k, so there it runs once."""
    inputs, grad = _tokens(length), torch.randn(1, length, VALUE_HEADS, SIZE)

    def ours() -> Tensors:
        ops.chunk_gated_delta_rule(*inputs, normalize_qk=True)
        return ops.gated_delta_rule_backward(grad, *inputs, normalize_qk=True)

    def peer() -> Tensors:
        return _with_gradients(lambda *leaves: _chunked(*leaves)[0], inputs, grad)

    case = f"delta rule, forward and backward, {length} tokens"
    our_times, peer_times = [], []
    ours()
    for _ in range(3 if length <= 2048 else 1):
        start = perf_counter()
        found = ours()
        middle = perf_counter()
        wanted = peer()
        our_times.append(middle - start)
        peer_times.append(perf_counter() - middle)
        _check(case, found, wanted)
    mine, theirs = statistics.median(our_times), statistics.median(peer_times)
    return Row(case, theirs / mine, "x", floor=5, ours=round(mine * 1e3), peer=round(theirs * 1e3), measure="ms")


def delta_decode(seconds: float) -> Iterator[Row]:
    """Steps back to back, as launches are timed, and then each one alone after a pause, with cold caches."""
    inputs, state = _tokens(1), torch.randn(1, VALUE_HEADS, SIZE, SIZE)
    recurrent, cache = _qwen("torch_recurrent_gated_delta_rule"), state.clone()

    def peer() -> Tensors:
        return recurrent(*inputs, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True)

    def repeated(step: Callable[[], object]) -> None:
        for _ in range(STEPS):
            step()

    contenders = {
        "": lambda: ops.gated_delta_rule(*inputs, initial_state=state, normalize_qk=True),
        " in place": lambda: [ops.gated_delta_rule_update(*inputs, cache, normalize_qk=True)],
    }
    for name, ours in contenders.items():
        _check(name, ours(), peer())
        yield race(
            f"delta rule, {STEPS} decode steps{name}", partial(repeated, ours), partial(repeated, peer), seconds, 3
        )
        yield race(f"delta rule, one cold decode step{name}", ours, peer, seconds, None)


def _growth(seconds: float) -> Row:
    """Both sides move the same bytes, so that neither gains from a cache. Linear time gives 1."""
    inputs = _tokens(20480)
    parts = list(zip(*(x.split(2048, dim=1) for x in inputs), strict=True))
    row = race(
        "delta rule, ten of 2048 tokens against one of 20480",
        lambda: [ops.chunk_gated_delta_rule(*part, normalize_qk=True) for part in parts],
        lambda: ops.chunk_gated_delta_rule(*inputs, normalize_qk=True),
        seconds,
        None,
    )
    return replace(row, ceiling=1.2)


def delta(seconds: float) -> Iterator[Row]:
    for length in 2048, 8192:
        yield _forward(length, torch.float32, seconds, 5)
    yield _forward(2048, torch.bfloat16, seconds, None)
    yield _forward(100, torch.float32, seconds, None)
    yield _growth(seconds)


def delta_training(seconds: float) -> Iterator[Row]:
    for length in 2048, 8192:
        yield _training(length)


def gates(seconds: float) -> Iterator[Row]:
    for shape in (1 << 25,), (8192, VALUE_HEADS, SIZE):
        x, gate, out = torch.randn(3, *shape)
        yield race(
            f"sigmoid gate against torch.add, {' x '.join(map(str, shape))}",
            lambda x=x, gate=gate, out=out: ops.sigmoid_gate(x, gate, out=out),
            lambda x=x, gate=gate, out=out: torch.add(x, gate, out=out),
            seconds,
            0.8,
        )
    x, gate, grad = torch.randn(3, 2048, VALUE_HEADS, SIZE)
    norm, weight = _qwen("Qwen3_5RMSNormGated")(SIZE), torch.randn(SIZE)
    yield from _layer(
        "softplus gate",
        ops.softplus_gate,
        ops.softplus_gate_backward,
        lambda x, z: x * functional.softplus(z)[..., None],
        [x, gate[..., 0].clone()],
        grad,
        seconds,
    )
    yield from _layer(
        "gated norm",
        ops.gated_rms_norm,
        ops.gated_rms_norm_backward,
        lambda x, z, weight: torch.func.functional_call(norm, {"weight": weight}, (x, z)),
        [x, gate, weight],
        grad,
        seconds,
    )
    channels = (2 * KEY_HEADS + VALUE_HEADS) * SIZE
    convolve = _qwen("causal_conv1d_fn")
    x, grad = torch.randn(2, 1, 2048, channels)
    yield from _layer(
        "convolution",
        lambda *inputs: ops.causal_conv1d(*inputs, activation="silu")[0],
        lambda *inputs: ops.causal_conv1d_backward(*inputs, activation="silu"),
        lambda x, weight: convolve(x.mT, weight, activation="silu").mT,
        [x, torch.randn(channels, 4)],
        grad,
        seconds,
    )


def _layer(
    name: str,
    forward: Callable[..., Tensor],
    backward: Callable[..., Tensors],
    peer: Callable[..., Tensor],
    inputs: Tensors,
    grad: Tensor,
    seconds: float,
) -> Iterator[Row]:
    def both() -> Tensors:
        forward(*inputs)
        return backward(grad, *inputs)

    yield _compare(f"{name}, 2048 tokens", lambda: [forward(*inputs)], lambda: [peer(*inputs)], seconds)
    case = f"{name}, forward and backward, 2048 tokens"
    yield _compare(case, both, lambda: _with_gradients(peer, inputs, grad), seconds)
