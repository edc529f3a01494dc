"""A kernel's variants are bounded, and keep nothing of the user's alive."""

import gc
import tracemalloc
import weakref
from typing import Any

import numpy as np
import pytest

import rudac as rd
from rudac import Array, Comptime, Mut, f64
from rudac.jit import variants

TABLE = np.zeros(1)
STEP: Any = None


def result(kernel, *args):
    out = np.zeros(1)
    kernel(out, *args, cubes=1, device="interpret")
    return out[0]


def test_the_variants_that_were_used_last_stay(monkeypatch, traces):
    monkeypatch.setattr(variants, "MAX_VARIANTS", 4)

    @rd.launch
    def kernel(out: Mut[Array[f64]], fixed: Comptime[int], pinned: int):
        out[0] = fixed + rd.static(pinned) + STEP

    for step in range(1, 13):
        for values in (0, 0, 0), [step * (step % 3 == at) for at in range(3)]:
            monkeypatch.setitem(globals(), "STEP", values[2])
            assert result(kernel, *values[:2]) == sum(values)
    assert len(kernel._variants) == 4 and len(traces) == 1 + 12


@pytest.mark.parametrize("how", ["changed", "replaced", "passed", "pinned"])
def test_few_copies_of_a_large_array_are_kept(how, monkeypatch):
    @rd.launch
    def kernel(out: Mut[Array[f64]], given: Comptime[Any], pinned: int):
        out[0] = (TABLE if given is None else given)[3] + rd.static(pinned)

    monkeypatch.setitem(globals(), "TABLE", np.zeros(1 << 19))
    result(kernel, None, 0)
    tracemalloc.start()
    try:
        for step in range(12):
            if how == "replaced":
                globals()["TABLE"] = TABLE.copy()
            TABLE[3] = step * (how != "pinned")
            assert result(kernel, TABLE if how == "passed" else None, step * (how == "pinned")) == step
        gc.collect()
        assert tracemalloc.get_traced_memory()[0] < 4.5 * TABLE.nbytes
    finally:
        tracemalloc.stop()


def test_variants_that_read_one_large_array_all_stay(monkeypatch, traces):
    @rd.launch
    def kernel(out: Mut[Array[f64]], at: Comptime[int]):
        out[0] = TABLE[at]

    monkeypatch.setitem(globals(), "TABLE", np.arange(float(1 << 19)))
    assert [result(kernel, at) for at in [*range(5)] * 2] == [*range(5)] * 2 and len(traces) == 5


class Layer:
    """It owns a function that reads it."""

    def __init__(self, gain):
        self.gain = gain

        @rd.func
        def apply(x):
            return x * self.gain + self.offset()

        self.apply = apply

    def offset(self):
        return self.gain


@pytest.mark.parametrize("how", ["argument", "tuple", "global"])
def test_a_function_made_for_one_call_is_freed_with_its_variant(how):
    @rd.launch
    def kernel(out: Mut[Array[f64]], given: Comptime[Any]):
        out[0] = (STEP if given is None else given[0] if isinstance(given, tuple) else given)(10)

    for gain in range(3):
        layer = Layer(gain)
        globals()["STEP"], alive = layer.apply, weakref.ref(layer)
        assert result(kernel, {"argument": STEP, "tuple": (STEP,), "global": None}[how]) == 11 * gain
        globals()["STEP"] = layer = None
        gc.collect()
        assert alive() is None and len(kernel._variants) == 1


def test_a_kernel_keeps_no_local_that_its_annotations_do_not_name():
    def make(t):
        @rd.launch
        def kernel(out: "Mut[Array[f64]]"):
            out[0] = 1

        return kernel, weakref.ref(t)

    kernel, alive = make(np.zeros(1))
    assert result(kernel) == 1 and alive() is None
