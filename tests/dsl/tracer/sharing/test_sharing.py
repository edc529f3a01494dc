"""A kernel or a program that is called many times is traced as one function, and means what it would in place."""

import collections

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rudac as rd
from benchmarks.compile_time import HEAD_SIZE, HEADS, KEY_HEADS, llama_arguments, llama_step
from rudac import Array, Comptime, Mut, Tensor, f16, f32, i8, i32
from rudac.dsl import entry
from rudac.dsl.tracer import calls
from rudac.ir.accessors import bodies, launches
from tests.support.devices import present


@pytest.fixture
def traces(monkeypatch):
    """By name, how often each function has been traced, and how many copies of each kernel the programs have."""
    traced, copies = collections.Counter(), collections.Counter()
    inline, verify = calls.inline, entry.verify

    def counting_inline(definition, *args):
        traced[definition.name] += 1
        return inline(definition, *args)

    def counting_verify(program):
        copies.update(launch.name for body in bodies(program) for launch in launches(body))
        verify(program)

    monkeypatch.setattr(calls, "inline", counting_inline)
    monkeypatch.setattr(entry, "verify", counting_verify)
    return traced, copies


@rd.struct
class Weights:
    scale: Tensor[f32]
    shift: f32


@rd.launch
def affine(weights: Weights, cache: Mut[Tensor[f32]], x: Mut[Tensor[f32]], layer: int):
    at = rd.CUBE_POS
    cache[layer, at] = x[at]
    x[at] = x[at] * weights.scale[at] + weights.shift + layer / 2


@pytest.mark.parametrize("name", ["interpret", "cpu", "vulkan"])
def test_offsets_and_layer_numbers_are_arguments(name, traces):
    @rd.program
    def layers(scales: Tensor[f32], cache: Mut[Tensor[f32]], x: Mut[Tensor[f32]]):
        for layer in rd.unroll(30):
            affine(Weights(scales[layer], 0.25 * layer), cache, x, layer, cubes=len(x))

    scales = np.random.default_rng(0).uniform(0.5, 1, (30, 5)).astype(np.float32)
    cache, x = np.zeros((30, 5), np.float32), np.ones(5, np.float32)
    layers(scales, cache, x, device=present(name))
    wanted = np.ones(5)
    for layer in range(30):
        assert_allclose(cache[layer], wanted, rtol=1e-5)
        wanted = wanted * scales[layer] + 0.75 * layer
    traced, copies = traces
    assert traced["affine"] == 2 and copies["affine"] == 1
    with pytest.raises(rd.KernelFault, match="out of range") as fault:
        layers(scales, cache[:29], x, device=present(name) if name != "interpret" else rd.device(name, strict=False))
    assert [fault.value.location.function, fault.value.location.caller.function] == ["affine", "layers"]


@rd.launch
def relying(out: Mut[Array[int]], n: int, case: Comptime[str]):
    small = i8(100) + i8(out[3])
    if case == "unrolled":
        for _ in rd.unroll(n):
            out[n] += 2
    if case == "shape":
        out[n] = rd.full(n + 1, 3).sum()
    if case == "from the end":
        out[n] = (rd.arange(4) * 10)[n - 1]
    if case == "literal":
        out[n] = small * (2 if n == 0 else 3)
    if case == "branch":
        factor = 2
        if n > 0:
            out[n] = 1
            factor = 3
        out[n] = small * factor
    if case == "static":
        out[n] = len("a" * rd.static(n))


@rd.program
def through_program(out: Mut[Array[int]], n: int, case: Comptime[str]):
    for _ in rd.unroll(2):
        relying(out[:], n, case, cubes=1)


@pytest.mark.parametrize(
    ("case", "wanted"),
    [
        ("unrolled", [0, 2, 4]),
        ("shape", [3, 6, 9]),
        ("from the end", [30, 0, 10]),
        ("literal", [-56, 44, 44]),
        ("branch", [-56, 44, 44]),
        ("static", [0, 1, 2]),
    ],
)
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_constant_that_matters_stays_one(case, wanted, is_nested):
    @rd.program
    def each(out: Mut[Array[int]]):
        for n in (2, 1, 0):
            if is_nested:
                through_program(out, n, case)
            else:
                relying(out, n, case, cubes=1)
                relying(out, n, case, cubes=1)

    each(out := np.zeros(4, np.int64), device="interpret")
    assert out[:3].tolist() == [2 * count if case == "unrolled" else count for count in wanted]


@rd.launch
def row_sum(x: Array[f32], out: Mut[Array[f32]]):
    out[0] = x.load(0, rd.static(len(x))).sum()


def test_each_call_has_its_own_static_sizes(traces):
    @rd.program
    def sums(rows: tuple[Tensor[f32], ...]):
        out = rd.empty(len(rows), f32)
        for at, row in enumerate(rows):
            row_sum(row, out[at : at + 1], cubes=1)
        return out

    for lengths in (3, 3, 5, 3, 5, 3), (3, 3, 5, 3, 5, 7):
        assert sums(tuple(np.ones(n, np.float32) for n in lengths), device="interpret").tolist() == list(lengths)
        assert traces[1]["row_sum"] == (2 if lengths[-1] == 3 else 5)


def test_a_slice_that_moves_keeps_its_static_length():
    @rd.program
    def chunks(x: Tensor[f32], out: Mut[Array[f32]]):
        for at in range(len(x) // 4):
            for copy in rd.unroll(3):
                row_sum(x[4 * at : 4 * at + 4], out[3 * at + copy :], cubes=1)

    chunks(np.arange(8, dtype=np.float32), out := np.zeros(6, np.float32), device="interpret")
    assert out.tolist() == [6] * 3 + [22] * 3


@rd.launch
def copy_one(x: Tensor[f32], out: Mut[Tensor[f32]], scale: f16):
    out[0] = x[0] * scale


def test_every_launch_is_checked_for_overlaps(device):
    @rd.program
    def shift(x: Mut[Tensor[f32]], last: int, scale: f16):
        for at in (0, 1, 2, last):
            copy_one(x[at : at + 1], x[3:4], scale, cubes=1)

    shift(x := np.arange(5, dtype=np.float32), 4, 2, device=device)
    assert x[3] == 8
    with pytest.raises(rd.ArgumentError, match="overlap"):
        shift(x, 3, 2, device=device)


@rd.struct
class Tally:
    count: int


@rd.program
def tallied(tally: Mut[Tally], x: Mut[Tensor[i32]]):
    x[tally.count] = 7
    tally.count += 2


@rd.program
def ramp(x: Tensor[f32]):
    return rd.arange(len(x)) / 3


@rd.program
def either(x: Tensor[f32], flag: bool):
    return x if flag else x + 1


TABLE = np.array([1, 10, 100], np.float32)


@rd.program
def parts(x: Tensor[f32], groups: int):
    rd.require(groups > 0, "no groups")
    return x[1], rd.zeros(len(x) // groups, f32) + x.sum(), x * TABLE, len(x), "text"


def test_programs_return_and_change_what_they_would_in_place():
    @rd.program
    def calling(x: Tensor[f32], marks: Mut[Tensor[i32]], groups: int):
        tally = Tally(0)
        exact = rd.zeros(len(x), rd.f64)
        for _ in rd.unroll(3):
            tallied(tally, marks)
            exact += ramp(x)
            x = either(x, groups > 1)
        for _ in rd.unroll(3):
            second, sums, x, length, text = parts(x, groups)
        return exact, second, sums, x, rd.full(length, len(text))

    x, marks = np.ones(3, np.float32), np.zeros(6, np.int32)
    exact, second, sums, x, lengths = calling(x, marks, 1, device="interpret")
    assert marks.tolist() == [7, 0] * 3 and lengths.tolist() == [4] * 3
    assert_allclose(exact, [0, 1, 2], rtol=1e-15)
    assert_array_equal(x, 4 * TABLE**3)
    assert second == 400 and sums.tolist() == [40404] * 3
    for groups in 0, -1:
        with pytest.raises(rd.ArgumentError, match="no groups"):
            calling(x, marks, groups, device="interpret")


@rd.launch
def fill_first(out: Mut[Array[f32]], count: int, value: f32):
    for at in range(count):
        out[at] = value


@rd.program
def partly_filled(size: int, count: int, value: f32):
    out = rd.empty(size, f32)
    fill_first(out, count, value, cubes=1)
    return out


@rd.program
def sum_of_two(size: int, count: int, value: f32):
    rd.require(value != 0, "zero")
    dirty = partly_filled(size, size, value).sum()
    return partly_filled(size, count, value).sum() + 0 * dirty


@pytest.mark.parametrize("name", ["cpu", "vulkan"])
def test_nested_functions_clear_and_name_each_caller(name, traces):
    @rd.program
    def three(size: int, a: int, b: int, c: int, value: f32):
        first = sum_of_two(size, a, value + 1)
        second = sum_of_two(size, b, value)
        third = sum_of_two(size, c, value - 1)
        return rd.stack((first, second, third))

    def caller_of(error):
        location = error.value.location
        while location.caller:
            location = location.caller
        return location.text.split()[0]

    device = present(name)
    assert three(9, 1, 9, 2, 3, device=device).tolist() == [4, 27, 4]
    assert traces[1]["fill_first"] <= 2
    for position, variable in enumerate(["first", "second", "third"]):
        with pytest.raises(rd.KernelFault) as fault:
            three(9, *(10 if at == position else 1 for at in range(3)), 3, device=device)
        assert caller_of(fault) == variable and "count, value).sum()" in fault.value.location.caller.caller.text
        with pytest.raises(rd.ArgumentError, match="zero") as refusal:
            three(9, 1, 1, 1, position - 1, device=device)
        assert caller_of(refusal) == variable


def test_an_error_in_a_later_call_names_it():
    @rd.program
    def wrong(out: Mut[Array[int]]):
        relying(out, 1, "shape", cubes=1)
        relying(out, 2, "shape", cubes=1)
        relying(out, -5, "shape", cubes=1)

    with pytest.raises(rd.CompileError) as error:
        wrong(np.zeros(4, np.int64), device="interpret")
    assert "-5" in error.value.location.caller.text


def numpy_llama_step(x, layers, keys, values, cos, sin, at):
    def norm(x, weight):
        return x / np.sqrt((x * x).mean() + 1e-5) * weight

    def rotate(x):
        first, second = np.split(x.reshape(-1, HEAD_SIZE), 2, axis=1)
        return np.hstack([first * cos[at] - second * sin[at], second * cos[at] + first * sin[at]])

    x = x[0].astype(np.float64)
    for layer, layer_keys, layer_values in zip(layers, keys[:, 0], values[:, 0], strict=True):
        normed = norm(x, layer.attention_norm)
        layer_keys[at], layer_values[at] = rotate(layer.key @ normed), (layer.value @ normed).reshape(-1, HEAD_SIZE)
        k, v = (cache[: at + 1].repeat(HEADS // KEY_HEADS, axis=1) for cache in (layer_keys, layer_values))
        weights = np.exp(np.einsum("hd,thd->ht", rotate(layer.query @ normed), k) / HEAD_SIZE**0.5)
        x = x + layer.output @ np.einsum("ht,thd->hd", weights / weights.sum(1, keepdims=True), v).ravel()
        normed = norm(x, layer.mlp_norm)
        gate = layer.gate @ normed
        x = x + layer.down @ (gate / (1 + np.exp(-gate)) * (layer.up @ normed))
    return x[None]


@pytest.mark.parametrize(("name", "layers"), [("interpret", 4), pytest.param("cpu", 80, marks=pytest.mark.slow)])
def test_attention_in_every_layer_is_one_function(name, layers, traces):
    found = llama_step(*llama_arguments(layers), device=name)
    assert_allclose(found, numpy_llama_step(*llama_arguments(layers)), atol=1e-5)
    traced, copies = traces
    # The first layer's batch is a parameter, and the others' is worked out.
    assert traced["attention"] == 3 and copies["attend"] == 1
    assert copies["attend_part"] == 2  # One for each of decoding's tilings.
