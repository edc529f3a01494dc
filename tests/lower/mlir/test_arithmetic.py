"""Each element-wise op on each type in vector code, against the interpreter."""

import numpy as np
import pytest

import rudac as rd
from rudac import Array, Mut
from rudac.ir.ops import CASTS, DERIVED, ELEMENTWISE
from rudac.lower.derived_maths.expansion import FORMULAS
from rudac.lower.mlir.arithmetic import RULES
from tests.support.arithmetic import FLOATS, INTEGERS, awkward, denormals, may_flush, of_flags, pairs, run


def test_every_element_wise_op_has_a_rule():
    assert set(RULES) | set(CASTS) == set(ELEMENTWISE) - DERIVED and set(FORMULAS) == DERIVED


def assert_same_as_interpreter(function, count, x, y, device, dtype=None):
    found, wanted = (run(function, count, x, y, on, dtype) for on in (device, rd.device("interpret", strict=False)))
    if found.dtype.kind not in "iu":
        tiny = np.finfo(np.float64 if x.itemsize == 8 else np.float32).tiny if may_flush(device) else 0
        found, wanted = (np.where(abs(wide) < tiny, 0, wide) for wide in (found.astype(float), wanted.astype(float)))
    np.testing.assert_array_equal(found, wanted)


@rd.func
def common(x, y):
    comparisons = x < y, x <= y, x == y, x != y, rd.minimum(x, y), rd.maximum(x, y)
    divisor = y if y.dtype.is_float else rd.where(y == 0, 1, y)
    return x + y, x - y, x * y, x // divisor, x % divisor, -x, abs(x), *comparisons


@rd.func
def of_integers(x, y):
    counts = rd.count_ones(x), rd.leading_zeros(x), rd.trailing_zeros(x)
    return *common(x, y), x & y, x | y, x ^ y, ~x, x << y, x >> y, rd.mul_hi(x, y), rd.where(x > y, x, 5), *counts


@rd.func
def of_floats(x, y):
    return *common(x, y), x / y, rd.sqrt(x), rd.floor(x), rd.ceil(x), rd.fma(x, y, x), rd.where(x > y, x, 5)


@pytest.mark.parametrize("dtype", [np.bool_, *INTEGERS, *FLOATS])
def test_ops_agree_with_the_interpreter(dtype, compiled):
    if dtype in FLOATS:
        function, count = of_floats, 19
    elif dtype in INTEGERS:
        function, count = of_integers, 24
    else:
        function, count = of_flags, 9
    assert_same_as_interpreter(function, count, *pairs(dtype), compiled)


@rd.func
def casts(x, y):
    narrow = x.astype(bool), x.astype(rd.i8), x.astype(rd.u8), x.astype(rd.i16), x.astype(rd.u16), x.astype(rd.i32)
    wide = x.astype(rd.u32), x.astype(rd.i64) >> 32, x.astype(rd.u64) >> 32, x.astype(rd.i64) & 0xFFFFFFFF
    return *narrow, *wide, x.astype(rd.f16), x.astype(rd.bf16), x.astype(rd.f32), x.astype(rd.f64)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint16, np.int32, np.uint32, np.int64, np.uint64, *FLOATS])
def test_casts_agree_with_the_interpreter(dtype, compiled):
    assert_same_as_interpreter(casts, 14, awkward(dtype), awkward(dtype), compiled, np.float64)


@rd.func
def through_halves(x, y):
    return rd.bitcast(rd.bitcast(x, rd.f16), rd.u16), rd.bitcast(rd.bitcast(x, rd.bf16), rd.u16)


def test_bitcasts_keep_every_half_that_is_not_a_signalling_nan(compiled):
    bits = np.arange(1 << 16, dtype=np.uint16)
    bits = bits[(bits & 0x7E00 != 0x7C00) | (bits & 0x3FF == 0)]
    np.testing.assert_array_equal(run(through_halves, 2, bits, bits, compiled), [bits, bits])


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_cpu_keeps_denormals(dtype):
    assert_same_as_interpreter(of_floats, 19, *denormals(dtype), rd.device("cpu"))


@pytest.mark.parametrize("count", [1, 1 << 20], ids=["on_the_caller", "on_workers"])
def test_a_kernel_flushes_denormals_only_if_it_asks_to(count):
    def halve(x: Mut[Array]):
        x.store(rd.CUBE_POS * 64, x.load(rd.CUBE_POS * 64, 64) / 2)

    tiny = np.finfo(np.float32).tiny
    for flush, wanted in (False, tiny / 2), (True, 0), (False, tiny / 2):
        rd.launch(flush_denormals=flush)(halve)(x := np.full(count, tiny), cubes=rd.cdiv(count, 64))
        assert (x == wanted).all() and tiny / 2 > 0
