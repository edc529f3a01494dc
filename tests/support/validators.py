"""Passing the code for GPUs that need not be here to their makers' tools."""

import os
import shutil
import subprocess
from dataclasses import replace

from rudac.errors import DeviceError
from rudac.ir.text.parser import parse
from rudac.ir.text.printer import to_text
from rudac.jit import building
from rudac.lower import iree
from rudac.targets.named import NAMED


def are_installed():
    return shutil.which("spirv-val") and shutil.which("ptxas")


def validate(traced, folder):
    """Compile a trace for Vulkan and CUDA, and have `spirv-val` and `ptxas` accept the results."""
    for name in ("vulkan:plane32", "cuda:sm_80", "cuda:sm_90"):
        machine = NAMED[name]
        try:
            lowered = building.lower([replace(traced, program=parse(to_text(traced.program)), machine=machine)])
        except DeviceError as error:
            assert "Vulkan driver does not enable" in error.message
            continue
        iree.compile_module(lowered.mlir, *lowered.flags, f"--iree-hal-dump-executable-binaries-to={folder}")
        if machine.driver == "vulkan":
            command, pattern = ["spirv-val", "--target-env", "vulkan1.3"], "*.spv"
        else:
            command, pattern = ["ptxas", f"-arch={machine.architecture}", "-o", os.devnull], "*.ptx"
        binaries = list(folder.glob(pattern))
        assert binaries
        for path in binaries:
            run = subprocess.run([*command, path], capture_output=True, text=True)
            assert not run.returncode, run.stderr
            path.unlink()
