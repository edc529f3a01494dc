"""Arrays of every layout, grids and limits."""

import ctypes
import itertools
import mmap
import tracemalloc

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal

import rudac as rd
from rudac import Array, Comptime, Mut, Tensor, f32
from tests.support.isolation import isolated, linux_only


@rd.launch
def double(x: Array, out: Mut[Array]):
    out.store(rd.CUBE_POS * 19, x.load(rd.CUBE_POS * 19, 19) * 2)


@rd.launch
def double_2d(x: Tensor, out: Mut[Tensor]):
    at = rd.CUBE_POS_X * 5, rd.CUBE_POS_Y * 19
    out.store(at, x.load(at, (5, 19)) * 2)


@rd.launch
def visit(counts: Mut[Array[int]]):
    counts[(rd.CUBE_POS_Z * rd.CUBE_COUNT_Y + rd.CUBE_POS_Y) * rd.CUBE_COUNT_X + rd.CUBE_POS_X] += rd.CUBE_POS + 1


def numbers(*shape, dtype=np.float32):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


LAYOUTS = {
    "dense": lambda raw: raw.view(np.float32)[:160].reshape(8, 20),
    "transposed": lambda raw: raw.view(np.float32)[:160].reshape(20, 8).T,
    "strided": lambda raw: raw.view(np.float32).reshape(16, 64)[::2, 1:61:3],
    "reversed": lambda raw: raw.view(np.float32)[3:163].reshape(8, 20)[::-1, ::-1],
    "misaligned": lambda raw: raw[1:641].view(np.float32).reshape(8, 20),
    "packed field": lambda raw: raw[:800].view("u1,f4")["f1"].reshape(8, 20),
    "big-endian": lambda raw: raw.view(">f4")[:320:2].reshape(20, 8).T,
    "empty": lambda raw: raw.view(np.float32).reshape(16, 64)[:, :0],
}


@pytest.mark.parametrize("kernel", [double, double_2d])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_writes_reach_the_view_and_nothing_else(kernel, layout, device):
    source, found, wanted = np.full((3, 4096), 0x55, np.uint8)
    x = LAYOUTS[layout](source)
    x[...] = numbers(*x.shape)
    x.flags.writeable = False
    LAYOUTS[layout](wanted)[...] = x * 2
    kernel(x, LAYOUTS[layout](found), cubes=(9, 2), device=device)
    assert_array_equal(found, wanted)


def test_broadcast_and_zero_dimensional_arrays(device):
    out, single = numbers(2, 3), np.array(0, np.float32)
    double(np.broadcast_to(numbers(3), (2, 3)), out, cubes=1, device=device)
    double(np.array(4, np.float32), single, cubes=1, device=device)
    assert (out.tolist(), single) == ([[0, 2, 4]] * 2, 8)


def test_what_cannot_be_written_is_refused(device):
    for out in np.frombuffer(bytes(16), np.float32), as_strided(numbers(4), (4,), (0,)), [0.0] * 4, np.float32(0):
        with pytest.raises(rd.ArgumentError, match="'out'"):
            double(numbers(4), out, cubes=1, device=device)


def test_overlap_is_judged_by_element(device):
    x = numbers(8)
    for pair in (x, x), (x[:5], x[4:]), (x[::-1], x[:1]), (x[::2], x[::3]):
        with pytest.raises(rd.ArgumentError, match="'out' is Mut, and overlaps 'x'"):
            double(*pair, cubes=1, device=device)
    double(x[::2], x[1::2], cubes=1, device=device)
    assert x.tolist() == [0, 0, 2, 4, 4, 8, 6, 12]


@pytest.mark.parametrize("cubes", [0, (3, 0, 2), 1, (3, 5, 7), (1, 65536, 1), (1, 1, 70000), 1_000_003])
def test_each_cube_runs_once(cubes):
    total = int(np.prod(cubes))
    counts = np.zeros(total + 70000, np.int64)
    for _ in range(3):
        visit(counts, cubes=cubes)
    assert_array_equal(counts, np.concatenate([3 * np.arange(1, total + 1), np.zeros(70000)]))


@pytest.mark.parametrize("cubes", [-1, (-2, -2), 2**31, (65536, 65536), (2**32, 2**32), 2**64, 1.5, (), [1] * 4, None])
def test_a_bad_grid_is_refused(cubes, device):
    counts = np.zeros(4, np.int64)
    with pytest.raises(rd.ArgumentError, match="cubes"):
        visit(counts, cubes=cubes, device=device)
    assert not counts.any()


@pytest.mark.parametrize("library", ["numpy", "torch", "dlpack"])
def test_kernels_work_on_the_memory_of_the_caller(library):
    class Capsule:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    wrap = (
        pytest.importorskip("torch").from_numpy
        if library == "torch"
        else Capsule
        if library == "dlpack"
        else np.asarray
    )
    x, out = wrap(numbers(1000, 1000)[:, ::2]), np.zeros((1000, 1000), np.float32)
    double_2d(x, wrap(out[:, 1::2]), cubes=0)
    tracemalloc.start()
    double_2d(x, wrap(out[:, 1::2]), cubes=(200, 27))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < out.nbytes // 20
    assert_array_equal(out[:, 1::2], numbers(1000, 1000)[:, ::2] * 2)
    assert not out[:, ::2].any()


def test_scalars_beyond_the_words_of_a_dispatch():
    @rd.launch
    def gather(values: tuple[(rd.i64, rd.f64, bool, f32) * 12], out: Mut[Array[rd.f64]]):
        for at, value in enumerate(values):
            out[at] = rd.f64(value)

    values = [value for at in range(12) for value in (-(2**40) - at, at / 3, at % 2 == 0, at + 0.5)]
    for size in 48, 1 << 20:  # On the caller, and on the workers.
        gather(values, out := np.zeros(size), cubes=1)
        assert out[:48].tolist() == values


def test_the_limit_on_tensors():
    def summing(count):
        @rd.launch
        def total(xs: tuple[(Array[f32],) * count], out: Mut[Array[f32]]):
            for x in xs:
                out[0] += x[0]

        total(list(numbers(count, 1)), out := numbers(1), cubes=1)
        return out[0]

    assert summing(30) == sum(range(30))
    with pytest.raises(rd.CompileError, match="32 tensors"):
        summing(31)


def test_the_limit_on_scratch():
    @rd.launch
    def centre(x: Mut[Tensor[f32]], size: Comptime[int]):
        tile = x[rd.CUBE_POS].load((0, 0), (size, size)) + 1
        x[rd.CUBE_POS].store((0, 0), tile - tile.T)

    for count, size in (1, 3), (4, 900):  # On the caller, and on the workers.
        centre(x := numbers(count, size, size), 900, cubes=count)
        assert_array_equal(x, numbers(count, size, size) - numbers(count, size, size).swapaxes(1, 2))
    with pytest.raises(rd.CompileError, match="use smaller tiles"):
        centre(x, 2000, cubes=1)


@rd.launch
def product(a: Tensor, b: Tensor, out: Mut[Tensor]):
    at = rd.CUBE_POS_X * 12, rd.CUBE_POS_Y * 32
    out.store(at, a.load((at[0], 0), (12, 24)) @ b.load((0, at[1]), (24, 32)))


def fenced(array, at_end):
    """A copy next to a page that faults on any access."""
    room = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    raw = np.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), np.uint8)
    for page in raw[: mmap.PAGESIZE], raw[-mmap.PAGESIZE :]:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page.ctypes.data), ctypes.c_size_t(len(page)), 0) == 0
    copy = np.ndarray(array.shape, array.dtype, raw, mmap.PAGESIZE + (room - array.nbytes) * at_end)
    copy[...] = array
    return copy


@linux_only
@isolated
def test_no_access_strays_past_an_array():
    for m, k, n in (12, 24, 32), (24, 24, 19), (1, 1, 1), (13, 23, 33), (5, 7, 38), (11, 24, 63):
        for dtype, at_end in itertools.product((np.float32, np.float16, np.int8), (False, True)):
            a, b, b_t = (fenced(numbers(*shape, dtype=dtype) % 3, at_end) for shape in ((m, k), (k, n), (n, k)))
            for kernel in double, double_2d:
                kernel(b, out := fenced(0 * b, at_end), cubes=(40, 4))
                assert_array_equal(out, b * 2)
            for right in b, b_t.T:
                product(a, right, out := fenced(np.zeros((m, n), dtype), at_end), cubes=(3, 3))
                assert_array_equal(out, a @ right)
