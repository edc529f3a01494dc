"""torch's tensors as the arguments and results of kernels."""

import io
import warnings

import numpy as np
import pytest

import rudac as rd
from rudac import Array, Mut, Tensor, f32

torch = pytest.importorskip("torch")


@rd.program
def scaled(x: Tensor, factor: f32):
    return (x * factor).astype(x.dtype)


@rd.launch
def fill(out: Mut[Array], value: f32):
    out[0] = value


def shrunk(view, size):
    view.untyped_storage().resize_(size)
    return view


def fake():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(3, 4)


UNREADABLE = {
    "freed": lambda: shrunk(torch.ones(4), 0),
    "a view of what was freed": lambda: shrunk(torch.ones(3, 4)[1], 0),
    "one byte short": lambda: shrunk(torch.ones(3, 4)[:, 3], 47),
    "starts past the end": lambda: shrunk(torch.ones(3, 4)[2], 16),
    "negated and freed": lambda: shrunk(torch.ones(4, dtype=torch.complex64).conj().imag, 0),
    "conjugated": lambda: torch.ones(4, dtype=torch.complex64).conj(),
    "meta": lambda: torch.ones(4, device="meta"),
    "fake": fake,
    "a view of a fake": lambda: fake()[1],
    "a view of lazy zeros": lambda: torch._efficientzerotensor(3, 4)[1],
    "sparse": lambda: torch.ones(4).to_sparse(),
    "compressed": lambda: torch.ones(3, 4).to_sparse_csr(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "jagged": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
    "uninitialised": torch.nn.UninitializedBuffer,
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", UNREADABLE)
def test_a_tensor_without_its_elements_is_refused(kind):
    tensor = UNREADABLE[kind]()
    with pytest.raises(rd.ArgumentError, match="'x'"):
        scaled(tensor, 2)
    with pytest.raises(rd.ArgumentError, match="'out'"):
        fill(tensor, 2, cubes=1)
    with pytest.raises(rd.ArgumentError, match="'array'"):
        rd.to_device(tensor, "cpu")


def test_views_that_just_fit_and_negated_ones_are_read():
    assert scaled(shrunk(torch.arange(12.0)[4:8], 32), 2).tolist() == [8, 10, 12, 14]
    assert scaled(shrunk(torch.ones(4)[2:2], 0), 2).shape == (0,)
    assert scaled(torch.tensor([1j, 3j]).conj().imag, 2).tolist() == [-2, -6]


def with_tangent(function):
    def call(x):
        with torch.autograd.forward_ad.dual_level():
            return function(torch.autograd.forward_ad.make_dual(x, x))

    return call


@pytest.mark.parametrize(
    "transform",
    [torch.vmap, torch.func.jacrev, torch.func.jacfwd, torch.func.functionalize, with_tangent],
    ids=lambda transform: transform.__name__,
)
def test_a_launch_inside_a_transform_is_refused(transform):
    with pytest.raises(rd.ArgumentError, match="'x'"):
        transform(lambda x: scaled(x[1], 2))(torch.ones(2, 3, 4))


def test_a_launch_is_not_left_out_of_a_trace():
    with warnings.catch_warnings(action="ignore"), pytest.raises(rd.ArgumentError, match="tracing"):
        torch.jit.trace(lambda x: scaled(x, 2), torch.ones(4))


def test_a_scalar_that_needs_a_gradient_is_refused():
    factor = torch.tensor(2.0, requires_grad=True)
    for learned in factor, factor * 1, torch.nn.Parameter(factor):
        with pytest.raises(rd.ArgumentError, match="'factor'"):
            scaled(np.ones(4, np.float32), learned)
        with pytest.raises(rd.ArgumentError, match="'scale'"):
            rd.ops.attention(*torch.ones(3, 1, 2, 1, 4), scale=learned, device="interpret")
    assert scaled(torch.ones(1), factor.detach()).tolist() == [2]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((5,), torch.float32), ((0,), torch.float32), (((1 << 20) + 3,), torch.float32), ((), torch.bfloat16)],
    ids=str,
)
def test_a_result_is_an_ordinary_tensor(shape, dtype, device):
    if device == "interpret":
        shape = tuple(min(size, 1000) for size in shape)
    out, wanted = scaled(torch.ones(shape, dtype=dtype), 3, device=device), torch.full(shape, 3, dtype=dtype)
    assert (type(out), out.dtype, out._base, out.storage_offset()) == (torch.Tensor, dtype, None, 0)
    assert out.untyped_storage().nbytes() == wanted.untyped_storage().nbytes()
    torch.save(out, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), wanted)
    assert torch.equal(out.resize_(out.numel() + 100)[: wanted.numel()], wanted.flatten())
    assert out.untyped_storage().resize_(0).nbytes() == 0
    assert torch.equal(scaled(wanted, 1, device=device).share_memory_(), wanted)


def test_a_compiled_result_is_written_where_torch_keeps_it(monkeypatch):
    monkeypatch.setattr(torch, "from_numpy", None)
    assert scaled(torch.ones(3), 2).tolist() == [2] * 3


def test_results_are_real_whatever_torch_would_allocate():
    x = torch.ones(4)
    with torch.device("meta"):
        out = scaled(x, 3)
    assert out.tolist() == [3] * 4
    assert torch.func.grad(lambda w: (w * scaled(x, 3)).sum())(x).tolist() == [3] * 4
