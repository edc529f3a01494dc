"""Sizes that code is specialised on, where they have come through a loop, a branch or a slice at a run-time place."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rudac as rd
from rudac import Mut, Tensor, f32
from tests.support.devices import present


@rd.launch
def add_width(x: Mut[Tensor[f32]]):
    width = rd.static(x.shape[1])
    x[rd.CUBE_POS].store(0, x[rd.CUBE_POS].load(0, width) + width)


@rd.func
def plus_width(x):
    return x + rd.static(x.shape[-1])


def run(program, *arguments):
    return program(*arguments, device="interpret")


def ones(*shape):
    return np.ones(shape, np.float32)


def test_a_size_that_a_loop_keeps():
    @rd.program
    def layers(x: Tensor[f32], biases: Tensor[f32], weights: Tensor[f32]):
        x = x.copy()
        for layer in range(len(biases)):
            for _ in range(2):
                x = plus_width(x) + biases[layer]
            if layer % 2:
                x = x @ weights
            add_width(x, cubes=len(x))
        return plus_width(x)

    for count, width in ((3, 4), (0, 4), (2, 5)):
        found = run(layers, ones(2, width), ones(count, width), np.eye(width, dtype=np.float32))
        assert_array_equal(found, np.full((2, width), 1 + count * (3 * width + 2) + width))
    with pytest.raises(rd.CompileError, match="cannot specialise"):
        run(layers, ones(2, 1), ones(2, 4), ones(4, 4))


def test_a_size_after_a_loop_or_a_branch_that_changes_it_once():
    @rd.program
    def grown(x: Tensor[f32], rows: Tensor[f32], doubled: bool):
        for at in range(len(rows)):
            x = x + rows[at]
        if doubled:
            x = rd.concatenate((x, x))
        return plus_width(x)

    assert run(grown, ones(1), ones(2, 3), False).tolist() == [6] * 3
    assert run(grown, ones(1), ones(0, 3), False).tolist() == [2]
    assert run(grown, ones(1), ones(2, 3), True).tolist() == [9] * 6


@pytest.mark.parametrize("inside", [False, True])
def test_a_size_that_a_loop_keeps_changing_is_refused(inside):
    @rd.program
    def shrinking(x: Tensor[f32], trips: int):
        a, b, c = x, x, x
        for _ in range(trips):
            a, b, c = b, c, c[1:]
            if inside:
                plus_width(a)
        return x if inside else plus_width(a)

    with pytest.raises(rd.CompileError, match="cannot specialise"):
        run(shrinking, ones(9), 4)


def test_the_length_of_a_slice_at_a_run_time_place():
    @rd.program
    def heads(x: Mut[Tensor[f32]], size: int):
        for head in range(rd.cdiv(x.shape[1], size)):
            x[:, head * size : (head + 1) * size] = plus_width(x[:, head * size : (head + 1) * size] * 2)
            add_width(x[:, head * size :][:, :size:2], cubes=len(x))

    for size in (2, 4):
        run(heads, x := ones(2, 8), size)
        assert_array_equal(x, np.tile([2 + size + size // 2, 2 + size], (2, 4)))
    with pytest.raises(rd.ArgumentError, match="cut short"):
        run(heads, x := ones(2, 7), 4)
    assert (x == 1).all()


def test_a_loop_may_carry_the_length_of_a_slice():
    @rd.program
    def scan(x: Tensor[f32]):
        state = 0 * x[:4]
        for at in range(0, len(x), 4):
            state = x[at : at + 4] + plus_width(state).sum()
        return plus_width(state)

    assert run(scan, ones(8)).tolist() == [1 + 4 * (17 + 4) + 4] * 4
    with pytest.raises(rd.ArgumentError, match="cut short"):
        run(scan, ones(7))


@pytest.mark.parametrize("name", ["interpret", "cpu"])
def test_a_kernel_faults_if_a_slice_is_not_as_long_as_it_was_compiled_for(name):
    @rd.launch
    def lengths(x: Mut[Tensor[f32]]):
        part = x[4 * rd.CUBE_POS : 4 * rd.CUBE_POS + 4]
        part.store(0, rd.full(rd.static(len(part)), 7))

    lengths(x := ones(8), cubes=2, device=name)
    assert (x == 7).all()
    with pytest.raises(rd.KernelFault, match="cut short"):
        lengths(ones(7), cubes=2, device=name)


@pytest.mark.parametrize("name", ["interpret", "cpu", "vulkan"])
def test_gather_clips_a_slice_at_a_run_time_place(name):
    @rd.launch
    def pick(x: Tensor[f32], rows: Tensor[int], out: Mut[Tensor[f32]]):
        for at in range(0, x.shape[2], 8):
            part = x[:, rd.CUBE_POS : rd.CUBE_POS + 2, at : min(at + 8, x.shape[2])]
            out[rd.CUBE_POS].store((0, 0, at), part.gather(rows.load(0, 3), fill=-1))

    x, out = np.arange(5 * 3 * 19, dtype=np.float32).reshape(5, 3, 19), np.zeros((3, 3, 2, 24), np.float32)
    pick(x, np.array([4, 5, 0]), out, cubes=3, device=present(name))
    padded = np.pad(x, ((0, 1), (0, 1), (0, 5)), constant_values=-1)[[4, 5, 0]]
    assert_array_equal(out, [padded[:, at : at + 2] for at in range(3)])
