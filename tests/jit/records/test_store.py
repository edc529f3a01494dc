"""What the key of a record has in it, and what a hit gives back."""

import gc
import sys
import weakref

import numpy as np
import pytest

import rudac as rd
from rudac.jit import toolchain
from rudac.jit.records import store
from rudac.jit.variants import Variants

MAIN = """\
from dataclasses import dataclass
import numpy as np
import rudac as rd

@dataclass(frozen=True)
class Options:
    gain: float

@rd.struct
class Layer:
    weights: rd.Tensor
    bias: rd.Comptime[int]

@rd.func
def double(x):
    return 2 * x

@rd.func
def negate(x):
    return -x

@rd.launch
def kernel(out: rd.Mut[rd.Array[rd.f64]], layer: Layer, options: rd.Comptime, step: rd.Comptime, n: int, free: int):
    total = layer.weights.size + layer.bias + free
    if rd.static(n) > 1:
        total += rd.static(len(layer.weights))
    out[0] = step(total) * options.gain + n
"""
DEFAULTS = {"shape": (2,), "bias": 1, "gain": 1.0, "step": "double", "n": 1, "free": 0}


def check(main, **changes):
    shape, bias, gain, step, n, free = (DEFAULTS | changes).values()
    step, out = getattr(main, step), np.zeros(1)
    main.kernel(out, main.Layer(np.ones(shape), bias), main.Options(gain), step, n, free, cubes=1, device="cpu")
    assert out[0] == step(np.prod(shape) + bias + free + (shape[0] if n > 1 else 0)) * gain + n


def test_a_record_serves_the_calls_that_its_trace_would(start, traces):
    same = [{}, {"shape": (7,)}, {"free": 5}]
    others = [{"shape": (2, 3)}, {"bias": 2}, {"gain": 3.0}, {"step": "negate"}, {"n": 0}, {"n": 2}]
    others.append({"n": 2, "shape": (5,)})
    for changes in *same, *others:
        check(start(main=MAIN), **changes)
        assert bool(traces) == (changes in ({}, *others))
    # In one process, each hit must leave a variant with the right pins.
    main = start(main=MAIN)
    for changes in *others, *same, *others:
        check(main, **changes)
    assert not traces and len(main.kernel._variants) == 1 + len(others)


def test_an_edit_below_the_traced_functions_needs_no_trace(start, traces):
    check(start(main=MAIN))
    check(start(main=MAIN + "\nMORE = 1\n"))
    assert not traces


@pytest.mark.parametrize("other", ["python", "numpy", "rudac", "machine"])
def test_other_software_or_another_machine_traces(start, traces, monkeypatch, other):
    check(start(main=MAIN))
    if other == "python":
        monkeypatch.setattr(sys, "version", "3.99")
    elif other == "numpy":
        monkeypatch.setattr(np, "__version__", "9.0")
    elif other == "rudac":
        monkeypatch.setitem(toolchain._sources().digests, "ops", "edited")
    else:
        monkeypatch.setattr(type(rd.device("cpu").machine), "to_json", lambda _: {})
    check(start(main=MAIN))
    assert traces


def test_nothing_is_recorded_once_rudac_has_changed_on_disk(start, monkeypatch, cache_of_ir):
    monkeypatch.setattr(toolchain, "_IMPORTED_AT", 0)
    monkeypatch.setattr(toolchain, "_sources", toolchain._sources.__wrapped__)
    check(start(main=MAIN))
    assert [path.suffix for path in cache_of_ir.iterdir()] == [".vmfb"]


def test_a_record_that_is_damaged_or_has_lost_its_code_is_a_miss(start, traces, cache_of_ir):
    check(start(main=MAIN))
    records, (module,) = sorted(cache_of_ir.glob("*.record")), cache_of_ir.glob("*.vmfb")
    check(start(main=MAIN), gain=2.0)
    foreign = [path.read_bytes() for path in cache_of_ir.glob("*.record") if path not in records]
    for path in records:
        intact = path.read_bytes()
        for damaged in b"", intact[:-1], intact.replace(b'"', b' "', 1), *foreign:
            path.write_bytes(damaged)
            check(start(main=MAIN))
            assert traces and path.read_bytes() == intact
    module.unlink()
    check(start(main=MAIN))
    assert traces and module.exists()


def test_a_call_keeps_its_latest_plans(start, traces, monkeypatch):
    monkeypatch.setattr(store, "MAX_PLANS", 2)
    main = start(
        main="import rudac as rd\nA, B, C = 0, 1, 2\n@rd.launch\ndef kernel(out: rd.Mut[rd.Array], n: int):\n"
        "    out[0] = A if rd.static(n) == 0 else B if rd.static(n) == 1 else C"
    )
    for n, is_traced in (0, True), (1, True), (0, False), (2, True), (1, False), (0, True):
        main.kernel._variants = Variants()
        traces.clear()
        main.kernel(out := np.zeros(1), n, cubes=1, device="cpu")
        assert out[0] == n and bool(traces) == is_traced


def test_a_hit_keeps_no_function_alive(start, traces):
    check(start(main=MAIN))
    main = start(main=MAIN)
    check(main)
    alive = weakref.ref(main.double.__wrapped__)
    del main.double
    gc.collect()
    assert not traces and alive() is None


def test_an_op_is_not_traced_again(cache_of_ir, traces, monkeypatch):
    q = np.random.default_rng(0).standard_normal((1, 3, 1, 4), np.float32)
    results = []
    for _ in range(2):
        monkeypatch.setattr(rd.ops.attention, "_variants", Variants())
        results.append(rd.ops.attention(q, q, q, causal=True, device="cpu"))
    assert traces == ["attention"] and np.array_equal(*results)
