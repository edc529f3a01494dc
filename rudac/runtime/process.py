"""IREE's runtime, and the objects that this process has opened in it."""

import ctypes
import os
import threading
from collections.abc import Callable, Hashable
from functools import cache
from types import ModuleType
from typing import Any, TypeAlias
from weakref import WeakSet

#: An instance of one of the classes of IREE's extension, which has no type stubs.
IreeObject: TypeAlias = Any

USE_SPAWN = "a GPU's state does not survive a fork: start the process with the 'spawn' method"


@cache
def _libraries() -> tuple[ModuleType, str]:
    # The package `iree.runtime` wraps this extension, and imports ml_dtypes, which alone can take a second.
    # `libs` replaces itself as it loads, so a second thread that imported it meanwhile would get an empty module.
    with current.lock:
        from iree._runtime.libs import _runtime, version

    _runtime.disable_leak_checker()
    return _runtime, version.VERSION


@cache
def iree() -> ModuleType:
    """IREE's runtime. It takes a while to import, and the interpreter does not use it."""
    extension, _ = _libraries()
    return extension


def iree_release() -> str:
    _, version = _libraries()
    return version


def _keep_forever(value: object) -> None:
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


class Process:
    """What one process has opened. A forked child starts with a new one, because it has none of IREE's threads."""

    def __init__(self, is_forked: bool = False) -> None:
        #: Whether this is the child of a process that had used IREE.
        self.is_forked = is_forked
        self.lock = threading.RLock()
        #: The objects that hold memory or code on a device.
        self.holders: WeakSet[object] = WeakSet()
        self._opened: dict[Hashable, IreeObject] = {}

    def open_once(self, key: Hashable, create: Callable[[], IreeObject]) -> IreeObject:
        """The driver or device with this key, which is created on first use.

        It is never freed: a buffer does not keep its device alive, and a device's destructor hangs in a forked child.
        """
        with self.lock:
            if key not in self._opened:
                opened = create()
                _keep_forever(opened)
                self._opened[key] = opened
            return self._opened[key]

    @property
    def instance(self) -> IreeObject:
        """IREE's virtual machine, which also registers the types that its drivers need."""
        return self.open_once("instance", iree().VmInstance)

    def hal_driver(self, name: str, *flags: str) -> IreeObject:
        """One of IREE's drivers. It reads its flags as it is created, so each set of them has a driver of its own."""

        def create() -> IreeObject:
            self.instance  # noqa: B018 - it has to exist first
            iree().parse_flags(*flags)
            return iree().create_hal_driver(name)

        return self.open_once(("driver", name, *flags), create)

    def child(self) -> "Process":
        # The child must not free what the parent holds, since a fork does not copy a GPU's memory.
        _keep_forever(list(self.holders))
        return Process(is_forked=self.is_forked or bool(self._opened))


def _start_again() -> None:
    global current
    current = current.child()


current = Process()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_again)
