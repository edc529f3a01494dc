"""Tuples and lists of any length, as parameters and as fields."""

from dataclasses import replace
from typing import Generic, TypeVar

import numpy as np
import pytest

import rudac as rd
from rudac import Comptime, Mut, Tensor, f32
from rudac.cli import main

T = TypeVar("T", bound=rd.Float)


@rd.struct
class Layer:
    w: Tensor[f32]
    gains: tuple[f32, ...]
    bias: Tensor[f32] | None = None
    negates: Comptime[bool] = False


@rd.struct
class Model:
    layers: list[Layer]


@rd.program
def apply(layers: tuple[Layer, ...], x: Tensor[f32], kept: Mut[list[Tensor[f32]]]):
    for layer, out in zip(layers, kept, strict=True):
        x = x * layer.w * sum(layer.gains)
        if layer.bias is not None:
            x = x + layer.bias
        out[:] = -x if layer.negates else x
    return x


@rd.program
def forward(model: Model, x: Tensor[f32], kept: list[Mut[Tensor[f32]]]):
    return apply(model.layers, x, kept)


def model(count):
    rows = np.arange(count * 3, dtype=np.float32).reshape(count, 3) % 3 + 1
    return Model([Layer(w, (0.5, 1.5)[: 1 + at % 2], w if at == 1 else None, at == 1) for at, w in enumerate(rows)])


def expected(model, x):
    for layer in model.layers:
        x = x * layer.w * sum(layer.gains) + (0 if layer.bias is None else layer.bias)
    return x


def test_each_length_has_its_own_variant():
    x = np.ones(3, np.float32)
    for count in 0, 3, 2, 3:
        given, kept = model(count), np.zeros((count, 3), np.float32)
        result = forward(given, x, tuple(kept), device="interpret")
        np.testing.assert_array_equal(result, expected(given, x))
        assert count != 2 or (kept[1] == -result).all()


def test_where_one_list_ends_decides_the_variant():
    @rd.program
    def difference(x: Tensor[f32], plus: list[f32], minus: list[f32]):
        return x + sum(plus) - sum(minus)

    x = np.zeros(1, np.float32)
    assert difference(x, [1, 2], [4], device="interpret") == -1
    assert difference(x, [1], [2, 4], device="interpret") == -5


def test_each_generic_struct_has_its_own_types():
    @rd.struct
    class Scaled(Generic[T]):
        x: Tensor[T]
        scale: T

    @rd.program
    def last(items: list[Scaled]):
        return items[-1].x * items[-1].scale

    items = [Scaled(np.ones(1, dtype), 0.1) for dtype in (np.float16, np.float64)]
    assert last(items, device="interpret") == 0.1


def test_errors_name_the_element():
    x, given, kept = np.ones(3, np.float32), model(3), list(np.zeros((3, 3), np.float32))

    def refused(message, kept=kept, **fields):
        layers = [*given.layers[:2], replace(given.layers[2], **fields)]
        with pytest.raises(rd.ArgumentError, match=message):
            forward(Model(layers), x, kept, device="interpret")

    refused(r"'model.layers\[2\].w' holds f64, but must hold f32", w=np.ones(3))
    refused(r"'model.layers\[2\].w' must be an array", w=1)
    refused(r"'model.layers\[2\].gains' must be a tuple or a list", gains=1.0)
    refused(r"'model.layers\[2\].gains\[0\]' must be a number", gains=["a"])
    refused(r"'kept\[1\]' is Mut, and overlaps 'model.layers\[2\].w'", w=kept[1][:])
    refused(r"'kept\[0\]' is Mut, and overlaps 'kept\[2\]'", kept=[*kept[:2], kept[0][::-1]])
    with pytest.raises(rd.ArgumentError, match=r"'layers\[1\]' must be a Layer"):
        apply([given.layers[0], 3], x, kept[:2], device="interpret")


def test_an_artifact_takes_what_it_was_compiled_for(tmp_path, capsys):
    spec, path = rd.Spec(("n",), f32), str(tmp_path / "forward.vmfb")
    layers = [Layer(spec, (f32,)), Layer(spec, (0.5, f32), spec, negates=True)]
    rd.compile(forward, Model(layers), spec, [spec, spec]).save(path)
    loaded = rd.load(path)
    x, given, kept = np.ones(3, np.float32), model(2), list(np.zeros((2, 3), np.float32))
    first, second = given.layers
    plain = {"layers": [{"w": first.w, "gains": [0.5]}, second]}
    flat = first.w, 0.5, second.w, 1.5, second.bias, x, *kept
    for result in loaded(given, x, kept), loaded(x=x, kept=kept, model=plain), loaded(*flat):
        np.testing.assert_array_equal(result, expected(given, x))

    for layers, message in [
        ([first, second, first], "'model.layers' must be a tuple or a list of 2"),
        ([replace(first, bias=x), second], r"'model.layers\[0\].bias' must be None"),
        ([first, replace(second, negates=False)], r"'model.layers\[1\].negates' must be True"),
        ([first, replace(second, gains=(1, 1))], r"'model.layers\[1\].gains\[0\]' must be 0.5"),
        ([{"gains": [1]}, second], r"'model.layers\[0\].w' is missing"),
    ]:
        with pytest.raises(rd.ArgumentError, match=message):
            loaded(Model(layers), x, kept)

    words = ["2xf32=2", "1", "2xf32=3", "0.5", "2xf32=1", "2xf32=1", "kept[1]=2xf32=0", "kept[0]=2xf32=0"]
    assert not main(["run", path, *words])
    assert "kept[1]: 2xf32=-7 -7" in capsys.readouterr().out
