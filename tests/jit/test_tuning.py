"""`rd.autotune` and `rd.benchmark`."""

import numpy as np
import pytest

import rudac as rd
from rudac import Array, Comptime, Mut
from rudac.jit import tuning

CONFIGS = [{"size": 8, "delay": 20000}, {"size": 0, "delay": 0}, {"size": 16, "delay": 0}]


def bump(x: Mut[Array[rd.f32]], step: rd.f32, size: Comptime[int], delay: Comptime[int]):
    for _ in range(delay):
        step = rd.sqrt(step * step)
    x.store(rd.CUBE_POS * size, x.load(rd.CUBE_POS * size, size) + step)


def grid(arguments):
    return rd.cdiv(len(arguments["x"]), max(arguments["size"], 1))


@pytest.fixture
def races(monkeypatch):
    """Counts the configurations that are timed, in a cache with no earlier choice."""
    for path in tuning.cache.cache_directory().glob("*.json"):
        path.unlink()
    timed, measure = [], tuning.Tuned._time
    monkeypatch.setattr(tuning.Tuned, "_time", lambda *args: timed.append(args) or measure(*args))
    return timed


def tuned(configs=CONFIGS):
    return rd.autotune(configs, seconds=0)(rd.launch(bump))


def test_the_first_call_adds_once(races, op_device):
    kernel, room = tuned(), np.zeros(80, np.float32)
    kernel(room[::-2], 1.0, cubes=grid, device=op_device)
    assert room.tolist() == [0, 1] * 40
    kernel(there := rd.to_device(room, op_device), 2.0, cubes=grid)
    assert there.numpy().tolist() == [2, 3] * 40


def test_the_fastest_serves_its_size_class_and_outlives_its_kernel(races):
    kernel = tuned()
    for length, total in (40, 3), (63, 3), (64, 6):
        kernel(np.zeros(length, np.float32), 1.0, cubes=grid)
        assert len(races) == total
    tuned()(np.zeros(50, np.float32), 1.0, cubes=grid)
    assert len(races) == 6
    for path in tuning.cache.cache_directory().glob("*.json"):
        path.write_bytes(b"\xff{")
    assert tuned().best(np.zeros(50, np.float32), 1.0, cubes=grid) == CONFIGS[2]
    assert len(races) == 9


def test_units_and_programs_can_be_tuned():
    @rd.autotune([{"units": 8}, {"units": 4096}], seconds=0)
    @rd.launch
    def mark(x: Mut[Array[int]]):
        if rd.ABSOLUTE_POS < len(x):
            x[rd.ABSOLUTE_POS] += rd.CUBE_DIM

    @rd.autotune([{"size": 16}], seconds=0)
    @rd.program
    def bumped(x: Array[rd.f32], size: Comptime[int]):
        KERNEL(out := x * 1, 1.0, size, 0, cubes=rd.cdiv(len(x), size))
        return out

    mark(x := np.zeros(3, int), elements=3)
    assert x.tolist() == [8, 8, 8]
    assert bumped(np.float32([1, 2])).tolist() == [2, 3]


KERNEL = tuned()


def test_mistakes_are_refused_before_anything_is_written(races):
    @rd.program
    def caller(x: Mut[Array[rd.f32]]):
        KERNEL(x, 1.0, cubes=1)

    x = np.zeros(4, np.float32)
    for error, message, attempt in (
        (rd.ArgumentError, "'size' is tuned", lambda: KERNEL(x, 1.0, size=4, cubes=1)),
        (rd.ArgumentError, "'step', which is no Comptime", lambda: tuned([{"step": 1}])(x, cubes=1)),
        (rd.ArgumentError, "needs cubes=", lambda: KERNEL(x, 1.0)),
        (rd.ArgumentError, "list of dicts", lambda: rd.autotune([])),
        (rd.CompileError, "goes above", lambda: rd.autotune(CONFIGS)(bump)),
        (rd.CompileError, "tile", lambda: tuned(CONFIGS[1:2])(x, 1.0, cubes=1)),
        (rd.CompileError, "size", lambda: caller(x)),
        (rd.ArgumentError, "times a function", lambda: rd.benchmark(None)),
    ):
        with pytest.raises(error, match=message):
            attempt()
    assert not x.any()


def test_benchmark_leaves_out_the_first_call_and_the_setup(monkeypatch):
    clock, costs = [0.0], iter([9, 0.002, 0.004, 0.001])

    def spend(seconds):
        clock[0] += seconds

    monkeypatch.setattr("rudac.jit.timing.perf_counter", lambda: clock[0])
    timing = rd.benchmark(lambda: spend(next(costs)), 0, setup=lambda: spend(5))
    assert (float(timing), str(timing)) == (pytest.approx(0.002), "2.0 ms (from 1.0 to 4.0, in 3 calls)")


def test_compiling_a_tuned_kernel_asks_for_a_configuration():
    with pytest.raises(rd.ArgumentError, match=r"\*\*bump.best"):
        rd.compile(tuned(), np.zeros(4, np.float32), 1.0)
