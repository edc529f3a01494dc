"""Programs: checks, allocations and launches on the host."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rudac as rd
from rudac import Array, Comptime, Mut, Tensor, f32


@rd.launch
def affine(x: Array[f32], out: Mut[Array[f32]], scale: f32, shift: f32 = 0):
    out.store(rd.CUBE_POS * 4, x.load(rd.CUBE_POS * 4, 4) * scale + shift)


@rd.launch
def increment(x: Mut[Array[f32]], amount: f32):
    x[rd.CUBE_POS] += amount


@rd.program
def scaled(x: Tensor[f32], scale: f32) -> Tensor[f32]:
    out = rd.empty(x.shape, x.dtype)
    affine(x, out, scale, cubes=rd.cdiv(x.size, 4))
    return out


def numbers(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.mark.parametrize("shape", [(3, 5), (2, 2), (0, 3)])
def test_a_result_takes_its_shape_from_the_call(shape, device):
    assert_array_equal(scaled(numbers(*shape), 2, device=device), numbers(*shape) * 2, strict=True)


def test_launches_run_in_order_and_programs_nest(device):
    @rd.program
    def chain(x: Tensor[f32], both: Comptime[bool]):
        first = scaled(x, 2)
        increment(first, 1, cubes=len(x))
        second = scaled(first, 10)
        increment(first[::2], 0.5, cubes=rd.cdiv(len(x), 2))
        return (first, second) if both else second

    first, second = chain(numbers(3), True, device=device)
    assert (first.tolist(), second.tolist()) == ([1.5, 3, 5.5], [10, 30, 50])
    assert chain(numbers(2), False, device=device).tolist() == [10, 30]


@pytest.mark.parametrize("limit", [-1, 0, 2, 9])
def test_host_loops_and_branches(limit, device):
    @rd.program
    def stairs(x: Mut[Tensor[f32]], limit: int):
        if limit < 0:
            return
        for row in range(len(x)):
            if row > limit:
                break
            if row % 2:
                increment(x[row], row, cubes=x.shape[1])
        length = x.shape[1]
        while length > 0:
            increment(x[0], 100, cubes=length)
            length //= 2

    x, expected = numbers(4, 5), numbers(4, 5)
    assert stairs(x, limit, device=device) is None
    if limit >= 0:
        expected += np.array([[row * (row % 2) * (row <= limit)] for row in range(4)])
        expected[0] += [300, 200, 100, 100, 100]
    assert_array_equal(x, expected)


def test_scratch_allocated_in_a_host_loop(device):
    @rd.program
    def repeat(x: Mut[Array[f32]], times: int):
        for _ in range(times):
            affine(scaled(x, 2), x, 1, shift=1, cubes=rd.cdiv(len(x), 4))

    x = numbers(6)
    repeat(x, 3, device=device)
    assert_array_equal(x, numbers(6) * 8 + 7)


def test_a_failed_check_comes_before_any_write(device):
    @rd.program
    def checked(x: Mut[Array[f32]], size: int, cubes_wanted: int):
        increment(x, 1, cubes=len(x))
        rd.require(len(x) % 2 == 0, "the length must be even")
        assert size != 7, "seven is unlucky"
        affine(x, rd.empty(size, f32), 1, cubes=cubes_wanted)

    for length, size, cubes, message in [
        (3, 1, 1, "the length must be even"),
        (2, 7, 1, "seven is unlucky"),
        (2, -1, 1, "rd.empty must not be negative"),
        (2, 1, -1, "cubes of 'affine'"),
        (2, 1, 2**31, "cubes of 'affine'"),
    ]:
        x = numbers(length)
        with pytest.raises(rd.ArgumentError, match=message):
            checked(x, size, cubes, device=device)
        assert_array_equal(x, numbers(length))
    checked(x, 1, 1, device=device)
    assert x.tolist() == [1, 2]


def test_views_given_to_one_launch_must_not_overlap(device):
    @rd.program
    def shift(x: Mut[Array[f32]], start: int):
        affine(x[:3], x[start : start + 3], 10, cubes=1)

    x = numbers(6)
    shift(x, 3, device=device)
    assert x.tolist() == [0, 1, 2, 0, 10, 20]
    with pytest.raises(rd.ArgumentError, match="overlap"):
        shift(x, 2, device=device)


def test_a_strided_tensor_cannot_pass_for_an_array(device):
    with pytest.raises(rd.ArgumentError, match="must be contiguous"):
        scaled(numbers(3, 5)[:, :2], 2, device=device)


def test_a_struct_carries_host_values_into_a_kernel(device):
    @rd.struct
    class Job:
        out: Mut[Array[int]]
        value: int

    @rd.launch
    def work(job: Job):
        job.out[0] = job.value

    @rd.program
    def triangles(count: int):
        out = rd.empty(count, int)
        job = Job(out, 0)
        for i in range(count):
            job.out, job.value = out[i:], job.value + i
            work(job, cubes=1)
        return out

    assert triangles(5, device=device).tolist() == [0, 1, 3, 6, 10]


def test_a_wrapper_sees_only_calls_from_python():
    def reversing(run, x, **options):
        return run(x[::-1], **options)

    @rd.program(wrapper=reversing)
    def doubled(x: Tensor[f32]) -> Tensor[f32]:
        return 2 * x

    @rd.program
    def caller(x: Tensor[f32]) -> Tensor[f32]:
        return doubled(x)

    assert doubled(np.float32([1, 2]), device="interpret").tolist() == [4, 2]
    assert caller(np.float32([1, 2]), device="interpret").tolist() == [2, 4]
