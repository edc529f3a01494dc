"""Temporaries share one arena, which is about as large as those that are live at once."""

from dataclasses import replace

import numpy as np
import pytest

import rudac as rd
from rudac import Array, Mut, Tensor, i32
from rudac.runtime import arenas
from tests.support.devices import present

MIB = 1 << 20
#: The elements of an i32 tensor of a mebibyte.
UNIT = MIB // 4


@pytest.fixture
def contexts(monkeypatch):
    """Those that have run, with the latest last."""
    found, note = [], arenas._KeptArenas.note

    def noting(self, context):
        found.append(context)
        note(self, context)

    monkeypatch.setattr(arenas._KeptArenas, "note", noting)
    return found


def kept(context):
    return context.trim_arena(1 << 62)


@rd.launch
def add_in_turn(a: Array[i32], b: Array[i32], out: Mut[Array[i32]]):
    at = rd.ABSOLUTE_POS
    if at < len(out):
        out[at] = a[at % len(a)] + b[at % len(b)]


@rd.program
def added(a: Tensor[i32], b: Tensor[i32], size: int):
    out = rd.empty(size, i32)
    add_in_turn(a, b, out, elements=size)
    return out


@rd.program
def shuffling(x: Tensor[i32], unit: int, steps: int):
    """Buffers of changing sizes swap places, and outlive trips and branches."""
    first = added(x, x, unit)
    a, b = first, x
    for step in range(steps):
        c = added(a, b, unit * (1 + step % 3))
        if step % 4 == 1:
            a = added(added(c, x, unit + 1), b, 2 * unit)
        elif step % 4 == 2:
            a, b = b, a
        else:
            a, b = b, c
    return added(added(a, b, unit), first, 100)


def numpy_shuffling(x, unit, steps):
    def added(a, b, size):
        return np.resize(a, size) + np.resize(b, size)

    first = added(x, x, unit)
    a, b = first, x
    for step in range(steps):
        c = added(a, b, unit * (1 + step % 3))
        if step % 4 == 1:
            a = added(added(c, x, unit + 1), b, 2 * unit)
        else:
            a, b = (b, a) if step % 4 == 2 else (b, c)
    return added(added(a, b, unit), first, 100)


X = np.arange(7, dtype=np.int32)


@pytest.mark.parametrize("name", ["cpu", "vulkan"])
def test_live_temporaries_never_share_memory(name, contexts):
    for unit, steps in (1, 0), (33, 5), (70, 200), (UNIT, 24):
        assert (shuffling(X, unit, steps, device=present(name)) == numpy_shuffling(X, unit, steps)).all()
    # At most 12 MiB are live at once, of the 67 that are allocated.
    assert 7 * MIB < kept(contexts[-1]) <= 15 * MIB


def test_a_device_with_small_buffers_gets_several(monkeypatch, contexts):
    device = present("vulkan")
    small = replace(device.machine, buffer_bytes=3 << 12)
    monkeypatch.setattr(type(device), "machine", property(lambda self: small))
    program = rd.program(shuffling._definition.function)
    assert (program(X, 1 << 10, 24, device=device) == numpy_shuffling(X, 1 << 10, 24)).all()
    assert kept(contexts[-1]) > 2 * small.buffer_bytes
    with pytest.raises(rd.ArgumentError, match="at most 12288 bytes"):
        program(X, 1 + (1 << 10), 24, device=device)


def test_all_modules_together_keep_bounded_memory(monkeypatch, contexts):
    monkeypatch.setattr(arenas, "MAX_KEPT_BYTES", 20 * MIB)
    programs = [rd.program(shuffling._definition.function) for _ in range(3)]
    for program in programs:
        program(X, UNIT, 8, device="cpu")
    assert 0 < kept(contexts[-1]) <= sum(map(kept, set(contexts))) <= 20 * MIB
    assert (programs[0](X, 2 * UNIT, 8, device="cpu") == numpy_shuffling(X, 2 * UNIT, 8)).all()
    assert kept(contexts[-1]) == 0


def test_long_host_code_passes_every_kind_of_value_between_its_pieces(either_host):
    @rd.program
    def long(x: Tensor[i32], n: int, narrow: rd.f32, wide: rd.f64, flag: bool):
        count = i32(0)
        for step in rd.unroll(60):
            if (n >> step) & 1:
                x = added(x, x[1:], len(x))
                narrow, wide, flag, count = narrow * 0.5, wide + 1 / 3, not flag, count - 1
        rd.require(narrow == 2.0**count and flag and abs(wide + count / 3) < 1e-13, "a scalar was lost")
        return x

    wanted = X
    for _ in range(5):
        wanted = wanted + np.resize(wanted[1:], len(X))
    assert (long(X, sum(1 << bit for bit in (0, 20, 30, 47, 59)), 1, 0, False, device="cpu") == wanted).all()
