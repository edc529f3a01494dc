"""Before code first runs on a GPU and driver, a small kernel tests what all generated code takes for granted.

The kernel comes compiled for each named target, since a machine may have no compiler. Its source is in `tools/probes`.
"""

import contextvars
import hashlib
import os
import platform
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from rudac.errors import DeviceError
from rudac.runtime.artifacts import description, files
from rudac.runtime.artifacts.loaded import Loaded
from rudac.runtime.devices import Device
from rudac.runtime.drivers import registry
from rudac.runtime.drivers.gpu import GpuDriver
from rudac.runtime.drivers.interface import DeviceInfo, Module
from rudac.runtime.launcher import Launcher
from rudac.targets.capabilities import Capability
from rudac.targets.cuda import OLDEST
from rudac.targets.machine import Machine

ARCHIVE = Path(__file__).with_name("probes.zip")
#: The kernel's one cube has so many planes, and passes values round them so many times.
PLANES, ROUNDS = 2, 5
SUBJECTS = "planes", "barriers", "infinities", "rounding"
#: They are arguments, so that no compiler can work the results out.
INPUTS = np.array([np.inf, 0, 1, 2**-24], np.float32)

_passed: set[tuple[DeviceInfo, Machine]] = set()


def member_name(machine: Machine) -> str:
    """The file in the archive for a device. Every CUDA card runs the code of the oldest."""
    architecture = OLDEST if machine.driver == "cuda" else machine.architecture
    return f"{machine.driver}-{architecture}{'' if machine.has(Capability.SHUFFLE) else '-no-shuffle'}.vmfb"


def expected(machine: Machine) -> list[tuple[str, np.ndarray]]:
    """What each row of the kernel's result tests, and its value for each unit."""
    width = machine.plane_dim
    units = np.arange(PLANES * width)
    has_shuffle = machine.has(Capability.SHUFFLE)
    rows = [
        ("planes", units ^ (width - 1) if has_shuffle else 0),
        ("planes", units.reshape(PLANES, width).sum(1).repeat(width) if has_shuffle else 0),
        ("barriers", np.roll(units, -ROUNDS * (width + 1)) + ROUNDS),
        ("barriers", units[::-1]),
        ("infinities", np.nan),
        ("infinities", np.nan),
        ("infinities", 0),
        ("infinities", -0.0),
        ("rounding", 1),
        ("rounding", 1 + 2**-22),
        ("rounding", 0),
    ]
    return [(subject, np.broadcast_to(values, units.shape).astype(np.float32)) for subject, values in rows]


def _is_same(found: np.ndarray, wanted: np.ndarray) -> bool:
    return bool(((found.view(np.uint32) == wanted.view(np.uint32)) | np.isnan(found) & np.isnan(wanted)).all())


def failures(device: Device, machine: Machine) -> list[str]:
    """Run the kernel with the planes of `machine`, and name the subjects that the device gets wrong."""
    with zipfile.ZipFile(ARCHIVE) as archive:
        data = archive.read(member_name(machine))
    described = description.read(data, "the probe")
    (target,) = described.targets
    module = Module(data, described.signature, described.refusals, target.sites, target.kernels)
    probe = Loaded(Launcher(described.signature, registry.get(device.driver).load(module, device.info), device))
    rows = expected(machine)
    out = np.full((len(rows), PLANES * machine.plane_dim), -1, np.float32)
    # In an empty context, no `rd.profile` counts it.
    contextvars.Context().run(probe, INPUTS, out, cubes=1)
    wrong = (subject for (subject, wanted), found in zip(rows, out, strict=True) if not _is_same(found, wanted))
    return list(dict.fromkeys(wrong))


def require_pass(device: Device, machine: Machine) -> None:
    """Refuse a GPU that fails. A pass is kept in the disk cache, until the driver, the system or the probe changes."""
    driver = registry.get(device.driver)
    if not isinstance(driver, GpuDriver) or (device.info, machine) in _passed:
        return
    identity = device.info, machine, driver.release(), platform.release(), description.iree_version()
    digest = hashlib.sha256(repr(identity).encode() + ARCHIVE.read_bytes()).hexdigest()
    note = files.cache_directory() / f"{digest[:40]}.passed"
    if not os.path.exists(note):
        if wrong := failures(device, machine):
            raise DeviceError(
                f"{device.name}, {device.info.model}, gives wrong results in a test of {' and '.join(wrong)}",
                f"update its driver or use another device, and please report what `rudac check {device.name}` prints",
            )
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()
    _passed.add((device.info, machine))
