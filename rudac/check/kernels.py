"""The kernels and programs of the language's cases."""

from typing import TypeVar

import rudac as rd
from rudac import Array, Mut, Tensor, bf16, f16, f32, i32, i64, u32

Operand = TypeVar("Operand")
Sum = TypeVar("Sum")


@rd.launch
def integers(a: Array[i32], b: Array[i32], out: Mut[Tensor[i32]]) -> None:
    at = rd.ABSOLUTE_POS
    if at < len(a):
        x, y = a[at], b[at]
        for row, result in enumerate((x * y + x, x // y, x % y, x >> (y & 31), rd.mul_hi(x, y))):
            out[row, at] = result


@rd.launch
def indices(words: Tensor[u32], out: Mut[Tensor[u32]], floats: Mut[Array[f32]]) -> None:
    """Each `int` comes and goes as two words, so that a device needs no 64-bit type for this."""
    at = rd.ABSOLUTE_POS
    if at < words.shape[1]:
        x = i64(words[0, at]) | i64(words[1, at]) << 32
        y = i64(words[2, at]) | i64(words[3, at]) << 32
        results = x + y, x - y, x * y, x // y, x % y, x << (y & 63), x >> (y & 63), min(x, y), i64(f32(x >> 1))
        for row, result in enumerate(results):
            out[2 * row, at], out[2 * row + 1, at] = u32(result), u32(result >> 32)
        floats[at] = f32(x)


@rd.launch
def maths(x: Array[rd.Float], out: Mut[Tensor[rd.Float]]) -> None:
    at = rd.ABSOLUTE_POS
    if at < len(x):
        v = x[at]
        results = rd.exp(v), rd.log(v), rd.tanh(v), rd.erf(v), rd.sqrt(v), 1 / v, rd.floor(v)
        for row, result in enumerate(results):
            out[row, at] = result


@rd.launch
def angles(x: Array[rd.Float], out: Mut[Array[rd.Float]]) -> None:
    if rd.ABSOLUTE_POS < len(x):
        out[rd.ABSOLUTE_POS] = rd.sin(x[rd.ABSOLUTE_POS])


@rd.program
def conversions(halves: Tensor[f16], singles: Tensor[f32]) -> tuple[Tensor[f32], Tensor[f16], Tensor[bf16]]:
    return halves.astype(f32), singles.astype(f16), singles.astype(bf16)


@rd.launch
def running_sums(x: Array[i32], sums: Mut[Array[i32]], histogram: Mut[Array[f32]]) -> None:
    """Each cube's running sums, from its planes'."""
    totals = rd.shared(rd.CUBE_DIM // rd.PLANE_DIM, i32)
    value = x[rd.ABSOLUTE_POS]
    running = rd.plane_inclusive_sum(value)
    if rd.UNIT_POS_PLANE == rd.PLANE_DIM - 1:
        totals[rd.PLANE_POS] = running
    rd.sync_cube()
    for plane in range(rd.PLANE_POS):
        running += totals[plane]
    sums[rd.ABSOLUTE_POS] = running
    rd.atomic_add(histogram, value, 0.5)


@rd.launch
def long_loop(states: Mut[Array[u32]], trips: int) -> None:
    state = states[rd.UNIT_POS]
    for _ in range(trips + rd.UNIT_POS):
        state = state * 1664525 + 1013904223
    states[rd.UNIT_POS] = state


@rd.launch
def look_up(table: Array[i32], places: Mut[Array[i32]]) -> None:
    places[rd.UNIT_POS] = table[places[rd.UNIT_POS]]


@rd.launch
def product(a: Tensor[Operand], b: Tensor[Operand], out: Mut[Tensor[Sum]]) -> None:
    row, column = rd.CUBE_POS_X * 32, rd.CUBE_POS_Y * 32
    total = rd.zeros((32, 32), out.dtype)
    for start in range(0, a.shape[1], 32):
        total += a.load((row, start), (32, 32)) @ b.load((start, column), (32, 32))
    out.store((row, column), total)


@rd.program
def layer(x: Tensor[f32], w: Tensor[f32]) -> tuple[Tensor[f32], Tensor[f32]]:
    weights = rd.softmax(x @ w, axis=1)
    return weights, rd.cumsum(weights, axis=1)
