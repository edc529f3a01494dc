"""Arrays on the host that come through DLPack."""

from types import SimpleNamespace

import numpy as np
import pytest

import rudac as rd
from rudac.runtime import dlpack
from tests.runtime.cuda.kernels import affine, bump


class Foreign:
    """An array of a library that has a namespace, and bf16."""

    device = "host"

    def __init__(self, values, **changes):
        self.values = values
        self._changes = changes

    def __dlpack__(self, **options):
        is_bf16 = self.values.dtype == rd.bf16.numpy
        capsule = (self.values.view(np.uint16) if is_bf16 else self.values).__dlpack__(**options)
        for field, value in ({"type_code": dlpack.TypeCode.BFLOAT} if is_bf16 else self._changes).items():
            setattr(dlpack.contents(capsule).tensor, field, value)
        return capsule

    def __array_namespace__(self):
        def asarray(values, device):
            """As JAX does by default, it has no f64."""
            return Foreign(values.astype(np.float32) if values.dtype == np.float64 else values)

        return SimpleNamespace(__name__="foreign", asarray=asarray)


class Unversioned(Foreign):
    def __dlpack__(self):
        return super().__dlpack__()


@pytest.mark.parametrize("kind", [Foreign, Unversioned])
@pytest.mark.parametrize("dtype", [rd.f32, rd.bf16])
def test_results_are_of_the_first_arguments_kind(kind, dtype):
    x = np.arange(24).astype(dtype.numpy).reshape(4, 6)
    for view in x, x.T, x[::-1, 1::2], x[:0], x[1, 2, ...]:
        out = affine(kind(view), view, device="interpret")
        assert type(out) is Foreign and out.values.dtype == x.dtype and (out.values == 3 * view).all()
    assert type(affine(x, kind(x), device="interpret")) is np.ndarray


def test_a_bound_call_on_the_cpu_writes_in_place():
    x = np.zeros(6, np.float32)
    bump.bind(Foreign(x[::2]))(elements=3)
    assert x.tolist() == [1, 0] * 3
    assert affine(Foreign(x), x).values.tolist() == [3, 0] * 3


def test_only_an_array_that_says_so_is_written():
    x = np.zeros(3, np.float32)
    for array in Unversioned(x), Foreign(np.broadcast_to(x, 3)):
        with pytest.raises(rd.ArgumentError, match="read-only"):
            bump(array, elements=3, device="interpret")


def test_a_result_is_never_narrowed():
    with pytest.raises(rd.DeviceError, match="holds f64, which foreign turns into f32"):
        affine(Foreign(np.ones(3)), np.ones(3), device="interpret")


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (Foreign(np.ones(3, np.complex64)), "not supported"),
        (Foreign(np.ones(3), lanes=2), "not supported"),
        (Foreign(np.ones(3), device_type=8), "only the host and CUDA"),
        (Foreign(np.ones(3), data=0), "no memory"),
        (Foreign(np.ones(3, ">f4")), "cannot be read through DLPack"),
        (SimpleNamespace(__dlpack__=lambda **_: "no capsule"), "cannot be read through DLPack"),
    ],
)
def test_refusals(array, message):
    with pytest.raises(rd.ArgumentError, match=message):
        affine(array, np.ones(3), device="interpret")
