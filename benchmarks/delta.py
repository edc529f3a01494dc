"""The gated delta rule beside the fastest of torch, ONNX Runtime, OpenVINO and ggml.

Its backward pass and its neighbours are beside the plain torch of transformers' Qwen3.5, in f32.
The group `kda` has a decay for each channel, at the sizes of Kimi Linear.
`chunked_row` and `step_row` each time one case.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.limits import with_fma_share, with_memory_share
from benchmarks.peers import ggml_peer, onnxruntime_peer, torch_peer
from benchmarks.peers.cases import DeltaRule
from benchmarks.peers.checked import LIBRARIES, delta_rule_peers
from benchmarks.peers.torch_peer import fallback, qwen
from benchmarks.timing import Outcome, Row, case_name, contest, race
from rudac import ops

KEY_HEADS, VALUE_HEADS, SIZE = 16, 32, 128
STEPS = 50

Tensors = Sequence[Tensor]


def _tokens(length: int, dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """q, k, v, g and beta."""
    q, k = torch.randn(2, 1, length, KEY_HEADS, SIZE, dtype=dtype)
    v = torch.randn(1, length, VALUE_HEADS, SIZE, dtype=dtype)
    rows = (1, length, VALUE_HEADS)
    return [q, k, v, -0.1 * torch.rand(rows), torch.rand(rows, dtype=dtype)]


def _kimi_tokens(length: int, strength: float = 1) -> list[Tensor]:
    """The decays are drawn as Kimi Linear initialises them, with a median near -0.07, and multiplied by `strength`."""
    q, k, v, noise = torch.randn(4, 1, length, VALUE_HEADS, SIZE)
    rates, steps = 1 + 15 * torch.rand(VALUE_HEADS, 1), 10 ** (-1 - 2 * torch.rand(VALUE_HEADS, SIZE))
    g = -strength * rates * functional.softplus(steps.expm1().log() + noise)
    return [q, k, v, g, torch.rand(1, length, VALUE_HEADS)]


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


def _prefill(
    name: str, tokens: Tensors, seconds: float, floor: float | None, libraries: Sequence[ModuleType] = LIBRARIES
) -> Row:
    case = DeltaRule(*tokens, torch.zeros(1, VALUE_HEADS, SIZE, SIZE))
    ours = partial(ops.chunk_gated_delta_rule, *case.tokens, initial_state=case.state, normalize_qk=True)
    peers, errors = delta_rule_peers(case, ours(), libraries)
    outcome = contest(ours, peers, seconds)
    row = outcome.row(case_name(name, bf16=case.q.dtype == torch.bfloat16), floor)
    return replace(with_fma_share(row, case.flops / outcome.our_time), error=errors["rudac"])


def chunked_row(length: int, seconds: float, dtype: torch.dtype = torch.float32, floor: float | None = 3) -> Row:
    return _prefill(f"delta rule, {length} tokens", _tokens(length, dtype), seconds, floor)


def _training(name: str, inputs: Tensors) -> Row:
    """The peer's backward pass is quadratic in the length, and takes most of a minute at 8k, so there it runs once."""
    length, grad, rule = inputs[2].shape[1], torch.randn(inputs[2].shape), fallback(inputs[3])

    def ours() -> Tensors:
        ops.chunk_gated_delta_rule(*inputs, normalize_qk=True)
        return ops.gated_delta_rule_backward(grad, *inputs, normalize_qk=True)

    def peer() -> Tensors:
        return _with_gradients(lambda *leaves: rule(*leaves, use_qk_l2norm_in_kernel=True)[0], inputs, grad)

    case = f"{name}, forward and backward, {length} tokens"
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
    outcome = Outcome.of_times(our_times, peer_times, "torch")
    # A backward pass counts as two forward passes.
    flops = 3 * DeltaRule(*inputs, torch.empty(1, VALUE_HEADS, SIZE, SIZE)).flops
    return with_fma_share(outcome.row(case, floor=5), flops / outcome.our_time)


def step_row(steps: int, in_place: bool, seconds: float, by_channel: bool = False) -> Row:
    """So many steps back to back, after a pause that leaves the threads asleep. The share counts the state once."""
    rule, tokens = ("KDA", _kimi_tokens(1)) if by_channel else ("delta rule", _tokens(1))
    case = DeltaRule(*tokens, torch.randn(1, VALUE_HEADS, SIZE, SIZE), in_place)
    if in_place:
        state = case.state.clone()
        ours = partial(ops.gated_delta_rule_update, *case.tokens, state, normalize_qk=True)
        results = ours(), state
    else:
        ours = partial(ops.gated_delta_rule, *case.tokens, initial_state=case.state, normalize_qk=True)
        results = ours()
    peers, errors = delta_rule_peers(case, results)
    outcome = contest(ours, peers, seconds, repeats=steps)
    name = "one cold decode step" if steps == 1 else f"{steps} decode steps"
    whole_turn = outcome._replace(our_time=steps * outcome.our_time, peer_time=steps * outcome.peer_time)
    row = whole_turn.row(f"{rule}, {name}{' in place' if in_place else ''}", floor=1)
    return replace(with_memory_share(row, case.state.nbytes / outcome.our_time), error=errors["rudac"])


def delta_decode(seconds: float) -> Iterator[Row]:
    for in_place in False, True:
        for steps in STEPS, 1:
            yield step_row(steps, in_place, seconds)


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
        yield chunked_row(length, seconds)
    yield chunked_row(2048, seconds, torch.bfloat16, floor=None)
    yield chunked_row(100, seconds, floor=None)
    yield _growth(seconds)


def delta_training(seconds: float) -> Iterator[Row]:
    for length in 2048, 8192:
        yield _training("delta rule", _tokens(length))


def kda(seconds: float) -> Iterator[Row]:
    """transformers' fallback needs several MiB for each token, so it is given only the shorter lengths."""
    for length in 128, 512:
        yield _prefill(f"KDA beside transformers, {length} tokens", _kimi_tokens(length), seconds, 5, [torch_peer])
    for length in 128, 512, 2048, 8192:
        yield _prefill(f"KDA, {length} tokens", _kimi_tokens(length), seconds, 1, [ggml_peer])
    yield _prefill("KDA, 2048 tokens, 100 times the decay", _kimi_tokens(2048, 100), seconds, 1, [ggml_peer])
    yield _prefill("KDA beside ONNX Runtime, 2048 tokens", _kimi_tokens(2048), seconds, None, [onnxruntime_peer])
    for in_place in False, True:
        yield step_row(STEPS, in_place, seconds, by_channel=True)
    yield _training("KDA", _kimi_tokens(256))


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
    norm, weight = qwen("Qwen3_5RMSNormGated")(SIZE), torch.randn(SIZE)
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
    convolve = qwen("causal_conv1d_fn")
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
