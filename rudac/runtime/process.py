"""IREE's runtime, and the devices that this process has opened in it."""

import ctypes
import os
import threading
from typing import Any
from weakref import WeakSet

# The package `iree.runtime` wraps this extension, and imports ml_dtypes, which alone can take a second.
from iree._runtime.libs import _runtime as rt

from rudac.errors import DeviceError
from rudac.ir.signature import MAX_SCRATCH_BYTES
from rudac.runtime.devices import SPAWN, Device, thread_count

__all__ = ["current", "rt"]

#: A program's temporaries reuse each other's memory, up to so many bytes and buffers. New memory is zeroed on one core.
_POOL = "caching:*=*;128mib;64"
#: A kernel asks for a little more than its scratch memory, in order to align it, and IREE counts in pages.
_WORKER_MEMORY = MAX_SCRATCH_BYTES + 4096


def _keep_forever(value: Any) -> Any:
    """A buffer does not keep its device alive, and a device's destructor hangs in a forked child."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


class Process:
    """A forked child starts again, because it has none of the workers."""

    def __init__(self, is_forked: bool = False) -> None:
        self.instance, self._is_forked = _keep_forever(rt.VmInstance()), is_forked
        #: What holds memory or code on a device. A child must not free any, for a GPU's is not copied by a fork.
        self.holders: WeakSet[Any] = WeakSet()
        self.lock = threading.RLock()
        self._drivers: dict[str, Any] = {}
        self._devices: dict[str | Device, Any] = {}

    def driver(self, name: str) -> Any:
        """A name such as "local-task:4" gives the number of workers."""
        with self.lock:
            if name not in self._drivers:
                kind, _, workers = name.partition(":")
                rt.parse_flags(
                    f"--task_topology_group_count={workers or thread_count()}",
                    f"--task_worker_local_memory={_WORKER_MEMORY}",
                )
                self._drivers[name] = _keep_forever(rt.create_hal_driver(kind))
            return self._drivers[name]

    def device(self, which: str | Device) -> Any:
        """One of IREE's CPU drivers by name, or a GPU."""
        with self.lock:
            if which not in self._devices:
                self._devices[which] = _keep_forever(self._open(which))
            return self._devices[which]

    def _open(self, which: str | Device) -> Any:
        if isinstance(which, str):
            return self.driver(which).create_default_device(allocators=[_POOL])
        try:
            opened = self.driver(which.machine.driver).create_device(which.gpu.info)
        except (RuntimeError, ValueError) as error:
            remedy = SPAWN if self._is_forked else None
            raise DeviceError(f"cannot open {which.name}: {str(error).splitlines()[0]}", remedy) from None
        if self._is_forked and hasattr(libc := ctypes.CDLL(None), "on_exit"):
            # Mesa's exit handler would wait for the parent's threads. This ends the child just before it.
            libc.on_exit(libc._exit, None)
        return opened


def _restart() -> None:
    global current
    _keep_forever([*current.holders])
    current = Process(is_forked=True)


rt.disable_leak_checker()
current = Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart)
