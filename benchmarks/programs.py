"""Programs on whole tensors, with run-time sizes, beside NumPy and torch."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch.nn import functional

import rudac as rd
from benchmarks.timing import Row, race
from examples.delta_rule import delta_rule, sample
from rudac import Tensor, f32

EPSILON = 1e-5
_CALLS_IN_A_ROW = 8


@rd.program
def product(a: Tensor[f32], b: Tensor[f32]) -> Tensor[f32]:
    return a @ b


@rd.program
def softmax(x: Tensor[f32]) -> Tensor[f32]:
    weights = rd.exp(x - x.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


@rd.program
def layer_norm(x: Tensor[f32], weight: Tensor[f32], bias: Tensor[f32]) -> Tensor[f32]:
    centred = x - x.mean(axis=-1, keepdims=True)
    variance = (centred * centred).mean(axis=-1, keepdims=True)
    return centred / rd.sqrt(variance + EPSILON) * weight + bias


@rd.program
def rms_norm(x: Tensor[f32], weight: Tensor[f32]) -> Tensor[f32]:
    return x / rd.sqrt((x * x).mean(axis=-1, keepdims=True) + EPSILON) * weight


@rd.program
def gelu(x: Tensor[f32]) -> Tensor[f32]:
    return 0.5 * x * (1 + rd.erf(x * math.sqrt(0.5)))


@rd.program
def activations(x: Tensor[f32]) -> Tensor[f32]:
    y = rd.tanh(x)
    return rd.maximum(y / (1 + rd.exp(-y)), 0.0) * x


@rd.program
def difference(x: Tensor[f32], y: Tensor[f32]) -> Tensor[f32]:
    return x - y


def torch_layer_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(x, x.shape[-1:], weight, bias, EPSILON)


def torch_rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, x.shape[-1:], weight, EPSILON)


def torch_softmax(x: torch.Tensor) -> torch.Tensor:
    return functional.softmax(x, dim=1)


def torch_gelu(x: torch.Tensor) -> torch.Tensor:
    return functional.gelu(x)


def torch_activations(x: torch.Tensor) -> torch.Tensor:
    return functional.relu(functional.silu(torch.tanh(x))) * x


def torch_difference(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x - y


def numpy_softmax(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x - x.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def programs(seconds: float) -> Iterator[Row]:
    a, b = np.random.default_rng(0).standard_normal((2, 1024, 1024), np.float32)
    np.testing.assert_allclose(product(a, b), a @ b, atol=1e-3)
    # OpenBLAS's threads spin for far longer than the others after a call.
    calls = partial(product, a, b), partial(np.matmul, a, b)
    yield race("program: a @ b, 1024 cubed", *calls, seconds, 0.7, 2 * 1024**3, pause=0.15)
    np.testing.assert_allclose(softmax(a), numpy_softmax(a), rtol=1e-4)
    yield race("program: softmax, 1,024 rows of 1,024", partial(softmax, a), partial(numpy_softmax, a), seconds, None)
    short, long = (partial(delta_rule, *sample(1, 4, tokens, 64, 64), 0.125) for tokens in (2048, 16384))
    row = race("program: delta rule, 8 times the tokens", short, long, seconds, None)
    yield replace(row, ceiling=10)


def _in_a_row(call: Callable[[], object]) -> None:
    for _ in range(_CALLS_IN_A_ROW):
        call()


def race_torch(
    case: str,
    ours: Callable[..., object],
    peer: Callable[..., torch.Tensor],
    arguments: tuple[torch.Tensor, ...],
    seconds: float,
    floor: float | None,
) -> Row:
    """Beside torch's eager mode. The note also has calls in a row, and `torch.compile` made for these very sizes."""
    torch.compiler.reset()
    call, eager = partial(ours, *arguments), partial(peer, *arguments)
    compiled = partial(torch.compile(peer, dynamic=False), *arguments)
    row = race(case, call, eager, seconds, floor)
    in_a_row = race(case, partial(_in_a_row, call), partial(_in_a_row, eager), seconds / 2, None)
    beside_compiled = race(case, call, compiled, seconds / 2, None)
    others = f"{in_a_row.figure:.2f}x in a row; {beside_compiled.figure:.2f}x torch.compile"
    return replace(row, note=f"{row.ours:.2f} against {row.peer:.2f} ms; {others}")


def _one_launch(
    case: str,
    ours: Callable[..., object],
    peer: Callable[..., torch.Tensor],
    arguments: tuple[torch.Tensor, ...],
    seconds: float,
    floor: float,
) -> Row:
    with rd.profile() as profile:
        result = torch.as_tensor(ours(*arguments))
    if len(profile.launches) != 1:
        raise AssertionError(f"{case} takes {len(profile.launches)} launches")
    expected = peer(*(x.double() for x in arguments))
    torch.testing.assert_close(result.double(), expected, atol=1e-5, rtol=1e-5)
    return race_torch(case, ours, peer, arguments, seconds, floor)


def fusion(seconds: float) -> Iterator[Row]:
    """Each program is plain operations, and has to come to one launch."""
    for rows, width in (300, 770), (1500, 1000), (20000, 100), (3000, 4100):
        x, (weight, bias) = torch.randn(rows, width), torch.randn(2, width)
        for name, ours, peer, arguments in (
            ("layer norm", layer_norm, torch_layer_norm, (x, weight, bias)),
            ("RMS norm", rms_norm, torch_rms_norm, (x, weight)),
            ("softmax", softmax, torch_softmax, (x,)),
            ("GELU", gelu, torch_gelu, (x,)),
            ("tanh, SiLU, ReLU and a product", activations, torch_activations, (x,)),
        ):
            yield _one_launch(f"{name}, {rows:,} by {width:,}", ours, peer, arguments, seconds, 1.0)


def short_axes(seconds: float) -> Iterator[Row]:
    for width in 2, 3, 5, 20:
        rows = 1_500_000 // width
        x = torch.randn(rows, width)
        for other in (rows, width), (width,), (rows, 1):
            case = f"x{[rows, width]} - y{list(other)}"
            yield _one_launch(case, difference, torch_difference, (x, torch.randn(other)), seconds, 0.9)
