"""AMD's GPUs, through ROCm."""

import re

from rudac.runtime.drivers.gpu import GpuDriver, Listing
from rudac.targets.machine import Machine
from rudac.targets.named import NAMED

_MACHINES = {machine.architecture: machine for machine in NAMED.values() if machine.driver == "hip"}


class HipDriver(GpuDriver):
    name = "hip"
    remedy = f"install ROCm, so that libamdhip64.so can be loaded; the card must be one of {', '.join(_MACHINES)}"

    def _architecture(self, listing: Listing) -> str:
        """IREE reports it with settings, as in gfx942:sramecc+:xnack-. The code is for any of those."""
        [name] = re.findall(r"gpu-arch-name: (\w+)", self.hal_driver.dump_device_info(listing["device_id"]))
        return name

    def is_usable(self, listing: Listing) -> bool:
        return self._architecture(listing) in _MACHINES

    def read_machines(self, listings: list[Listing]) -> list[Machine]:
        return [_MACHINES[self._architecture(listing)] for listing in listings]
