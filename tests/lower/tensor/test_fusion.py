"""Which ops share a kernel, and that they then still give what they give one by one."""

import numpy as np
import pytest

import rudac as rd
from rudac import Comptime, Mut, Tensor, f16, f32, i32
from rudac.ir.accessors import bodies, calls, launches
from rudac.lower import pipeline
from tests.support.devices import present

T = Tensor[f32]


def whole(*shape):
    return np.random.default_rng(sum(shape)).integers(-4, 5, shape).astype(np.float32)


@pytest.fixture
def run(monkeypatch):
    """Runs a program op by op, and then as a GPU's kernels, whose races the interpreter finds. Gives their names."""
    gpu = present("cuda:sm_80")
    names = []
    steps = pipeline.steps

    def name_groups(program):
        names[:] = [call.callee.name for call in calls(program)]

    def watched_steps(machine):
        found = steps(machine)
        position = [step.name for step in found].index("share equal groups of tensor ops")
        found.insert(position + 1, pipeline.Step("name groups", name_groups, is_global=True))
        return found

    monkeypatch.setattr(pipeline, "steps", watched_steps)

    def run_both(program, *arguments):
        outcomes = []
        for device in "interpret", gpu:
            copies = [x.copy() if isinstance(x, np.ndarray) else x for x in arguments]
            results = program(*copies, device=device)
            outcomes.append([*(results if isinstance(results, tuple) else [results]), *copies])
        for expected, found in zip(*outcomes, strict=True):
            np.testing.assert_array_equal(found, expected)
        return names

    return run_both


def test_a_chain_is_one_kernel_and_each_op_still_rounds(run):
    @rd.program
    def chain(x: T) -> tuple[Tensor[f16], T]:
        shared = (x / 7).astype(f16)
        shared *= shared
        return shared, shared * shared / 3 + rd.tanh(x) - shared

    assert run(chain, whole(3, 5)) == ["map"]


def test_a_norm_is_one_kernel_with_its_residual_and_its_weights(run):
    @rd.program
    def norm(x: T, residual: T, weight: T) -> tuple[T, T]:
        total = x + residual
        centred = total - total.mean(axis=-1)[:, :, None]
        return total, centred / rd.sqrt((centred * centred).mean(axis=-1, keepdims=True) + 1) * weight

    assert run(norm, whole(2, 3, 8), whole(2, 1, 8), whole(8)) == ["sum+sum+map"]
    run(norm, whole(2, 3, 1), whole(1, 3, 1), whole(7))


def test_reductions_of_one_row_share_a_pass_and_may_end_in_place(run):
    @rd.program
    def rescale(x: Mut[T]) -> None:
        x *= x.max(axis=1, keepdims=True) - x.min(axis=1, keepdims=True)

    assert run(rescale, whole(3, 300)) == ["max+min+map"]


def test_a_map_does_not_move_past_a_write_to_its_input(run):
    @rd.program
    def overwritten(x: Mut[T]) -> T:
        before = x * 2
        x[1:] = 0
        return before + x

    assert run(overwritten, whole(4)) == ["map"] * 3


def test_a_kernel_never_reads_what_another_unit_overwrites(run):
    @rd.program
    def shuffled(x: Mut[T], ids: Tensor[i32]) -> None:
        x[...] = x.T * 2
        x[1:] += x[:-1] + 1
        x[...] = x[ids] - 1
        x -= x[0] * 2

    assert run(shuffled, whole(4, 4), np.int32([2, 0, -1, 2])) == ["map"] * 8


def test_a_temporary_that_is_read_in_two_ways_or_by_a_loop_is_stored(run):
    @rd.program
    def reused(x: T, count: int) -> T:
        square = x * x + x[0]
        total = square + square.T
        for _ in range(count):
            other = total
            total = total * 2 + square
            other += 1
            total -= other
        return total

    run(reused, whole(3, 3), 2)


def test_buffers_that_a_branch_may_confuse_count_as_one(run):
    @rd.program
    def confused(x: Mut[T], y: Mut[T], first: bool) -> T:
        doubled = x * 2
        target = x if first else y
        target += 1
        return doubled + 1

    assert run(confused, whole(5), whole(5), True) == ["map"] * 3


def test_an_expensive_map_is_not_repeated_along_a_broadcast(run):
    @rd.program
    def scaled(x: T, angles: T) -> T:
        return x * rd.cos(angles) + (angles + 1)

    assert run(scaled, whole(3, 4), whole(4)) == ["map", "map"]


def test_a_reduction_is_not_repeated_for_rows_that_may_broadcast_it(run):
    @rd.program
    def shifted(x: T, y: T) -> T:
        return x.sum(axis=1, keepdims=True) + y

    assert run(shifted, whole(1, 4), whole(3, 2)) == ["sum", "map"]

    @rd.program
    def checked(x: T, y: T) -> T:
        rd.require(len(x) == len(y), "the rows must agree")
        return x.sum(axis=1, keepdims=True) + y

    assert run(checked, whole(3, 4), whole(3, 2)) == ["sum+map"]


def test_a_product_takes_a_prologue_and_an_epilogue(run):
    @rd.program
    def layer(x: T, w: Tensor[f16], bias: T) -> T:
        return rd.maximum((x * 2 + 1) @ w + bias, 0.0)

    assert run(layer, whole(2, 3), whole(3, 4).astype(np.float16), whole(4)) == ["matmul+map"]


def test_a_group_is_cut_before_it_has_too_many_buffers(run):
    @rd.program
    def total(parts: tuple[T, ...]) -> T:
        result = parts[0]
        for part in parts[1:]:
            result = result + part
        return result

    assert run(total, tuple(whole(3) + number for number in range(20))) == ["map", "map"]


@rd.program
def lookup(table: T, ids: Tensor[i32], scale: T) -> T:
    rows = table[ids]
    return rows * 2 * scale


@pytest.mark.parametrize("scale", [(1, 1), (0, 1)])
def test_a_fault_keeps_its_line_even_if_nothing_needs_the_element(scale):
    with pytest.raises(rd.KernelFault) as caught:
        lookup(whole(3, 40), np.int32([3]), whole(*scale))
    assert caught.value.location.text.strip() == "rows = table[ids]"


def test_equal_groups_share_their_kernels(monkeypatch):
    @rd.program
    def layers(x: T, count: Comptime[int]) -> T:
        for step in rd.unroll(count):
            x = rd.cumsum(rd.exp(x - x.max(axis=1, keepdims=True)), axis=0)[::-1] * (step + 0.5)
            x = x[::-1].copy()[::-1]
        return x

    counts = []
    transform = pipeline.transform

    def counting(program, machine):
        transform(program, machine)
        counts.append(sum(len(launches(body)) for body in bodies(program)))

    monkeypatch.setattr(pipeline, "transform", counting)
    for count in 3, 9:
        layers(whole(0, 2), count, device=present("cuda:sm_80"))
    assert counts[0] == counts[1]


@rd.program
def mixed(x: T) -> tuple[T, Tensor[rd.i64], T]:
    return (x - x.max(axis=1, keepdims=True)).sum(axis=0), x.argmin(axis=1), rd.cumsum(x, axis=1)


@pytest.mark.parametrize("shape", [(5, 3), (3, 70), (70, 9)])
def test_teams_of_any_size_have_no_races(run, shape):
    run(mixed, whole(*shape))


def test_rows_in_pieces_have_no_races(run):
    @rd.program
    def long_row(x: T) -> tuple[T, T]:
        return (x - x.max()).sum(), rd.cumsum(x[:2100])

    run(long_row, whole(16500))
