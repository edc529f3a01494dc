"""A tiled matrix product. The compiler chooses the register blocks, packs the operands and handles the edges."""

from typing import TypeVar

import numpy as np

import rudac as rd
from rudac import Comptime, Mut, Tensor, f32

F = TypeVar("F", bound=rd.Float)


@rd.launch
def matmul(
    a: Tensor[F], b: Tensor[F], c: Mut[Tensor[F]], bm: Comptime[int], bn: Comptime[int], bk: Comptime[int]
) -> None:
    i, j = rd.CUBE_POS_X * bm, rd.CUBE_POS_Y * bn
    acc = rd.zeros((bm, bn), f32)
    for k in range(0, a.shape[1], bk):
        acc += a.load((i, k), (bm, bk)) @ b.load((k, j), (bk, bn))
    c.store((i, j), acc)


if __name__ == "__main__":
    random = np.random.default_rng(0)
    a, b = random.standard_normal((500, 300), np.float32), random.standard_normal((300, 700), np.float32)
    c = np.empty((500, 700), np.float32)
    matmul(a, b, c, 128, 128, 128, cubes=(rd.cdiv(500, 128), rd.cdiv(700, 128)))
    error = abs(c - a.astype(float) @ b).max()
    print(f"largest error against f64: {error:.1e}")
    assert error < 1e-3
