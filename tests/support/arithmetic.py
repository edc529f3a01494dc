"""Running element-wise functions on a device, and the values to run them on."""

import math

import ml_dtypes
import numpy as np

import rudac as rd
from rudac import Array, Comptime, Mut, Tensor

INTEGERS = [np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64]
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
TILE = 43


@rd.launch
def apply(x: Array, y: Array, out: Mut[Tensor], function: Comptime):
    start = rd.CUBE_POS * TILE
    for row, result in enumerate(function(x.load(start, TILE), y.load(start, TILE))):
        out[row].store(start, result.astype(out.dtype))


@rd.launch
def apply_in_units(x: Array, y: Array, out: Mut[Tensor], function: Comptime):
    if rd.ABSOLUTE_POS >= len(x):
        return
    for row, result in enumerate(function(x[rd.ABSOLUTE_POS], y[rd.ABSOLUTE_POS])):
        out[row, rd.ABSOLUTE_POS] = rd.cast(result, out.dtype)


def run(function, count, x, y, device, dtype=None):
    """The `count` results of a function, as rows: from tiles on the CPU, and from units on a GPU."""
    out = np.zeros((count, len(x)), dtype or x.dtype)
    if device.machine.is_gpu:
        apply_in_units(x, y, out, function, elements=len(x), device=device)
    else:
        apply(x, y, out, function, cubes=rd.cdiv(len(x), TILE), device=device)
    return out


def awkward(dtype):
    """Values at which ops and casts go wrong."""
    if dtype is np.bool_:
        return np.array([False, True])
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        numbers = [0, 1, 2, 3, 7, 8, 31, 64, 100, -1, -2, -7, info.min, info.min + 1, info.max, info.max // 3]
        return np.array([number for number in numbers if info.min <= number <= info.max], dtype)
    top = float(ml_dtypes.finfo(dtype).max)
    numbers = [0, 0.1, 0.5, 1, 1.5, 2, 3, 7.3, 127.9, 128, 255.5, 256, 1 + 2**-11 + 2**-40, 2.0**31, 2.0**63, 2.0**64]
    with np.errstate(over="ignore"):
        positive = np.array([*numbers, top, math.inf, math.nan]).astype(dtype)
    return np.concatenate([positive, -positive])


def pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(awkward(dtype), awkward(dtype))]


def ulps(found, wanted, dtype, flushes=False):
    """What is not finite has to match exactly, but the largest float may overflow."""
    info, rounded = np.finfo(dtype), wanted.astype(dtype)
    found = np.where(abs(rounded) == info.max, np.clip(found, -info.max, info.max), found)
    error = abs(found - wanted) / np.spacing(np.minimum(abs(rounded), np.nextafter(info.max, dtype(0))))
    same = (found == rounded) | (np.isnan(found) & np.isnan(rounded))
    same |= flushes & (abs(wanted) < 2 * info.tiny) & (found == 0)
    return np.where(same, 0, np.nan_to_num(error, nan=math.inf))


def may_flush(device):
    """A Vulkan driver chooses whether it keeps denormal numbers."""
    return device.name == "vulkan"


def denormals(dtype):
    """Denormal numbers and their neighbours, each paired with the others and with some ordinary ones."""
    info = ml_dtypes.finfo(dtype)
    least, tiny = float(info.smallest_subnormal), float(info.tiny)
    numbers = np.array([least, 3 * least, -7 * least, tiny / 2, tiny - least, tiny, -1.5 * tiny, 0.25, 1, 3])
    return [grid.ravel().astype(dtype) for grid in np.meshgrid(numbers, numbers)]


@rd.func
def of_flags(x, y):
    return x & y, x | y, x ^ y, ~x, x < y, x <= y, x == y, rd.minimum(x, y), rd.maximum(x, y)
