"""`rudac.torch.op`, and bare launches under `torch.compile`."""

import pytest

import rudac as rd
from rudac import Array, Comptime, Mut, Tensor, f32, f64

torch = pytest.importorskip("torch")

import rudac.torch  # noqa: E402
from tests.support.torch_references import assert_matches, interpreted, random  # noqa: E402, F401

in_interpreter = pytest.mark.usefixtures("interpreted")
X = Tensor[rd.Float]


@rd.program
def layer(x: X, weights: tuple[X, ...], bias: X | None = None, *, skip: int = 0, squash: Comptime[bool] = True):
    y = x[skip:]
    for w in weights:
        y = y @ w
    if bias is not None:
        y = y + bias
    return (rd.tanh(y) if squash else y), y.argmax(-1)


def plain_layer(x, weights, bias=None, *, skip=0, squash=True):
    y = x[skip:]
    for w in weights:
        y = y @ w
    y = y if bias is None else y + bias
    return (y.tanh() if squash else y), y.argmax(-1)


layer_op = rudac.torch.op(layer, name="tests::layer")


@in_interpreter
def test_results_and_gradients():
    def using(function):
        return lambda x, a, b, bias: function(x, [a, b], bias=bias, skip=1)[0]

    inputs = [random(4, 3), random(3, 5).detach(), random(5, 2), random(2)]
    assert_matches(using(layer_op), using(plain_layer), inputs)
    assert layer_op(inputs[0], (inputs[1],))[1].tolist() == plain_layer(inputs[0], inputs[1:2])[1].tolist()


@in_interpreter
def test_opcheck():
    arguments = random(4, 3), [random(3, 2)], random(1), 1, True
    torch.library.opcheck(torch.ops.tests.layer.default, arguments, test_utils=("test_schema", "test_faketensor"))


@in_interpreter
def test_one_graph_serves_all_sizes():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def using(function):
        return lambda x, w: function(x * 2, (w,), skip=1)[0].sin()

    compiled = torch.compile(using(layer_op), fullgraph=True, dynamic=True, backend=backend)
    for rows in (5, 7):
        assert_matches(compiled, using(plain_layer), [random(rows, 3), random(3, 4)])
    assert len(graphs) == 1


@rd.program
def doubled(x: Array[f32], times: int) -> Tensor[f32]:
    """The size of its result comes out of a loop, and it is specialised on its argument's."""
    y = x * rd.static(len(x))
    for _ in range(times):
        y = rd.concatenate([y, y])
    return y


@in_interpreter
def test_sizes_from_a_loop_and_a_flat_argument():
    op = rudac.torch.op(doubled)
    assert op(torch.empty(2, 3, device="meta"), 2).shape == (24,)
    x = random(2, 3)
    op(x, 1).sum().backward()
    assert x.grad.tolist() == [[12] * 3] * 2


@rd.program
def bump(x: Mut[Tensor[f32]], step: f64 = 1.0) -> None:
    x += step


@in_interpreter
def test_a_mut_parameter_is_written_and_refuses_a_gradient():
    op, x = rudac.torch.op(bump), torch.zeros(2)
    torch.compile(lambda x: op(x, step=2.0), fullgraph=True, backend="aot_eager")(x)
    assert op(x) is None and x.tolist() == [3, 3]
    with pytest.raises(rd.ArgumentError, match="'x' requires a gradient"):
        op(random(2))


@rd.launch
def fill(x: Mut[Array[f32]]):
    x[0] = 5.0


@rd.struct
class Pair:
    x: X


@rd.program
def of_struct(pair: Pair):
    return pair.x


@pytest.mark.parametrize(
    ("call", "problem"),
    [
        (lambda: rudac.torch.op(fill), "launch it from an @rd.program"),
        (lambda: rudac.torch.op(of_struct), "torch cannot pass 'pair'"),
        (lambda: rudac.torch.op(doubled, results=2)(torch.ones(1), 1), "results=1"),
        (lambda: layer_op(torch.ones(1)), "takes x, weights, bias, skip, squash"),
        (lambda: layer_op(torch.ones(1), (), x=torch.ones(1)), "each of them once"),
    ],
)
@in_interpreter
def test_refusals(call, problem):
    with pytest.raises(rd.ArgumentError, match=problem):
        call()


def test_a_bare_launch_ends_the_graph_or_says_what_to_use():
    def function(x):
        y = x + 1
        fill(y, cubes=1, device="interpret")
        return y * 2

    assert torch.compile(function, backend="eager")(torch.zeros(2)).tolist() == [10, 2]
    torch._dynamo.reset()
    with pytest.raises(Exception, match=r"rudac\.torch\.op"):
        torch.compile(function, backend="eager", fullgraph=True)(torch.zeros(2))
