"""Puts the bundle's artifacts in the compiler's place: a build adds to them, and a run looks them up."""

import hashlib
import json
import os
from pathlib import Path

import rudac as rd
from rudac.lower import iree
from rudac.runtime import devices, files
from tools.bundle import stand_in

ROOT = Path(__file__).parents[2]
IS_BUILDING = os.environ["RUDAC_BUNDLE"] == "build"
MACHINES = {
    machine.driver: machine for machine in map(devices.named_machine, json.loads((ROOT / "targets.json").read_text()))
}


def install() -> None:
    """Devices also take the bundle's targets for their own, since code for anything else is not there."""
    compile_module, gpus = iree.compile_module, devices.gpus

    def stored(mlir: str, *flags: str) -> bytes:
        path = ROOT / "artifacts" / f"{hashlib.sha256(repr((mlir, flags)).encode()).hexdigest()[:32]}.vmfb"
        if not path.exists():
            if not IS_BUILDING:
                raise rd.CompileError("the bundle has no artifact for this call", "build it with the same arguments")
            files.write_atomically(path, compile_module(mlir, *flags))
        return path.read_bytes()

    def targeted(driver: str) -> list[devices.Gpu]:
        if driver not in MACHINES:
            raise rd.DeviceError(f"the bundle has no target for {driver}")
        found = [devices.Gpu({"path": "", "name": "a stand-in"}, MACHINES[driver])] if IS_BUILDING else gpus(driver)[:1]
        return [gpu._replace(machine=MACHINES[driver]) for gpu in found]

    iree.compile_module, devices.gpus = stored, targeted
    os.environ["RUDAC_CACHE_DIR"] = str(ROOT / "cache")
    os.environ["RUDAC_CPU"] = MACHINES["cpu"].architecture if "cpu" in MACHINES else devices.runnable_targets()[-1]
    if IS_BUILDING:
        stand_in.install()
