"""`rd.grad`, `rd.vjp` and `defvjp` as a user calls them."""

import pickle

import numpy as np
import pytest

import rudac as rd
from rudac import Array, Mut, Tensor, f64, i64
from tests.support.gradients import sample

X = Tensor[f64]
ON = {"device": "interpret"}
x, w = np.array([1.0, 2.0]), np.array([3.0, 5.0])


def lists(results):
    return [result.tolist() for result in results]


@rd.program
def weighted(x: X, w: X, *, scale: f64 = 1.0):
    return (scale * x * x * w).sum()


def test_one_name_gives_a_tensor_and_a_tuple_a_tuple():
    assert rd.grad(weighted, "x")(x, w, **ON).tolist() == [6, 20]
    assert lists(rd.grad(weighted, ("w", "x"))(x, w=w, scale=2, **ON)) == [[2, 8], [12, 40]]
    assert lists(rd.grad(weighted, "w", with_value=True)(x, w, **ON)) == [23, [1, 4]]


def test_an_array_may_be_both_a_variable_and_a_constant_and_may_have_any_strides():
    assert rd.grad(weighted, "x")(x, x, **ON).tolist() == [2, 8]
    assert rd.grad(weighted, "x")(np.broadcast_to(2.0, 2), w, **ON).tolist() == [12, 20]
    assert rd.grad(weighted, "x")(x[::-1], w, **ON).tolist() == [12, 10]


@rd.program
def several(x: X, unused: X):
    return x * 2, x.argmax(), x


def test_vjp_takes_a_gradient_for_each_result_first():
    backward = rd.vjp(several, ("x", "unused"))
    assert lists(backward(w, None, x, x, w, **ON)) == [[7, 12], [0, 0]]
    with pytest.raises(rd.ArgumentError, match="'grad2' must have the shape of its result"):
        backward(w, None, x[:1], x, w, **ON)
    with pytest.raises(rd.CompileError, match="only floats have gradients"):
        backward(w, np.array(1.0), x, x, w, **ON)
    with pytest.raises(rd.CompileError, match="results=3"):
        rd.vjp(several, "x", results=1)(w, x, w, **ON)


@rd.program
def squared_in_place(x: Mut[X]):
    x *= x
    return x.sum()


@pytest.mark.parametrize("step", [1, 2])
def test_the_forward_pass_writes_once_and_the_gradient_is_by_the_value_before(step):
    memory = np.arange(1.0, 5.0)
    view = memory[::step]
    before = view.copy()
    assert rd.grad(squared_in_place, "x")(view, **ON).tolist() == (2 * before).tolist()
    assert view.tolist() == (before**2).tolist()


@rd.program
def zeroed_if_a_view(x: Mut[X]):
    x.reshape(-1)[0] = 0
    return x.sum()


def test_a_write_through_a_reshape_is_lost_where_numpy_loses_it():
    assert rd.grad(zeroed_if_a_view, "x")(np.ones((2, 2)), **ON).tolist() == [[0, 1], [1, 1]]
    assert rd.grad(zeroed_if_a_view, "x")(np.ones((2, 2)).T, **ON).tolist() == [[1, 1], [1, 1]]


@rd.struct
class Layer:
    w: Mut[X]
    ids: Tensor[i64]
    more: tuple[Mut[X], ...]


@rd.program
def of_struct(layer: Layer, x: X):
    return (layer.w[layer.ids] * x * layer.more[0]).sum()


@rd.program
def descend(layer: Layer, x: X, steps: int):
    for _ in range(steps):
        gradients = rd.grad(of_struct, "layer")(layer, x)
        layer.w[...] -= gradients.w
        layer.more[0][...] -= gradients.more[0]


def test_a_struct_has_a_gradient_for_each_float_tensor():
    layer = Layer(w.copy(), np.array([1, 1]), (np.array([1.0, 1.0]),))
    assert lists(rd.grad(of_struct, "layer")(layer, x, **ON)) == [[0, 3], [5, 10]]
    descend(layer, x, 2, **ON)
    assert lists([layer.w, layer.more[0]]) == [[3, 24], [-6, -13]]


slope = rd.grad(weighted, "x")


@rd.program
def penalised(x: X, w: X):
    """The second call and the third share a function."""
    first = slope(x, w)
    first += 1
    return (first * slope(w, x) + slope(x, x)).sum()


def test_a_gradient_can_be_called_in_a_program_and_differentiated_again():
    assert penalised(x, w, **ON) == ((2 * x * w + 1) * 2 * w * x + 2 * x * x).sum()
    assert rd.grad(penalised, "x")(x, w, **ON).tolist() == (8 * x * w * w + 2 * w + 4 * x).tolist()


def test_a_gradient_pickles_and_is_made_once():
    assert pickle.loads(pickle.dumps(slope)) is slope is rd.grad(weighted, "x")


# Backward passes of one's own


@rd.launch
def cube_kernel(x: Array[f64], out: Mut[Array[f64]]):
    if rd.ABSOLUTE_POS < len(x):
        out[rd.ABSOLUTE_POS] = x[rd.ABSOLUTE_POS] ** 3


def new_cube():
    @rd.program
    def cube(x: X, w: X | None = None) -> X:
        out = rd.empty_like(x)
        cube_kernel(x, out, elements=x.size)
        return out if w is None else out * w

    @rd.program
    def twice(x: X, w: X, trips: int):
        y = x.copy()
        for _ in range(trips):
            y[...] = cube(y)
        return cube(y, w).sum()

    return cube, twice


def cube_backward(grad, x, w, *, saved):
    return 3 * grad * saved / x, None


def test_a_kernel_has_no_gradient_until_its_program_is_given_one():
    cube, twice = new_cube()
    with pytest.raises(rd.CompileError, match="the kernel 'cube_kernel' has no gradient") as caught:
        rd.grad(twice, "x")(x, w, 1, **ON)
    assert "cube_kernel(x, out" in caught.value.location.text and "cube(y, w)" in caught.value.location.caller.text
    assert rd.grad(twice, "w")(x, w, 1, **ON).tolist() == [1, 512]

    assert cube.defvjp(cube_backward) is cube_backward
    assert rd.grad(twice, "x")(x, w, 1, **ON).tolist() == (9 * x**8 * w).tolist()
    with pytest.raises(rd.CompileError, match="'cube' has no gradient by 'w'"):
        rd.grad(twice, "w")(x, w, 1, **ON)


def test_a_forward_pass_that_nothing_needs_is_not_launched():
    cube, _ = new_cube()

    @cube.defvjp
    def from_arguments(grad, x, w):
        return 3 * grad * x * x

    for with_value, launches in ((False, 0), (True, 1)):
        with rd.profile() as profile:
            *_, gradient = rd.vjp(cube, ("x",), with_value=with_value)(w, x, **ON)
        assert gradient.tolist() == [9, 60]
        assert [launch.name for launch in profile.launches].count("cube_kernel") == launches


def new_rounding(factor=None):
    @rd.program
    def rounded(x: X):
        return rd.floor(x)

    @rd.program
    def total(x: X):
        return (rounded(x) * x).sum()

    def forward(x):
        return rd.floor(x), (x * 2, factor)

    def backward(grad, x, *, saved, needed):
        assert needed == ("x",)
        return grad * saved[0] * saved[1]

    if factor:
        rounded.defvjp(backward, forward=forward)
    return rd.grad(total, "x"), lambda: rounded.defvjp(straight_through)


def straight_through(grad, x):
    return grad


def test_a_record_finds_a_gradient_and_sees_another_backward_pass(cache_of_ir, traces):
    for factor in (1, 1, 2, None):
        gradient, redefine = new_rounding(factor)
        assert gradient(x).tolist() == (x + 2 * x * x * (factor or 0)).tolist()
    assert traces == ["grad_total"] * 3
    gradient, redefine = new_rounding()
    assert gradient(x).tolist() == x.tolist()
    redefine()
    assert gradient(x).tolist() == (2 * x).tolist()


def too_many(grad, x):
    return grad, grad


def wrong_rank(grad, x):
    return grad[None]


def wrong_size(grad, x):
    return grad[1:]


def writing(grad, x):
    grad *= 2
    return grad


@pytest.mark.parametrize(
    ("backward", "problem"),
    [
        (too_many, "returns 2 gradients"),
        (wrong_rank, "with 2 axes for 'x'"),
        (wrong_size, "must give a gradient of the shape of 'x'"),
        (writing, "read-only"),
        (cube_backward, "in the call to 'cube_backward'"),
    ],
)
def test_a_wrong_backward_pass_is_refused(backward, problem):
    @rd.program
    def same(x: X):
        return x

    same.defvjp(backward)
    with pytest.raises(rd.RudacError, match=problem):
        rd.vjp(same, "x")(x, x, **ON)


# Refusals


@rd.program
def through_bits(x: X):
    bits = rd.bitcast(x, i64) >> 1
    return rd.bitcast(bits, f64).sum()


@rd.program
def overwritten(x: X, w: X):
    y = x * 2
    cube_kernel(w, y[:1], elements=1)
    return y.sum()


@rd.program
def scaled_in_place(x: Mut[X]):
    x *= 2
    return x * x


scaled_in_place.defvjp(straight_through)


@rd.program
def changes_its_argument(x: X):
    y = x.copy()
    return (scaled_in_place(y) + y).sum()


@pytest.mark.parametrize(
    ("program", "problem", "line"),
    [
        (through_bits, "has been through rd.bitcast has no gradient", "rd.bitcast(bits"),
        (overwritten, "the kernel 'cube_kernel' has no gradient", "cube_kernel(w"),
        (changes_its_argument, "cannot undo a write to a Mut argument", "scaled_in_place(y)"),
    ],
)
def test_what_has_no_gradient_is_refused_at_its_line(program, problem, line):
    with pytest.raises(rd.CompileError, match=problem) as caught:
        rd.grad(program, "x")(*[x, w][: len(program._definition.hints)], **ON)
    assert line in caught.value.location.text


@rd.program
def with_statistics(x: X, statistics: Mut[X]):
    for _ in range(len(x)):
        cube_kernel(x, statistics, elements=len(x))
    return (x * x).sum()


def test_a_kernel_that_no_result_depends_on_needs_no_gradient():
    statistics = np.zeros(2)
    assert lists([rd.grad(with_statistics, "x")(x, statistics, **ON), statistics]) == [[2, 4], [1, 8]]


@rd.program
def rows(x: X):
    return x.sum(axis=1)


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda: rd.grad(weighted, "y"), "no parameter 'y'\nhint: name some of 'x', 'w'"),
        (lambda: rd.grad(weighted, "scale"), "pass it as a tensor without axes"),
        (lambda: rd.grad(weighted, ("x", "x")), "different parameters"),
        (lambda: rd.grad(weighted, 0), "by a parameter's name"),
        (lambda: rd.grad(cube_kernel, "x"), "takes an @rd.program"),
        (lambda: cube_kernel.defvjp(straight_through), "is a kernel"),
        (lambda: rd.vjp(descend, "x"), "one or more results"),
        (lambda: rd.grad(several, "x")(x, x, **ON), "returns 3 tensors\n(.|\n)*use rd.vjp"),
        (lambda: rd.grad(rows, "x")(sample(3, 2), **ON), "a result of one element, and that of 'rows' has 3"),
        (lambda: rd.grad(new_cube()[0], "w")(x, **ON), "'w' has no gradient, because it is None"),
    ],
)
def test_a_wrong_request_is_refused(call, problem):
    with pytest.raises(rd.RudacError, match=problem):
        call()
