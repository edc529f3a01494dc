"""GPUs through Vulkan, and lavapipe, which runs Vulkan on the CPU."""

import re
import sys
from dataclasses import replace
from functools import cached_property

from rudac.runtime import process
from rudac.runtime.drivers.gpu import GpuDriver, Listing
from rudac.runtime.drivers.interface import DeviceInfo, Executor, Module
from rudac.runtime.drivers.vulkan.matrices import enabled_shapes
from rudac.runtime.drivers.vulkan.pipelines import without_required_size
from rudac.runtime.drivers.vulkan.properties import Properties, read_properties
from rudac.runtime.drivers.vulkan.window import loader_without_windows
from rudac.runtime.process import IreeObject
from rudac.targets.limits import LIMITS
from rudac.targets.machine import Machine
from rudac.targets.named import vulkan_machine


def _machine(report: str, properties: Properties) -> Machine:
    """`report` is IREE's text about the device, which has the features that came after Vulkan 1.0."""
    lacks = re.findall(r"(\w+)=no\b", report) + properties.lacks
    machine = vulkan_machine(
        properties.plane_dim, properties.max_units, properties.shared_bytes, properties.buffer_bytes, tuple(lacks)
    )
    machine = replace(machine, matrix_shapes=enabled_shapes(properties.matrix_shapes, lacks))
    if not properties.plane_dims:
        return machine
    return replace(machine, plane_dims=properties.plane_dims, max_planes=properties.max_planes).at(machine.plane_dim)


class VulkanDriver(GpuDriver):
    name = "vulkan"
    remedy = "install a Vulkan 1.3 driver and its loader; without a GPU, conda-forge's mesa-lavapipe 26 is one"

    @cached_property
    def _properties(self) -> dict[str, Properties]:
        return read_properties()

    @property
    def hal_driver(self) -> IreeObject:
        if sys.platform == "linux" and any(device.has_window for device in self._properties.values()):
            return process.current.hal_driver(self.name, f"--vulkan_libvulkan_search_path={loader_without_windows()}")
        return super().hal_driver

    def is_usable(self, listing: Listing) -> bool:
        """The lavapipe of Mesa 22.3 silently ends a loop after 65,535 trips. That of 26 is known not to."""
        lavapipe = re.search(r"llvmpipe.*Mesa (\d+)", listing["name"])
        properties = self._properties.get(listing["path"])
        if properties is None or "below baseline" in listing["name"] or (lavapipe and int(lavapipe[1]) < 26):
            return False
        return properties.bindings > LIMITS[self.name].tensors

    def read_machines(self, listings: list[Listing]) -> list[Machine]:
        return [
            _machine(self.hal_driver.dump_device_info(listing["device_id"]), self._properties[listing["path"]])
            for listing in listings
        ]

    def load(self, module: Module, device: DeviceInfo) -> Executor:
        if not self._properties[device.path].plane_dims:
            module = module._replace(data=without_required_size(module.data))
        return super().load(module, device)
