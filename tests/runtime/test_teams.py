"""The threads that help with launches on the CPU."""

import contextlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import rudac as rd
from rudac import Array, Mut, f32, i32
from rudac.runtime.drivers import native
from rudac.runtime.interop.torch_threads import following_torch
from tests.support.isolation import isolated, linux_only

pytestmark = linux_only
SIZE = 1 << 17


@rd.launch
def reverse(x: Array[i32], out: Mut[Array[i32]]):
    """Each cube reads what another wrote in the launch before, and passes it through its scratch memory."""
    held = rd.shared(2048, i32)
    held[rd.UNIT_POS] = x[len(x) - 1 - rd.ABSOLUTE_POS] + 1
    rd.sync_cube()
    out[rd.CUBE_POS * 256 + 255 - rd.UNIT_POS] = held[255 - rd.UNIT_POS]


@rd.program
def relay(x: Mut[Array[i32]], y: Mut[Array[i32]], rounds: int, tag: rd.Comptime[int] = 0):
    for _ in range(rounds):
        reverse(x, y, cubes=len(x) // 256, units=256)
        reverse(y, x, cubes=len(x) // 256, units=256)


def is_right(size=SIZE, rounds=100, tag=0):
    x = np.arange(size, dtype=np.int32)
    relay(x, np.empty_like(x), rounds, tag)
    return np.array_equal(x, np.arange(size) + 2 * rounds)


def helpers():
    found = []
    for task in Path("/proc/self/task").iterdir():
        # Another thread may have just ended.
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if "rudac-worker" in (task / "comm").read_text():
                found.append(task)
    return found


def all_fall_asleep():
    for _ in range(2000):
        if all((task / "stat").read_text().split()[2] == "S" for task in helpers()):
            return True
        time.sleep(0.005)
    return False


@isolated
@pytest.mark.long
def test_more_callers_and_workers_than_there_are_cores():
    os.environ["RUDAC_THREADS"] = "7"
    with ThreadPoolExecutor(12) as pool:
        # Each tag is a module of its own, so these run at once, and are more than the team has jobs.
        assert all(pool.map(is_right, [SIZE, 1 << 14, 768] * 8, [30] * 24, [*range(12)] * 2))
    assert len(helpers()) == 6 and all_fall_asleep()


@isolated
def test_host_code_in_the_virtual_machine_launches_on_irees_workers():
    os.environ["RUDAC_THREADS"] = "3"
    with mock.patch.object(native, "runs_host_code", return_value=False):
        assert is_right() and not helpers()
        with pytest.raises(rd.KernelFault, match="out of range"):
            relay(np.zeros(SIZE, np.int32), np.zeros(SIZE // 2, np.int32), 1)


@rd.launch(flush_denormals=True)
def flushing(x: Mut[Array[f32]]):
    start = rd.CUBE_POS * 64
    x.store(start, x.load(start, 64) * 0.5)


@isolated
def test_helpers_flush_denormals_as_the_caller_does():
    os.environ["RUDAC_THREADS"] = "3"
    for _ in range(10):
        x = np.full(1 << 21, 2e-38, np.float32)
        flushing(x, cubes=len(x) // 64)
        assert not x.any()


@pytest.mark.parametrize("threads", [2, 5])
def test_torchs_own_threads_help(threads):
    torch = pytest.importorskip("torch")
    before, existing = torch.get_num_threads(), len(helpers())
    torch.set_num_threads(threads)
    try:
        for _ in range(5):
            with following_torch():
                assert is_right(rounds=10)
                with pytest.raises(rd.KernelFault):
                    relay(np.zeros(SIZE, np.int32), np.zeros(SIZE // 2, np.int32), 1)
            assert torch.ones(1 << 20).sum() == 1 << 20
    finally:
        torch.set_num_threads(before)
    assert "RUDAC_THREADS" in os.environ or len(helpers()) == existing
