"""Running a function of tiles on a device, and comparing its results with NumPy's."""

import numpy as np
import pytest

import rudac as rd
from rudac import Array, Comptime, Mut, Tensor
from tests.support.devices import GPUS

#: For `parametrize`: the interpreter, on a tile kernel and on its code for a GPU, and the CPU. Then what only CI runs.
PLACES = ["interpret", "cuda:sm_80", "cpu", pytest.param("vulkan", marks=pytest.mark.long), *GPUS]
_LATER = pytest.param("cpu", marks=pytest.mark.long), pytest.param("vulkan", marks=pytest.mark.slow)
#: The same, with less that is compiled for every change.
QUICK_PLACES = ["interpret", "cuda:sm_80", *_LATER, *GPUS]


@rd.launch
def _apply(function: Comptime[object], inputs: tuple[Tensor, ...], outs: tuple[Mut[Array], ...], kinds: Comptime):
    results = function(*[x.load((0,) * x.ndim, rd.static(x.shape)) for x in inputs])
    for result, out, shape in zip(results, outs, kinds, strict=True):
        rd.static_assert(result.shape == shape, f"the shape is {result.shape}, and not {shape}")
        rd.static_assert(result.dtype == out.dtype, f"the type is {result.dtype}, and not {out.dtype}")
        out.store(0, rd.full(shape or 1, result).reshape(-1))


def assert_gives(function, inputs, expected, device, units=None):
    """The results must have the shapes, the types and the values of the expected ones. Zeros must have their signs."""
    expected = [np.asarray(array) for array in expected]
    outs = tuple(np.zeros_like(array, order="C") for array in expected)
    _apply(function, tuple(inputs), outs, tuple(out.shape for out in outs), cubes=1, units=units, device=device)
    for number, (found, wanted) in enumerate(zip(outs, expected, strict=True)):
        np.testing.assert_array_equal(found, wanted, err_msg=f"result {number}")
        assert (np.signbit(found) == np.signbit(wanted))[wanted == 0].all()
