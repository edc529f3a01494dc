"""The example's `matmul` beside `torch.mm`, in f32."""

from collections.abc import Iterator
from functools import partial

import torch

import rudac as rd
from benchmarks.timing import Row, race
from examples.matmul import matmul as kernel

TILE = 128


def matmul(seconds: float) -> Iterator[Row]:
    for size, floor in ((500, None), (1500, 0.8), (1531, 0.8), (2048, None)):
        a, b, ours, theirs = torch.randn(4, size, size)
        launch = partial(kernel, a, b, ours, TILE, TILE, TILE, cubes=(rd.cdiv(size, TILE),) * 2)
        row = race(f"matmul, {size} cubed", launch, partial(torch.mm, a, b, out=theirs), seconds, floor, 2 * size**3)
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
        yield row
