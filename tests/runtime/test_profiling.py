"""`rd.profile`, and rudac's calls in torch's own profiler."""

import contextvars
import gc
import linecache
import signal
import threading
from pathlib import Path
from time import perf_counter

import numpy as np
import pytest

import rudac as rd
from rudac import Array, Mut, Tensor, f32
from rudac.runtime.drivers.cpu import runnable_targets
from rudac.runtime.profiling import Launch
from tests.support import ROOT
from tests.support.devices import present
from tests.support.stock_iree import run_module


@rd.launch
def bump(x: Mut[Array[f32]], at: int) -> None:
    x[at] += 1


@rd.program
def twice(x: Mut[Tensor[f32]]) -> None:
    bump(x, 0, cubes=1)
    bump(x, 1, cubes=1)


@rd.program
def step(x: Mut[Tensor[f32]], count: int, at: int) -> Tensor[f32]:
    for trip in range(count):
        bump(x, at, cubes=1)
        bump(x, 2, cubes=trip % 2)
    twice(x)
    twice(x)
    gated = rd.ops.sigmoid_gate(x, x)
    return gated.sum()


def lines(profile):
    return [linecache.getline(__file__, launch.line).strip() for launch in profile.launches]


def zeros():
    return np.zeros(4, np.float32)


def assert_lists_step(profile, file=__file__):
    """The call was `step(x, 2, 3)`. A launch of no cubes does not run."""
    in_loop = ["bump(x, at, cubes=1)"] * 2 + ["bump(x, 2, cubes=trip % 2)"]
    in_twice = ["bump(x, 0, cubes=1)", "bump(x, 1, cubes=1)"]
    assert lines(profile)[:8] == [*in_loop, *in_twice, *in_twice, "gated = rd.ops.sigmoid_gate(x, x)"]
    assert set(lines(profile)[8:]) == {"return gated.sum()"}
    assert [launch.name for launch in profile.launches[:7]] == ["bump"] * 7
    assert all(launch.file == file and launch.seconds > 0 for launch in profile.launches)


@pytest.mark.parametrize("name", ["interpret", "cpu", "vulkan", "cuda", "cuda:sm_80"])
def test_each_launch_is_listed_with_the_users_line(name):
    device = present(name)
    wanted = step(zeros(), 2, 3, device=device)
    x, start = zeros(), perf_counter()
    with rd.profile() as profile:
        assert step(x, 2, 3, device=device) == wanted
    assert sum(launch.seconds for launch in profile.launches) < perf_counter() - start
    assert x.tolist() == [2, 2, 1, 2]
    step(x, 2, 3, device=device)
    assert_lists_step(profile)


def test_an_artifact_is_profiled_and_still_runs_under_stock_tools(tmp_path):
    rd.compile(step, zeros(), int, int).save(path := tmp_path / "step.vmfb")
    assert str(ROOT).encode() not in path.read_bytes()
    with rd.profile() as profile:
        total = rd.load(path)(zeros(), 2, 3)
    assert_lists_step(profile, file=Path(__file__).name)
    result, x = run_module(path, "step", zeros(), 2, 3, outputs=2)
    assert result == total and x.tolist() == [2, 2, 1, 2]


def test_an_older_artifact_counts_as_one_launch():
    if "x86-64-v3" not in runnable_targets():
        pytest.skip("the file has no code for this CPU")
    loaded = rd.load(ROOT / "tests" / "fixtures" / "format1.vmfb", "cpu")
    x, w = np.ones((3, 64), np.float32), np.ones((64, 32), np.float32)
    with rd.profile() as profile:
        loaded(x, w)
    assert lines(profile) == ["loaded(x, w)"] and profile.launches[0].name == loaded.signature.name


def test_a_kernel_or_an_op_that_python_calls_has_that_line(device):
    x = zeros()
    with rd.profile() as profile:
        bump(x, 0, cubes=1, device=device)
        rd.ops.sigmoid_gate(x, x, device=device)
    assert lines(profile) == ["bump(x, 0, cubes=1, device=device)", "rd.ops.sigmoid_gate(x, x, device=device)"]
    assert {launch.file for launch in profile.launches} == {__file__}


def test_a_bound_call_is_profiled(device):
    bound = step.bind(x=zeros(), device=device)
    bound(count=2, at=3)
    with rd.profile() as profile:
        bound(count=2, at=3)
    assert_lists_step(profile)


def test_launches_before_an_error_are_kept_and_the_next_call_is_right(device):
    with pytest.raises(rd.KernelFault), rd.profile() as failed:
        step(zeros(), 2, 99, device=device)
    assert lines(failed)[0] == "bump(x, at, cubes=1)"
    listed = list(failed.launches)
    step(zeros(), 2, 3, device=device)
    with rd.profile() as profile:
        step(zeros(), 2, 3, device=device)
    assert_lists_step(profile)
    assert failed.launches == listed


def test_profiles_nest_and_may_close_in_any_order():
    first, second = rd.profile(), rd.profile()
    outer = first.__enter__()
    bump(zeros(), 0, cubes=1)
    inner = second.__enter__()
    bump(zeros(), 0, cubes=1)
    later = contextvars.copy_context()
    first.__exit__(None, None, None)
    bump(zeros(), 0, cubes=1)
    bump(zeros(), 0, cubes=1)
    second.__exit__(None, None, None)
    bump(zeros(), 0, cubes=1)
    later.run(bump, zeros(), 0, cubes=1)
    assert (len(outer.launches), len(inner.launches)) == (2, 3) and outer.launches[1] == inner.launches[0]


def test_each_thread_has_its_own_launches():
    profiles = []

    def profiled():
        for _ in range(30):
            with rd.profile() as profile:
                step(zeros(), 2, 3)
            profiles.append(profile)

    def plain():
        for _ in range(30):
            step(zeros(), 5, 0)

    threads = [threading.Thread(target=target) for target in (profiled, plain, profiled)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(profiles) == 60
    for profile in profiles:
        assert_lists_step(profile)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer's signal")
def test_a_signals_exception_is_not_lost_in_a_profiled_call():
    class Alarm(Exception):
        pass

    rung = threading.Event()

    def ring(*_):
        rung.set()
        raise Alarm

    step(x := zeros(), 2, 3)
    handler = signal.signal(signal.SIGVTALRM, ring)
    # Python drops an exception that is raised in one of the collector's callbacks, and hypothesis installs one.
    gc.disable()
    try:
        with pytest.raises(Alarm), rd.profile():
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.005)
            while not rung.is_set():
                step(x, 5000, 3)
    finally:
        gc.enable()
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, handler)


def test_the_trials_of_autotuning_are_left_out(monkeypatch, tmp_path):
    monkeypatch.setenv("RUDAC_CACHE_DIR", str(tmp_path))

    @rd.autotune([{"at": 0}], seconds=0)
    @rd.launch
    def mark(x: Mut[Array[f32]], at: rd.Comptime[int]) -> None:
        x[at] = 1

    with rd.profile() as profile:
        mark(zeros(), cubes=1)
    assert lines(profile) == ["mark(zeros(), cubes=1)"]


def test_the_table_sums_by_kernel_and_line_with_the_slowest_first():
    profile = rd.Profile()
    assert str(profile).split() == ["ms", "share", "launches", "kernel", "line", "0.000", "0.0%", "0", "total"]
    for name, seconds, line in ("norm", 0.001, 7), ("matmul", 0.002, 9), ("norm", 0.0005, 12), ("norm", 0.0065, 7):
        profile.launches.append(Launch(name, seconds, "/home/me/model.py", line))
    assert str(profile).splitlines() == [
        "    ms   share  launches  kernel  line",
        " 7.500   75.0%         2  norm    model.py:7",
        " 2.000   20.0%         1  matmul  model.py:9",
        " 0.500    5.0%         1  norm    model.py:12",
        "10.000  100.0%         4  total",
    ]


def test_calls_show_by_name_in_torchs_profiler():
    torch = pytest.importorskip("torch")
    x = zeros()
    loaded = rd.load(ROOT / "tests" / "fixtures" / "format1.vmfb", "cpu") if "x86-64-v3" in runnable_targets() else None
    bound = step.bind(x=x)
    bound(count=2, at=3)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        bump(x, 0, cubes=1)
        with pytest.raises(rd.KernelFault):
            bump(x, 9, cubes=1)
        step(x, 2, 3, device="interpret")
        bound(count=2, at=3)
        rd.ops.sigmoid_gate(x, x)
        if loaded:
            loaded(np.ones((3, 64), np.float32), np.ones((64, 32), np.float32))
    names = ["bump", "bump", "step", "step", "sigmoid_gate", *([loaded.signature.name] if loaded else [])]
    events = [event for event in profile.events() if event.name.startswith("rudac")]
    assert [event.name for event in events] == [f"rudac.{name}" for name in names]
    assert all(event.cpu_parent is None for event in events)
