"""What a process keeps on each card that it has used."""

import atexit
import ctypes
import hashlib
import os
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NoReturn

from rudac.errors import DeviceError
from rudac.runtime import process, sections
from rudac.runtime.drivers.cuda import api, memory, streams
from rudac.runtime.drivers.cuda.faults import LateFaults
from rudac.runtime.drivers.cuda.kernels import Kernels

#: From CUstreamCaptureMode.
_RELAXED = 2
#: The cards that this process has opened, by number.
_cards: dict[int, "Card"] = {}
_contexts: dict[int, int] = {}


@contextmanager
def entered(ordinal: int) -> Iterator[None]:
    """Make a card's primary context current, which is the one that torch, CuPy, JAX and IREE use.

    The thread's own comes back afterwards, since for those libraries it says which card is the current one.
    """
    with sections.running.entered():
        if ordinal not in _contexts:
            _contexts[ordinal] = api.create("cuDevicePrimaryCtxRetain", api.device(ordinal))
        before, wanted = api.create("cuCtxGetCurrent"), _contexts[ordinal]
        # In any other mode, to free an array or to wait for our own stream would spoil a capture on another stream.
        mode = ctypes.byref(ctypes.c_int(_RELAXED))
        api.call("cuThreadExchangeStreamCaptureMode", mode)
        try:
            if before != wanted:
                api.call("cuCtxSetCurrent", wanted)
            yield
        finally:
            api.call("cuThreadExchangeStreamCaptureMode", mode)
            if before != wanted:
                api.call("cuCtxSetCurrent", before)


class Card:
    """Make and use it inside `entered`."""

    def __init__(self, ordinal: int) -> None:
        self.ordinal = ordinal
        #: rudac's own stream. All work on `DeviceArray`s is ordered on it.
        self.stream = streams.new_stream()
        self.has_pools = bool(api.attribute(ordinal, api.Attribute.MEMORY_POOLS_SUPPORTED))
        # A pool's limit on what it keeps counts the memory in use too, so large arrays would leave none to temporaries.
        self.arrays = memory.Pool(ordinal) if self.has_pools else memory.Unpooled()
        self.temporaries = memory.Pool(ordinal) if self.has_pools else memory.Unpooled()
        #: The address of every empty array.
        self.nothing = memory.allocate_directly(0)
        self.kernels = Kernels()
        self.faults = LateFaults(self.kernels, self.stream)
        self._constants: dict[bytes, int] = {}

    def constant(self, data: bytes) -> int:
        """The address of a copy of the bytes. Like a kernel, it is never freed."""
        digest = hashlib.sha256(data).digest()
        if digest not in self._constants:
            address = memory.allocate_directly(len(data))
            memory.upload(self.stream, address, data)
            self._constants[digest] = address
        return self._constants[digest]


def card(ordinal: int) -> Card:
    """Call it inside `entered`."""
    if ordinal not in _cards:
        _cards[ordinal] = process.current.open_once((Card, ordinal), lambda: Card(ordinal))
    return _cards[ordinal]


def synchronize() -> None:
    """Wait for every stream of the cards that are open, and raise the faults that have come in."""
    opened = list(_cards.values())
    for each in opened:
        with entered(each.ordinal):
            api.call("cuCtxSynchronize")
    # If several cards have faults, each is the context of the next.
    with ExitStack() as raising:
        for each in opened:
            raising.callback(each.faults.raise_any)


class Allocation:
    """The memory of a `DeviceArray`, which goes back to the pool with this object."""

    def __init__(self, card: Card, size: int) -> None:
        self.size = size
        self.address = card.arrays.allocate(card.stream, size)
        weakref.finalize(self, _free, card, self.address).atexit = False

    def __reduce__(self) -> NoReturn:
        raise TypeError("an array on a GPU cannot be pickled or copied deeply: use .numpy(), or rd.to_device")


def _free(card: Card, address: int) -> None:
    # It fails in a forked child, and once the context is broken. The next launch then says so.
    with suppress(DeviceError), entered(card.ordinal):
        card.arrays.free(card.stream, address)


# Python prints a fault that nothing has raised by then.
atexit.register(synchronize)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_cards.clear)
