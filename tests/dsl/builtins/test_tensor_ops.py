"""A program's operations on whole tensors. Each body is also plain NumPy, which is the reference."""

import itertools
import math
from types import FunctionType, SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rudac as rd
from rudac import Array, Mut, Tensor, f32
from tests.support.devices import present

RANDOM = np.random.default_rng(0)
AS_NUMPY = SimpleNamespace(**{**vars(np), "f32": np.float32, "i32": np.int32})


@pytest.fixture(params=["interpret", "cpu", "vulkan", "cuda"])
def device(request):
    return present(request.param)


def numbers(*shape, dtype=np.float32):
    return RANDOM.integers(-9, 10, shape).astype(dtype)


def check(program, device, *arguments):
    """The results, and what is left in the arguments, are NumPy's."""
    plain = FunctionType(program.__wrapped__.__code__, {**globals(), "rd": AS_NUMPY})
    ours, theirs = ([x.copy("K") if isinstance(x, np.ndarray) else x for x in arguments] for _ in range(2))
    found, wanted = program(*ours, device=device), plain(*theirs)
    for result, reference in zip((*found, *ours), (*wanted, *theirs), strict=True):
        assert np.shape(result) == np.shape(reference)
        assert_allclose(result, reference, rtol=2e-6)
    return found


@rd.program
def arithmetic(a: Tensor[f32], b: Tensor[f32], n: int):
    mixed = rd.where(a > b, a * 2 - b, -rd.exp(b / 9)) + n
    return (
        mixed,
        rd.maximum(a, 0.0).astype(rd.i32) // 2,
        a[::-1, None] == b,
        rd.arange(n, 9, 2) + rd.zeros((2, 1), rd.i32),
    )


def test_arithmetic_broadcasts_at_run_time(device):
    for shapes in (((5, 37), (37,)), ((5, 1), (37,)), ((1, 37), (1,)), ((0, 3), (3,)), ((2, 9000), (9000,))):
        found = check(arithmetic, device, numbers(*shapes[0]), numbers(*shapes[1]), 3)
    assert [result.dtype for result in found] == [np.float32, np.int32, bool, np.int64]
    with pytest.raises(rd.ArgumentError, match="'a' and 'b' do not broadcast"):
        arithmetic(numbers(5, 37), numbers(36), 3, device=device)


@rd.program
def reductions(x: Tensor[f32]):
    flags = x > 0
    along = (
        x.sum(2),
        x.max(axis=0),
        x.min(axis=(1, 2), keepdims=True),
        x.mean(1),
        flags.sum(),
        flags.any(0),
        flags.all(2),
    )
    return *along, rd.cumsum(x, 1), rd.cumsum(x[0]), rd.concatenate((x, x[:, :1] * 2), axis=1)


def test_reductions(device):
    check(reductions, device, numbers(3, 4, 21))
    if device.name != "interpret":
        check(reductions, device, numbers(2, 1, 20000))
    with pytest.raises(rd.ArgumentError, match="needs an element"):
        reductions(numbers(3, 0, 21), device=device)


@rd.program
def conveniences(x: Tensor[f32]):
    return rd.stack((x, -x), axis=-1), rd.rint(x / 4), rd.clip(x, -2, 3), rd.zeros_like(x, rd.i32)


def test_conveniences(device):
    check(conveniences, device, numbers(3, 21))


@rd.program
def down_columns(x: Tensor[f32]):
    return x.sum(0), (x > -9).all(0), x.astype(rd.i32).sum(0)


def test_columns_are_reduced_in_bands(device):
    for shape in (0, 3), (16, 5), (35, 530), *[(4100, 2)] * (device.name != "interpret"):
        check(down_columns, device, numbers(*shape))


@rd.program
def products(a: Tensor, b: Tensor):
    return a @ b, b.mT @ a[0, 0].T, a @ b[0, :, 0], a[0, 0, 0] @ b[0, :, 1]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_products(device, dtype):
    for depth in (5, 0) if device.name == "interpret" else (150, 5, 0):
        check(products, device, numbers(2, 1, 19, depth, dtype=dtype), numbers(3, depth, 7 + depth, dtype=dtype))
    with pytest.raises(rd.ArgumentError, match="inner sizes of 'a' and 'b'"):
        products(numbers(1, 1, 2, 3, dtype=dtype), numbers(1, 4, 2, dtype=dtype), device=device)
    with pytest.raises(rd.ArgumentError, match="out of range"):
        products(numbers(1, 1, 2, 3, dtype=dtype), numbers(1, 3, 1, dtype=dtype), device=device)


@rd.program
def reshapes(x: Mut[Tensor[f32]], rows: int):
    x[:, ::2].reshape(len(x), 1, -1)[0] = 7
    flat, turned = x.reshape(-1), x.T.reshape(rows, -1)
    flat[1] = 100
    turned[0] += 1
    return flat, turned, x, x


def test_a_reshape_is_a_view_when_it_is_one_in_numpy(device):
    check(reshapes, device, numbers(4, 6), 3)
    check(reshapes, device, numbers(6, 4).T, 8)
    with pytest.raises(rd.ArgumentError, match="number of elements"):
        reshapes(numbers(4, 6), 5, device=device)


@rd.program
def regroups(x: Mut[Tensor[f32]], a: int, b: int, c: int):
    y = x.reshape(a, b, c)
    y += 100
    x *= 2
    return y, x.reshape(-1)[::-1]


def test_reshapes_of_any_strides_alias_as_in_numpy():
    keys = np.s_[:, :, :4], np.s_[:, ::2, :], np.s_[::-1, :1, ::3], np.s_[:, :, :1], np.s_[:1, :3], np.s_[:, :0]
    for key, order in itertools.product(keys, [(0, 1, 2), (1, 0, 2), (2, 0, 1)]):
        size = np.empty((2, 4, 6))[key].size
        shapes = [shape for shape in itertools.product(range(13), repeat=3) if math.prod(shape) == size]
        for shape in shapes[:: len(shapes) // 4]:
            ours, theirs = np.tile(numbers(2, 4, 6), (2, 1, 1, 1))
            found = regroups(ours[key].transpose(order), *shape, device="interpret")
            wanted = regroups.__wrapped__(theirs[key].transpose(order), *shape)
            for result, reference in zip((*found, ours), (*wanted, theirs), strict=True):
                assert_array_equal(result, reference)


@rd.program
def scalars(x: Mut[Tensor[f32]], cell: Mut[Tensor[f32]], trips: int):
    total, element, derived, product = x.sum(), x[0], -x.max() * 2, x @ x
    before = total, element, derived, product
    total += 1
    element -= 1
    derived *= 3
    product /= 2
    view, apart, chosen = x[1, ...], total.reshape(1), rd.where(total > 0, total, element)
    view += 5
    apart += 5
    also_chosen, either = chosen, cell
    chosen += 1
    for _ in range(trips):
        either = either + x[2]
    older = either
    either += 7
    return *before, total, element, derived, product, apart, also_chosen, older, either


def test_results_without_axes_are_scalars(device):
    for trips in (0, 2):
        check(scalars, device, numbers(5), np.array(3, np.float32), trips)


def test_a_scalar_cannot_be_written_to():
    @rd.program
    def overwrite(x: Tensor[f32]):
        x.sum()[...] = 0

    with pytest.raises(rd.CompileError, match="cannot be changed in place"):
        overwrite(numbers(2))


@rd.program
def mutations(x: Tensor[f32], y: Mut[Tensor[f32]], unreturned: Mut[Tensor[f32]], trips: int):
    before, element, view, copied = y + 0, y[0, 0], y[1:], x * 1.0
    copied[0] = -1
    unreturned[...] = x[0]
    y[1:] = y[:-1]
    y += y.T
    for trip in range(trips):
        view[trip % len(view)] -= before[0]
        y *= 2
    return before, element, copied, view


def test_mutation_means_what_it_does_in_numpy(device):
    for trips in (0, 5):
        check(mutations, device, numbers(4, 4), numbers(4, 4), numbers(2, 4), trips)


@rd.program
def recurrence(x: Tensor[f32], start: Mut[Tensor[f32]], trips: int):
    state, older, history = start, start * 0, rd.zeros((0, len(start)), rd.f32)
    for trip in range(trips):
        state[0] += 1
        if trip % 3 == 1:
            state, older = older, state
        else:
            state, older = state + x[trip] - older, state
        history = rd.concatenate((history, state[None]))
    older[1:] = state[:-1]
    if trips > 6:
        return state * 2, history
    return state, history


def test_loops_and_branches_carry_tensors(device):
    for trips in (0, 1, 2, 8):
        check(recurrence, device, numbers(8, 5), numbers(5), trips)


@rd.launch
def add_shifted(source: Array[f32], target: Mut[Array[f32]]):
    if 0 < rd.ABSOLUTE_POS < len(target):
        target[rd.ABSOLUTE_POS] += source[rd.ABSOLUTE_POS - 1]


@rd.program
def ping_pong(a: Mut[Array[f32]], b: Mut[Array[f32]], trips: int, collide: bool):
    for _ in range(trips):
        add_shifted(a, b, elements=len(a))
        a, b = b, b if collide else a


def test_kernels_take_carried_tensors_unless_they_overlap(device):
    a, b = np.ones((2, 4), np.float32)
    ping_pong(a, b, 3, False, device=device)
    assert_array_equal([a, b], [[1, 2, 3, 3], [1, 3, 4, 5]])
    with pytest.raises(rd.ArgumentError, match="overlap"):
        ping_pong(a, b, 2, True, device=device)
    assert_array_equal([a, b], [[1, 2, 3, 3], [1, 3, 4, 5]])


@rd.program
def overwrites(x: Tensor[f32]):
    x[0] += 1


def test_a_read_only_argument_cannot_be_changed():
    with pytest.raises(rd.CompileError, match="'x' is read-only"):
        overwrites(numbers(2, 2))
