"""The drivers, by name."""

from rudac.runtime.drivers.cpu import CpuDriver
from rudac.runtime.drivers.cuda import CudaDriver
from rudac.runtime.drivers.hip import HipDriver
from rudac.runtime.drivers.interface import Driver
from rudac.runtime.drivers.metal import MetalDriver
from rudac.runtime.drivers.vulkan import VulkanDriver

_drivers: dict[str, Driver] = {
    driver.name: driver for driver in (CpuDriver(), VulkanDriver(), CudaDriver(), HipDriver(), MetalDriver())
}


def register(driver: Driver) -> None:
    """Add a driver, or replace the one of that name. Code that is loaded already stays with the old one."""
    _drivers[driver.name] = driver


def get(name: str) -> Driver:
    return _drivers[name]


def runnable() -> dict[str, Driver]:
    """All the drivers, whether or not this machine has a device for them."""
    return dict(_drivers)
