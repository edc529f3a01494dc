"""Checks on arguments that several ops make."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import rudac.language as rd
from rudac.language import Comptime
from rudac.ops._common.types import AnyTensor
from rudac.runtime.device_arrays import DeviceArray


def to_numpy(array: object) -> NDArray[Any]:
    """The elements of a small array of any kind and on any device, for a program's wrapper to check."""
    if isinstance(array, DeviceArray):
        return array.numpy()
    if hasattr(array, "tolist"):
        return np.asarray(array.tolist())
    return np.from_dlpack(array)  # type: ignore[arg-type]  # It raises for what has no DLPack.


@rd.func
def check_layout(layout: Comptime[str]) -> None:
    rd.require(layout in ("bshd", "bhsd"), f"'layout' must be 'bshd' or 'bhsd', not {layout!r}")


@rd.func
def require_same_shape(x: AnyTensor, name: Comptime[str], other: AnyTensor, other_name: Comptime[str]) -> None:
    rd.require(x.ndim == other.ndim and x.shape == other.shape, f"'{name}' must have the shape of '{other_name}'")
