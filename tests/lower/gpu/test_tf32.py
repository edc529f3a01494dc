"""`precision="tf32"`, on the tensor cores that have it and on the devices that do not."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rudac as rd
from rudac import Comptime, Mut, Tensor
from tests.support.devices import present

ROUNDING = ["cuda:sm_80", "cuda"]


def device_with_tf32(name):
    device = present(name)
    if device.machine.architecture in ("sm_70", "sm_75"):
        pytest.skip("the card has no tf32")
    return device


def to_tf32(x):
    """Eleven significant bits, with ties away from zero."""
    fraction, exponent = np.frexp(x.astype(float))
    return np.ldexp(np.copysign(np.floor(abs(fraction) * 2048 + 0.5), fraction) / 2048, exponent)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@rd.launch
def products(a: Tensor, b: Tensor, out: Mut[Tensor], tile: Comptime):
    """A sum of products, and then one whose left operand is in registers."""
    rows, depth, columns = tile
    total = rd.zeros((rows, columns), out.dtype)
    for start in range(0, a.shape[1], depth):
        total += rd.dot(a.load((0, start), (rows, depth)), b.load((start, 0), (depth, columns)), precision="tf32")
    out[0].store((0, 0), total)
    out[1].store((0, 0), rd.dot(total, b.load((0, 0), (columns, columns)), precision="tf32"))


@pytest.mark.parametrize("name", ROUNDING)
@pytest.mark.parametrize(("tile", "order"), [((64, 16, 16), "C"), ((16, 16, 16), "F"), ((19, 11, 13), "C")])
def test_operands_are_rounded_to_the_nearest_and_sums_are_f32(tile, order, name):
    rows, _, columns = tile
    a, b = normal(rows, 40), np.asarray(normal(40, columns), order=order)
    products(a, b, out := np.zeros((2, rows, columns), np.float32), tile, cubes=1, device=device_with_tf32(name))
    assert_allclose(out[0], to_tf32(a) @ to_tf32(b), atol=2e-5)
    assert_allclose(out[1], to_tf32(out[0]) @ to_tf32(b[:columns]), atol=1e-4)
    assert abs(out[0] - a.astype(float) @ b).max() > 5e-4


@pytest.mark.parametrize("name", ROUNDING)
def test_ties_infinities_and_nans(name):
    a = np.zeros((16, 16), np.float32)
    a[:4, 0] = 1 + 2.0**-11, -1 - 2.0**-11, np.inf, np.nan
    out = np.zeros((2, 16, 16), np.float32)
    products(a, np.ones_like(a), out, (16, 16, 16), cubes=1, device=device_with_tf32(name))
    assert_array_equal(out[0, :4, 0], [1 + 2.0**-10, -1 - 2.0**-10, np.inf, np.nan])


@pytest.mark.parametrize(("name", "dtype"), [("cpu", np.float32), ("cuda:sm_75", np.float32), ("cuda:sm_80", float)])
def test_other_devices_and_types_keep_their_precision(name, dtype):
    a, b = normal(16, 24).astype(dtype), normal(24, 16).astype(dtype)
    products(a, b, out := np.zeros((2, 16, 16), dtype), (16, 8, 16), cubes=1, device=present(name))
    assert_allclose(out[0], a.astype(float) @ b, atol=1e-5)


@rd.program
def both_precisions(a: Tensor, b: Tensor):
    return rd.dot(a, b, precision="tf32"), a @ b


@pytest.mark.parametrize("name", [pytest.param("cuda:sm_80", marks=pytest.mark.long), "cuda"])
def test_in_a_program(name):
    a, b = normal(70, 40), normal(40, 72)
    rounded, exact = both_precisions(a, b, device=device_with_tf32(name))
    assert_allclose(rounded, to_tf32(a) @ to_tf32(b), atol=2e-5)
    assert_allclose(exact, a.astype(float) @ b, atol=2e-5)
