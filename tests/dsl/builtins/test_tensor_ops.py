"""A program's operations on whole tensors. Each body is also plain NumPy, which is the reference."""

import itertools
import math
from collections import Counter
from types import FunctionType, SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rudac as rd
from rudac import Array, Comptime, Mut, Tensor, f32
from rudac.dsl.entry import Input, trace
from rudac.ir.accessors import view_of
from rudac.ir.dtypes import F32
from rudac.ir.signature import Parameter
from tests.support.devices import present

RANDOM = np.random.default_rng(0)


def softmax(x, axis=-1):
    powers = np.exp(x.astype(float) - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


AS_NUMPY = SimpleNamespace(**{**vars(np), "f32": np.float32, "i32": np.int32, "softmax": softmax})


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


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.int32, marks=pytest.mark.slow)])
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


# Subscripts


@rd.program
def from_the_end(x: Mut[Tensor[f32]], at: int):
    x[at] += x[-1]
    x[:, -2] = x[0, at]
    return x[:, -1], x[at, at]


def test_negative_indices_count_from_the_end(device):
    for at in (-3, -1, 2):
        check(from_the_end, device, numbers(3, 5), at)
    x = numbers(3, 5)
    for at in (-4, 3):
        with pytest.raises(rd.ArgumentError, match=f"index {at} is out of range for size 3, on axis 0 of 'x'") as error:
            from_the_end(x, at, device=device)
        assert error.value.location.line == from_the_end.__wrapped__.__code__.co_firstlineno + 2


@rd.program
def lookups(x: Tensor[f32], ids: Tensor, columns: Tensor[int]):
    return x[ids], x[ids, columns], x[:, ids] * 2, x[columns, :, ids]


def test_tensors_index_tensors(device):
    x, columns = numbers(5, 6, 7), np.array([4, -5, 0])
    check(lookups, device, x, np.int32([[0, -1, 4], [-5, 2, 2]]), columns)
    check(lookups, device, x, np.zeros((0, 1), np.int32), columns)
    for bad in (7, -8):
        with pytest.raises(rd.KernelFault, match=f"index {bad} is out of range for size [567], on axis . of 'x'"):
            lookups(x, np.int32([[0, bad, 4]]), columns, device=device)


@rd.program
def rows_of(x: Tensor[f32], ids: Tensor):
    return x[ids]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint32, np.int64, np.uint64])
def test_ids_have_any_integer_type(dtype):
    ids = np.array([3, 127, min(200, np.iinfo(dtype).max)], dtype)
    x = numbers(201, 2)
    assert_array_equal(rows_of(x, ids, device="interpret"), x[ids])


def test_a_huge_unsigned_id_does_not_count_from_the_end():
    with pytest.raises(rd.KernelFault, match="out of range"):
        rows_of(numbers(2, 2), np.uint64([2**64 - 1]), device="interpret")


@rd.program
def placed_axes(x: Tensor[f32], i: Tensor[int]):
    adjacent = x[:, i, i], x[:, 1, i], x[None, ..., i], x[::-1, i[0], -1, 1:], x[[2, 0]], x[:, (0, 1), [[1], [0]]]
    apart = x[0, :, i], x[:, i, None, i], x[:, :, i, ..., i], x[:, i, :, 0]
    return *adjacent, *apart, x[i[0, 0]], x[1, 2, i[0, 0], i[0, 1]], x[[]]


def test_the_axes_of_indices_go_where_numpy_puts_them():
    check(placed_axes, "interpret", numbers(3, 4, 5, 6), np.array([[0, -1], [2, 1], [1, 1]]))


@rd.func
def masked(x, ids):
    return x[x > 0]


@rd.func
def by_floats(x, ids):
    return x[x]


@rd.func
def scattered(x, ids):
    x[ids] += 1


@rd.func
def through_a_scalar(x, ids):
    x[ids.max()][0] = 1


@rd.func
def through_a_broadcast(x, ids):
    rd.broadcast_to(x, (2, *x.shape))[0] = 1


@rd.func
def squeezed(x, ids):
    return x.squeeze()


@rd.func
def too_many(x, ids):
    return x[ids, ids, ids]


@rd.func
def place(value):
    return rd.UNIT_POS


@rd.func
def by_place(x, ids):
    return rd.elementwise(place, x)


@rd.program
def attempt(function: Comptime[object], x: Mut[Tensor[f32]], ids: Tensor[int]):
    return function(x, ids)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (masked, "boolean mask.*rd.where"),
        (by_floats, "must be an integer"),
        (scattered, "cannot assign through a tensor of indices"),
        (through_a_scalar, "read-only"),
        (through_a_broadcast, "read-only"),
        (squeezed, "name the axis"),
        (too_many, "3 indices"),
        (by_place, "applied to each element"),
    ],
)
def test_what_is_left_out_is_refused(function, message):
    with pytest.raises(rd.CompileError, match=f"(?s){message}"):
        attempt(function, numbers(2, 2), np.array([0]), device="interpret")


# More reductions and views


@rd.program
def statistics(x: Tensor[f32], ddof: int):
    spread = x.var(-1), x.std(0, ddof=ddof, keepdims=True)
    return *spread, x.argmax(-1), x.argmin(0, keepdims=True), x.argmax(), (x / 4).prod(0), rd.softmax(x)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_statistics_treat_ties_and_nans_as_numpy_does(device):
    special = numbers(4, 37)
    special[1, [20, 5]], special[2, 30], special[3, :9] = np.nan, np.inf, -np.inf
    for x in numbers(3, 301), special, numbers(1, 2), np.full((2, 19), -np.inf, np.float32):
        check(statistics, device, x, 1)
    with pytest.raises(rd.ArgumentError, match="argmax of 'x' needs an element"):
        statistics(numbers(2, 0), 0, device=device)


@rd.program
def of_any_type(x: Tensor):
    return x.var(), x.std((0, 1), keepdims=True), x.prod(1), x.argmin(None, keepdims=True), x.argmax(1), x @ x.T


@pytest.mark.parametrize(
    ("dtype", "wanted"), [("f2", "f2"), ("f8", "f8"), ("i1", "f4"), ("u4", "f8"), ("i8", "f8"), ("?", "f4")]
)
def test_statistics_of_each_type(dtype, wanted):
    x = (abs(numbers(3, 4)) // 3).astype(dtype)
    found, exact = of_any_type(x, device="interpret"), of_any_type.__wrapped__(x)
    assert [result.dtype for result in found] == [wanted, wanted, *(result.dtype for result in exact[2:])]
    for result, reference in zip(found, exact, strict=True):
        assert result.shape == reference.shape
        assert_allclose(result, reference, rtol=4 * np.finfo(wanted).eps)


@rd.program
def of_nothing(x: Tensor[f32]):
    return x.var(1), x.prod(1), x.sum(1), x.any(1), x.all(1), x.argmax(0), x.T @ x, x @ x.T


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_empty_axes():
    check(of_nothing, "interpret", numbers(3, 0))


@rd.program
def shares(x: Tensor):
    return rd.softmax(x, 0), rd.softmax(x, (0, 1))


@pytest.mark.parametrize(("dtype", "wanted"), [("f2", "f2"), ("f8", "f8"), ("u1", "f4")])
def test_softmax_does_not_overflow_or_round_early(dtype, wanted):
    x = (numbers(40, 3) / 4 + 200).astype(dtype)
    for result, axis in zip(shares(x, device="interpret"), (0, None), strict=True):
        assert result.dtype == wanted
        assert_allclose(result, softmax(x.astype(float), axis), rtol=4 * np.finfo(wanted).eps)


@rd.program
def views(x: Mut[Tensor[f32]], n: int):
    flat, copied, spaced = x.ravel(), x.flatten(), x[0, ::2].ravel()
    repeated, column = rd.broadcast_to(x[:1], (n, 2, x.shape[1])), x[:, :1].squeeze(-1)
    x.swapaxes(0, -1)[0] += 1
    made = rd.ones((n, 1)) + rd.ones_like(x[0], rd.i32), rd.broadcast_to(2, (n,))
    return flat, copied, spaced, repeated, column, *made


def test_views_follow_their_tensor_as_in_numpy():
    for x in numbers(3, 4), numbers(4, 3).T, numbers(1, 1), numbers(1, 2):
        check(views, "interpret", x, 3)
    with pytest.raises(rd.ArgumentError, match="must not be negative"):
        views(numbers(2, 2), -1, device="interpret")


@rd.launch
def on_tiles(x: Tensor[f32], out: Mut[Tensor[f32]]):
    tile = x.swapaxes(0, 1).load((0, 0), (4, 3)).swapaxes(0, 1)
    spread = rd.broadcast_to(tile.var(1, ddof=1, keepdims=True), (3, 4)) + tile[None].squeeze().std()
    out.store(0, (rd.softmax(tile) + spread * rd.ones_like(tile)).ravel() + rd.ones((12, 1)).squeeze(1).flatten())


def test_tiles_have_them_too():
    x, out = numbers(3, 4), np.zeros(12, np.float32)
    on_tiles(x, out, cubes=1, device="interpret")
    assert_allclose(out, (softmax(x) + x.var(1, ddof=1, keepdims=True) + x.std()).ravel() + 1, rtol=2e-6)


# What the lowering is given


def traced_ops(program, *ranks, **comptime):
    names = program.__wrapped__.__code__.co_varnames
    tensors = {name: Input(Parameter(name, F32, (None,) * rank)) for name, rank in zip(names, ranks, strict=False)}
    machine = rd.device("interpret").machine
    return list(trace(program._definition, tensors | comptime, machine).program.body.walk())


@rd.program
def repeats(x: Tensor[f32], gain: Tensor[f32], w: Tensor[f32], count: Comptime[int]):
    for _ in rd.unroll(count):
        x = rd.softmax(gain * (x - x.mean(-1, keepdims=True)) + x) + (x @ w).sum(0)
    return x


def test_repeated_operations_need_no_more_checks():
    few, many = (Counter(op.name for op in traced_ops(repeats, 2, 1, 2, count=count)) for count in (3, 30))
    assert many["tensor_map"] == 10 * few["tensor_map"]
    assert (many["require"], many["select"]) == (few["require"], few["select"])


@rd.program
def alike(x: Tensor[f32], y: Tensor[f32], z: Tensor[f32]):
    assert y.shape == z.shape and x.shape == z.shape
    return (y * 2 + z.var(0, keepdims=True)) * x


def test_sizes_that_are_required_to_be_equal_are_one_value():
    maps = [op for op in traced_ops(alike, 2, 2, 2) if op.name == "tensor_map"]
    assert len({size for op in maps for view in op.args for size in view_of(view).sizes if size.const != 1}) == 2


@rd.program
def checked_in_a_branch(x: Tensor[f32], y: Tensor[f32], strict: bool):
    if strict:
        assert x.shape == y.shape
        x = x + y
    return (x * y,)


def test_what_a_branch_checks_is_not_assumed_after_it():
    check(checked_in_a_branch, "interpret", numbers(1), numbers(3), False)
    with pytest.raises(rd.ArgumentError, match="do not broadcast"):
        checked_in_a_branch(numbers(2), numbers(3), False, device="interpret")
