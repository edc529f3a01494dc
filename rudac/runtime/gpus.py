"""Finding the GPUs of this machine, and reading their properties. IREE reports few, so the drivers are asked too."""

import ctypes
import re
import struct
import sys
from functools import cache
from typing import Any, NamedTuple

from rudac.errors import DeviceError
from rudac.targets.machine import Machine

REMEDIES = {
    "vulkan": "install a Vulkan 1.3 driver and its loader; without a GPU, conda-forge's mesa-lavapipe 26 is one",
    "cuda": "install NVIDIA's driver, 525 or later, so that libcuda can be loaded",
}
#: The generations that code is made for, and a cube's shared memory in KiB. A newer card compiles the newest one's PTX.
CUDA_GENERATIONS = {70: 96, 75: 64, 80: 163, 86: 99, 89: 99, 90: 227}

_LIBRARIES = {
    "win32": {"vulkan": "vulkan-1.dll", "cuda": "nvcuda.dll"},
    "darwin": {"vulkan": "libvulkan.1.dylib", "cuda": "libcuda.dylib"},
}.get(sys.platform, {"vulkan": "libvulkan.so.1", "cuda": "libcuda.so.1"})

#: Offsets into VkPhysicalDeviceProperties, and indices into VkPhysicalDeviceFeatures.
_NAME, _BUFFER_RANGE, _SHARED_BYTES, _INVOCATIONS, _SIZE_X = 20, 324, 512, 528, 532
_CORE_FEATURES = {"shaderFloat64": 39, "shaderInt64": 40, "shaderInt16": 41}
_SHUFFLE_BIT = 0x10
#: CUdevice_attribute.
_MAX_THREADS, _MAJOR, _MINOR, _MAX_SHARED = 1, 75, 76, 97


class Gpu(NamedTuple):
    """`info` is IREE's description, which opens the device."""

    info: dict[str, Any]
    machine: Machine


def vulkan_machine(plane_dim: int, units: int = 1024, shared: int = 32768, span: int = 1 << 31, *lacks: str) -> Machine:
    """IREE indexes a buffer with 32 bits."""
    return Machine("vulkan", f"plane{plane_dim}", plane_dim, min(units, 1024), shared, min(span, 1 << 31), lacks)


def cuda_machine(generation: int, units: int = 1024, shared: int | None = None) -> Machine:
    return Machine("cuda", f"sm_{generation}", 32, units, shared or CUDA_GENERATIONS[generation] << 10)


@cache
def library(driver: str) -> ctypes.CDLL:
    return ctypes.CDLL(_LIBRARIES[driver])


def _vulkan_properties() -> dict[str, tuple[bytes, list[int]]]:
    """For each device's name, its properties and its core features."""
    vulkan, instance = library("vulkan"), ctypes.c_void_p()
    found: dict[str, tuple[bytes, list[int]]] = {}
    if vulkan.vkCreateInstance(struct.pack("i60x", 1), None, ctypes.byref(instance)):
        return found
    count, handles = ctypes.c_uint32(64), (ctypes.c_void_p * 64)()
    vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles)
    for handle in map(ctypes.c_void_p, handles[: count.value]):
        properties, features = ctypes.create_string_buffer(1024), (ctypes.c_uint32 * 55)()
        vulkan.vkGetPhysicalDeviceProperties(handle, properties)
        vulkan.vkGetPhysicalDeviceFeatures(handle, features)
        found[properties.raw[_NAME:].split(b"\0")[0].decode()] = properties.raw, list(features)
    vulkan.vkDestroyInstance(instance, None)
    return found


def _vulkan(driver: Any, infos: list[dict[str, Any]]) -> list[Machine]:
    machines, known = [], _vulkan_properties()
    for info in infos:
        report = driver.dump_device_info(info["device_id"])
        (name,), (subgroup,) = (
            re.findall(r"(?m)^name: (.*)", report),
            re.findall(r"size=(\d+) operations=(\w+)", report),
        )
        properties, features = known[name]
        span, shared, units, width = (
            struct.unpack_from("I", properties, at)[0] for at in (_BUFFER_RANGE, _SHARED_BYTES, _INVOCATIONS, _SIZE_X)
        )
        lacks = [*re.findall(r"(\w+)=no\b", report), *(name for name, at in _CORE_FEATURES.items() if not features[at])]
        lacks += [] if int(subgroup[1], 16) & _SHUFFLE_BIT else ["subgroupShuffle"]
        machines.append(vulkan_machine(int(subgroup[0]), min(units, width), shared, span, *lacks))
    return machines


def _cuda(driver: Any, infos: list[dict[str, Any]]) -> list[Machine]:
    """IREE has started the driver, and lists devices in its order."""
    cuda = library("cuda")

    def machine(ordinal: int) -> Machine:
        device, values = ctypes.c_int(), {name: ctypes.c_int() for name in (_MAX_THREADS, _MAJOR, _MINOR, _MAX_SHARED)}
        status = cuda.cuDeviceGet(ctypes.byref(device), ordinal)
        if status or any(cuda.cuDeviceGetAttribute(ctypes.byref(to), name, device) for name, to in values.items()):
            raise OSError(f"cannot read the properties of device {ordinal}")
        threads, major, minor, shared = (value.value for value in values.values())
        usable = [generation for generation in CUDA_GENERATIONS if generation <= 10 * major + minor]
        if not usable:
            raise OSError(
                f"device {ordinal} is sm_{major}{minor}, and the oldest supported is sm_{min(CUDA_GENERATIONS)}"
            )
        return cuda_machine(usable[-1], threads, shared)

    return [machine(ordinal) for ordinal in range(len(infos))]


def _cuts_loops_short(name: str) -> bool:
    """The lavapipe of Mesa 22.3 silently ends a loop after 65,535 trips. That of 26 is known not to."""
    version = re.search(r"llvmpipe.*Mesa (\d+)", name)
    return version is not None and int(version[1]) < 26


@cache
def gpus(name: str) -> list[Gpu]:
    """The devices of a driver. If there is none, this raises `DeviceError`."""
    from rudac.runtime import process  # The interpreter runs without IREE's runtime.

    try:
        driver = process.current.driver(name)
        infos = [info for info in driver.query_available_devices() if not _cuts_loops_short(info["name"])]
        machines = (_vulkan if name == "vulkan" else _cuda)(driver, infos)
    except (OSError, RuntimeError, ValueError, KeyError) as error:
        raise DeviceError(f"{name} is not available: {str(error).split('; ', 1)[-1]}", REMEDIES[name]) from None
    if not machines:
        raise DeviceError(f"there is no {name} device", REMEDIES[name])
    return [Gpu(*pair) for pair in zip(infos, machines, strict=True)]
