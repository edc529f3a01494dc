"""A list of arguments that lasts from call to call, so that each call sets only the items that may have changed."""

import struct
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from rudac.ir.signature import Parameter, Signature
from rudac.runtime import process
from rudac.runtime.drivers.native import Item
from rudac.runtime.drivers.native.loading import native_code
from rudac.runtime.process import IreeObject

#: A kernel's cube counts follow its parameters.
GRID_AXES = 3


class _Group(NamedTuple):
    """The items of one argument, and how `struct` packs the values that stand for it."""

    items: Sequence[Item]
    format: str


_INTEGER = _Group([Item.INTEGER], "q")
_FLOAT = _Group([Item.FLOAT], "d")
#: Its address, 0 and its size.
_RESULT = _Group([Item.BUFFER], "q8xq")


def _group(parameter: Parameter) -> _Group:
    """A tensor's values are its address and its `Layout.packed`."""
    if parameter.shape is None:
        return _FLOAT if parameter.dtype.is_float else _INTEGER
    numbers = len(parameter.types) - 1
    return _Group([Item.BUFFER, *[Item.INTEGER] * numbers], f"q{8 * (2 + numbers)}s")


class Setter(NamedTuple):
    """`pack(*values)` and then `assign()` set some arguments. Both are C functions."""

    pack: Callable[..., None]
    assign: Callable[[], None]


class ArgumentList:
    """An argument's position is that in the signature. Those of the cube counts, or else the results, follow."""

    def __init__(self, signature: Signature) -> None:
        self._groups = [*map(_group, signature.parameters), *[_INTEGER] * GRID_AXES * signature.is_kernel]
        self._groups += [_RESULT] * len(signature.results)
        self._starts = [0, *accumulate(len(group.items) for group in self._groups)]
        self.items: IreeObject = process.iree().VmVariantList(self._starts[-1])

    def setter(self, positions: Iterable[int], count: int) -> Setter:
        """For the arguments at these positions. It leaves the list with `count` arguments."""
        plan = [struct.pack("q", self._starts[count])]
        formats = []
        for position in positions:
            group = self._groups[position]
            plan += [struct.pack("ii", *step) for step in enumerate(group.items, self._starts[position])]
            formats.append(group.format)
        packer = struct.Struct("".join(formats))
        values = _buffer(bytes(packer.size + 1))
        assign = native_code().assignment(self.items, _buffer(b"".join(plan)), values)
        return Setter(partial(packer.pack_into, memoryview(values), 0), assign)


def _buffer(contents: bytes) -> IreeObject:
    buffer = process.iree().VmBuffer(len(contents))
    memoryview(buffer)[:] = contents
    return buffer
