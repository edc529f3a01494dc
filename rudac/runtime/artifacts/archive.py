"""IREE's parameter archives, which hold an artifact's weights."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rudac.runtime import process

#: Arrays, by the names of a function's run-time parameters.
Weights = Mapping[str, NDArray[Any]]


def archive_of(arrays: Weights) -> bytes:
    """The contents of an `.irpa` file. An empty array is stored as one element, as IREE cannot bind an empty buffer."""
    index = process.iree().ParameterIndex()
    for name, array in arrays.items():
        dense = np.ascontiguousarray(array if array.size else np.zeros(1), array.dtype.newbyteorder("="))
        index.add_buffer(name, dense.reshape(-1).view(np.uint8))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "parameters.irpa")
        index.create_archive_file(str(path))
        return path.read_bytes()
