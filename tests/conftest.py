import contextlib
import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from rudac.dsl import entry
from rudac.ir.signature import Signature
from rudac.ir.text.parser import parse
from rudac.ir.text.printer import to_text
from rudac.jit import building
from rudac.lower import pipeline
from rudac.runtime.artifacts import cache
from rudac.runtime.devices import Device
from rudac.runtime.drivers.cpu import runnable_targets
from rudac.runtime.drivers.interpreter import interpreting
from rudac.runtime.launcher import Launcher
from tests.support import validators
from tests.support.devices import GPUS, present, unavailable, vulkan_at_rest

pytest_plugins = ["tests.overheads"]


def pytest_addoption(parser):
    parser.addoption("--list-skipped", metavar="FILE", help="write the skipped tests and files there")
    parser.addoption("--long-and", metavar="FILE", help="run only the long tests, and the tests and files listed there")
    parser.addoption("--compile-cache", metavar="DIR", help="share compiled code with other runs, in this folder")


def pytest_configure(config):
    config.addinivalue_line("markers", "unprovable: reads what no record can cover, so each process traces it")
    pipeline.VERIFY_EACH_STEP = True
    session = contextlib.ExitStack()
    session.enter_context(vulkan_at_rest())
    config.add_cleanup(session.close)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if path := config.getoption("--long-and"):
        listed = set(Path(path).read_text().splitlines())
        if missing := {name for name in listed if "::" in name} - {item.nodeid for item in items}:
            raise pytest.UsageError(f"there are no such tests: {sorted(missing)}")

        def is_wanted(item):
            return item.get_closest_marker("long") or any(node.nodeid in listed for node in item.listchain())

        config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
        items[:] = filter(is_wanted, items)


def pytest_terminal_summary(terminalreporter, config):
    if path := config.getoption("--list-skipped"):
        Path(path).write_text("".join(f"{report.nodeid}\n" for report in terminalreporter.stats.get("skipped", ())))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory, pytestconfig):
    """Tests neither read nor fill the user's cache. xdist's workers share one, which is beside their own folders."""
    own = tmp_path_factory.getbasetemp()
    beside = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "cache"
    folder = Path(pytestconfig.getoption("--compile-cache") or beside).resolve()
    os.environ["RUDAC_CACHE_DIR"] = str(folder)


@pytest.fixture
def traces(monkeypatch):
    """The name of each kernel or program that is traced from now on."""
    names, trace = [], entry.trace
    monkeypatch.setattr(
        entry, "trace", lambda definition, *args: names.append(definition.name) or trace(definition, *args)
    )
    return names


@pytest.fixture
def cache_of_ir(tmp_path, monkeypatch):
    """An empty disk cache, in which the CPU's code is IR for the interpreter. So a miss does not wait for IREE."""

    def build(traces):
        (traced,) = traces
        return SimpleNamespace(_data=json.dumps([to_text(traced.program), traced.signature.to_json()]).encode())

    def open_module(data, *_):
        text, saved = json.loads(data)
        signature = Signature.from_json(saved)
        return Launcher(signature, interpreting(parse(text), False, signature.is_kernel), Device("interpret"))

    monkeypatch.setenv("RUDAC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(building, "build", build)
    monkeypatch.setattr(cache, "open_module", open_module)
    return tmp_path / "cache"


@pytest.fixture(params=["interpret", "cpu", *GPUS])
def device(request):
    """A conformance test runs once on each device."""
    return present(request.param) if ":" in request.param else request.param


@pytest.fixture(params=["cpu", *GPUS])
def op_device(request):
    return present(request.param) if ":" in request.param else request.param


@pytest.fixture(
    params=[pytest.param(name, marks=[pytest.mark.slow] if name == "x86-64-v2" else []) for name in runnable_targets()]
)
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
    launcher = building.interpreted

    def validating_launcher(traced, device):
        validators.validate(traced, tmp_path)
        return launcher(traced, device)

    monkeypatch.setattr(building, "interpreted", validating_launcher)
    # A device that no other test names, so that nothing compiled before is reused.
    return Device("interpret", strict="assembled")
