"""`.bind`, on programs, kernels and artifacts, and the generated code that every call goes through."""

import gc
import inspect
import pickle
import weakref

import numpy as np
import pytest

import rudac as rd
from rudac import Array, Comptime, Mut, Tensor, f32, u32

OFFSET = 0


@rd.struct
class Layer:
    w: Tensor[f32]
    gain: f32 = 1.0


@rd.program
def step(layers: list[Layer], x: Tensor[f32], keys: Mut[Tensor[f32]], at: u32 = 0):
    rd.require(at < len(keys), "'at' is past the end")
    keys[at] = x * layers[0].w * layers[0].gain + layers[-1].w + OFFSET
    return keys[: at + 1].copy()


def arguments():
    return (
        [Layer(np.full(3, at + 2, np.float32)) for at in range(2)],
        np.ones(3, np.float32),
        np.zeros((4, 3), np.float32),
    )


@pytest.fixture(scope="module")
def artifact():
    row = rd.Spec(("n",), f32)
    return rd.compile(step, [Layer(row, f32)] * 2, row, rd.Spec(("tokens", "n"), f32), u32)


@pytest.fixture(params=["program", "interpreter", "artifact"])
def bind(request):
    if request.param == "interpreter":
        return step.bind(device="interpret").bind
    return step.bind if request.param == "program" else request.getfixturevalue("artifact").bind


def test_it_takes_the_other_arguments_by_position_or_by_name(bind):
    layers, x, keys = arguments()
    fast = bind(layers, keys=keys)
    assert fast(x, 0).tolist() == [[5] * 3]
    assert fast(at=2, x=2 * x)[:, 0].tolist() == [5, 0, 7] == keys[:3, 0].tolist()
    assert fast.bind(at=1)(x).shape == (2, 3)
    for args, kwargs in ((), {}), ((x, 0, 0), {}), ((x, 0), {"keys": keys}), ((x, 0), {"y": 1}):
        with pytest.raises(rd.ArgumentError):
            fast(*args, **kwargs)
    with pytest.raises(rd.ArgumentError, match="'y'"):
        bind(y=x)


def test_it_follows_changes_to_what_is_bound(bind):
    layers, x, keys = arguments()
    fast = bind(layers=layers, keys=keys)
    assert fast(x, 0)[0, 0] == 5
    layers[0].w[:] = 10
    assert fast(x, 0)[0, 0] == 13
    layers[1].w = np.full(3, 20, np.float32)
    assert fast(x, 0)[0, 0] == 30
    layers[0].gain = gain = np.array(2, np.float32)
    assert fast(x, 0)[0, 0] == 40
    gain[...] = 3
    assert fast(x, 0)[0, 0] == 50
    layers.reverse()
    assert fast(x, 0)[0, 0] == 30
    layers[0].w = np.ones(3)
    with pytest.raises(rd.ArgumentError, match=r"'layers\[0\].w' holds f64"):
        fast(x, 0)


def test_an_array_that_goes_through_a_copy_is_copied_in_each_call(bind):
    layers, x, keys = arguments()
    layers[0].w = swapped = layers[0].w.astype(">f4")
    keys = keys.astype(">f4")
    fast = bind(layers=layers, keys=keys)
    for number in 1, 2:
        swapped[:] = number
        fast(x, 0)
        assert keys[0, 0] == number + 3


def test_it_keeps_its_arrays_alive_and_in_place(bind):
    layers, x, keys = arguments()
    fast, alive = bind(layers=layers, keys=keys), weakref.ref(layers[0].w)
    with pytest.raises(ValueError, match="cannot resize"):
        keys.resize((1000, 3), refcheck=False)
    del layers, keys
    gc.collect()
    assert fast(x, 0)[0, 0] == 5
    del fast
    assert alive() is None


def test_every_check_stays(bind):
    layers, x, keys = arguments()
    fast, writing = bind(layers=layers, keys=keys), bind(layers=layers, x=x)
    frozen = keys.copy()
    frozen.flags.writeable = False
    for _ in range(2):
        for call, message in [
            (lambda: fast(keys[1], 0), "'keys' is Mut, and overlaps 'x'"),
            (lambda: writing(layers[1].w[None], 0), r"'keys' is Mut, and overlaps 'layers\[1\].w'"),
            (lambda: bind(layers=layers, keys=keys, x=keys[3])(0), "overlaps 'x'"),
            (lambda: writing(frozen, 0), "read-only"),
            (lambda: fast(x, 1 << 32), "'at' does not fit u32"),
            (lambda: fast(x, 1.0), "'at' must be an integer"),
            (lambda: fast(x, 4), r"(?s)'at' is past the end.*keys \(4, 3\)"),
            (lambda: fast(x[:2], 0), "size|broadcast"),
            (lambda: fast(x.astype(np.float64), 0), "'x' holds f64"),
            (lambda: fast(x, 0, cubes=1), "takes no cubes"),
        ]:
            with pytest.raises(rd.ArgumentError, match=message):
                call()
        assert not keys[1:].any()
        fast(x, 0)


def test_it_follows_torch_tensors(bind):
    torch = pytest.importorskip("torch")
    w, keys, x = torch.ones(3), torch.zeros(4, 3), torch.ones(3)
    fast = bind(layers=[Layer(w), Layer(x)], keys=keys)
    version = keys._version
    assert fast(x, 0).equal(torch.full((1, 3), 2.0)) and keys._version > version
    w.data = torch.full((3,), 5.0)
    assert fast(x, 0)[0, 0] == 6
    keys.resize_(200, 3)
    assert fast(x, 199)[199, 0] == 6 == keys[199, 0]
    keys.resize_(2, 3)
    with pytest.raises(rd.ArgumentError, match="past the end"):
        fast(x, 2)
    w.requires_grad_()
    with pytest.raises(rd.ArgumentError, match="requires a gradient"):
        fast(x, 0)
    with torch.no_grad():
        assert fast(x, 0)[0, 0] == 6
        w.untyped_storage().resize_(0)
        with pytest.raises(rd.ArgumentError, match=r"'layers\[0\].w' has no memory"):
            fast(x, 0)
        w.untyped_storage().resize_(12)
        w.fill_(7)
        assert fast(x, 0)[0, 0] == 8


def test_it_follows_globals_comptime_values_and_static_sizes(monkeypatch):
    @rd.program
    def weigh(x: Tensor[f32], factors: Comptime[list], y: Tensor[f32]):
        return x * sum(factors) * rd.static(len(y)) + OFFSET

    factors, x = [1], np.ones(1, np.float32)
    fast = weigh.bind(x, factors, device="interpret")
    assert [fast(np.ones(size, np.float32)) for size in (2, 3, 2)] == [2, 3, 2]
    factors.append(4)
    assert fast(x) == 5
    monkeypatch.setitem(globals(), "OFFSET", 100)
    assert fast(x) == 105


@rd.launch
def awkward(key: f32, operands: Array[f32], /, tensor: Mut[Array[f32]], *, type: f32 = 1.0, v0: Comptime[int] = 0):
    """The generated code has variables of these names."""
    if rd.ABSOLUTE_POS < len(tensor):
        tensor[rd.ABSOLUTE_POS] = key * operands[rd.ABSOLUTE_POS] + type + v0


def test_a_kernel_with_its_grid_and_any_names():
    x, out = np.arange(5, dtype=np.float32), np.zeros(5, np.float32)
    fast = awkward.bind(2, x, elements=5)
    assert list(inspect.signature(fast).parameters) == ["tensor", "type", "v0"]
    fast(out)
    assert (out == 2 * x + 1).all()
    pickle.loads(pickle.dumps(fast))(tensor=out, type=3)
    assert (out == 2 * x + 3).all()
    with pytest.raises(rd.ArgumentError, match="'elements' is already bound"):
        fast(out, elements=1)
    with pytest.raises(rd.ArgumentError, match="missing 1 required positional argument: 'tensor'"):
        awkward(1, x, elements=5)


def test_a_wrapper_sees_the_bound_arguments():
    seen = []

    def noting(run, x, factor):
        seen.append(factor)
        return run(x, factor, device="interpret")

    @rd.program(wrapper=noting)
    def scaled(x: Tensor[f32], factor: f32):
        return x * factor

    assert scaled.bind(factor=3)(np.ones(1, np.float32)) == 3 and seen == [3]


def test_hundreds_of_tensors():
    @rd.program
    def last(weights: list[Tensor[f32]], caches: Mut[list[Tensor[f32]]]):
        caches[-1][:] = weights[-1]

    weights, caches = list(np.arange(1200, dtype=np.float32).reshape(300, 2, 2)), list(np.zeros((60, 2, 2), np.float32))
    last.bind(weights)(caches)
    assert (caches[-1] == weights[-1]).all()
    for call in last.bind(weights), lambda caches: last(weights, caches):
        with pytest.raises(rd.ArgumentError, match=r"'caches\[59\]' is Mut, and overlaps 'weights\[7\]'"):
            call([*caches[:-1], weights[7][:]])
