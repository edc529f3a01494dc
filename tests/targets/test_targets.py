"""One file for several devices, HIP's and Metal's code, and the saved file of each format version."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rudac as rd
from rudac import Array, Mut, Tensor, f32
from rudac.lower import iree
from rudac.runtime.artifacts import description
from rudac.runtime.drivers.cpu import runnable_targets
from tests.support import ROOT
from tests.support.devices import present, uneven
from tests.support.passes import stages_of
from tests.support.stock_iree import run_module

SPECS = rd.Spec(("n", 64), f32), rd.Spec((64, 32), f32)
X, W = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((37, 64), (64, 32)))
WANTED = np.maximum(X.astype(float) @ W, 0).sum(axis=1)


@rd.launch
def row_sum(x: Array[f32], out: Mut[Array[f32]], width: int):
    total = f32(0)
    for i in range(rd.UNIT_POS, width, rd.PLANE_DIM):
        total += x[rd.CUBE_POS_X * width + i]
    total = rd.plane_sum(total)
    if rd.UNIT_POS == 0:
        out[rd.CUBE_POS_X] = total


@rd.launch
def atomics(x: Array, totals: Mut[Tensor], olds: Mut[Tensor]):
    """Every atomic on a tensor, and one on shared memory between barriers."""
    me, count = rd.ABSOLUTE_POS, rd.shared(1, x.dtype)
    if rd.UNIT_POS == 0:
        count[0] = 0
    rd.sync_cube()
    rd.atomic_add(totals, (0, me % 3), x[me])
    rd.atomic_min(totals[1], me % 3, x[me])
    rd.atomic_max(totals[2], me % 3, x[me])
    olds[0, me] = rd.atomic_exchange(totals[3], 0, x[me])
    olds[1, me] = rd.atomic_cas(totals[3], 1, 5, rd.cast(me + 6, x.dtype))
    olds[2, me] = rd.atomic_add(count, 0, 1)
    rd.sync_cube()
    if rd.UNIT_POS == 0:
        rd.atomic_add(totals[3], 2, count[0])


@rd.program
def layer(x: Tensor[f32], w: Tensor[f32]) -> Tensor[f32]:
    y = rd.maximum(x @ w, 0.0)
    out = rd.empty((y.shape[0],), f32)
    row_sum(y, out, y.shape[1], cubes=y.shape[0], units=rd.PLANE_DIM)
    return out


def assert_right(loaded):
    for rows in (0, 1, 2, 36, 37):
        assert_allclose(loaded(X[:rows], W), WANTED[:rows], rtol=1e-5)


def test_the_host_code_of_two_targets_stays_apart():
    """IREE's jumps corrupt values of mixed widths, and merging the two would make such jumps."""
    mlir = stages_of(layer, *SPECS, target=["cpu", "vulkan:plane8"]).mlir
    host = (
        iree.compile_module(mlir, *iree.flags_for(["cpu", "vulkan"]), "--compile-to=vm")
        .decode()
        .partition("@__init")[0]
    )
    assert "vm.cond_br" in host
    blocks = re.findall(r"\^bb\d+\((%\w+: .*)\):", host)
    assert not [block for block in blocks if "i32" in block and "i64" in block]


def test_one_file_picks_its_code_when_it_is_loaded(vulkan, tmp_path):
    rd.compile(layer, *SPECS, target=["cuda:sm_80", "vulkan", "cpu"]).save(path := tmp_path / "layer.vmfb")
    for device in (None, "vulkan", "cpu"):
        assert_right(rd.load(path, device))
    assert_allclose(run_module(path, "layer", X, W)[0], WANTED, rtol=1e-5)
    assert "axis 0 of 'w' must have size 64" in run_module(path, "layer", X, W[1:])


@pytest.mark.parametrize(("on_cpu", "on_gpu"), [(1, 3), (3, 1), (0, 2), (2, 0)])
def test_targets_of_one_file_may_have_different_numbers_of_kernels(vulkan, tmp_path, on_cpu, on_gpu):
    rd.compile(uneven, rd.Spec("n", f32), on_cpu, on_gpu, target=["vulkan", "cpu"]).save(path := tmp_path / "x.vmfb")
    for device, count in ("cpu", on_cpu), ("vulkan", on_gpu):
        rd.load(path, device)(x := np.zeros(1, np.float32))
        assert x[0] == 2**count - 1


@pytest.mark.parametrize("targets", [[], ["cpu:x86-64-v3", "cpu:aarch64"]])
def test_a_list_has_one_target_for_each_driver(targets):
    with pytest.raises(rd.DeviceError, match="one for each driver"):
        rd.compile(layer, *SPECS, target=targets)


@pytest.mark.parametrize(("name", "code"), [("hip:gfx942", "s_barrier"), ("metal", "threadgroup_barrier")])
def test_hip_and_metal_compile_anywhere(name, code, tmp_path):
    matrix = rd.Spec(("rows", "columns"), rd.i32)
    assert code in stages_of(atomics, rd.Spec("n", rd.i32), matrix, matrix, units=256, target=name).assembly
    rd.compile(layer, *SPECS, target=name).save(path := tmp_path / "layer.vmfb")
    if name.partition(":")[0] not in [device.driver for device in rd.devices()]:
        with pytest.raises(rd.ArtifactError, match=r"(?s)cannot run here.*hint: install"):
            rd.load(path)


def test_every_metal_kernel_turns_fast_math_off():
    data = rd.compile(layer, *SPECS, target="metal")._data
    sources = re.findall(rb"(?s)(....)(#pragma METAL[^\0]*)", data)
    assert len(sources) == data.count(b"#include <metal_stdlib>") > 1
    for length, source in sources:
        assert source.startswith(b"#pragma METAL fp math_mode(safe)\n#pragma METAL fp contract(off)\n#include")
        assert int.from_bytes(length, "little") == len(source) and source.rstrip().endswith(b"}")


@pytest.mark.parametrize("device", ["cpu", "vulkan"])
@pytest.mark.parametrize("version", range(1, description.FORMAT + 1))
def test_the_file_of_every_format_version_still_runs(version, device):
    """Each holds `layer`, for cpu:x86-64-v3 and vulkan:plane8. They are never made again."""
    path = ROOT / "tests" / "fixtures" / f"format{version}.vmfb"
    assert re.search(rb'"rudac_format": %d,' % version, path.read_bytes())
    has_code = "x86-64-v3" in runnable_targets() if device == "cpu" else present(device).plane_dim == 8
    if not has_code:
        pytest.skip("the file has no code for this device")
    assert_right(rd.load(path, device))
