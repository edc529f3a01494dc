"""Apple's GPUs."""

import re
from dataclasses import replace

from rudac.runtime.drivers.gpu import GpuDriver, Listing
from rudac.targets.machine import Machine
from rudac.targets.named import NAMED

_MACHINE = NAMED["metal:apple7"]
#: That of the M1.
_OLDEST_FAMILY = 7


class MetalDriver(GpuDriver):
    name = "metal"
    remedy = "install IREE's runtime on a Mac that has Apple silicon and macOS 15 or later"

    def _report(self, listing: Listing) -> str:
        return self.hal_driver.dump_device_info(listing["device_id"])

    def is_usable(self, listing: Listing) -> bool:
        family = re.search(r"gpu-family: apple(\d+)", self._report(listing))
        return family is not None and int(family[1]) >= _OLDEST_FAMILY

    def read_machines(self, listings: list[Listing]) -> list[Machine]:
        machines = []
        for listing in listings:
            [mebibytes] = re.findall(r"max-buffer-size: (\d+)MB", self._report(listing))
            machines.append(replace(_MACHINE, buffer_bytes=min(_MACHINE.buffer_bytes, int(mebibytes) << 20)))
        return machines
