"""Puts the bundle's artifacts in the compiler's place: a build adds to them, and a run looks them up."""

import hashlib
import json
import os
from pathlib import Path

from rudac.errors import CompileError
from rudac.jit import building
from rudac.lower import iree
from rudac.runtime.artifacts import files
from rudac.runtime.devices import named_machine
from rudac.runtime.drivers import registry
from rudac.runtime.drivers.cpu import runnable_targets
from rudac.runtime.drivers.interface import Driver
from tools.bundle.drivers import Absent, Interpreted, Retargeted

ROOT = Path(__file__).parents[2]
IS_BUILDING = os.environ["RUDAC_BUNDLE"] == "build"
#: The bundle's targets, by driver.
MACHINES = {machine.driver: machine for machine in map(named_machine, json.loads((ROOT / "targets.json").read_text()))}


def _stored(mlir: str, *flags: str) -> bytes:
    digest = hashlib.sha256(repr((mlir, flags)).encode()).hexdigest()
    path = ROOT / "artifacts" / f"{digest[:32]}.vmfb"
    if not path.exists():
        if not IS_BUILDING:
            raise CompileError("the bundle has no artifact for this call", "build it with the same arguments")
        files.write_atomically(path, iree.compile_module(mlir, *flags))
    return path.read_bytes()


def _replacement(driver: Driver) -> Driver:
    machine = MACHINES.get(driver.name)
    if machine is None:
        return Absent(driver.name)
    return Interpreted(machine) if IS_BUILDING else Retargeted(driver, machine)


def install() -> None:
    """Devices also take the bundle's targets for their own, since code for anything else is not there."""
    building.set_compiler(_stored)
    for driver in registry.runnable().values():
        if driver.is_gpu:
            registry.register(_replacement(driver))
    os.environ["RUDAC_CACHE_DIR"] = str(ROOT / "cache")
    os.environ["RUDAC_CPU"] = MACHINES["cpu"].architecture if "cpu" in MACHINES else runnable_targets()[-1]
