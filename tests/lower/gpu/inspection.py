"""Running the passes for a target without IREE, and NVIDIA's assembler without a GPU."""

import re
import shutil
import subprocess
from typing import NamedTuple
from unittest import mock

import rudac as rd
from rudac.ir.demands import demands
from rudac.ir.text.printer import to_text
from rudac.lower import pipeline
from tests.support.devices import unavailable


class Lowered(NamedTuple):
    ir: str
    shared_bytes: int


class _Stop(Exception):
    pass


def lowered(function, *arguments, **options):
    """What the passes make of the arguments of `rd.compile`."""
    transform = pipeline.transform

    def stop_after(program, machine):
        transform(program, machine)
        raise _Stop(Lowered(to_text(program), demands(program, machine).shared_bytes))

    with mock.patch.object(pipeline, "transform", stop_after):
        try:
            rd.compile(function, *arguments, **options)
        except _Stop as stop:
            return stop.args[0]
    raise AssertionError("the passes did not run")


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
