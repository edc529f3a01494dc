"""AMD's GPUs, through ROCm."""

import ctypes
import re
import sys

from rudac.runtime.drivers.cuda import borrow_aligned
from rudac.runtime.drivers.gpu import Borrowed, GpuDriver, Listing, Unusable
from rudac.runtime.drivers.interface import DeviceInfo
from rudac.targets.machine import Machine
from rudac.targets.named import NAMED

_LIBRARY = "amdhip64.dll" if sys.platform == "win32" else "libamdhip64.so"
_MACHINES = {machine.architecture: machine for machine in NAMED.values() if machine.driver == "hip"}


def _machine(report: str) -> Machine | Unusable:
    """IREE's report has the architecture with its settings, as in gfx942:sramecc+:xnack-. Code is for any settings."""
    [name] = re.findall(r"gpu-arch-name: (\w+)", report)
    return _MACHINES.get(name) or Unusable(f"the card is a {name}, and code is made for {', '.join(_MACHINES)}")


class HipDriver(GpuDriver):
    name = "hip"
    remedy = f"install ROCm, so that {_LIBRARY} can be loaded"
    # Otherwise IREE asks for write-combined memory, which is very slow to read.
    needs_cached_staging = True

    def read_machines(self, listings: list[Listing]) -> list[Machine | Unusable]:
        return [_machine(self.hal_driver.dump_device_info(listing["device_id"])) for listing in listings]

    def release(self) -> str:
        version = ctypes.c_int()
        ctypes.CDLL(_LIBRARY).hipDriverGetVersion(ctypes.byref(version))
        return str(version.value)

    def borrow(self, device: DeviceInfo, address: int, size: int) -> Borrowed:
        """IREE takes a DLPack tensor to be on the importing device, whatever kind it names."""
        return borrow_aligned(self.hal_device(device), address, size)
