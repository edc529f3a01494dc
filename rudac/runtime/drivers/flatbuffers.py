"""Reading the FlatBuffers in which IREE keeps a module's executables."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple


class Table(NamedTuple):
    """Its fields are known by their numbers. One that has its default is left out."""

    data: bytes
    start: int

    def _read(self, format: str, position: int) -> int:
        return struct.unpack_from(f"<{format}", self.data, position)[0]

    def position(self, field: int) -> int | None:
        directory = self.start - self._read("i", self.start)
        entry = 4 + 2 * field
        offset = self._read("H", directory + entry) if entry < self._read("H", directory) else 0
        return self.start + offset if offset else None

    def number(self, field: int, word: int = 0) -> int:
        position = self.position(field)
        return 0 if position is None else self._read("I", position + 4 * word)

    def vector(self, field: int) -> tuple[int, int]:
        """Where its items start, and their number."""
        position = self.position(field)
        if position is None:
            return 0, 0
        start = _follow(self.data, position)
        return start + 4, self._read("I", start)

    def string(self, field: int) -> bytes:
        start, length = self.vector(field)
        return self.data[start : start + length]

    def tables(self, field: int) -> list["Table"]:
        start, length = self.vector(field)
        return [Table(self.data, _follow(self.data, start + 4 * at)) for at in range(length)]


def _follow(data: bytes, position: int) -> int:
    return position + struct.unpack_from("<I", data, position)[0]


def executables(data: bytes, identifier: bytes) -> Iterator[Table]:
    """The root table of each executable of one kind in the contents of a `.vmfb`."""
    # IREE's header for version 0 has 64 bytes. The FlatBuffer opens with its root's offset, and the identifier again.
    opening = rb"%b\0{4}.{8}\0{48}(?=.{4}%b)" % (identifier, identifier)
    for found in re.finditer(opening, data, re.DOTALL):
        yield Table(data, _follow(data, found.end()))
