"""CuPy's and JAX's arrays on a card, as two small libraries that behave like them play them."""

import sys

import numpy as np
import pytest

import rudac as rd
from tests.runtime.cuda.kernels import affine, bump, mark, twice_bumped
from tools.cuda_stand_in import control, foreign_arrays
from tools.cuda_stand_in.foreign_arrays import CuPyArray, JaxArray


@pytest.fixture(autouse=True)
def libraries(stand_in, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", foreign_arrays.cupy)
    for kind in CuPyArray, JaxArray:
        monkeypatch.setattr(kind, "stream", control.new_stream())


@pytest.mark.parametrize("dtype", [rd.f32, rd.bf16])
@pytest.mark.parametrize(("first", "second"), [(CuPyArray, JaxArray), (JaxArray, CuPyArray)])
def test_results_are_of_the_first_arguments_kind(first, second, dtype):
    x = np.arange(12).reshape(4, 3).astype(dtype.numpy)
    for kind in first, second:
        out = affine(first.asarray(x), kind.asarray(x))
        assert type(out) is first and out.dtype == x.dtype and (out.get() == 3 * x).all()
    assert affine(first.asarray(x[:0]), first.asarray(x[:0])).shape == (0, 3)


def test_views_are_written_in_place_and_copied_to_a_device(stand_in):
    x, wanted = CuPyArray.asarray(np.zeros((6, 8), np.float32)), np.zeros((6, 8))
    for index in np.s_[1:2], np.s_[::-1, 3:4], np.s_[2:4, 5:]:
        bump(x[index], elements=48)
        wanted[index] += 1
    assert (x.get() == wanted).all()
    for device in stand_in, "cpu":
        assert (rd.to_device(x[::-2, 1:], device).numpy() == wanted[::-2, 1:]).all()


def test_cupy_never_waits_and_can_capture():
    x = CuPyArray.asarray(np.zeros(5, np.float32))

    @rd.program
    def step(x: rd.Mut[rd.Tensor[rd.f32]]):
        x[:] = twice_bumped(x)

    bound = step.bind(x)
    bound()
    with control.log() as calls:
        bound()
    assert [call for call in calls if call.startswith(control.WAITS)] == []
    with control.Graph(CuPyArray.stream) as graph:
        bound()
    assert x.get().tolist() == [12] * 5
    graph.replay()
    graph.replay()
    assert x.get().tolist() == [60] * 5


def test_an_immutable_array_is_not_written():
    with pytest.raises(rd.ArgumentError, match="read-only"):
        bump(JaxArray.asarray(np.zeros(4, np.float32)), elements=4)


def test_a_call_on_an_unknown_stream_raises_its_own_fault():
    with pytest.raises(rd.KernelFault):
        mark(CuPyArray.asarray(np.zeros(4, np.float32)), JaxArray.asarray(np.int32([7])), elements=1)


def test_an_array_on_the_card_is_not_read_by_the_cpu():
    x = JaxArray.asarray(np.zeros((4, 3), np.float32))
    with pytest.raises(rd.ArgumentError, match="is on cuda, but the launch is on interpret"):
        affine(x, x, device="interpret")
