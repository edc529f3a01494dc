"""Apple's GPUs."""

import re
from dataclasses import replace

from rudac.runtime.drivers.gpu import GpuDriver, Listing, Unusable
from rudac.targets.machine import Machine
from rudac.targets.named import NAMED

_MACHINE = NAMED["metal:apple7"]
#: That of the M1.
_OLDEST_FAMILY = 7


def _machine(report: str) -> Machine | Unusable:
    family = re.search(r"gpu-family: apple(\d+)", report)
    if family is None or int(family[1]) < _OLDEST_FAMILY:
        return Unusable("code is made for Apple's own GPUs, from the M1 on")
    [mebibytes] = re.findall(r"max-buffer-size: (\d+)MB", report)
    return replace(_MACHINE, buffer_bytes=min(_MACHINE.buffer_bytes, int(mebibytes) << 20))


class MetalDriver(GpuDriver):
    name = "metal"
    remedy = "install IREE's runtime on a Mac that has Apple silicon and macOS 15 or later"

    def read_machines(self, listings: list[Listing]) -> list[Machine | Unusable]:
        return [_machine(self.hal_driver.dump_device_info(listing["device_id"])) for listing in listings]
