import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

import rudac as rd
from rudac.ir.text.parser import parse
from rudac.ir.text.printer import to_text
from rudac.jit import building
from rudac.lower import iree
from rudac.runtime import devices
from rudac.runtime.devices import Device
from tests.support.devices import GPUS, present, unavailable, vulkan_at_rest


def pytest_addoption(parser):
    parser.addoption("--list-skipped", metavar="FILE", help="write the skipped tests there, for `pytest @FILE` to run")


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("--list-skipped"):
        Path(path).write_text("".join(f"{report.nodeid}\n" for report in terminalreporter.stats.get("skipped", ())))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    os.environ["RUDAC_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def resting_vulkan():
    with vulkan_at_rest():
        yield


@pytest.fixture(params=["interpret", "cpu", *GPUS])
def device(request):
    """A conformance test runs once on each device."""
    return present(request.param) if ":" in request.param else request.param


@pytest.fixture(params=["cpu", *GPUS])
def op_device(request):
    return present(request.param) if ":" in request.param else request.param


@pytest.fixture(params=devices.runnable_targets())
def target(request):
    """Each CPU target that this machine can run, for `rd.compile`."""
    return f"cpu:{request.param}"


@pytest.fixture
def vulkan():
    return present("vulkan")


def validate(traced, folder):
    """Compile a trace for GPUs that need not be here, and pass the results to their makers' tools."""
    for name in ("vulkan:plane32", "cuda:sm_80", "cuda:sm_90"):
        machine = devices.named_machine(name)
        copy = replace(traced, program=parse(to_text(traced.program)), machine=machine)
        with mock.patch.object(iree, "_FLAGS", (*iree._FLAGS, f"--iree-hal-dump-executable-binaries-to={folder}")):
            try:
                building.build([copy])
            except rd.DeviceError as error:
                assert "Vulkan driver does not enable" in error.message
                continue
        binaries = [*folder.glob("*.spv"), *folder.glob("*.ptx")]
        assert binaries
        for path in binaries:
            spirv, ptx = (
                ["spirv-val", "--target-env", "vulkan1.3"],
                ["ptxas", f"-arch={machine.architecture}", "-o", os.devnull],
            )
            run = subprocess.run([*(spirv if path.suffix == ".spv" else ptx), path], capture_output=True, text=True)
            assert not run.returncode, run.stderr
            path.unlink()


@pytest.fixture(params=["interpret", "cpu", "vulkan", "cuda", "assembled"])
def unit_device(request, tmp_path, monkeypatch):
    """Each device that runs unit kernels. "assembled" is the interpreter, after each kernel has been validated."""
    if request.param != "assembled":
        return present(request.param)
    if not (shutil.which("spirv-val") and shutil.which("ptxas")):
        unavailable("tools", "spirv-val and ptxas are not both on the PATH")
    launcher = building.launcher
    monkeypatch.setattr(building, "launcher", lambda traced, on: validate(traced, tmp_path) or launcher(traced, on))
    # A device that no other test names, so that nothing compiled before is reused.
    return Device("interpret", strict="assembled")
