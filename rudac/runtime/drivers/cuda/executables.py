"""Reads the PTX and the launch sizes of a module's kernels, from the FlatBuffers in which IREE keeps them."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

#: IREE's header for a CUDA executable of version 0, and then the FlatBuffer's root offset and identifier.
_OPENING = re.compile(rb"CDA1\0{4}.{8}\0{48}(?=.{4}CDA1)", re.DOTALL)

# The fields of the tables in IREE's cuda_executable_def.fbs.
_EXPORTS, _MODULES = range(2)
_MODULE_NUMBER, _NAME, _BLOCK, _SHARED_BYTES, _CONSTANTS, _BINDINGS = range(6)
_PTX = 0


class Export(NamedTuple):
    """A kernel."""

    ptx: bytes
    name: str
    block: tuple[int, ...]
    shared_bytes: int
    #: The bytes of each parameter. They lie in a row, with no gaps.
    parameter_sizes: tuple[int, ...]


class _Table(NamedTuple):
    """A FlatBuffer's table. A field that has its default is left out."""

    data: bytes
    start: int

    def _read(self, format: str, position: int) -> int:
        return struct.unpack_from(f"<{format}", self.data, position)[0]

    def _position(self, field: int) -> int | None:
        directory = self.start - self._read("i", self.start)
        entry = 4 + 2 * field
        offset = self._read("H", directory + entry) if entry < self._read("H", directory) else 0
        return self.start + offset if offset else None

    def follow(self, position: int) -> int:
        return position + self._read("I", position)

    def number(self, field: int, word: int = 0) -> int:
        position = self._position(field)
        return 0 if position is None else self._read("I", position + 4 * word)

    def vector(self, field: int) -> tuple[int, int]:
        """Where its items start, and their number."""
        position = self._position(field)
        return (0, 0) if position is None else (self.follow(position) + 4, self._read("I", self.follow(position)))

    def string(self, field: int) -> bytes:
        start, length = self.vector(field)
        return self.data[start : start + length]

    def tables(self, field: int) -> list["_Table"]:
        start, length = self.vector(field)
        return [_Table(self.data, self.follow(start + 4 * at)) for at in range(length)]


def exports(data: bytes) -> Iterator[Export]:
    """The CUDA kernels in the contents of a `.vmfb`."""
    for opening in _OPENING.finditer(data):
        executable = _Table(data, _Table(data, 0).follow(opening.end()))
        texts = [module.string(_PTX) for module in executable.tables(_MODULES)]
        for export in executable.tables(_EXPORTS):
            _, bindings = export.vector(_BINDINGS)
            yield Export(
                texts[export.number(_MODULE_NUMBER)],
                export.string(_NAME).decode(),
                tuple(export.number(_BLOCK, axis) for axis in range(3)),
                export.number(_SHARED_BYTES),
                (8,) * bindings + (4,) * export.number(_CONSTANTS),
            )
