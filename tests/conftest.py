import contextlib
import os
from pathlib import Path

import pytest

from rudac.jit import building
from rudac.lower import pipeline
from rudac.runtime.devices import Device
from rudac.runtime.drivers.cpu import runnable_targets
from tests.support import validators
from tests.support.devices import GPUS, present, unavailable, vulkan_at_rest


def pytest_addoption(parser):
    parser.addoption("--list-skipped", metavar="FILE", help="write the skipped tests there, for `pytest @FILE` to run")


def pytest_configure(config):
    pipeline.VERIFY_EACH_STEP = True
    session = contextlib.ExitStack()
    session.enter_context(vulkan_at_rest())
    config.add_cleanup(session.close)


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("--list-skipped"):
        Path(path).write_text("".join(f"{report.nodeid}\n" for report in terminalreporter.stats.get("skipped", ())))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    os.environ["RUDAC_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(params=["interpret", "cpu", *GPUS])
def device(request):
    """A conformance test runs once on each device."""
    return present(request.param) if ":" in request.param else request.param


@pytest.fixture(params=["cpu", *GPUS])
def op_device(request):
    return present(request.param) if ":" in request.param else request.param


@pytest.fixture(params=runnable_targets())
def target(request):
    """Each CPU target that this machine can run, for `rd.compile`."""
    return f"cpu:{request.param}"


@pytest.fixture
def vulkan():
    return present("vulkan")


@pytest.fixture(params=["interpret", "cpu", "vulkan", "cuda", "assembled"])
def unit_device(request, tmp_path, monkeypatch):
    """Each device that runs unit kernels. "assembled" is the interpreter, after each kernel has been validated."""
    if request.param != "assembled":
        return present(request.param)
    if not validators.are_installed():
        unavailable("tools", "spirv-val and ptxas are not both on the PATH")
    launcher = building.launcher

    def validating_launcher(traced, device):
        validators.validate(traced, tmp_path)
        return launcher(traced, device)

    monkeypatch.setattr(building, "launcher", validating_launcher)
    # A device that no other test names, so that nothing compiled before is reused.
    return Device("interpret", strict="assembled")
