"""The cases of the language: numbers, units working together, faults, tiles and programs."""

import math

import numpy as np
from numpy.typing import DTypeLike

import rudac as rd
from rudac.check import kernels
from rudac.check.comparison import Call, assert_close, epsilon, normal
from rudac.check.references import Array
from rudac.ir.dtypes import BF16

#: Every device has cubes of so many units, and they are whole planes.
_UNITS = 128


def _integers(dtype: type[np.int32] | type[np.int64]) -> tuple[Array, Array]:
    """Two arrays with numbers of every length and both signs. The second has no 0."""
    random, limits = np.random.default_rng(0), np.iinfo(dtype)
    numbers = random.integers(limits.min, limits.max, (2, 4000), dtype) >> random.integers(
        0, limits.bits, (2, 4000), dtype
    )
    numbers[:, :3] = [[limits.min, limits.max, limits.min], [-1, limits.min, limits.max]]
    return numbers[0], np.where(numbers[1] == 0, 1, numbers[1])


def integers(call: Call) -> None:
    x, y = _integers(np.int32)
    out = np.zeros((5, len(x)), np.int32)
    call(kernels.integers, x, y, out, elements=len(x))
    with np.errstate(over="ignore"):
        wanted = np.stack([x * y + x, x // y, x % y, x >> (y & 31), x.astype(np.int64) * y >> 32])
    assert_close("arithmetic on i32", out, wanted)


def as_words(*arrays: Array) -> Array:
    """Two rows for each, with the low words first."""
    return np.stack([half.astype(np.uint32) for array in arrays for half in (array, array >> 32)])


def indices(call: Call) -> None:
    x, y = _integers(np.int64)
    out, floats = np.zeros((18, len(x)), np.uint32), np.zeros(len(x), np.float32)
    call(kernels.indices, as_words(x, y), out, floats, elements=len(x))
    through_float = (x >> 1).astype(np.float32).astype(np.int64)
    with np.errstate(over="ignore"):
        wanted = x + y, x - y, x * y, x // y, x % y, x << (y & 63), x >> (y & 63), np.minimum(x, y), through_float
    assert_close("arithmetic on int", out, as_words(*wanted))
    assert_close("int as f32", floats, x.astype(np.float32))


def _maths(call: Call, dtype: DTypeLike) -> None:
    x = np.array([*np.linspace(-20, 20, 1000), 0, math.inf, -math.inf, math.nan], dtype)
    out, wide = np.zeros((7, len(x)), dtype), x.astype(np.float64)
    call(kernels.maths, x, out, elements=len(x))
    with np.errstate(all="ignore"):
        wanted = {
            "exp": np.exp(wide),
            "log": np.log(wide),
            "tanh": np.tanh(wide),
            "erf": np.vectorize(math.erf)(wide),
            "sqrt": np.sqrt(wide),
            "1 / x": 1 / wide,
            "floor": np.floor(wide),
        }
    for found, (name, values) in zip(out, wanted.items(), strict=True):
        assert_close(name, found, values, 8 * epsilon(dtype))


def f32_maths(call: Call) -> None:
    _maths(call, np.float32)


def f64_maths(call: Call) -> None:
    _maths(call, np.float64)
    x, out = np.geomspace(1e-3, 1e9, 1000), np.zeros(1000)
    call(kernels.angles, x, out, elements=len(x))
    assert_close("sin", out, np.sin(x), absolute=1e-6)


def narrow_floats(call: Call) -> None:
    """Every f16, and for each, the f32 at the tie above it and on both sides of that."""
    halves = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    finite = np.sort(halves[np.isfinite(halves)]).astype(np.float32)
    ties = np.append((finite[1:] + finite[:-1]) / 2, np.array([65520, 1e9, -1e-9], np.float32))
    ties = ties[ties != 0]
    singles = np.concatenate(
        [ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), np.array([math.inf, math.nan], np.float32)]
    )
    widened, as_f16, as_bf16 = call(kernels.conversions, halves, singles)
    with np.errstate(over="ignore", invalid="ignore"):
        assert_close("f16 as f32", widened, halves.astype(np.float32))
        assert_close("f32 as f16", as_f16, singles.astype(np.float16))
        assert_close("f32 as bf16", as_bf16, singles.astype(BF16.numpy))


def planes_and_atomics(call: Call) -> None:
    x = np.random.default_rng(0).integers(0, 10, (30, _UNITS), np.int32)
    sums, histogram = np.zeros(x.size, np.int32), np.zeros(10, np.float32)
    call(kernels.running_sums, x.ravel(), sums, histogram, cubes=len(x), units=_UNITS)
    assert_close("the running sum", sums, x.cumsum(axis=1).ravel())
    assert_close("the histogram", histogram, np.bincount(x.ravel()) / 2)


def long_loops(call: Call) -> None:
    """Some drivers cut a loop short after 65,535 trips."""
    trips, states = 70_000, np.ones(4, np.uint32)
    call(kernels.long_loop, states, trips, cubes=1, units=len(states))
    sequence = [1]
    for _ in range(trips + len(states) - 1):
        sequence.append((sequence[-1] * 1664525 + 1013904223) % 2**32)
    assert_close("the state", states, np.array(sequence[trips:]))


def faults(call: Call) -> None:
    try:
        call(kernels.look_up, np.zeros(3, np.int32), np.array([0, 1, 3, 2], np.int32), cubes=1, units=4)
    except rd.KernelFault:
        return
    raise AssertionError("an index that is out of range raised no KernelFault")


def tile_products(call: Call) -> None:
    """The numbers are small integers, so that sums in any order are exact."""
    a, b = (np.random.default_rng(0).integers(-100, 100, shape) for shape in ((70, 100), (100, 50)))
    for operand, result in (np.float32, np.float32), (BF16.numpy, np.float32), (np.int8, np.int32):
        out = np.zeros((70, 50), result)
        call(kernels.product, a.astype(operand), b.astype(operand), out, cubes=(3, 2))
        assert_close(f"the product of {np.dtype(operand)}", out, a @ b)


def programs(call: Call) -> None:
    x, w = normal((100, 40), (40, 300))
    weights, running = call(kernels.layer, x, w)
    powers = np.exp(x.astype(np.float64) @ w)
    wanted = powers / powers.sum(axis=1, keepdims=True)
    assert_close("the softmax", weights, wanted, 1e-4)
    assert_close("the running sum", running, wanted.cumsum(axis=1), 1e-4)


CASES = (
    integers,
    indices,
    f32_maths,
    f64_maths,
    narrow_floats,
    planes_and_atomics,
    long_loops,
    faults,
    tile_products,
    programs,
)
