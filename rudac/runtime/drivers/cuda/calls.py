"""One call on a card: its stream, and the memory of its arguments, results and temporaries."""

import os
from collections.abc import Sequence

from rudac.errors import DeviceError
from rudac.ir.dtypes import U8, DType
from rudac.runtime import profiling
from rudac.runtime.drivers.cuda import memory, streams
from rudac.runtime.drivers.cuda.cards import Allocation, Card
from rudac.runtime.drivers.gpu import copy_back, lender
from rudac.runtime.operands import ArrayLibrary, GpuArray, Operand

#: Kernels take every buffer to start on a multiple of this, the size of their widest load.
ALIGNMENT = 16

#: CUDA's own switch for debugging, which it too reads once.
_ALWAYS_WAITS = os.environ.get("CUDA_LAUNCH_BLOCKING") == "1"


def lent_streams(tensors: Sequence[Operand], ordinal: int) -> dict[ArrayLibrary, int | None]:
    return {library: library.stream(ordinal) for library in set(filter(None, map(lender, tensors)))}


def reason_to_wait(tensors: Sequence[Operand], lent: dict[ArrayLibrary, int | None]) -> str | None:
    """Why a call cannot return before its kernels have run."""
    if not tensors or not all(tensor.layout.device for tensor in tensors):
        return "it has an array on the host"
    if None in lent.values():
        return "it has an array of a library whose stream is unknown"
    if profiling.active.get():
        return "it is being profiled"
    if _ALWAYS_WAITS:
        return "CUDA_LAUNCH_BLOCKING is set"
    return None


class Call:
    """It runs on the stream of its first tensor. The other tensors' streams are ordered before it and after it."""

    def __init__(self, card: Card, tensors: Sequence[Operand], lent: dict[ArrayLibrary, int | None]) -> None:
        self._card = card
        self._lent = lent
        self._library = lender(tensors[0]) if tensors else None
        self.stream = self._stream_of(self._library)
        self._other_streams = {self._stream_of(lender(each)) for each in tensors if each.layout.device} - {self.stream}
        self.waits = reason_to_wait(tensors, lent) is not None
        #: What has come from the card's pool, and from the library's.
        self._temporaries: list[int] = []
        self._lent_temporaries: list[object] = []
        #: The `Mut` arrays on the host, and the addresses of their copies.
        self._uploaded: list[tuple[Operand, int]] = []

    def _stream_of(self, library: ArrayLibrary | None) -> int:
        stream = self._lent[library] if library else None
        return self._card.stream if stream is None else stream

    def obstacle_to_capture(self) -> str | None:
        if self._other_streams:
            return "its arrays are on several streams, as DeviceArrays and another library's arrays are"
        if not self._card.has_pools and not (self._library and self._library.pools_temporaries):
            return "this card has no memory pools"
        return None

    def _temporary(self, size: int) -> int:
        self._temporaries.append(self._card.temporaries.allocate(self.stream, size))
        return self._temporaries[-1]

    def _ready(self, library: ArrayLibrary, array: object) -> None:
        if self._lent[library] is None:
            library.order_before(array, self.stream)

    def argument(self, operand: Operand, is_mutable: bool) -> int:
        """The address on the card of the start of its span."""
        layout = operand.layout
        if not layout.span:
            return self._card.nothing
        if operand.gpu_array:
            return operand.gpu_array.buffer.address
        if library := lender(operand):
            self._ready(library, operand.owner)
            return operand.address + layout.low
        address = self._temporary(layout.span)
        memory.upload(self.stream, address, operand.span())
        if is_mutable:
            self._uploaded.append((operand, address))
        return address

    def _from_library(
        self, library: ArrayLibrary, dtype: DType, shape: tuple[int, ...], size: int
    ) -> tuple[object, int]:
        try:
            array, address = library.allocate_on_gpu(dtype, shape, self._card.ordinal)
        except (RuntimeError, MemoryError) as error:
            raise DeviceError(f"the call ran out of memory, or could not allocate {size} bytes: {error}") from error
        if not size:
            return array, self._card.nothing
        if not address or address % ALIGNMENT:
            raise DeviceError("the first tensor's library has made an array that has no memory, or is misaligned")
        self._ready(library, array)
        return array, address

    def result(self, dtype: DType, shape: tuple[int, ...], size: int) -> tuple[object, int]:
        """A new array of the first tensor's kind, and its address."""
        if self._library:
            return self._from_library(self._library, dtype, shape, size)
        allocation = Allocation(self._card, size)
        return GpuArray(dtype, shape, allocation), allocation.address

    def workspace(self, size: int) -> int:
        if not size:
            return self._card.nothing
        if not (self._library and self._library.pools_temporaries):
            return self._temporary(size)
        array, address = self._from_library(self._library, U8, (size,), size)
        self._lent_temporaries.append(array)
        return address

    def follow_other_streams(self) -> None:
        for other in self._other_streams:
            streams.order(other, self.stream)

    def copy_back(self) -> None:
        for operand, address in self._uploaded:
            copy_back(memory.download(self.stream, address, operand.layout.span), operand)

    def close(self) -> None:
        """Either pool gives the temporaries only to work that comes later on the stream."""
        for other in self._other_streams:
            streams.order(self.stream, other)
        self._lent_temporaries.clear()
        while self._temporaries:
            self._card.temporaries.free(self.stream, self._temporaries.pop())
        if self.waits:
            streams.wait_for(self.stream)
