"""The targets that can be compiled for by name, with no such device present."""

from dataclasses import replace

from rudac.targets import cuda
from rudac.targets.capabilities import FLOAT_WIDTHS, Capability, FloatControl
from rudac.targets.cpus import CPUS
from rudac.targets.cuda import CudaArchitecture
from rudac.targets.limits import MAX_UNITS, SMALL_BUFFER_BYTES
from rudac.targets.machine import Machine

#: The widths that a plane can have.
PLANE_DIMS = (1, 2, 4, 8, 16, 32, 64, 128)


def interpreter_machine(plane_dim: int) -> Machine:
    return Machine("interpret", "numpy", plane_dim)


def vulkan_machine(
    plane_dim: int,
    max_units: int = MAX_UNITS,
    shared_bytes: int = 32 << 10,
    buffer_bytes: int = SMALL_BUFFER_BYTES,
    lacks: tuple[str, ...] = (),
) -> Machine:
    """Limits that a device reports are cut down to those of rudac and IREE."""
    max_units, buffer_bytes = min(max_units, MAX_UNITS), min(buffer_bytes, SMALL_BUFFER_BYTES)
    return Machine("vulkan", f"plane{plane_dim}", plane_dim, max_units, shared_bytes, buffer_bytes, lacks)


def cuda_machine(
    architecture: CudaArchitecture, max_units: int = MAX_UNITS, shared_bytes: int | None = None
) -> Machine:
    """Without the `shared_bytes` of a card, it is a named target, whose code also has to fit later cards."""
    portable = None if shared_bytes else cuda.portable_shared_bytes(architecture)
    shared_bytes = shared_bytes or cuda.SHARED_BYTES[architecture]
    return Machine("cuda", str(architecture), 32, max_units, shared_bytes, portable_shared_bytes=portable)


#: NVIDIA's cards cannot be asked to keep f32's denormals, and many phones have no 64-bit integers.
_NOT_ON_EVERY_VULKAN = (Capability.INT64.value, *map(FloatControl.DENORMALS.feature, FLOAT_WIDTHS))

_MACHINES = (
    *(Machine("cpu", name, plane_dim=cpu.lanes) for name, cpu in CPUS.items()),
    *(replace(vulkan_machine(plane_dim), avoids=_NOT_ON_EVERY_VULKAN) for plane_dim in PLANE_DIMS),
    *(cuda_machine(architecture) for architecture in cuda.SHARED_BYTES),
    *(Machine("hip", name, plane_dim=64, shared_bytes=64 << 10) for name in ("gfx90a", "gfx942")),
    *(Machine("hip", name, plane_dim=32, shared_bytes=64 << 10) for name in ("gfx1100", "gfx1101", "gfx1201")),
    Machine(
        "metal",
        "apple7",
        plane_dim=32,
        shared_bytes=32 << 10,
        buffer_bytes=SMALL_BUFFER_BYTES,
        lacks=(Capability.FLOAT64.value,),
    ),
)

NAMED = {str(machine): machine for machine in _MACHINES}
ALIASES = {"metal": "metal:apple7"}
