"""What the CPU's code for unit kernels looks like. It is compiled for AVX2, whatever this machine is."""

import re

import rudac as rd
from rudac import Array, Mut, f32
from tests.support.passes import stages_of

ROW, OTHER = rd.Spec("n", f32), rd.Spec("m", f32)


def loops(kernel, *arguments, units):
    """The instructions of each loop that is one block, and so has no branch but its own."""
    text = stages_of(kernel, *arguments, units=units, target="cpu:x86-64-v3").assembly
    text = re.sub(r"\n(\t\.|\.Ltmp).*", "", text)
    found = re.findall(r"(?m)^(\.LBB\w+):\n((?:\t[^j].*\n)+)\tj\w+\t\1\n", text)
    return [body for _, body in found]


@rd.launch
def sum_of_squares(x: Array[f32], out: Mut[Array[f32]]):
    total = 0.0
    for i in range(rd.UNIT_POS, len(x), rd.PLANE_DIM):
        total += x[i] * x[i]
    out[rd.UNIT_POS] = total


def test_a_loop_that_is_in_range_has_no_check():
    (loop,) = [
        body for body in loops(sum_of_squares, ROW, OTHER, units=8) if "vfmadd" in body and "maskmov" not in body
    ]
    assert re.search(r"vmovups\t.*\), %ymm", loop)
    assert len(re.findall(r"cmp|test|cmov", loop)) <= 1
    assert "gather" not in loop


@rd.launch
def axpy(a: f32, x: Array[f32], y: Mut[Array[f32]]):
    if rd.ABSOLUTE_POS < len(y):
        y[rd.ABSOLUTE_POS] += a * x[rd.ABSOLUTE_POS]


def test_a_cube_away_from_the_edge_is_plain_vector_code():
    (loop,) = [body for body in loops(axpy, f32, ROW, OTHER, units=256) if "vfmadd" in body]
    assert re.findall(r"\t(v\w+).*ymm", loop) == ["vmovups", "vfmadd213ps", "vmovups"]
