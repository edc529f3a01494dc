"""Matrix products beside torch's: the example's tile kernel, and `@` in programs, whose sizes are run-time values."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TypeVar

import torch

import rudac as rd
from benchmarks.programs import race_torch
from benchmarks.timing import Row, race
from examples.matmul import matmul as kernel
from rudac import Tensor, f32

T = TypeVar("T")

TILE = 128


@rd.program
def product(a: Tensor[f32], b: Tensor[f32]) -> Tensor[f32]:
    return a @ b


@rd.program
def scaled_product(w: Tensor[T], scale: Tensor[f32], x: Tensor[f32]) -> Tensor[f32]:
    return (w.astype(f32) * scale[:, None]) @ x


def torch_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a @ b


def torch_scaled_product(w: torch.Tensor, scale: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return (w.float() * scale[:, None]) @ x


def _compare(
    case: str,
    functions: tuple[Callable[..., object], Callable[..., torch.Tensor]],
    arguments: tuple[torch.Tensor, ...],
    seconds: float,
    floor: float | None,
) -> Row:
    ours, eager = functions
    wanted = eager(*arguments)
    torch.testing.assert_close(ours(*arguments), wanted, atol=1e-4 * float(wanted.abs().max()), rtol=0)
    return race_torch(case, ours, eager, arguments, seconds, floor)


def _race(case: str, a: torch.Tensor, b: torch.Tensor, seconds: float, floor: float | None = None) -> Row:
    return _compare(case, (product, torch_product), (a, b), seconds, floor)


def matmul(seconds: float) -> Iterator[Row]:
    """The example's kernel, in f32."""
    for size, floor in ((500, None), (1500, 0.8), (1531, 0.8), (2048, None)):
        a, b, ours, theirs = torch.randn(4, size, size)
        launch = partial(kernel, a, b, ours, TILE, TILE, TILE, cubes=(rd.cdiv(size, TILE),) * 2)
        row = race(f"matmul, {size} cubed", launch, partial(torch.mm, a, b, out=theirs), seconds, floor, 2 * size**3)
        torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)
        yield row


def thin_products(seconds: float) -> Iterator[Row]:
    for rows, columns in (3001, 4099), (50001, 300), (300, 50001), (1500, 1500):
        w, size = torch.randn(rows, columns), f"{rows} by {columns}"
        yield _race(f"w @ x, {size}", w, torch.randn(columns), seconds, 0.9)
        yield _race(f"x @ w, {size}", torch.randn(rows), w, seconds, 0.9)
    w = torch.randn(3001, 4099)
    for rows in 1, 4, 10:
        yield _race(f"x @ w.T, {rows} by 4099 by 3001", torch.randn(rows, 4099), w.T, seconds, 0.9)
    for dtype in torch.bfloat16, torch.int8:
        arguments = (20 * w).to(dtype), torch.rand(3001), torch.randn(4099)
        case = f"(w * scale) @ x, {str(dtype).removeprefix('torch.')} weights, 3001 by 4099"
        yield _compare(case, (scaled_product, torch_scaled_product), arguments, seconds, None)


def batched_products(seconds: float) -> Iterator[Row]:
    for batch, rows, depth, columns in (
        (100003, 3, 3, 3),
        (100003, 4, 4, 4),
        (100003, 2, 5, 7),
        (300007, 2, 2, 2),
        (300007, 3, 3, 1),
        (10007, 12, 12, 12),
    ):
        a, b = torch.randn(batch, rows, depth), torch.randn(batch, depth, columns)
        yield _race(f"{batch} products, {rows} by {depth} by {columns}", a, b, seconds, 0.9)
    for batch, size in (1001, 33), (101, 100):
        a, b = torch.randn(2, batch, size, size)
        yield _race(f"{batch} products, {size} cubed", a, b, seconds)


def square_products(seconds: float) -> Iterator[Row]:
    for size in 200, 500, 1100:
        a, b = torch.randn(2, size, size)
        yield _race(f"a @ b, {size} cubed", a, b, seconds)
    yield _race("a @ b.T, 1100 cubed", a, b.T, seconds)
    yield _race("a.T @ b, 1100 cubed", a.T, b, seconds)
    a, b = torch.randn(2, 100003, 60)
    yield _race("a.T @ b, 60 by 100003 by 60", a.T, b, seconds)
