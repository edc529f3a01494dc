"""torch's CUDA tensors as arguments. While a bundle is built, CPU tensors compile the same kernels."""

import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import rudac as rd
from rudac import Array, Mut
from tests.runtime.cuda.kernels import affine, bump, look_up, twice_bumped
from tools.cuda_stand_in import control

torch = pytest.importorskip("torch")
from rudac.torch import ops as torch_ops  # noqa: E402
from tools.cuda_stand_in import torch_cuda  # noqa: E402

HAS_CUDA = control.is_active() or torch.cuda.is_available()


@pytest.fixture(autouse=True)
def cuda_tensors():
    tensors_stay = mock.patch.object(torch.Tensor, "cuda", torch.Tensor.cuda if HAS_CUDA else torch.Tensor.clone)
    with torch_cuda.installed() if control.is_active() else tensors_stay:
        yield


def needs_streams():
    if not HAS_CUDA:
        pytest.skip("torch has no CUDA")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_views_go_in_and_torch_comes_out(device, dtype):
    x = torch.arange(120).to(dtype).reshape(10, 12).cuda()
    for view in x, x[1:, 3:], x.T, x[:, ::5], x[:0]:
        out = affine(view, view, device=device)
        assert out.is_cuda == HAS_CUDA and torch.equal(out, view * 2 + view)


def test_a_mut_view_changes_in_place(device):
    x = torch.zeros(6, 8).cuda()
    for view in x[1], x[:, 3], x[2:4, 5:]:
        bump(view, elements=view.numel(), device=device)
    assert (x.sum(), x[1, 3], x[3, 7], x[0, 0]) == (20, 2, 1, 0)


def test_kinds_of_array_mix(device):
    x = torch.ones(4, 3).cuda()
    for other in np.ones((4, 3), np.float32), rd.to_device(x, device), x.cpu():
        assert affine(x, other, device=device).sum() == 36
    assert affine(np.ones((4, 3), np.float32), x, device=device).sum() == 36


def test_another_thread_can_launch(device):
    x = torch.ones(4, 3).cuda()
    with ThreadPoolExecutor(2) as pool:
        assert [out.sum() for out in pool.map(lambda y: affine(x, y, device=device), [x, x.cpu()] * 4)] == [36] * 8


def test_an_artifact_takes_a_transposed_tensor(device, tmp_path):
    spec = rd.Spec(("m", "n"), rd.f32)
    rd.compile(affine, spec, spec, target="cuda").save(tmp_path / "affine.vmfb")
    x = torch.arange(12.0).cuda().reshape(3, 4).T
    assert torch.equal(rd.load(tmp_path / "affine.vmfb")(x, x), 3 * x)


@rd.launch
def copy(x: Array, out: Mut[Array]):
    out[rd.ABSOLUTE_POS] = x[rd.ABSOLUTE_POS]


def test_overlapping_tensors_are_refused(device):
    x = torch.ones(8).cuda()
    with pytest.raises(rd.ArgumentError, match="overlaps"):
        copy(x[:3], x[2:5], elements=3, device=device)


def test_a_launch_follows_the_current_stream(stand_in):
    x, ones = torch.zeros(4, 3).cuda(), torch.ones(4, 3).cuda()
    affine(x, x)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        control.call("cuMemcpyAsync", x.data_ptr(), ones.data_ptr(), 48, stream.cuda_stream)
        out = affine(x, x)
    # Waiting for the default stream has run neither the copy nor the launch.
    assert x.sum() == 0 and out.sum() != 36
    stream.synchronize()
    assert out.sum() == 36


def test_device_arrays_are_ordered_with_torchs_stream(device):
    x, ours = torch.ones(4, 3).cuda(), rd.to_device(np.zeros((4, 3), np.float32), device)
    for _ in range(2):
        bump(ours, elements=12)
        bump(x, elements=12, device=device)
        on_torchs_stream, on_ours = affine(x, ours), affine(ours, x)
        # Neither of these may overtake the launch on the other stream.
        bump(ours, elements=12)
        bump(x, elements=12, device=device)
    assert (on_torchs_stream == 2 * 4 + 3).all() and (on_ours.numpy() == 2 * 3 + 4).all()


def attention_tensors():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(1, 40, 2, 32, generator=generator).bfloat16() for _ in range(4)]


def plain_attention(q, k, v):
    heads_first = [x.double().transpose(1, 2) for x in (q, k, v)]
    return torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)


def test_warm_attention_makes_no_allocation_and_no_wait(stand_in):
    *tensors, grad = attention_tensors()
    q, k, v = (x.cuda().requires_grad_() for x in tensors)
    grad_on_card = grad.cuda()

    def both_passes():
        out = torch_ops.attention(q, k, v, causal=True)
        return out.detach(), *torch.autograd.grad(out, (q, k, v), grad_on_card)

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        both_passes()
        gc.collect()
        with control.log() as calls:
            found = both_passes()
    launches = [call for call in calls if call.startswith("cuLaunchKernel")]
    assert len(launches) >= 3 and not any(" stream=0" in call for call in calls)
    assert [call for call in calls if call.startswith((*control.ALLOCATIONS, *control.WAITS, "cuModule"))] == []

    stream.synchronize()
    exact = [x.double().requires_grad_() for x in tensors]
    out = plain_attention(*exact)
    for ours, wanted in zip(found, [out, *torch.autograd.grad(out, exact, grad.double())], strict=True):
        assert ours.is_cuda
        torch.testing.assert_close(ours.cpu().double(), wanted, atol=0.04, rtol=0.02)


def test_a_graph_replays_on_new_values(device):
    q, k, v, new_q = attention_tensors()
    there, x = [tensor.cuda() for tensor in (q, k, v)], torch.zeros(5).cuda()

    def step():
        return torch_ops.attention(*there, causal=True), twice_bumped(x, device=device)

    step()
    needs_streams()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, bumped = step()
    for queries, value in (q, 1), (new_q, 2):
        there[0].copy_(queries)
        x.fill_(value)
        graph.replay()
        # An eager call in between must not share the graph's temporaries.
        twice_bumped(x + 7)
        torch.testing.assert_close(out.cpu().double(), plain_attention(queries, k, v), atol=0.02, rtol=0.02)
        assert bumped.cpu().tolist() == [2 * (value + 2)] * 5


def test_a_replay_reports_its_fault(device):
    x, where = torch.arange(4.0).cuda(), torch.zeros(1, dtype=torch.int32).cuda()
    look_up(x, where, device=device)
    needs_streams()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = look_up(x, where, device=device)
    for index in 9, 11:
        where.fill_(index)
        graph.replay()
        with pytest.raises(rd.KernelFault, match=f"index {index} is out"):
            rd.synchronize()
    where.fill_(2)
    graph.replay()
    rd.synchronize()
    assert out.cpu().tolist() == [2]


def test_what_cannot_be_captured_is_refused_and_spoils_nothing(stand_in):
    x, on_host = torch.ones(4, 3).cuda(), np.ones((4, 3), np.float32)
    ours, dropped = rd.to_device(on_host, stand_in), rd.to_device(on_host, stand_in)
    q, seed = torch.ones(1, 2, 1, 4).cuda(), torch.tensor(1).cuda()
    assert torch.Tag.cudagraph_unsafe in torch.ops.rudac._packed_labels.default.tags
    for other in x, on_host, ours:
        affine(x, other)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        with pytest.raises(rd.DeviceError, match=r"cannot be captured.*on the host"):
            affine(x, on_host)
        with pytest.raises(rd.DeviceError, match=r"cannot be captured.*several streams"):
            affine(x, ours)
        with pytest.raises(rd.DeviceError, match=r"cannot be captured.*profiled"), rd.profile():
            affine(x, x)
        with pytest.raises(rd.DeviceError, match="make the same call once before"):
            rd.program(affine.__wrapped__)(x, x)
        with pytest.raises(rd.DeviceError, match=r"dropout.*cannot be captured"):
            torch.ops.rudac.attention(q, q, q, dropout=0.5, seed=seed)
        del dropped
        gc.collect()
        out = affine(x, x)
    graph.replay()
    assert out.sum() == 36
