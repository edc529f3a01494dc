"""torch's CUDA tensors as arguments. While a bundle is built, CPU tensors compile the same kernels."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rudac as rd
from rudac import Array, Mut, Tensor
from tests.support.devices import present

torch = pytest.importorskip("torch")
ON = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=["cuda"])
def device(request):
    return present(request.param)


@rd.program
def affine(x: Tensor, y: Tensor):
    return x * 2 + y


@rd.launch
def bump(x: Mut[Array]):
    if rd.ABSOLUTE_POS < len(x):
        x[rd.ABSOLUTE_POS] += 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_views_go_in_and_torch_comes_out(device, dtype):
    x = torch.arange(120, device=ON).to(dtype).reshape(10, 12)
    for view in x, x[1:, 3:], x.T, x[:, ::5], x[:0]:
        out = affine(view, view, device=device)
        assert out.device == x.device and torch.equal(out, view * 2 + view)


def test_a_mut_view_changes_in_place(device):
    x = torch.zeros(6, 8, device=ON)
    for view in x[1], x[:, 3], x[2:4, 5:]:
        bump(view, elements=view.numel(), device=device)
    assert (x.sum(), x[1, 3], x[3, 7], x[0, 0]) == (20, 2, 1, 0)


def test_kinds_of_array_mix(device):
    x = torch.ones(4, 3, device=ON)
    for other in np.ones((4, 3), np.float32), rd.to_device(x, device), x.cpu():
        assert affine(x, other, device=device).sum() == 36
    assert affine(np.ones((4, 3), np.float32), x, device=device).sum() == 36


def test_another_thread_can_launch(device):
    x = torch.ones(4, 3, device=ON)
    with ThreadPoolExecutor(2) as pool:
        assert [out.sum() for out in pool.map(lambda y: affine(x, y, device=device), [x, x.cpu()] * 4)] == [36] * 8


def test_an_artifact_takes_a_transposed_tensor(device, tmp_path):
    spec = rd.Spec(("m", "n"), rd.f32)
    rd.compile(affine, spec, spec, target="cuda").save(tmp_path / "affine.vmfb")
    x = torch.arange(12.0, device=ON).reshape(3, 4).T
    assert torch.equal(rd.load(tmp_path / "affine.vmfb")(x, x), 3 * x)


def test_the_tensor_chooses_the_device_and_waits_for_its_stream(device):
    affine(x := torch.ones(4096, 4096, device=ON)[: 4096 if ON == "cuda" else 2], x, device=device)
    with pytest.raises(rd.ArgumentError, match="overlaps"):
        copy(x.ravel()[:3], x.ravel()[2:5], elements=3, device=device)
    if ON != "cuda":
        pytest.skip("torch has no CUDA")
    with torch.cuda.stream(torch.cuda.Stream()):
        slow = x @ x @ x
        assert (affine(slow, x) == 2 * 4096**2).all()


@rd.launch
def copy(x: Array, out: Mut[Array]):
    out[rd.ABSOLUTE_POS] = x[rd.ABSOLUTE_POS]
