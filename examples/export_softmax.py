"""A program around a kernel, saved as a `.vmfb` that takes any number of rows of any length."""

import math
import tempfile
from pathlib import Path

import numpy as np

import rudac as rd
from rudac import Mut, Tensor, f32

BLOCK = 512


@rd.launch
def softmax_row(x: Tensor[f32], out: Mut[Tensor[f32]]) -> None:
    row = x[rd.CUBE_POS]
    peak, total = -math.inf, 0.0
    for start in range(0, len(row), BLOCK):
        peak = max(peak, row.load(start, BLOCK, fill=-math.inf).max())
    for start in range(0, len(row), BLOCK):
        total += rd.exp(row.load(start, BLOCK, fill=-math.inf) - peak).sum()
    for start in range(0, len(row), BLOCK):
        out[rd.CUBE_POS].store(start, rd.exp(row.load(start, BLOCK) - peak) / total)


@rd.program
def softmax(x: Tensor[f32]) -> Tensor[f32]:
    rd.require(x.shape[1] > 0, "the rows of 'x' must not be empty")
    out = rd.empty(x.shape, f32)
    softmax_row(x, out, cubes=x.shape[0])
    return out


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "softmax.vmfb")
        rd.compile(softmax, rd.Spec(("rows", "length"), f32)).save(path)
        loaded = rd.load(path)
    for shape in ((3, 10), (100, 5000)):
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        weights = np.exp(x.astype(float))
        np.testing.assert_allclose(loaded(x), weights / weights.sum(axis=1, keepdims=True), rtol=1e-5)
        print(f"{shape}: matches NumPy")
