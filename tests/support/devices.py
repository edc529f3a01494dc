"""The devices that tests run on."""

import contextlib
import os
import sys
from unittest import mock

import pytest

import rudac as rd
from rudac.runtime import process, transfers

#: Compiling for a GPU takes long, so most tests do it only if they are asked to.
GPUS = [name for name in os.environ.get("RUDAC_TEST_GPUS", "").split(",") if name]


def unavailable(what, reason):
    """`RUDAC_TEST_REQUIRE=vulkan,tools` turns these skips into failures."""
    (pytest.fail if what in os.environ.get("RUDAC_TEST_REQUIRE", "").split(",") else pytest.skip)(reason)


def present(name):
    """A target such as "cuda:sm_80" stands for the interpreter running that GPU's code."""
    try:
        return rd.device("interpret", target=name) if ":" in name else rd.device(name)
    except rd.DeviceError as error:
        unavailable(name, error.message)


@contextlib.contextmanager
def vulkan_at_rest():
    """On lavapipe, two of IREE's threads spin for as long as the device is open, and slow every later test.

    So between calls they get only idle time. Only root may give a thread its priority back.
    """
    if sys.platform != "linux" or os.geteuid():
        yield
        return
    entered, open_device, threads = transfers.entered, process.Process._open, set()

    def opening(self, which):
        before, opened = {*os.listdir("/proc/self/task")}, open_device(self, which)
        threads.update({*os.listdir("/proc/self/task")} - before if getattr(which, "driver", None) == "vulkan" else ())
        return opened

    def schedule(policy):
        for thread in threads & {*os.listdir("/proc/self/task")} if threads else ():
            with contextlib.suppress(OSError):
                os.sched_setscheduler(int(thread), policy, os.sched_param(0))

    @contextlib.contextmanager
    def awake(device):
        schedule(os.SCHED_OTHER)
        try:
            with entered(device):
                yield
        finally:
            schedule(os.SCHED_IDLE)

    with mock.patch.object(process.Process, "_open", opening), mock.patch.object(transfers, "entered", awake):
        yield
