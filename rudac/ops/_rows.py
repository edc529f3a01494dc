"""What several ops share: the type of their arithmetic, checks, and views along the last axis."""

from typing import Any

import numpy as np

import rudac as rd
from rudac import Comptime, f32, f64


def elements(array: Any) -> Any:
    """A small array of any kind and on any device, in NumPy, for a wrapper to check."""
    if isinstance(array, rd.DeviceArray):
        return array.numpy()
    return np.asarray(array.tolist()) if hasattr(array, "tolist") else np.from_dlpack(array)


@rd.func
def wide_type(dtype: Any) -> Any:
    return f64 if dtype == f64 else f32


@rd.func
def widest(*tensors: Any) -> Any:
    """The type of the arithmetic on these."""
    return f64 if f64 in [x.dtype for x in tensors] else f32


@rd.func
def product(sizes: Any) -> int:
    total = 1
    for size in sizes:
        total *= size
    return total


@rd.func
def as_rows(x: Any) -> Any:
    """`x` with two axes. It is a view if one stride walks all the leading axes, as in any new tensor."""
    return x.reshape(product(x.shape[:-1]), x.shape[-1])


@rd.func
def check_layout(layout: Comptime[str]) -> None:
    rd.require(layout in ("bshd", "bhsd"), f"'layout' must be 'bshd' or 'bhsd', not {layout!r}")


@rd.func
def require_like(x: Any, name: Comptime[str], other: Any, other_name: Comptime[str]) -> None:
    rd.require(x.ndim == other.ndim and x.shape == other.shape, f"'{name}' must have the shape of '{other_name}'")


@rd.func
def times_sigmoid(x: Any, z: Any) -> Any:
    """It takes a quarter fewer operations than `rd.sigmoid`. An exponential that overflows rightly gives 0."""
    return x / (1 + rd.exp(-z))


@rd.func
def sigmoid_and_slope(z: Any) -> tuple[Any, Any]:
    """The slope is not s (1 - s), which loses all its digits as s nears 1."""
    small = rd.exp(-abs(z))
    large = 1 / (1 + small)
    return rd.where(z >= 0, large, small * large), small * large * large


@rd.func
def silu_and_slope(z: Any) -> tuple[Any, Any]:
    sigmoid, slope = sigmoid_and_slope(z)
    return z * sigmoid, sigmoid + z * slope
