"""`rd.scan` and `rd.reduce` against Python's own folds, and the other ways to combine a tile's elements."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest

import rudac as rd
from rudac import Mut, Tensor, f32, i32
from tests.support.devices import present
from tests.support.tiles import PLACES, QUICK_PLACES, assert_gives

RANDOM = np.random.default_rng(0)


@rd.func
def compose(earlier, later):
    """Of maps h -> a * h + b. Their order matters."""
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


class Best(NamedTuple):
    value: int
    position: int


@rd.func
def better(earlier, later):
    if later.value > earlier.value:
        return later
    return earlier


def folded(combine, arrays, axis):
    lines = zip(*(np.moveaxis(array, axis, 0) for array in arrays), strict=True)
    with np.errstate(over="ignore"):
        return [np.stack(parts, axis) for parts in zip(*itertools.accumulate(lines, combine), strict=True)]


@rd.func
def recurrences(a, b):
    scans = rd.scan(compose, (a, b))[1], *rd.scan(compose, (a[:, :1], b), 0), rd.scan(compose, (a[0], b[0]))[1]
    return *scans, rd.reduce(compose, (a, b))[1], rd.reduce(compose, (a, b), 0, keepdims=True)[1]


def expected_recurrences(a, b):
    along, down = folded(compose, [a, b], 1)[1], folded(compose, np.broadcast_arrays(a[:, :1], b), 0)
    return along, *down, along[0], along[:, -1], folded(compose, [a, b], 0)[1][-1:]


@pytest.mark.parametrize("place", PLACES)
def test_operands_keep_their_order(place):
    a, b = RANDOM.integers(-99, 99, (2, 7, 21), np.int32) | 1
    assert_gives(recurrences, [a, b], expected_recurrences(a, b), present(place))


@pytest.mark.parametrize("shape", [(1, 1), (2, 1), (1, 2), (3, 64), (1, 300)])
@pytest.mark.parametrize("place", ["interpret", pytest.param("cuda:sm_80", marks=pytest.mark.long)])
def test_every_length(shape, place):
    a, b = RANDOM.integers(-99, 99, (2, *shape), np.int32) | 1
    assert_gives(recurrences, [a, b], expected_recurrences(a, b), present(place))


@pytest.mark.parametrize("place", QUICK_PLACES)
def test_the_function_may_branch_and_be_a_builtin(place):
    @rd.func
    def extremes(x):
        best = rd.reduce(better, Best(x, rd.arange(x.shape[1])), axis=1)
        return (
            best.value,
            best.position,
            rd.scan(rd.maximum, x),
            rd.reduce(min, x[0]),
            x[:, :9].prod(1),
            x[0, :4].prod(),
        )

    x = RANDOM.integers(-5, 6, (3, 37)).astype(np.float32) + 0.5
    x[:, 4:9] = np.sign(x[:, 4:9])
    expected = x.max(1), x.argmax(1), np.maximum.accumulate(x, 1), x[0].min(), x[:, :9].prod(1), x[0, :4].prod()
    assert_gives(extremes, [x], expected, present(place))


@pytest.mark.parametrize("place", QUICK_PLACES)
def test_batched_products(place):
    @rd.func
    def products(a, b):
        return a @ b, a @ b[0], a[0, 0] @ b, a[0, 0, 0] @ b, a @ b[0, :, 0], a[:, :1] @ b

    a, b = RANDOM.integers(1, 9, (2, 3, 5, 4)).astype(np.float32), RANDOM.integers(1, 9, (3, 4, 9)).astype(np.float32)
    assert_gives(products, [a, b], products(a, b), present(place))


@rd.func
def widening(earlier, later):
    return earlier + f32(later)


@rd.func
def only_one(earlier, later):
    return earlier[0]


@pytest.mark.parametrize(
    ("combine", "message"), [(widening, "takes i32, and must give that"), (only_one, "must return 2 scalar")]
)
def test_a_function_that_does_not_give_what_it_takes_is_refused(combine, message):
    @rd.launch
    def kernel(x: Mut[Tensor[i32]]):
        tile = x.load(0, 4)
        rd.scan(combine, tile if combine is widening else (tile, tile))

    with pytest.raises(rd.CompileError, match=message):
        kernel(np.ones(4, np.int32), cubes=1, device="interpret")
