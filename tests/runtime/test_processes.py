"""What happens to a process: threads, forks, exits, crashes, interrupts, long runs and huge arrays."""

import atexit
import ctypes
import gc
import itertools
import mmap
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import rudac as rd
from rudac import Array, Comptime, Mut, Tensor, f32, u8
from rudac.lower import iree
from tests.support.devices import present
from tests.support.isolation import isolated, linux_only

pytestmark = linux_only
#: One runs on the caller's thread, and the other on the workers.
SIZES = 5, 1 << 20


@pytest.fixture(params=["cpu", "vulkan"])
def place(request):
    return present(request.param).name


@rd.launch
def scale(x: Array[f32], out: Mut[Array[f32]], factor: Comptime[int]):
    if rd.ABSOLUTE_POS < len(x):
        out[rd.ABSOLUTE_POS] = x[rd.ABSOLUTE_POS] * factor


@rd.program
def scaled(x: Tensor[f32], factor: Comptime[int]) -> Tensor[f32]:
    rd.require(len(x) > 0, "'x' is empty")
    between, out = rd.empty(x.shape, f32), rd.empty(x.shape, f32)
    scale(x, between, -1, elements=len(x))
    scale(between, out, -factor, elements=len(x))
    return out


def is_right(size, factor=2, place="cpu"):
    """Each new factor compiles."""
    x = np.arange(size, dtype=np.float32)
    return np.array_equal(scaled(x, factor, device=place), x * factor)


def works(place="cpu", factor=2):
    return all(is_right(size, factor, place) for size in SIZES)


def compilers():
    """This process's children that have become IREE's compiler."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            number, name, _, parent = path.read_text().split()[:4]
        except OSError:
            continue
        if name == "(iree-compile)" and parent == str(os.getpid()):
            found.append(int(number))
    return found


def when_compiling(action):
    def watch():
        while not (found := compilers()):
            time.sleep(0.001)
        action(found[0])

    threading.Thread(target=watch, daemon=True).start()


def cached():
    return list(Path(os.environ["RUDAC_CACHE_DIR"]).glob("*"))


def forked(check):
    """Start a child that ends as a Python process does, and says whether the check held."""
    if not (child := os.fork()):
        sys.exit(not check())
    return child


@isolated
def test_threads_compile_each_variant_once_and_share_it(place):
    sys.setswitchinterval(1e-5)
    calls = [(size, factor, place) for size in (5, 300_000, 70, 40_000) for factor in (2, 3)] * (
        25 if place == "cpu" else 4
    )
    with mock.patch.object(iree, "compile_module", wraps=iree.compile_module) as compiling:
        with ThreadPoolExecutor(8) as pool:
            assert all(pool.map(is_right, *zip(*calls, strict=True)))
    assert compiling.call_count == 2


@pytest.mark.parametrize("threads", [1, 5])
@isolated
def test_the_number_of_workers(threads):
    os.environ["RUDAC_THREADS"] = "0"
    with pytest.raises(rd.DeviceError, match="RUDAC_THREADS must be a positive integer"):
        works()
    os.environ["RUDAC_THREADS"] = str(threads)
    assert works()
    assert sum("worker" in path.read_text() for path in Path("/proc/self/task").glob("*/comm")) == threads - 1


@isolated
def test_a_forked_child_launches_compiles_and_exits():
    assert works()
    child = forked(lambda: works() and works(factor=3) and not os.waitpid(forked(works), 0)[1])
    assert works() and not os.waitpid(child, 0)[1] and works()


@isolated
def test_forks_beside_threads_that_compile_and_launch():
    """The children wait until the threads are done, so neither may hold anything that the other needs."""
    (waiting, release), children = os.pipe(), []
    with ThreadPoolExecutor(2) as pool:
        threads = [pool.submit(lambda n: all(works(factor=n) for _ in range(50)), factor) for factor in (2, 3)]
        while len(children) < 8:
            time.sleep(0.02)
            if not (child := os.fork()):
                os._exit(not (os.read(waiting, 1) and works() and works(factor=3)))
            children.append(child)
        assert all(thread.result() for thread in threads)
    os.write(release, bytes(len(children)))
    assert not any(os.waitpid(child, 0)[1] for child in children)


@pytest.mark.usefixtures("vulkan")
@isolated
def test_a_child_forked_after_the_use_of_a_gpu():
    x = rd.to_device(np.ones(5, np.float32), "vulkan")

    def in_child():
        for use in x.numpy, lambda: scaled(x, 2):
            with pytest.raises(rd.DeviceError, match="spawn"):
                use()
        try:
            return works() and works("vulkan")
        except rd.DeviceError as error:
            # Lavapipe opens a device here, but a driver need not.
            return "spawn" in str(error)

    assert works("vulkan")
    if not (child := os.fork()):
        sys.exit(7 * in_child())
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    assert works("vulkan") and scaled(x, 2).numpy().tolist() == [2] * 5


class Samples:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        import torch

        return scaled(torch.ones(SIZES[index % 2]), 2 + index // 2).mean()


@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
@isolated
def test_the_workers_of_a_data_loader(start):
    from torch.utils.data import DataLoader

    assert Samples()[1] == 2
    (batch,) = DataLoader(Samples(), 4, num_workers=1, multiprocessing_context=start)
    assert batch.tolist() == [2, 2, 3, 3] and works()


@isolated
def test_exit_with_live_arrays_and_a_launch_under_way(place):
    x, started = rd.to_device(np.ones(SIZES[1], np.float32), place), threading.Event()
    cycle = [x, scaled(x, 2), scaled(x.numpy(), 2, device=place)]
    cycle.append(cycle)
    sys.kept = cycle

    def launch_for_ever():
        while works(place):
            started.set()

    def at_exit():
        started.clear()
        assert started.wait(100) and (scaled(x, 2).numpy() == 2).all()

    for _ in range(3):
        threading.Thread(target=launch_for_ever, daemon=True).start()
    atexit.register(at_exit)


@isolated
def test_a_crash_of_the_compiler_is_an_error():
    when_compiling(lambda compiler: os.kill(compiler, signal.SIGKILL))
    with pytest.raises(rd.CompileError, match="SIGKILL") as caught:
        works()
    assert caught.value.remedy and not cached() and works()


@pytest.mark.parametrize("whole_group", [True, False])
@isolated
def test_ctrl_c_stops_the_compiler(whole_group):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    when_compiling(lambda _: (os.killpg if whole_group else os.kill)(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        works()
    assert not compilers() and not cached() and works()


@isolated
def test_ctrl_c_at_any_stage_of_a_first_call():
    """Each attempt is interrupted a few more calls in, until one gets through."""
    calls = itertools.count()

    def interrupt(frame, event, _):
        # Python reports and ignores an exception in a generator that is being thrown away.
        if not frame.f_code.co_flags & 0x20 and "rudac" in frame.f_code.co_filename and next(calls) == allowed:
            raise KeyboardInterrupt

    for attempts in itertools.count():
        calls, allowed = itertools.count(), attempts + int(1.1**attempts)
        sys.settrace(interrupt)
        try:
            assert is_right(5)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
    assert sorted(path.suffix for path in cached()) == [".record", ".record", ".vmfb"]
    assert attempts > 50 and not os.waitpid(forked(works), 0)[1]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(works, factor=3).result()


def footprint():
    """The bytes that malloc has given out, Python's blocks, mappings, files and threads. Resident memory is noisier."""
    gc.collect()
    statistics = ctypes.CDLL(None).mallinfo2
    statistics.restype = type("Info", (ctypes.Structure,), {"_fields_": [("sizes", ctypes.c_size_t * 10)]})
    sizes, mappings = statistics().sizes, Path("/proc/self/maps").read_text().count("\n")
    held = [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")]
    return np.array([sizes[4] + sizes[7], sys.getallocatedblocks(), mappings, *held])


@pytest.mark.long
@isolated
def test_many_launches_do_not_grow_the_process(place):
    """Sizes, kinds of call and refusals take turns. A leak of 10 bytes in each launch on the CPU would show."""
    x, out = np.ones((2, 20_000), np.float32)
    assert works(place)

    def run(launches):
        for at in range(launches // 4):
            size = 1 + at * 7919 % len(x)
            scale(x[:size], out, 3, elements=size, device=place)
            scale(x[: size // 2 * 2 : 2], out, 3, elements=size, device=place)
            assert scaled(x[:size], 2, device=place)[-1] == 2 and out[size - 1] == 3
            try:
                scaled(x[:0], 2, device=place)
            except rd.ArgumentError:
                continue
            pytest.fail("not refused")

    run(20_000 if place == "cpu" else 100)
    before = footprint()
    run(100_000 if place == "cpu" else 300)
    assert (footprint() - before <= [1 << 20, 5000, 20, 0, 0]).all(), footprint() - before


def sparse(count, dtype):
    """Zeros that take no memory until they are written."""
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    return np.frombuffer(mmap.mmap(-1, count * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE | no_reserve), dtype)


@rd.launch
def bump_units(x: Mut[Array[u8]]):
    if rd.ABSOLUTE_POS < len(x) and x[rd.ABSOLUTE_POS]:
        x[rd.ABSOLUTE_POS] += 1


@rd.launch
def bump_tiles(x: Mut[Array[u8]]):
    if (tile := x.load(rd.CUBE_POS * 4096, 4096)).max():
        x.store(rd.CUBE_POS * 4096, tile + 1, tile > 0)


@rd.launch
def bump_last_row(x: Mut[Tensor[u8]]):
    at = x.shape[0] - 1, x.shape[1] - 8
    x.store(at, x.load(at, (1, 8)) + 1)
    x[at[0], x.shape[1] - 1] += 10


@rd.program
def total(x: Tensor[u8]) -> Tensor[int]:
    return x.sum()


@isolated
def test_arrays_past_two_to_the_31_elements():
    x, marks = sparse(2**31 + 77, np.uint8), [0, 2**31 - 1, 2**31, 2**31 + 76]
    x[marks] = 1, 2, 3, 4
    bump_units(x, elements=len(x))
    bump_tiles(x, cubes=rd.cdiv(len(x), 4096))
    assert x[marks].tolist() == [3, 4, 5, 6] and total(x) == 18

    bump_last_row(square := sparse(70_000**2, np.uint8).reshape(70_000, 70_000), cubes=1)
    assert square[-1, -9:].tolist() == [0, 1, 1, 1, 1, 1, 1, 1, 11]

    v = sparse(3 * 2**31, np.float32).reshape(1, 3, 1, -1)[..., :8]
    v[0, :, 0] = [[1], [3], [8]]
    out = rd.ops.attention(np.zeros_like(v), v, v, causal=True)
    np.testing.assert_allclose(out[0, :, 0, 0], [1, 2, 4], rtol=1e-6)


@pytest.mark.usefixtures("vulkan")
@isolated
def test_vulkan_refuses_an_array_that_it_cannot_address():
    with pytest.raises(rd.DeviceError, match="can address"):
        bump_units(x := sparse(2**31 + 77, np.uint8), elements=len(x), device="vulkan")
    assert works("vulkan")
