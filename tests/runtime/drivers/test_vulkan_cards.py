"""Cards that differ from lavapipe, as `tools/vulkan_shim` reports them. Each test has a process of its own."""

import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rudac as rd
from rudac import Array, Mut, Tensor, f16, f32, i64
from rudac.runtime.artifacts import probe
from tests.support.devices import present, unavailable
from tests.support.isolation import isolated
from tools import vulkan_shim

pytestmark = pytest.mark.usefixtures("shim")


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    if "llvmpipe" not in present("vulkan").info.model or present("vulkan").plane_dim != 8:
        pytest.skip("the shim needs lavapipe, with planes of 8")
    try:
        variables = vulkan_shim.build(tmp_path_factory.mktemp("shim"))
    except (KeyError, OSError, subprocess.CalledProcessError) as error:
        unavailable("tools", f"the shim cannot be built: {error!r}")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield


def pretend(**settings):
    os.environ.update({f"SHIM_{name.upper()}": str(value) for name, value in settings.items()})


@rd.launch
def plane_sums(x: Mut[Array]):
    x[rd.ABSOLUTE_POS] = rd.plane_sum(x[rd.ABSOLUTE_POS])


def named(dtype, plane_dim=8):
    return rd.compile(plane_sums, rd.Spec("n", dtype), units=16, target=f"vulkan:plane{plane_dim}")


def assert_sums(launch, dtype=np.float32):
    x = np.arange(32).astype(dtype)
    launch(x, cubes=2)
    assert (x == np.arange(32).reshape(4, 8).sum(1).repeat(8)).all()


@rd.program
def shifted(x: Tensor[f32]) -> Tensor[f32]:
    temporary = rd.empty(len(x), f32)
    temporary[-8:] = x[:8]
    return temporary[-8:] + 1


@isolated
def test_a_card_with_a_small_window_no_int64_and_no_choice_of_subgroups():
    pretend(window_mib=16, int64=0, required_size_stages=0, min_subgroup_size=4)
    assert_sums(named(f32))
    with pytest.raises(rd.ArtifactError, match="needs shaderInt64"):
        assert_sums(named(i64), np.int64)
    with pytest.raises(rd.ArtifactError, match="is for vulkan:plane4, and this device is vulkan:plane8"):
        assert_sums(named(f32, plane_dim=4))

    x = np.arange(6 << 20, dtype=np.float32)
    there = rd.to_device(x, "vulkan")
    assert (there.numpy() == x).all() and (shifted(there).numpy() == x[:8] + 1).all()
    card, _, window = (ctypes.c_uint64 * 3).in_dll(ctypes.CDLL(os.environ["SHIM_LIBRARY"]), "shim_allocated")
    assert card >= 2 * x.nbytes and window == 0


@isolated
def test_a_file_gets_the_planes_that_it_is_for_and_a_card_that_lies_is_refused():
    """lavapipe's planes have 8 units, whatever is asked for."""
    pretend(subgroup_size=16, max_subgroup_size=16)
    assert rd.device("vulkan").plane_dim == 16
    assert_sums(named(f32))
    for _ in range(2):
        with pytest.raises(rd.DeviceError, match=r"(?s)wrong results in a test of planes.*rudac check vulkan"):
            plane_sums(np.ones(16, np.float32), cubes=1, units=16, device="vulkan")

    # Only the pass is kept, and another process would trust it.
    assert len(list(Path(os.environ["RUDAC_CACHE_DIR"]).glob("*.passed"))) == 1
    probe._passed.clear()
    probe.failures = None
    assert_sums(named(f32))


@isolated
def test_float_controls_are_set_where_the_card_has_them():
    pretend(denorm_16=1, denorm_32=1, denorm_independence=1, rounding_64=0)
    artifact = rd.compile(plane_sums, rd.Spec("n", f16), units=16, target="vulkan")
    for mode in "DenormPreserve", "RoundingModeRTE", "SignedZeroInfNanPreserve":
        assert f'"{mode}", 16' in artifact.assembly and f'"{mode}", 32' in artifact.assembly
    assert "FConvert" in artifact.assembly and "FConvert" not in named(f16).assembly
    with pytest.raises(rd.DeviceError, match="needs shaderRoundingModeRTEFloat64"):
        plane_sums(np.ones(16), cubes=1, units=16, device="vulkan")


@isolated
def test_widths_whose_denormals_are_set_together():
    pretend(denorm_16=1, denorm_32=1, denorm_independence=0)
    lacks = rd.device("vulkan").machine.lacks
    assert "shaderDenormPreserveFloat16" in lacks and "shaderDenormPreserveFloat32" not in lacks


@isolated
def test_a_card_with_too_few_bindings_is_left_out():
    pretend(storage_buffers=8)
    assert "vulkan" not in [device.name for device in rd.devices()]


def test_a_finding_of_the_validation_layers_ends_the_process(tmp_path):
    """IREE's own tool does not check a file's demands."""
    if "validation" not in os.environ.get("VK_INSTANCE_LAYERS", ""):
        unavailable("validation", "tools/vulkan_shim/validation.sh turns the layers on")
    named(i64).save(tmp_path / "wide.vmfb")
    (tool,) = Path(sys.prefix).glob("lib/*/site-packages/iree/_runtime_libs/iree-run-module")
    command = [tool, "--device=vulkan", f"--module={tmp_path / 'wide.vmfb'}", "--function=plane_sums"]
    run = subprocess.run(command, env=os.environ | {"SHIM_INT64": "0"}, capture_output=True, text=True, timeout=60)
    assert run.returncode == -signal.SIGTRAP and "Capability Int64 was declared" in run.stdout + run.stderr
