"""What the interpreter catches in unit kernels, and what the compiler refuses."""

import runpy

import numpy as np
import pytest

import rudac as rd
from rudac import Array, Comptime, Mut, Tensor

NARROW = rd.device("interpret", plane_dim=4)


@rd.launch
def faulty(x: Mut[Array[int]], case: Comptime[str]):
    """Each case's mistake is on the line that ends with its name."""
    me, mine, ours = rd.UNIT_POS, rd.local(2, int), rd.shared(8, int)
    mine[0] = me
    if case == "read":
        mine[0] = x[me + 3]  # read
    if case == "write":
        x[5 - me] = 1  # write
    if case == "view":
        x[me] = rd.shared((7, 2), int)[me][0]  # view
    if case == "division":
        x[me] = 7 % (me - 2)  # division
    if case == "local":
        x[me] = mine[me // 3 % 2]  # local
    if case == "shared":
        x[me] = ours[me]  # shared
    if case == "two writes":
        x[min(me, 6)] = 1  # two writes
    if case == "read, then write":
        mine[0] = x[min(me + 1, 7)]
        x[me] = 1  # read, then write
    if case == "planes":
        ours[me] = 1
        rd.sync_plane()
        x[me] = ours[me ^ 1]
        x[me] = ours[me ^ 4]  # planes
    if case == "cubes":
        rd.sync_cube()
        x[me] = 1  # cubes
    if case == "atomic":
        rd.atomic_add(x, 0, 1)
        mine[0] = x[0] if me == 3 else 0  # atomic
    if case == "lane":
        x[me] = rd.plane_shuffle(me, me)  # lane


FAULTS = {
    "read": (r"index \(8,\) is out of range for shape \(8,\)", 5),
    "write": (r"index \(-1,\) is out of range", 6),
    "view": ("a view whose index is out of range", 7),
    "division": ("division by zero", 2),
    "local": (r"index \(1,\) is uninitialised", 3),
    "shared": (r"index \(0,\) is uninitialised", 0),
    "two writes": (r"race: it writes index \(6,\), which unit 7 writes", 6),
    "read, then write": (r"race: it writes index \(1,\), which unit 0 reads", 1),
    "planes": (r"race: it reads index \(4,\), which unit 4 writes", 0),
    "cubes": ("race: .* which unit 0 of cube number 0 writes", 0),
    "atomic": ("race: it reads .* atomically updates", 3),
    "lane": ("lane 4 is out of range for a plane of 4", 4),
}


@pytest.mark.parametrize("case", FAULTS)
def test_a_fault_names_its_line_and_unit(case):
    (problem, unit), cube = FAULTS[case], int(case == "cubes")
    with pytest.raises(rd.KernelFault, match=rf"{problem}.*, in unit {unit} of cube \({cube}, 0, 0\)") as caught:
        faulty(np.zeros(8, int), case, cubes=2, units=8, device=NARROW)
    assert caught.value.location.file == __file__ and caught.value.location.text.endswith(f"# {case}")


@rd.launch
def copy(x: Array[int], out: Mut[Array[int]]):
    out[rd.UNIT_POS] = x[rd.UNIT_POS]


@rd.program
def half_filled(x: Tensor[int]):
    staged, out = rd.empty(4, int), rd.empty(4, int)
    copy(x, staged, cubes=1, units=2)
    copy(staged, out, cubes=1, units=4)
    return out


def test_an_empty_array_stays_unset_between_launches():
    with pytest.raises(rd.KernelFault, match=r"(?s)uninitialised.* unit 2 .*copy\(staged, out"):
        half_filled(np.arange(4), device="interpret")


@rd.launch
def orderly(x: Mut[Array[int]], total: Mut[Array[int]]):
    me, ours = rd.UNIT_POS, rd.shared(rd.CUBE_DIM, int)
    for _ in range(2):
        ours[me] = x[rd.ABSOLUTE_POS]
        neighbour = rd.plane_max(0) + ours[me ^ 1]
        rd.sync_cube()
        x[rd.ABSOLUTE_POS] = neighbour + ours[0]
        rd.sync_cube()
    rd.atomic_add(total, 0, rd.PLANE_DIM)


@pytest.mark.parametrize("width", [2, 8, 64])
def test_ordered_accesses_pass_at_any_plane_width(width):
    x, total, device = np.arange(128).reshape(2, 64), np.zeros(1, int), rd.device("interpret", plane_dim=width)
    wanted = x + x[:, :1] * 2 + x[:, 1:2]
    orderly(x, total, cubes=2, units=64, device=device)
    assert (x == wanted).all() and total[0] == 128 * width == 128 * device.plane_dim


def test_only_the_interpreter_takes_a_plane_width_and_only_a_power_of_two():
    for name, width in ("interpret", 3), ("interpret", 0), ("cpu", 8):
        with pytest.raises(rd.DeviceError, match="plane_dim"):
            rd.device(name, plane_dim=width)


@rd.launch
def chatty(x: Array[rd.f32]):
    if rd.UNIT_POS > 0:
        print("unit", rd.UNIT_POS, f"{{has}} {x[rd.UNIT_POS]:.2f}", x[0] > 0)


@rd.launch
def show(x: Tensor[int]):
    print(f"tile {x.load((1,), (3,))}", end="!")


@rd.launch
def plain():
    print(1, 2, sep=None, end=None)


def test_print_takes_none_for_its_defaults(capsys):
    plain(cubes=1, device="interpret")
    assert capsys.readouterr().out == "1 2\n"


def test_print_works_in_the_interpreter_only(capsys):
    chatty(x := np.float32([1, 0.5, 3]), cubes=1, units=3, device="interpret")
    show(np.arange(3), cubes=1, device="interpret")
    assert capsys.readouterr().out == "unit 1 {has} 0.50 True\nunit 2 {has} 3.00 True\ntile [1 2 0]!"
    with pytest.raises(rd.CompileError, match=r'(?s)print works only.*device="interpret"'):
        chatty(x, cubes=1, units=3, device="cpu")


OF_TILES = ["x.load((0,), (65,))", "rd.zeros((9, 9), int)", "rd.arange(65)"]
OF_UNITS = ["rd.UNIT_POS", "rd.CUBE_DIM_X", "rd.shared(4)", "rd.local(4)", "rd.sync_cube()", "rd.plane_sum(x[0])"]


@pytest.mark.parametrize("use", [*OF_TILES, *OF_UNITS])
def test_builtins_of_the_other_level_are_refused(use, tmp_path):
    path = tmp_path / "kernel.py"
    path.write_text(f"import rudac as rd\n@rd.launch\ndef kernel(x: rd.Mut[rd.Tensor[int]]):\n    y = {use}\n")
    kernel = runpy.run_path(str(path))["kernel"]
    right, wrong = ({}, {"units": 32}) if use in OF_TILES else ({"units": 32}, {})
    kernel(np.arange(4), cubes=1, device="interpret", **right)
    with pytest.raises(rd.CompileError, match=r"cubes= alone|units="):
        kernel(np.arange(4), cubes=1, device="interpret", **wrong)
