"""The backward pass of each kind of op, of writes and of control flow. `tests/fuzz` has random programs."""

import numpy as np
import pytest

import rudac as rd
from rudac import Mut, Tensor, f16, f32, f64
from tests.support import stock_iree
from tests.support.gradients import assert_matches_differences, sample

X = Tensor[f64]


@rd.program
def layer(x: X, w: X, bias: X):
    return rd.softmax(rd.tanh(x @ w.T + bias))


@rd.program
def products(x: X, w: X):
    return x @ w, w[0] @ w[:, :, 0].T, x[0, 0] @ w, w[0] @ x[0, 0, :2]


@rd.program
def reductions(x: X):
    return x.max(0), x.min(), x.prod(1), x.var(-1, ddof=1), rd.cumsum(x, 1), x[x[:, 0].argmax()]


@rd.program
def views(x: X):
    wide = rd.broadcast_to(x[:1], (3, *x.shape))
    return x[::-1, 1:] * x[:, :-1], x.T.reshape(-1), wide * wide, rd.concatenate([x, x * x])


@rd.program
def lookups(x: X):
    ids = np.array([[2, 0], [2, -1]])
    return x[ids], x[:, ids], x[ids, ids[0]], x.T[ids[0]]


@rd.program
def writes(x: Mut[X], w: X):
    y = x * w
    x[1:] *= x[:-1]
    y[0] = 3
    y *= y
    x += y
    return rd.sin(x)


@rd.program
def recurrence(x: X, w: X):
    state, out, decay = x[0], rd.zeros(x.shape, f64), 1.0
    for at in range(len(x)):
        state = rd.tanh(state * w * decay + x[at])
        out[at] = state
        decay *= 0.9
    return out


@rd.program
def growing(x: X, limit: int):
    """The state's size, and which buffer is written, change from trip to trip."""
    a, b = x[0].copy(), x[1].copy()
    while len(a) < limit:
        for at in range(len(b) // 2):
            b[at] *= a[0]
        a, b = rd.concatenate([b, rd.sin(a)]), a
        if len(a) % 3 == 0:
            continue
        a[1:] += a[:-1] ** 2
    return a, b


@rd.func
def newton(a, b):
    root = b
    while abs(root * root - a) > 1e-13:
        root = (root + a / root) / 2
    return root * b if a > 2 else root + b


@rd.program
def by_element(x: X, w: X):
    return rd.elementwise(newton, x + 2, w + 2)


@rd.struct
class Table:
    values: X

    def __call__(self, at: f64) -> f64:
        low = int(at)
        return self.values[low] + (at - low) * (self.values[low + 1] - self.values[low]) ** 2


@rd.program
def interpolated(x: X, w: X):
    return rd.elementwise(Table(w), x + 1)


@rd.program
def weak(x: X):
    total = rd.full(x.shape[1:], 0.5)
    for row in range(len(x)):
        total = total * x[row] + rd.arange(x.shape[1]) / 3
    return total


@rd.program
def ordered(x: X):
    values, positions = rd.topk(x, 2, axis=0)
    picked = rd.take_along_axis(x[:1], rd.argsort(x) // 2, 1)
    return rd.sort(x, descending=True), values * positions, picked, rd.sort(x, None)


CASES = [
    (ordered, {"x": (3, 4)}),
    (layer, {"x": (2, 3, 4), "w": (5, 4), "bias": (5,)}),
    (layer, {"x": (1, 4), "w": (1, 4), "bias": (3, 5)}),
    (products, {"x": (3, 2, 2), "w": (3, 2, 2)}),
    (products, {"x": (3, 4, 2), "w": (1, 2, 2)}),
    (reductions, {"x": (3, 4)}),
    (views, {"x": (3, 4)}),
    (lookups, {"x": (3, 4)}),
    (writes, {"x": (3, 4), "w": (4,)}),
    (recurrence, {"x": (11, 3), "w": (3,)}),
    (recurrence, {"x": (4, 3), "w": (1,)}),
    (by_element, {"x": (2, 3), "w": (3,)}),
    (interpolated, {"x": (2, 3), "w": (3,)}),
    (weak, {"x": (3, 2)}),
]


def arrays(shapes):
    return {name: sample(*shape, seed=at) for at, (name, shape) in enumerate(shapes.items())}


@pytest.mark.parametrize(("program", "shapes"), CASES, ids=[program.__name__ for program, _ in CASES])
def test_gradients_match_differences(program, shapes):
    assert_matches_differences(program, tuple(shapes), **arrays(shapes))


UNARY = "expm1 exp2 log2 log10 cbrt erfc tan asin acos atan sinh cosh asinh atanh degrees radians square rsqrt".split()
UNARY += ["gamma", "lgamma"]
BINARY = "atan2 hypot logaddexp fmod copysign cross".split()


@rd.program
def applied(x: X, w: X, function: rd.Comptime, count: rd.Comptime[int]):
    return function(*(x, w)[:count]) + rd.acosh(x + 2) + (rd.sign(x) + rd.trunc(3 * x) + rd.rint(3 * x)) * w


@pytest.mark.long
@pytest.mark.parametrize("name", UNARY + BINARY)
def test_each_maths_function(name):
    x = abs(sample(2, 3)) if name in ("log2", "log10", "rsqrt") else sample(2, 3)
    options = {"function": getattr(rd, name), "count": 1 if name in UNARY else 2}
    assert_matches_differences(applied, ("x", "w"), x=x, w=sample(2, 3, seed=1), **options)


@pytest.mark.long
@pytest.mark.parametrize("program", [recurrence, writes])
def test_second_derivatives(program):
    first = rd.vjp(program, ("x", "w"))
    assert_matches_differences(first, ("grad", "x", "w"), grad=sample(4, 3, seed=2), x=sample(4, 3), w=sample(3))


def test_a_loop_may_change_sizes_and_swap_buffers():
    assert_matches_differences(growing, ("x",), x=sample(2, 2), limit=12)


@rd.program
def embedded(x: X, w: X):
    state = w[0]
    rows = x[np.array([1, 0, 1, 2, 1])]
    for at in range(len(rows)):
        state = state * rows[at] + 1
    return state


@pytest.mark.long
@pytest.mark.parametrize("name", ["cpu", "vulkan"])
def test_a_tape_and_a_scatter_on_a_device(name, request):
    device = request.getfixturevalue("vulkan") if name == "vulkan" else name
    assert_matches_differences(embedded, ("x",), device, x=sample(3, 40), w=sample(2, 40))


@pytest.mark.slow
@pytest.mark.parametrize(("program", "shapes"), CASES, ids=[program.__name__ for program, _ in CASES])
def test_gradients_on_the_cpu(program, shapes):
    assert_matches_differences(program, tuple(shapes), "cpu", **arrays(shapes))


@rd.program
def extremes(x: X):
    return x.max() + rd.maximum(x, 2.0).sum() + 10 * (x - 1).prod()


def test_ties_share_a_gradient_and_a_zero_has_the_product_of_the_others():
    gradient = rd.grad(extremes, "x")(np.array([1.0, 2, 3, 3]), device="interpret")
    assert gradient.tolist() == [40, 0.5, 1.5, 1.5]


@rd.program
def guarded_root(x: X):
    return rd.sqrt(rd.where(x > 0, x, 0.0)).sum() + rd.sqrt(rd.maximum(x, 0.0)).sum()


def test_what_is_not_chosen_gets_zero_of_an_infinite_gradient():
    assert rd.grad(guarded_root, "x")(np.array([-1.0, 4.0]), device="interpret").tolist() == [0, 0.5]


@rd.program
def mixed(x: Tensor[f16], w: Tensor[f32]):
    return ((x @ w) * x[:, :1]).sum() + x[np.array([0, 0])].mean()


def test_a_gradient_has_the_type_of_its_variable():
    x, w = np.array([[1, 2], [3, 4]], np.float16), np.array([[1], [-1]], np.float32)
    dx, dw = rd.grad(mixed, ("x", "w"))(x, w, device="interpret")
    assert (dx.dtype, dw.dtype) == (np.float16, np.float32)
    assert (dx.tolist(), dw.tolist()) == ([[0.5, -0.5], [2, -3]], [[10], [14]])


def test_empty_tensors():
    dx, dw, dbias = rd.vjp(layer, ("x", "w", "bias"))(
        sample(0, 5), sample(0, 4), sample(5, 4), sample(5), device="interpret"
    )
    assert dx.shape == (0, 4) and not dw.any() and not dbias.any()


@rd.program
def cross_entropy(x: Tensor[f32], target: Tensor[f32]):
    rd.require(x.shape == target.shape, "the shapes differ")
    return -(rd.log(rd.sigmoid(x)) * target).sum()


def test_a_backward_pass_fuses_and_keeps_nothing_that_it_can_compute():
    gradient = rd.grad(cross_entropy, "x")
    x, target = (sample(3, 5, seed=seed).astype(np.float32) for seed in (0, 1))
    with rd.profile() as profile:
        found = gradient(x, target)
    assert len(profile.launches) == 1
    np.testing.assert_allclose(found, -target / (1 + np.exp(x)), 1e-5)


@rd.program
def regression(x: Tensor[f32], w: Tensor[f32]):
    return (rd.tanh(x @ w) ** 2).sum()


@pytest.mark.long
def test_a_gradient_exports_as_linalg():
    text = stock_iree.linalg_of(rd.grad(regression, "w"), rd.Spec(["n", 4], f32), rd.Spec([4, 3], f32))
    assert "hal.executable" not in text
    x, w = sample(5, 4).astype(np.float32), sample(4, 3).astype(np.float32)
    (found,) = stock_iree.load(stock_iree.iree_compile(text), "grad_regression")(x, w)
    y = np.tanh(x.astype(float) @ w)
    np.testing.assert_allclose(found, x.T @ (2 * y * (1 - y * y)), 1e-4, 1e-6)


@pytest.mark.slow
def test_the_gradient_of_a_loop_exports_as_linalg():
    backward = rd.vjp(recurrence, ("x", "w"))
    arguments = sample(5, 3, seed=1), sample(5, 3), sample(3)
    specs = [rd.Spec([f"size{at}{axis}" for axis in range(x.ndim)], f64) for at, x in enumerate(arguments)]
    exported = stock_iree.load(stock_iree.iree_compile(stock_iree.linalg_of(backward, *specs)), "vjp_recurrence")
    for found, wanted in zip(exported(*arguments), backward(*arguments, device="interpret"), strict=True):
        np.testing.assert_allclose(found, wanted, 1e-12)
