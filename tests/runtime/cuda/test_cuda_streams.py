"""Launches on `DeviceArray`s, which return before they have run, and what becomes of their faults."""

import copy
import gc
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import rudac as rd
from rudac.runtime.artifacts import description
from tests.runtime.cuda.kernels import bump, look_up, mark, twice_bumped
from tests.support import ROOT
from tools.cuda_stand_in import control


def marking(device, index):
    return rd.to_device(np.zeros(4, np.float32), device), rd.to_device(np.int32([0, index]), device)


def test_a_chain_of_launches_never_waits(stand_in):
    x = rd.to_device(np.arange(5, dtype=np.float32), stand_in)
    twice_bumped(x)
    with control.log() as calls:
        # Each temporary and each result but the last is freed while its launches are still queued.
        out = twice_bumped(twice_bumped(twice_bumped(x)))
    assert [call for call in calls if call.startswith((*control.WAITS, "cuMemAlloc_v2", "cuMemFree_v2"))] == []
    assert out.numpy().tolist() == [8 * value + 28 for value in range(5)]
    del out
    assert sum(call.startswith("cuMemAllocFromPool") for call in calls) == 1 + sum(
        "cuMemFreeAsync" in call for call in calls
    )


@pytest.mark.parametrize("finder", ["synchronize", "numpy", "a call that waits"])
def test_a_late_fault_is_raised_once_with_its_line(stand_in, finder):
    x, where = marking(stand_in, 7)
    on_host = np.zeros(4, np.float32)
    bump(on_host, elements=4, device=stand_in)
    find = {"synchronize": rd.synchronize, "numpy": x.numpy}.get(
        finder, lambda: bump(on_host, elements=4, device=stand_in)
    )
    with pytest.raises(rd.KernelFault, match=r"(?s)written out of range.*x\[where\["):
        mark(x, where, elements=2)
        find()
    find()
    assert x.numpy().tolist() == [1, 0, 0, 0]


def test_the_next_launch_raises_a_fault_that_has_come_in(stand_in):
    x, where = marking(stand_in, 7)
    bump(x, elements=4)
    mark(x, where, elements=2)
    control.call("cuCtxSynchronize")
    with pytest.raises(rd.KernelFault):
        bump(x, elements=4)
    assert x.numpy().tolist() == [1, 1, 1, 1]


def test_no_fault_is_lost(stand_in):
    for count in 3, 100, 2:
        arguments = [marking(stand_in, 10 + number) for number in range(count)]
        kernel = rd.program(look_up.__wrapped__)
        kernel(*marking(stand_in, 1))
        for x, where in arguments:
            kernel(x, where)
        del kernel
        gc.collect()
        with pytest.raises(rd.KernelFault, match=r"^index 10 is out") as raised:
            rd.synchronize()
        notes = raised.value.__notes__
        assert sum("faulted too" in note for note in notes) == min(count, 64) - 1
        assert ("At least 64" in notes[-1]) == (count > 64)


def run_script(script, **variables):
    prelude = "import numpy as np, rudac as rd; from tests.runtime.cuda.kernels import *\n"
    command = [sys.executable, "-c", prelude + script]
    return subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=120)


def test_a_fault_at_the_end_is_printed_unless_launches_block(stand_in):
    script = (
        "mark(rd.to_device(np.zeros(4, 'f4'), 'cuda'), rd.to_device(np.int32([7]), 'cuda'), elements=1); print('on')"
    )
    late, at_once = run_script(script), run_script(script, CUDA_LAUNCH_BLOCKING="1")
    assert late.stdout == "on\n" and "KernelFault" in late.stderr
    assert at_once.stdout == "" and at_once.returncode == 1 and at_once.stderr.count("KernelFault") == 1


def test_a_thread_keeps_its_own_context(stand_in):
    def launch():
        out = twice_bumped(np.float32([1]), device=stand_in)
        return out.tolist(), control.create("cuCtxGetCurrent")

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(launch).result() == ([6], 0)


def test_a_forked_child_is_told_to_spawn(stand_in):
    script = """
import os
x = rd.to_device(np.float32([1]), "cuda")
if os.fork() == 0:
    del x
    twice_bumped(np.float32([1]), device="cuda")
os.wait()
print(x.numpy())
"""
    run = run_script(script)
    assert run.stdout == "[1.]\n" and "'spawn' method" in run.stderr and "Exception ignored" not in run.stderr


def test_no_second_owner_of_an_arrays_memory_is_made(stand_in):
    with pytest.raises(TypeError, match="cannot be pickled or copied"):
        copy.deepcopy(rd.to_device(np.zeros(4), stand_in))


def test_running_out_of_memory_writes_nothing(stand_in):
    @rd.program
    def greedy(x: rd.Mut[rd.Tensor[rd.f32]], count: rd.i64):
        bump(x, elements=len(x))
        bump(rd.empty(count, rd.f32), elements=1)

    x = rd.to_device(np.zeros(4, np.float32), stand_in)
    for count in 1 << 31, 1 << 44:
        with pytest.raises(rd.DeviceError, match="out of memory"):
            greedy(x, count)
    greedy(x, 5)
    assert x.numpy().tolist() == [1] * 4


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("cuda") / "twice.vmfb"
    rd.compile(twice_bumped, rd.Spec(("n",), rd.f32), target=["cuda:sm_75", "cpu"]).save(path)
    return path


def test_one_file_runs_here_and_in_stock_iree(stand_in, saved):
    assert rd.load(saved, device=stand_in)(np.float32([1, 2, 3])).tolist() == [6, 8, 10]
    command = [shutil.which("iree-run-module", path=Path(sys.executable).parent), "--device=cuda"]
    command += [f"--module={saved}", "--function=twice_bumped", "--input=3xf32=1 2 3"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert "3xf32=6 8 10" in run.stdout, run.stderr


def test_a_file_that_lists_no_commands_runs_through_iree(stand_in, saved, tmp_path):
    data = saved.read_bytes().replace(b"$commands", b"$commandz")
    checksum = data.partition(b'"sha256": "')[2][:64]
    (tmp_path / "plain.vmfb").write_bytes(description.seal(data.replace(checksum, b"0" * 64)))
    loaded, x = rd.load(tmp_path / "plain.vmfb", device=stand_in), rd.to_device(np.float32([0, 1, 2]), stand_in)
    bump(x, elements=3)
    assert loaded(x).numpy().tolist() == loaded(np.float32([1, 2, 3])).tolist() == [6, 8, 10]


# Other machines


CARDS_SCRIPT = """
cards = [device for device in rd.devices() if device.driver == "cuda"]
print([(card.name, str(card.machine), card.machine.shared_bytes >> 10) for card in cards])
for name in "cuda", "cuda:2":
    x = rd.to_device(np.float32([1, 2]), name)
    print(x.device.name, twice_bumped(twice_bumped(x)).numpy())
rd.device("cuda:0")
"""


def test_odd_cards_and_only_the_versioned_library(stand_in, tmp_path):
    folder, *others = os.environ["LD_LIBRARY_PATH"].split(os.pathsep)
    (tmp_path / "libcuda.so.1").symlink_to(Path(folder, "libcuda.so.1"))
    paths = os.pathsep.join([str(tmp_path), *others])
    run = run_script(CARDS_SCRIPT, CUDA_STAND_IN_CARDS="sm_61,sm_75,sm_89-no-pools", LD_LIBRARY_PATH=paths)
    assert run.stdout.splitlines() == [
        "[('cuda:1', 'cuda:sm_75', 64), ('cuda:2', 'cuda:sm_89', 99)]",
        "cuda:1 [16. 20.]",
        "cuda:2 [16. 20.]",
    ], run.stderr
    assert "card 0 is sm_61, and the oldest supported is sm_70" in run.stderr and "stand-in" not in run.stderr
