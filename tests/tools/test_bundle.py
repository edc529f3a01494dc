"""A bundle is built, and then run with the compiler out of reach."""

import os
import subprocess
import sys

from rudac.runtime.drivers.cpu import runnable_targets
from tests.support import ROOT


def test_a_bundle_runs_without_the_compiler(vulkan, tmp_path):
    def bundle(*arguments, cwd, **settings):
        command = [
            sys.executable,
            "-m",
            "tools.bundle",
            *arguments,
            "--only",
            "check",
            "tests/dsl/values/test_tiles.py",
        ]
        environment = {name: x for name, x in os.environ.items() if not name.startswith("PYTEST")} | settings
        return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=200).stdout

    folder, targets = tmp_path / "bundle", [f"--target={vulkan.machine}", f"--target=cpu:{runnable_targets()[-1]}"]
    assert "2 passed" in bundle("build", folder, *targets, "-ktest_gather", cwd=ROOT)
    with (folder / "rudac" / "lower" / "iree.py").open("a") as source:
        source.write("compile_module = None\n")
    report = bundle("run", "-ktest_gather or test_a_tile_is_a_value", cwd=folder)
    assert "2 failed, 2 passed" in report and "the bundle has no artifact for this call" in report
