"""NVIDIA's assembler, which needs no GPU."""

import re
import shutil
import subprocess

from tests.support.devices import unavailable


def assemble_ptx(ptx, architecture, folder):
    """Assemble PTX for a card. Returns the bytes that each kernel spills, by its name without the number."""
    if not shutil.which("ptxas"):
        unavailable("tools", "ptxas is not on the PATH")
    (folder / "code.ptx").write_text(ptx)
    command = ["ptxas", "-v", f"-arch={architecture}", "code.ptx"]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert not run.returncode, run.stderr
    spills = re.findall(r"properties for kernel\d+_(\w+)\s+\d+ bytes stack frame, (\d+) bytes spill", run.stderr)
    return {name: int(size) for name, size in spills}
