"""Programs on whole tensors, with run-time sizes, beside NumPy."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

import rudac as rd
from benchmarks.timing import Row, race
from examples.delta_rule import delta_rule, sample
from rudac import Tensor, f32


@rd.program
def product(a: Tensor[f32], b: Tensor[f32]) -> Tensor[f32]:
    return a @ b


@rd.program
def softmax(x: Tensor[f32]) -> Tensor[f32]:
    weights = rd.exp(x - x.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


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
