"""`rudac check`."""

import inspect
import re
import subprocess
import sys
from dataclasses import replace

import pytest

from rudac import check, ops
from rudac.check import library
from rudac.cli import main
from rudac.runtime.drivers import registry
from tests.support.devices import present, registered
from tools.bundle.drivers import Retargeted


def test_a_report_needs_neither_pytest_nor_torch():
    code = "import sys; sys.modules.update(pytest=None, torch=None); from rudac.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, "check", "--only", "integers", "faults"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr
    assert re.match(r"rudac \S+, IREE 3\.\S+, NumPy .*\n.*CPUs\ncpu: cpu:", run.stdout)
    assert re.search(r"passed  language: integers\n +integers +\d+\.\d+ ms", run.stdout)
    assert "\n2 passed, in " in run.stdout


def test_a_wrong_result_fails_the_check_and_later_cases_still_run(monkeypatch, capsys):
    monkeypatch.setattr(library.references, "rope", lambda x, *_: x)
    monkeypatch.setitem(check.CASES, "after the rope", lambda call: None)
    assert main(["check", "interpret", "--only", "rope"]) == 1
    report = capsys.readouterr()
    assert re.search(r"FAILED  ops: rope\n +rope is wrong in \d+ of 19200 places.*\npassed  after", report.out)
    assert "failed the check" in report.err


def test_an_unknown_device_or_case_is_refused(capsys):
    assert main(["check", "abacus"]) == main(["check", "--only", "abacus"]) == 1
    assert capsys.readouterr().err.count("abacus") == 2


def test_a_gpu_is_probed_and_what_it_lacks_is_skipped(vulkan, capsys):
    machine = replace(vulkan.machine, lacks=(*vulkan.machine.lacks, "shaderFloat64"))
    with registered(Retargeted(registry.get("vulkan"), machine)):
        assert main(["check", "vulkan", "--only", "f64", "faults"]) == 0
    report = capsys.readouterr().out
    assert "passed  probe: planes" in report and "skipped language: f64" in report and "1 skipped, 1 passed" in report


def test_every_op_has_a_case():
    assert set(re.findall(r"\bops\.(\w+)", inspect.getsource(library))) == set(ops.__all__)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cpu", "vulkan"])
def test_the_whole_check_passes(name):
    assert main(["check", present(name).name]) == 0
