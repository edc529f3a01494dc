"""Finding GPUs, refusing what they cannot do, and artifacts made for them."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import rudac as rd
from rudac import Array, Mut, Tensor, f32
from rudac.runtime.drivers import registry, vm
from tests.support.devices import registered, uneven
from tests.support.passes import stages_of
from tools.bundle.drivers import Retargeted


def axpy(a: f32, x: Array[rd.Float], y: Mut[Array[rd.Float]]):
    if rd.ABSOLUTE_POS < len(y):
        y[rd.ABSOLUTE_POS] += a * x[rd.ABSOLUTE_POS]


def saved(folder, target, dtype=f32):
    spec, path = rd.Spec(("n",), dtype), folder / "axpy.vmfb"
    rd.compile(rd.launch(axpy), f32, spec, spec, units=32, target=target).save(path)
    return path


def pair(dtype=np.float32):
    return np.arange(40).astype(dtype), np.ones(40, dtype)


@pytest.fixture
def weaken(vulkan):
    """Changes what the Vulkan device says of itself."""
    with ExitStack() as stack:
        yield lambda **fields: stack.enter_context(
            registered(Retargeted(registry.get("vulkan"), replace(vulkan.machine, **fields)))
        )


@pytest.mark.parametrize("name", ["vulkan", "cuda"])
def test_a_missing_driver_is_an_error_with_a_remedy(name, tmp_path):
    code = f"import rudac as rd; print([device.name for device in rd.devices()]); rd.device({name!r})"
    hidden = dict.fromkeys(("VK_ICD_FILENAMES", "VK_DRIVER_FILES"), str(tmp_path / "absent.json"))
    environment = os.environ | hidden | {"CUDA_VISIBLE_DEVICES": ""}
    run = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, timeout=60)
    assert run.stdout == "['cpu', 'interpret']\n"
    assert "DeviceError" in run.stderr and "hint: install" in run.stderr


def test_a_missing_feature_stops_only_the_kernels_that_need_it(weaken, vulkan, tmp_path):
    path = saved(tmp_path, "vulkan", rd.f64)
    weaken(lacks=(*vulkan.machine.lacks, "shaderFloat64"))
    with pytest.raises(rd.DeviceError, match=r"(?s)needs shaderFloat64.*hint: use 32-bit"):
        rd.launch(axpy)(2.0, *pair(np.float64), elements=40, device="vulkan")
    with pytest.raises(rd.ArtifactError, match="needs shaderFloat64"):
        rd.load(path)
    x, y = pair()
    rd.launch(axpy)(2.0, x, y, elements=40, device="vulkan")
    assert (y == 2 * x + 1).all()


@rd.launch
def maths(a: f32, x: Mut[Array[f32]]):
    v = x[rd.UNIT_POS] * a
    x[rd.UNIT_POS] = rd.exp(v) + rd.log(v) + rd.tanh(v) + rd.erf(v) + rd.sqrt(v) + v**a + v // a + v % a + len(x) / 3


def test_f32_code_has_no_64_bit_type_in_it():
    assembly = stages_of(maths, f32, rd.Spec(("n",), f32), units=32, target="vulkan:plane32").assembly
    assert "RoundingModeRTE" in assembly and "Int64" not in assembly and "Float64" not in assembly


def test_an_array_over_the_buffer_limit_is_refused(weaken):
    weaken(buffer_bytes=100)
    x, y = pair()
    for attempt in lambda: rd.to_device(x, "vulkan"), lambda: rd.launch(axpy)(2.0, x, y, elements=40, device="vulkan"):
        with pytest.raises(rd.DeviceError, match=r"(?s)spans 160 bytes.*hint: split"):
            attempt()
    assert (y == 1).all()


def test_an_array_on_another_device_is_refused(vulkan, tmp_path):
    (x, y), kernel = pair(), rd.launch(axpy)
    there = rd.to_device(x, vulkan)
    for launch in rd.load(saved(tmp_path, "cpu")), lambda *args, **grid: kernel(*args, **grid, device="cpu"):
        launch(0.0, x, y, elements=40)
        with pytest.raises(rd.ArgumentError, match=r"(?s)'x' is on vulkan, but the launch is on cpu.*rd\.to_device"):
            launch(2.0, there, y, elements=40)
    assert (y == 1).all()


@pytest.mark.parametrize("target", ["vulkan:plane128", "cuda:sm_80"])
def test_a_named_target_compiles_anywhere_and_loads_only_where_it_fits(target, tmp_path):
    path, driver = saved(tmp_path, target), target.partition(":")[0]
    with pytest.raises(rd.ArtifactError, match=rf'(?s)is for {target}.*target="cpu"'):
        rd.load(path, device="cpu")
    if driver == "vulkan" or "cuda" not in [device.name for device in rd.devices()]:
        with pytest.raises(rd.ArtifactError, match=r"hint: (install|compile it with target=)"):
            rd.load(path)


def test_a_vulkan_artifact_runs_here_and_in_stock_iree(vulkan, tmp_path):
    loaded, (x, y) = rd.load(path := saved(tmp_path, "vulkan")), pair()
    loaded(2.0, x, y, cubes=1)
    loaded(1.0, x, y, elements=40)
    assert (y == np.where(x < 32, 3, 1) * x + 1).all()
    rd.compile(doubled, rd.Spec(("n",), f32), target="vulkan").save(path)
    command = [shutil.which("iree-run-module", path=Path(sys.executable).parent), "--device=vulkan"]
    command += [f"--module={path}", "--function=doubled", "--input=3xf32=1 2 3"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert "3xf32=2 4 6" in run.stdout, run.stderr


@rd.launch
def double(x: Array[f32], out: Mut[Array[f32]]):
    if rd.ABSOLUTE_POS < len(x):
        out[rd.ABSOLUTE_POS] = 2 * x[rd.ABSOLUTE_POS]


@rd.program
def doubled(x: Tensor[f32]) -> Tensor[f32]:
    double(x, out := rd.empty(len(x), f32), elements=len(x))
    return out


def test_torch_in_gives_torch_out(vulkan):
    torch = pytest.importorskip("torch")
    x, y = torch.arange(6.0), torch.ones(12, dtype=torch.bfloat16)
    assert torch.equal(doubled(x, device=vulkan), 2 * x)
    rd.launch(axpy)(2.0, x.bfloat16(), y[::2], elements=6, device=vulkan)
    assert y.tolist() == [1, 1, 3, 1, 5, 1, 7, 1, 9, 1, 11, 1]


def test_a_download_waits_for_another_threads_call(vulkan, monkeypatch):
    """Both record into the queue's one command pool, which Vulkan lets only one thread use."""
    x, run, downloads = rd.to_device(np.ones(4, np.float32), vulkan), vm.Context.run, []

    def run_beside_a_download(context, arguments):
        downloads.append(pool.submit(x.numpy))
        assert not wait(downloads, timeout=0.3).done
        run(context, arguments)

    monkeypatch.setattr(vm.Context, "run", run_beside_a_download)
    with ThreadPoolExecutor(1) as pool:
        uneven(out := np.zeros(1, np.float32), 1, 1, device=vulkan)
    assert out[0] == 1 and [download.result().tolist() for download in downloads] == [[1] * 4]
