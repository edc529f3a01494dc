"""`rd.sort` and `rd.topk` of rows in a program, beside torch. Both give values and positions, as torch's do."""

from collections.abc import Iterator
from functools import partial

import torch

import rudac as rd
from benchmarks.timing import Row, race
from rudac import Tensor, f32


@rd.program
def _sort(x: Tensor[f32]) -> tuple[Tensor[f32], Tensor[int]]:
    order = rd.argsort(x)
    return rd.take_along_axis(x, order), order


@rd.program
def _topk(x: Tensor[f32], k: int) -> tuple[Tensor[f32], Tensor[int]]:
    return rd.topk(x, k)


def sorting(seconds: float) -> Iterator[Row]:
    for rows, length in (32_768, 8), (4096, 64), (512, 1000), (16, 50_257), (1, 1_000_000):
        x = torch.randn(rows, length)
        torch.testing.assert_close(_sort(x), tuple(x.sort(stable=True)), rtol=0, atol=0)
        yield race(f"sort, {rows:,} rows of {length:,}", partial(_sort, x), partial(torch.sort, x), seconds, 1)
    cases = (32_768, 8, 2), (4096, 64, 8), (4096, 256, 8), (1024, 1000, 10), (256, 4096, 256), (32, 50_257, 50)
    for rows, length, k in (*cases, (1, 151_936, 40)):
        x = torch.randn(rows, length)
        torch.testing.assert_close(_topk(x, k)[0], x.topk(k).values, rtol=0, atol=0)
        yield race(f"top {k}, {rows:,} rows of {length:,}", partial(_topk, x, k), partial(torch.topk, x, k), seconds, 1)
