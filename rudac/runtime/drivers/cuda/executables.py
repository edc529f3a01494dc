"""Reads the PTX and the launch sizes of a module's kernels, from the FlatBuffers in which IREE keeps them."""

from collections.abc import Iterator
from typing import NamedTuple

from rudac.runtime.drivers import flatbuffers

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


def exports(data: bytes) -> Iterator[Export]:
    """The CUDA kernels in the contents of a `.vmfb`."""
    for executable in flatbuffers.executables(data, b"CDA1"):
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
