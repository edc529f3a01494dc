"""Products on Vulkan's cooperative matrices: on the device's own, and in the interpreter on those of other cards."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rudac as rd
from rudac import Comptime, Mut, Tensor, bf16, f16, f32
from rudac.lower import iree
from rudac.runtime.drivers.vulkan.matrices import enabled_shapes
from rudac.targets.capabilities import MatrixShape
from rudac.targets.named import NAMED
from tests.lower.gpu.inspection import lowered
from tests.support.devices import present, unavailable
from tests.support.passes import stages_of

CARDS = {
    "vulkan:square": (32, [MatrixShape("f16", 16, 8, 8), MatrixShape("f16", 16, 16, 16)]),
    "vulkan:oblong": (16, [MatrixShape("bf16", 8, 16, 32)]),
}


@pytest.fixture(autouse=True)
def cards(monkeypatch):
    for name, (plane_dim, shapes) in CARDS.items():
        monkeypatch.setitem(NAMED, name, replace(NAMED[f"vulkan:plane{plane_dim}"], matrix_shapes=tuple(shapes)))


@pytest.fixture
def with_matrices(vulkan):
    if not any(shape.dtype == "f16" for shape in rd.device("vulkan").machine.matrix_shapes):
        unavailable("vulkan", "the device has no cooperative matrices")


@rd.launch
def products(a: Tensor, b: Tensor, out: Mut[Tensor], tile: Comptime):
    """A sum of products, and then one whose left operand is computed and transposed. The last index may fault."""
    rows, depth, columns = tile
    total = rd.zeros((rows, columns), f32)
    for start in range(0, a.shape[1], depth):
        total += a.load((0, start), (rows, depth)) @ b.load((start, 0), (depth, columns))
    out[0].store((0, 0), total)
    out[1].store((0, 0), ((total > 0).astype(a.dtype).T @ a.load((0, 0), (rows, rows))).T)


def check(dtype, tile, order, device):
    rows, _, columns = tile
    random = np.random.default_rng(0)
    a, b = (random.integers(-3, 4, shape).astype(dtype.numpy, order) for shape in ((rows, 70), (70, columns)))
    products(a, b, out := np.zeros((2, rows, columns), np.float32), tile, cubes=1, device=device)
    total = a.astype(float) @ b.astype(float)
    assert_array_equal(out, [total, a[:, :rows].astype(float).T @ (total > 0)])


def specs(dtype):
    return rd.Spec(["m", "k"], dtype), rd.Spec(["k", "n"], dtype), rd.Spec(["two", "m", "n"], f32)


@pytest.mark.parametrize(("name", "dtype"), [("vulkan:square", f16), ("vulkan:oblong", bf16)])
@pytest.mark.parametrize(("tile", "order"), [((32, 32, 64), "C"), ((21, 19, 35), "F")])
def test_in_the_interpreter(name, dtype, tile, order):
    assert lowered(products, *specs(dtype), tile, target=name).ir.count("cooperative_product") == 2
    check(dtype, tile, order, present(name))


@pytest.mark.parametrize(
    ("tile", "order"), [pytest.param((64, 32, 32), "C", marks=pytest.mark.slow), ((21, 19, 35), "F")]
)
def test_on_the_device(with_matrices, tile, order):
    assert "cooperative_product" in lowered(products, *specs(f16), tile, target="vulkan").ir
    check(f16, tile, order, "vulkan")


def test_a_fault_is_still_reported(with_matrices):
    a = np.ones((16, 16), np.float16)
    with pytest.raises(rd.KernelFault, match="out of range"):
        products(a, a, np.zeros((1, 16, 16), np.float32), (16, 16, 16), cubes=1, device="vulkan")


@pytest.mark.parametrize(
    ("dtype", "tile"), [(bf16, (16, 16, 16)), (f32, (16, 16, 16)), (f16, (2, 16, 16)), (f16, (64, 16, 128))]
)
def test_other_types_thin_tiles_and_sums_too_large_for_shared_memory_take_multiply_adds(dtype, tile):
    found = lowered(products, *specs(dtype), tile, target="vulkan:square")
    assert "cooperative_product" not in found.ir
    assert found.shared_bytes > 0


@rd.launch
def double(x: Mut[Tensor]):
    x[0, 0, 0] *= 2


@rd.program
def with_another_kernel(a: Tensor, b: Tensor, out: Mut[Tensor]):
    products(a, b, out, (16, 16, 16), cubes=1)
    double(out, cubes=1)


@pytest.mark.parametrize(("name", "dtype"), [("vulkan:square", f16), ("vulkan:oblong", bf16), ("vulkan:square", f32)])
def test_the_modules_are_valid_and_barriers_order_every_access(name, dtype, tmp_path):
    if not shutil.which("spirv-val"):
        unavailable("tools", "spirv-val is not on the PATH")
    mlir = stages_of(with_another_kernel, *specs(dtype), target=name).mlir
    dumps = [f"--iree-hal-dump-executable-{kind}-to={tmp_path}" for kind in ("binaries", "intermediates")]
    iree.compile_module(mlir, *iree.flags_for(["vulkan"]), *dumps)
    binaries = list(tmp_path.glob("*.spv"))
    assert len(binaries) == 2
    for path in binaries:
        subprocess.run(["spirv-val", "--target-env", "vulkan1.3", path], check=True)
    (module,) = (path.read_text() for path in tmp_path.glob("*products*.spirv.mlir"))
    assert ("Logical Vulkan" in module) == (dtype is not f32)
    for line in module.splitlines() if dtype is not f32 else ():
        if any(access in line for access in (' "Workgroup" %', ' "StorageBuffer" %', "MatrixLoad", "MatrixStore")):
            assert "NonPrivatePointer" in line
        if "Barrier" in line:
            assert "MakeAvailable|MakeVisible" in line


def test_a_device_refuses_a_file_with_matrices_that_it_lacks(vulkan, tmp_path, monkeypatch):
    machine = replace(rd.device("vulkan").machine, matrix_shapes=(MatrixShape("f16", 32, 8, 32),))
    monkeypatch.setitem(NAMED, "vulkan:other", machine)
    rd.compile(products, *specs(f16), (32, 32, 8), target="vulkan:other").save(path := tmp_path / "other.vmfb")
    with pytest.raises(rd.ArtifactError, match="cooperativeMatrix 32x8x32 of f16, which this device lacks"):
        rd.load(path)


def test_a_shape_counts_only_if_its_features_are_enabled():
    half, brain = MatrixShape("f16", 16, 16, 16), MatrixShape("bf16", 16, 16, 16)
    assert enabled_shapes([half, brain], []) == (half, brain)
    assert enabled_shapes([half, brain], ["shaderBFloat16CooperativeMatrix"]) == (half,)
    assert enabled_shapes([half, brain], ["cooperativeMatrix"]) == ()
