"""Python's `math` functions on run-time scalars. Python itself is the reference."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rudac as rd
from rudac import Mut, Tensor, f32, f64


@rd.func
def fill(out, n, x):
    smooth = math.sqrt(n), math.log(n), math.log(n, 3), math.exp(x), math.pow(n, x), math.tanh(x), math.fabs(x)
    whole = math.floor(x), math.ceil(x), math.trunc(x), math.floor(n / 3), math.ceil(math.log2(n)), math.floor(n)
    flags = math.isnan(x), math.isinf(x / 0.0 if n == 8 else x), math.isfinite(n)
    for at, value in enumerate((*smooth, *(number % 5 for number in whole), *flags)):
        out[at] = value


@rd.launch
def in_a_kernel(out: Mut[Tensor[f64]]):
    fill(out, int(out[0]), out[1])


@rd.program
def in_a_program(out: Mut[Tensor[f64]], n: int, x: f64):
    fill(out, n, x)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("device", ["interpret", "cpu"])
def test_they_give_what_python_gives(device):
    for n, x in (8, -2.5), (1000, 0.75), (2**29, 3.0), (2**29 + 1, -1.0):
        wanted, from_kernel, from_program = np.zeros((3, 16))
        fill.__wrapped__(wanted, n, np.float64(x))
        from_kernel[:2] = n, x
        in_a_kernel(from_kernel, cubes=1, device=device)
        assert_allclose(from_kernel, wanted, rtol=1e-14)
        if device == "interpret":
            in_a_program(from_program, n, x, device=device)
            assert_allclose(from_program, wanted, rtol=1e-14)


@rd.program
def scaled(x: Tensor):
    return x[: math.ceil(math.log2(len(x)))] / math.sqrt(x.shape[-1])


def test_a_function_of_a_size_takes_the_type_that_it_meets(device):
    for rows in (8, 9):
        found = scaled(np.ones((rows, 7), np.float16), device=device)
        assert found.dtype == np.float16
        assert_allclose(found, np.full((rows - 5, 7), 7**-0.5), rtol=1e-3)


def test_they_refuse_what_python_refuses():
    @rd.program
    def of_a_tensor(x: Tensor[f32]):
        return math.sqrt(x)

    @rd.program
    def of_a_constant(x: Tensor[f32]):
        return x * math.sqrt(-1)

    @rd.program
    def of_two(x: Tensor[f32]):
        return x * math.sqrt(len(x), 2)

    for program, message in (of_a_tensor, "takes scalars"), (of_a_constant, "ValueError"), (of_two, "too many"):
        with pytest.raises(rd.CompileError, match=message):
            program(np.ones(2, np.float32), device="interpret")
