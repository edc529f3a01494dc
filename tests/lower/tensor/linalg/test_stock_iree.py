"""The exported text, built by stock `iree-compile`, against NumPy."""

import math
from types import FunctionType

import numpy as np
import pytest

import rudac as rd
from rudac import Mut, Tensor, f32, i32, i64
from rudac.cli import main
from tests.support import stock_iree
from tests.support.devices import present, uneven
from tests.support.stock_iree import iree_compile, linalg_of

slow = pytest.mark.slow
RANDOM = np.random.default_rng(0)
WEIGHTS = np.array([[1, -2, 3], [4, 5, -6]], np.float32)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def built(program, *specs, flags=()):
    return stock_iree.load(iree_compile(linalg_of(program, *specs), "llvm-cpu", *flags), program.__name__)


def in_numpy(program):
    function = program.__wrapped__
    return FunctionType(function.__code__, {**function.__globals__, "rd": np})


def assert_like_numpy(function, program, *arguments):
    """The results, and what is left in every argument."""
    copies = [np.copy(x) if isinstance(x, np.ndarray) else x for x in arguments]
    with np.errstate(all="ignore"):
        wanted = in_numpy(program)(*copies)
    found = function(*arguments)[: len(wanted)]
    for at, pair in enumerate(zip([*found, *arguments], [*wanted, *copies], strict=True)):
        np.testing.assert_allclose(*pair, rtol=2e-6, atol=1e-6, err_msg=f"item {at}", strict=False)
        assert np.shape(pair[0]) == np.shape(pair[1])


# Mutation and checks


@rd.program
def exchange(x: Mut[Tensor[f32]], y: Mut[Tensor[f32]], source: Tensor[f32], ids: Tensor[i32], rate: f32):
    assert rate >= 0, "'rate' must not be negative"
    old, patched = x.copy(), source * 1.0
    patched[1] = rate
    x[...] = y[::-1]
    y[...] = old
    return old, patched, source[ids]


@pytest.mark.parametrize("level", [pytest.param("O0", marks=slow), "O3"])
def test_only_mut_arguments_change_and_checks_hold(level):
    vector = rd.Spec(("n",), f32)
    function = built(exchange, vector, vector, vector, rd.Spec(("m",), i32), f32, flags=[f"--iree-opt-level={level}"])
    x, y, source, ids = normal(5), normal(5), normal(5), np.array([4, -5, 0], np.int32)
    assert_like_numpy(function, exchange, x, y, source, ids, 0.1)
    before = x.copy()
    for error, arguments in {
        "INVALID_ARGUMENT.*'rate' must not be negative": (source, ids, -1.0),
        "INVALID_ARGUMENT.*axis 0 of 'source' must have size 'n'": (normal(4), ids, 1.0),
        r"OUT_OF_RANGE.*out of range.*'source', at line \d+ of test_stock_iree.py": (source, ids + 1, 1.0),
    }.items():
        with pytest.raises(Exception, match=error):
            function(x, y, *arguments)
        assert (x == before).all()


@rd.program
def by_other_names(x: Mut[Tensor[i64]], n: i64):
    first, second = x, x * 2
    kept = second
    for step in range(n):
        first[:step] += second[0]
        first, second = second, first
        if step == 2:
            second = first + 1
    first[::-2] = 7
    return kept, first, second


def test_a_write_reaches_every_name_that_a_loop_gives_a_tensor():
    function = built(by_other_names, rd.Spec(("n",), i64), i64)
    for trips in range(6):
        assert_like_numpy(function, by_other_names, np.arange(1, 6), trips)


# Arithmetic


@rd.program
def arithmetic(a: Tensor[i32], b: Tensor[i32], x: Tensor[f32], y: Tensor[f32]):
    integers = rd.stack([a // b, a % b, a << b, a >> b])
    floats = rd.stack([rd.minimum(x, y), rd.maximum(x, y), x**y, rd.sin(x), rd.exp(x), rd.tanh(x), rd.log(x), x % y])
    return integers, floats, x.max(), x.argmax(), rd.tanh(x.astype(np.float64)), a.astype(np.uint8), x > y


def test_arithmetic_means_what_it_does_in_numpy():
    a, b = np.array([[-7, 7, -(2**31), 5, 1, -1, 9, 0, 3, 4], [2, -2, -1, 32, 40, 33, 4, 1, 1, -3]], np.int32)
    x = np.array([-1, 0, 1e6, np.nan, 2, -np.inf, np.inf, 88.5, 1e-5, np.nan], np.float32)
    y = np.array([-2, 0, 0.5, 1, np.nan, 3, -1, 0.25, 2, 0], np.float32)
    assert_like_numpy(built(arithmetic, a, b, x, y), arithmetic, a, b, x, y)


@rd.program
def conversions(value: rd.f64):
    return rd.full(1, f32(value)), rd.full(1, i64(value)), rd.full(1, rd.u32(value)), rd.full(1, value != value)


def test_the_host_converts_scalars_exactly():
    function = built(conversions, rd.f64)
    edges = (
        0.0,
        -0.0,
        0.1,
        -2.75,
        1 + 2**-24,
        1 + 3 * 2**-24,
        1e-40,
        2.0**-150,
        1e-300,
        3.4028235e38,
        1e39,
        2.0**53,
        -1e19,
    )
    for value in (*edges, math.inf, math.nan):
        narrow, whole, unsigned, is_nan = function(value)
        exact = 0 if math.isnan(value) else int(max(min(value, 1e30), -1e30))
        with np.errstate(over="ignore"):
            assert narrow.tobytes() == np.float32(value).tobytes()
        assert whole[0] == min(max(exact, -(2**63)), 2**63 - 1) and unsigned[0] == min(max(exact, 0), 2**32 - 1)
        assert is_nan[0] == math.isnan(value)


@rd.program
def halves(x: Tensor[rd.f16], w: Tensor[rd.f16], counts: Tensor[rd.u8]):
    return x @ w, x * 3 + 1, x.astype(rd.bf16).astype(f32), counts @ w, counts.max(0), (counts > 9).any(1)


@slow
def test_narrow_types_round_as_in_the_interpreter():
    arguments = np.float16(normal(5, 4)), np.float16(normal(4, 3)), RANDOM.integers(0, 256, (2, 4), np.uint8)
    for found, wanted in zip(
        built(halves, *arguments)(*arguments), halves(*arguments, device="interpret"), strict=True
    ):
        np.testing.assert_array_equal(found, wanted, strict=True)


# Every back end


@rd.program
def layer(x: Tensor[f32], w: Tensor[f32], ids: Tensor[i32]):
    centred = x - x.mean(-1, keepdims=True)
    y = rd.tanh(centred / rd.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) @ w)
    scores = rd.exp(y - y.max(-1, keepdims=True))
    return scores / scores.sum(-1, keepdims=True), y[ids, ::-1], WEIGHTS @ y[:3]


@rd.program
def recurrence(x: Tensor[f32], state: Mut[Tensor[f32]], ids: Tensor[i32]):
    out = rd.zeros_like(x)
    for step in range(len(x)):
        state += 0.5 * (x[step] - state[0])
        out[step] = state[-1]
    return out, rd.cumsum(ids, axis=0), rd.concatenate([x, out], axis=1)


FIXED = {"layer": layer, "recurrence": recurrence}


def fixed_text(name, sizes):
    specs = {"named": (("n", "k"), ("k", "k"), ("m",)), "fixed": ((6, 4), (4, 4), (3,))}[sizes]
    return linalg_of(FIXED[name], *(rd.Spec(shape, dtype) for shape, dtype in zip(specs, (f32, f32, i32), strict=True)))


@pytest.mark.parametrize("sizes", ["fixed", pytest.param("named", marks=slow)])
@pytest.mark.parametrize("name", ["layer", pytest.param("recurrence", marks=slow)])
@pytest.mark.parametrize("backend", [pytest.param("llvm-cpu", marks=slow), "vmvx", "vulkan"])
def test_a_fixed_set_runs(backend, name, sizes, tmp_path):
    if backend == "vulkan":
        present("vulkan")
    (path := tmp_path / "module.vmfb").write_bytes(iree_compile(fixed_text(name, sizes), backend))
    arguments = normal(6, 4), normal(4, 4), np.array([5, -1, 0], np.int32)
    x, state, ids = map(np.copy, arguments)
    expected = [*in_numpy(FIXED[name])(x, state, ids), *[state] * (name == "recurrence")]
    device = "vulkan" if backend == "vulkan" else "local-task"
    found = stock_iree.run_module(path, name, *arguments, outputs=len(expected), device=device)
    assert not isinstance(found, str), found
    for result, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-5)


@slow
@pytest.mark.parametrize("sizes", ["fixed", "named"])
@pytest.mark.parametrize("name", FIXED)
@pytest.mark.parametrize(
    ("backend", "mark"), [("cuda", b"cuda-nvptx"), ("rocm", b"rocm-hsaco"), ("metal", b"metal-msl")]
)
def test_a_fixed_set_builds(backend, mark, name, sizes):
    assert mark in iree_compile(fixed_text(name, sizes), backend)


# Launches


@rd.launch
def shift(out: Mut[Tensor[f32]], x: Tensor[f32], by: i64):
    if rd.ABSOLUTE_POS < len(out):
        out[rd.ABSOLUTE_POS] = x[rd.ABSOLUTE_POS + by]


@rd.program
def shifted(x: Tensor[f32], by: i64):
    out = x[:4].copy()
    shift(out, x, by, elements=4)
    return out + 1


def test_a_launch_is_dispatched_and_reports_its_faults():
    function = built(shifted, rd.Spec(("n",), f32), i64)
    x = np.arange(6, dtype=np.float32)
    with pytest.raises(Exception, match=r"OUT_OF_RANGE.*read out of range, at line"):
        function(x, 3)
    assert function(x, 2)[0].tolist() == [3, 4, 5, 6] and x.tolist() == [0, 1, 2, 3, 4, 5]


@slow
@pytest.mark.parametrize(("backend", "device"), [("llvm-cpu", "local-task"), ("vulkan", "vulkan")])
def test_an_export_for_two_targets_runs_on_each(backend, device, tmp_path):
    present("vulkan")
    text = linalg_of(shifted, rd.Spec((6,), f32), i64, target=["vulkan", "cpu"])
    (path := tmp_path / "module.vmfb").write_bytes(iree_compile(text, backend))
    x = np.arange(6, dtype=np.float32)
    assert stock_iree.run_module(path, "shifted", x, 2, device=device)[0].tolist() == [3, 4, 5, 6]
    assert "OUT_OF_RANGE" in stock_iree.run_module(path, "shifted", x, 3, device=device)


@pytest.mark.long
@pytest.mark.parametrize(("on_cpu", "on_gpu"), [(1, 3), (3, 1)])
def test_two_targets_may_have_different_numbers_of_kernels(on_cpu, on_gpu, tmp_path):
    present("vulkan")
    text = linalg_of(uneven, rd.Spec((1,), f32), on_cpu, on_gpu, target=["vulkan", "cpu"])
    for backend, device, count in ("llvm-cpu", "local-task", on_cpu), ("vulkan", "vulkan", on_gpu):
        (path := tmp_path / "module.vmfb").write_bytes(iree_compile(text, backend))
        assert stock_iree.run_module(path, "uneven", np.zeros(1, np.float32), device=device)[0] == 2**count - 1


@slow
def test_the_chunked_delta_rule_runs():
    q, k, v = (normal(1, 70, 2, 16) / 4 for _ in range(3))
    g, beta = -np.abs(normal(1, 70, 2)) / 8, RANDOM.random((1, 70, 2), np.float32)
    tokens, gates = rd.Spec(("batch", "tokens", 2, 16), f32), rd.Spec(("batch", "tokens", 2), f32)
    text = linalg_of(rd.ops.chunk_gated_delta_rule, tokens, tokens, tokens, gates, gates)
    found, *_ = stock_iree.load(iree_compile(text), "chunk_gated_delta_rule")(q, k, v, g, beta)
    state = np.zeros((2, 16, 16))
    for at in range(70):
        state *= np.exp(g[0, at])[:, None, None]
        error = v[0, at] - np.einsum("hk,hkv->hv", k[0, at], state)
        state += np.einsum("h,hk,hv->hkv", beta[0, at], k[0, at], error)
        np.testing.assert_allclose(found[0, at], np.einsum("hk,hkv->hv", q[0, at], state) / 4, atol=1e-5)


def test_the_command_line_exports_a_function_and_a_file(tmp_path, capsys):
    path = str(tmp_path / "gate.vmfb")
    assert main(["compile", "sigmoid_gate", "{n}xf32", "{n}xf32", "-o", path, "--emit", "linalg"]) == 0
    assert 'func.func public @"sigmoid_gate"' in capsys.readouterr().out
    assert main(["inspect", path, "--emit", "linalg"]) == 0
    x, gate = normal(9), normal(9)
    (found,) = stock_iree.load(iree_compile(capsys.readouterr().out), "sigmoid_gate")(x, gate)
    np.testing.assert_allclose(found, x / (1 + np.exp(-gate)), rtol=1e-5)


@rd.program
def twins(n: i64):
    first, second, third = rd.arange(n) * 3, rd.arange(n) * 3, rd.arange(n) * 3
    second[1] = -1
    third[2:] += 1
    return first + second, first - third


def test_a_write_does_not_reach_a_tensor_that_was_computed_alike():
    assert_like_numpy(built(twins, i64), twins, 5)
