"""The devices that tests run on."""

import contextlib
import os
import sys

import pytest

import rudac as rd
from rudac import Array, Mut, f32
from rudac.runtime.artifacts import probe
from rudac.runtime.drivers import registry
from rudac.runtime.drivers.vulkan import VulkanDriver

#: Compiling for a GPU takes long, so most tests do it only if they are asked to.
GPUS = [name for name in os.environ.get("RUDAC_TEST_GPUS", "").split(",") if name]


def unavailable(what, reason):
    """`RUDAC_TEST_REQUIRE=vulkan,tools` turns these skips into failures."""
    if what in os.environ.get("RUDAC_TEST_REQUIRE", "").split(","):
        pytest.fail(reason)
    pytest.skip(reason)


def present(name):
    """A target such as "cuda:sm_80" stands for the interpreter running that GPU's code."""
    try:
        device = rd.device("interpret", target=name) if ":" in name else rd.device(name)
    except rd.DeviceError as error:
        unavailable(name, error.message)
    if device.is_gpu:
        # Otherwise a test that watches the driver might see this.
        probe.require_pass(device, device.machine)
    return device


@contextlib.contextmanager
def registered(driver):
    """Put a driver in the place of the one with its name, for a while."""
    original = registry.get(driver.name)
    registry.register(driver)
    try:
        yield
    finally:
        registry.register(original)


def _threads():
    return {int(thread) for thread in os.listdir("/proc/self/task")}


class _RestingVulkan(VulkanDriver):
    """On lavapipe, two of IREE's threads spin for as long as the device is open, and slow every later test.

    So between calls they get only idle time.
    """

    def __init__(self):
        super().__init__()
        self._spinning = set()

    def _schedule(self, policy):
        for thread in self._spinning & _threads():
            with contextlib.suppress(OSError):
                os.sched_setscheduler(thread, policy, os.sched_param(0))

    def create_device(self, device):
        before = _threads()
        created = super().create_device(device)
        self._spinning |= _threads() - before
        return created

    @contextlib.contextmanager
    def entered(self, device):
        self._schedule(os.SCHED_OTHER)
        try:
            with super().entered(device):
                yield
        finally:
            self._schedule(os.SCHED_IDLE)


def vulkan_at_rest():
    """Inside it, an open Vulkan device takes no time between calls. Only root may give a thread its priority back."""
    can_rest = sys.platform == "linux" and os.geteuid() == 0
    # Under `tools/vulkan_shim` they sleep, and a low priority would only starve them on a busy machine.
    spins = "SHIM_LIBRARY" not in os.environ
    return registered(_RestingVulkan()) if spins and can_rest else contextlib.nullcontext()


@rd.launch
def _add(x: Mut[Array[f32]], step: rd.Comptime[int]):
    x[0] += step


@rd.program
def uneven(x: Mut[Array[f32]], on_cpu: rd.Comptime[int], on_gpu: rd.Comptime[int]):
    """Its number of kernels depends on the device."""
    for step in rd.unroll(on_gpu if rd.ON_GPU else on_cpu):
        _add(x, 1 << step, cubes=1)
