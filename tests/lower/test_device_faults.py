"""What goes wrong in a kernel is raised on every device, with the line that did it."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rudac as rd
from rudac import Array, Mut, Tensor, f32, i32
from tests.support.devices import present


@pytest.fixture(params=["interpret", "cpu", "vulkan", "cuda:sm_80"])
def everywhere(request):
    return present(request.param)


def faulty_line(call, *args, **options):
    with pytest.raises(rd.KernelFault) as caught:
        call(*args, **options)
    return caught.value.location.text.strip()


@rd.launch
def unit_steps(x: Mut[Array[i32]], picks: Array[i32], read: int, write: int, update: int, divisor: i32) -> None:
    i = rd.ABSOLUTE_POS
    if i < len(picks):
        adjacent = picks[i + read]
        x[picks[i] + write] = adjacent
        rd.atomic_add(x, update + len(picks), 1)
        x[i] += 100 // (divisor + picks[i])


@pytest.mark.parametrize(
    ("arguments", "line"),
    [
        ((1, 0, 0, 1), "adjacent = picks[i + read]"),
        ((-1, 0, 0, 1), "adjacent = picks[i + read]"),
        ((0, 1000, 0, 1), "x[picks[i] + write] = adjacent"),
        ((0, 0, 1, 1), "rd.atomic_add(x, update + len(picks), 1)"),
        ((0, 0, 0, -299), "x[i] += 100 // (divisor + picks[i])"),
    ],
)
def test_a_unit_kernel_names_the_line_and_then_runs_again(everywhere, arguments, line):
    picks = np.arange(300, dtype=np.int32)
    assert faulty_line(unit_steps, np.zeros(301, np.int32), picks, *arguments, elements=300, device=everywhere) == line
    unit_steps(x := np.zeros(301, np.int32), picks, 0, 0, 0, 1, elements=300, device=everywhere)
    assert x.tolist() == [*(picks + 100 // (picks + 1)), 300]


@rd.launch
def tile_steps(x: Tensor[i32], out: Mut[Tensor[i32]], read: int, write: int, row: int, pick: int, shift: i32) -> None:
    first = x[0, read]
    out[1, write] = first
    tile = x[row].load(0, 16, fill=1)
    picked = tile[pick]
    out[0].store(0, picked // (tile + shift))


@pytest.mark.parametrize(
    ("arguments", "line"),
    [
        ((10, 0, 0, 0, 0), "first = x[0, read]"),
        ((0, 10, 0, 0, 0), "out[1, write] = first"),
        ((0, 0, 2, 0, 0), "tile = x[row].load(0, 16, fill=1)"),
        ((0, 0, 0, 16, 0), "picked = tile[pick]"),
        ((0, 0, 0, 0, -7), "out[0].store(0, picked // (tile + shift))"),
    ],
)
def test_a_tile_kernel_names_the_line_and_then_runs_again(everywhere, arguments, line):
    x, out = np.arange(1, 21, dtype=np.int32).reshape(2, 10), np.zeros((2, 10), np.int32)
    assert faulty_line(tile_steps, x, out, *arguments, cubes=1, device=everywhere) == line
    tile_steps(x, out, 2, 3, 0, 9, 0, cubes=1, device=everywhere)
    assert (out[0].tolist(), out[1, 3]) == ((10 // x[0]).tolist(), 3)


@rd.launch
def put(x: Mut[Array[f32]], at: int) -> None:
    x[at] += 1


@rd.program
def many_launches(x: Mut[Tensor[f32]], wrong: int, parts: int) -> None:
    for step in range(150 // parts):
        put(x, len(x) if step == wrong else 0, cubes=1)


@pytest.mark.parametrize("wrong", [0, 63, 64, 149])
def test_a_fault_in_any_launch_of_a_program_is_raised(everywhere, wrong):
    assert faulty_line(many_launches, np.zeros(1, np.float32), wrong, 1, device=everywhere) == "x[at] += 1"
    many_launches(x := np.zeros(1, np.float32), -1, 1, device=everywhere)
    assert x == 150


def test_a_division_by_zero_on_the_host_writes_nothing(everywhere):
    x = np.zeros(1, np.float32)
    assert faulty_line(many_launches, x, -1, 0, device=everywhere) == "for step in range(150 // parts):"
    assert x == 0


def test_a_loop_that_waits_for_an_element_past_the_end_stops(everywhere):
    @rd.launch
    def find(x: Array[i32], out: Mut[Array[i32]]) -> None:
        at = 0
        while x[at] != 7:
            at += 1
        out[0] = at

    out = np.zeros(1, np.int32)
    assert faulty_line(find, np.ones(5, np.int32), out, cubes=1, device=everywhere) == "while x[at] != 7:"
    find(np.arange(2000, 0, -1, dtype=np.int32), out, cubes=1, device=everywhere)
    assert out == 1993


def test_equal_kernels_share_their_code_but_not_their_lines():
    @rd.launch
    def copy(x: Mut[Array[f32]], at: int) -> None:
        x[at] = 1  # first

    first = copy

    @rd.launch
    def copy(x: Mut[Array[f32]], at: int) -> None:
        x[at] = 1  # second

    lines = [faulty_line(kernel, np.zeros(1, np.float32), 1, cubes=1) for kernel in (first, copy)]
    assert lines == ["x[at] = 1  # first", "x[at] = 1  # second"]


def test_an_artifact_faults_in_python_and_in_a_stock_runner(tmp_path):
    rd.compile(many_launches, np.zeros(1, np.float32), int, int).save(path := tmp_path / "many.vmfb")
    assert str(Path(__file__).parent).encode() not in path.read_bytes()
    assert faulty_line(rd.load(path), np.zeros(1, np.float32), 5, 1) == "x[at] += 1"

    def run(wrong):
        inputs = [f"--input={value}" for value in ("1xf32=0", wrong, 1)]
        tool = [shutil.which("iree-run-module", path=Path(sys.executable).parent), "--device=local-task"]
        return subprocess.run(
            [*tool, f"--module={path}", "--function=many_launches", *inputs], capture_output=True, text=True
        )

    assert "1xf32=150" in run(-1).stdout
    failed, line = run(5), put.__wrapped__.__code__.co_firstlineno + 2
    assert failed.returncode and f"at line {line} of test_device_faults.py" in failed.stderr
