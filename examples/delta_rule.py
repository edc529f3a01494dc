"""The chunked gated delta rule as one program: a loop over chunks that mixes unit kernels with whole-tensor products.

For each token, S <- exp(g) S, then S <- S + beta k (v - S^T k)^T, and the output is S^T (scale q). Within a chunk the
corrections depend on each other through a triangular system, so solving it turns the recurrence into matrix products.
"""

import tempfile
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

import rudac as rd
from rudac import Comptime, Mut, Tensor, f32

F = TypeVar("F", bound=rd.Float)


@rd.launch
def span_decays(g: Tensor[f32], decays: Mut[Tensor[f32]]) -> None:
    """decays[first, last] = exp(g[first] + ... + g[last]), by a prefix sum from each first token.

    Differences of a single prefix sum would be NaN after a g of -inf, and would lose small terms after a large one.
    """
    first, last, head, batch = rd.CUBE_POS_X, rd.UNIT_POS, rd.CUBE_POS_Y, rd.CUBE_POS_Z
    sums = rd.shared(rd.CUBE_DIM, f32)
    total = g[batch, head, last] if first <= last < g.shape[2] else 0.0
    reach = 1
    while reach < rd.CUBE_DIM:
        sums[last] = total
        rd.sync_cube()
        if last >= reach:
            total += sums[last - reach]
        rd.sync_cube()
        reach *= 2
    decays[batch, head, first, last] = rd.exp(total)


@rd.launch
def pad_rows(x: Tensor[F], weights: Tensor[F] | None, scale: f32, out: Mut[Tensor[f32]]) -> None:
    """Rows past the end are zero, so that a ragged chunk's padding leaves the state alone."""
    row, head, batch = rd.CUBE_POS_X, rd.CUBE_POS_Y, rd.CUBE_POS_Z
    is_token = row < x.shape[2]
    if weights is not None:
        scale *= f32(weights[batch, head, row]) if is_token else 0.0
    for column in range(rd.UNIT_POS, out.shape[3], rd.CUBE_DIM):
        out[batch, head, row, column] = scale * f32(x[batch, head, row, column]) if is_token else 0.0


@rd.launch
def decay_lower(products: Mut[Tensor[f32]], decays: Tensor[f32]) -> None:
    """Keep the lower triangle, with each product decayed from just after its column's token to its row's."""
    row, column, head, batch = rd.CUBE_POS_X, rd.UNIT_POS, rd.CUBE_POS_Y, rd.CUBE_POS_Z
    decayed = products[batch, head, row, column] * decays[batch, head, column + 1, row]
    products[batch, head, row, column] = decayed if column <= row else 0.0


@rd.launch
def invert_lower(matrix: Mut[Tensor[f32]]) -> None:
    """Replace a matrix by the inverse of I + its strict lower triangle. Each unit substitutes down one column.

    A series of repeated squares would be more parallel, but its terms cancel catastrophically when keys repeat.
    """
    column, head, batch = rd.UNIT_POS, rd.CUBE_POS_X, rd.CUBE_POS_Y
    inverse, coefficients = rd.shared((rd.CUBE_DIM, rd.CUBE_DIM), f32), rd.shared(rd.CUBE_DIM, f32)
    for row in range(rd.CUBE_DIM):
        coefficients[column] = matrix[batch, head, row, column]
        rd.sync_cube()
        entry = f32(row == column)
        for earlier in range(row):
            entry -= coefficients[earlier] * inverse[earlier, column]
        inverse[row, column] = entry
        matrix[batch, head, row, column] = entry
        rd.sync_cube()


@rd.program
def padded(x: Tensor[F], weights: Tensor[F] | None, scale: f32, rows: Comptime[int]) -> Tensor[f32]:
    batches, heads, _, width = x.shape
    out = rd.empty((batches, heads, rows, width), f32)
    pad_rows(x, weights, scale, out, cubes=(rows, heads, batches), units=rd.PLANE_DIM)
    return out


@rd.program
def delta_rule(
    q: Tensor[F],
    k: Tensor[F],
    v: Tensor[F],
    beta: Tensor[F],
    g: Tensor[f32],
    initial: Tensor[f32],
    scale: f32,
    chunk: Comptime[int] = 64,
) -> tuple[Tensor[F], Tensor[f32]]:
    """The outputs and the final state. The axes are batch, head, token and feature, and `g` is the log of the decay."""
    rd.static_assert(chunk > 0, "'chunk' must be positive")
    batches, heads, tokens, key_size = q.shape
    rd.require(k.shape == q.shape, "'k' must have the shape of 'q'")
    rd.require(v.shape[:3] == q.shape[:3], "'v' must have a row for each row of 'q'")
    rd.require(beta.shape == q.shape[:3] and g.shape == beta.shape, "'beta' and 'g' need a number for each row of 'q'")
    rd.require(initial.shape == (batches, heads, key_size, v.shape[3]), "'initial' must be [batch, head, key, value]")
    rd.require(rd.isfinite(scale), "'scale' must be finite")

    out, state = rd.empty(v.shape, v.dtype), initial.copy()
    for start in range(0, tokens, chunk):
        stop = min(start + chunk, tokens)
        decays = rd.empty((batches, heads, chunk + 1, chunk), f32)
        span_decays(g[:, :, start:stop], decays, cubes=(chunk + 1, heads, batches), units=chunk)
        from_start, to_end = decays[:, :, 0, :, None], decays[:, :, 1:, chunk - 1, None]

        queries = padded(q[:, :, start:stop], None, scale, chunk)
        keys = padded(k[:, :, start:stop], None, 1.0, chunk)
        gated_keys = padded(k[:, :, start:stop], beta[:, :, start:stop], 1.0, chunk)
        gated_values = padded(v[:, :, start:stop], beta[:, :, start:stop], 1.0, chunk)

        solver, scores = gated_keys @ keys.mT, queries @ keys.mT
        decay_lower(solver, decays, cubes=(chunk, heads, batches), units=chunk)
        decay_lower(scores, decays, cubes=(chunk, heads, batches), units=chunk)
        invert_lower(solver, cubes=(heads, batches), units=chunk)

        corrections = solver @ (gated_values - from_start * (gated_keys @ state))
        out[:, :, start:stop] = (from_start * (queries @ state) + scores @ corrections)[:, :, : stop - start]
        state = from_start[:, :, chunk - 1 :] * state + (to_end * keys).mT @ corrections
    return out, state


def recurrence(
    q: NDArray, k: NDArray, v: NDArray, beta: NDArray, g: NDArray, initial: NDArray, scale: float
) -> tuple[NDArray, NDArray]:
    """The same, a token at a time in f64."""
    q, k, v, beta, g, state = (x.astype(np.float64) for x in (q, k, v, beta, g, initial))
    out = np.empty_like(v)
    for token in range(q.shape[2]):
        state = np.exp(g[:, :, token, None, None]) * state
        error = v[:, :, token] - np.einsum("bhk,bhkv->bhv", k[:, :, token], state)
        state = state + np.einsum("bh,bhk,bhv->bhkv", beta[:, :, token], k[:, :, token], error)
        out[:, :, token] = scale * np.einsum("bhk,bhkv->bhv", q[:, :, token], state)
    return out, state


def specs(key_size: int, value_size: int) -> list[rd.Spec]:
    """The tensors for `rd.compile`, with any batch, heads and length."""
    rows = ("batch", "heads", "tokens")
    shapes = (*rows, key_size), (*rows, key_size), (*rows, value_size), rows, rows, (*rows[:2], key_size, value_size)
    return [rd.Spec(shape, f32) for shape in shapes]


def sample(batches: int, heads: int, tokens: int, key_size: int, value_size: int) -> list[NDArray]:
    """Random tensors. The keys have unit length, which keeps the state bounded."""
    random = np.random.default_rng(0)
    rows = (batches, heads, tokens)
    q, k, v = (random.standard_normal((*rows, size)) for size in (key_size, key_size, value_size))
    k /= np.linalg.norm(k, axis=3, keepdims=True)
    initial = random.standard_normal((batches, heads, key_size, value_size))
    return [x.astype(np.float32) for x in (q, k, v, random.random(rows), -0.1 * random.random(rows), initial)]


if __name__ == "__main__":
    tensors, scale = sample(2, 3, 150, 32, 48), 32**-0.5
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "delta_rule.vmfb")
        rd.compile(delta_rule, *specs(32, 48), scale=f32).save(path)
        results = rd.load(path)(*tensors, scale)
    q, k, v, beta, g, initial = tensors
    references = recurrence(q, k, v, beta, g, initial, scale)
    error = max(abs(found - wanted).max() for found, wanted in zip(results, references, strict=True))
    print(f"largest difference from the recurrence in f64: {error:.1e}")
    assert error < 1e-5
