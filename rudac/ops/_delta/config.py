"""The sizes and types that the delta rule's kernels are specialised on."""

import math
import os
from dataclasses import dataclass
from typing import Any

import rudac as rd
from rudac import Comptime, bf16, f16, f64
from rudac.ops._rows import wide_type

MAX_KEY_SIZE, MAX_CHUNK = 4096, 256

#: It decides how much work goes into one launch, and never a result.
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Config:
    """A cube holds `values` of the state's value features, and takes `chunk` tokens at a time.

    Sums are `wide`, and both sides of a big product are `operand`. With `ahead`, a launch of its own solves all the
    chunks at once, and the scan only reads the solutions. Up to `brief` tokens, the recurrence is faster than a chunk.
    So many `cubes` keep the device busy.
    """

    key_size: int
    values: int
    chunk: int
    wide: Any
    operand: Any
    normalize: bool
    ahead: bool
    brief: int
    cubes: int


@rd.func
def _power_below(limit: Comptime[int]) -> int:
    return 1 << int(math.log2(max(limit, 1)))


@rd.func
def _even_share(size: int, most: int) -> int:
    """The length of the fewest equal blocks, of whole vectors, that cover `size`."""
    return size if size <= most else min(most, -(-size // (16 * -(-size // most))) * 16)


@rd.func
def _cpu_sizes(key_bytes: int, value_size: int, chunk: int | None, kernel: str) -> tuple[int, int]:
    """Work within a chunk grows with its length, so the best is the shortest that fills the register blocks.

    The backward pass also stores a state for each chunk, which favours longer ones.
    """
    rows = _power_below((256 << 10) // key_bytes)
    return _even_share(value_size, min(rows, 128)), min(chunk or (32 if kernel == "backward" else 16), rows)


@rd.func
def _gpu_sizes(
    key_bytes: int, value_size: int, chunk: int | None, kernel: str, matrix_units: bool, shared_bytes: int
) -> tuple[int, int]:
    """Shared memory holds a few tiles of whole keys at once, and the registers hold a block of the state."""
    rows = _power_below(min(shared_bytes, 96 << 10) // ((6 if kernel == "backward" else 4) * key_bytes))
    values = min(rows, 64 if matrix_units and kernel != "recurrent" else 32, _power_below(2 * value_size - 1))
    longest = 64 if matrix_units and kernel == "forward" else 32
    return values, min(_power_below(chunk or longest), rows, longest)


@rd.func
def configure(
    kernel: Comptime[str],
    key_size: Comptime[int],
    value_size: Comptime[int],
    dtype: Any,
    normalize: Comptime[bool],
    chunk: Comptime[int | None],
) -> Config:
    """`kernel` is "recurrent", "forward" or "backward". `chunk` is the most that the caller allows."""
    wide, chunk = wide_type(dtype), chunk and min(chunk, MAX_CHUNK)
    matrix_units = bool(rd.MATRIX_UNITS) and dtype in (f16, bf16)
    key_bytes = key_size * (2 if matrix_units else 8 if wide == f64 else 4)
    if rd.ON_GPU:
        values, length = _gpu_sizes(key_bytes, value_size, chunk, kernel, matrix_units, rd.SHARED_BYTES)
        operand = dtype if matrix_units else wide
        return Config(key_size, values, length, wide, operand, normalize, ahead=True, brief=4, cubes=4096)
    values, length = _cpu_sizes(key_bytes, value_size, chunk, kernel)
    return Config(key_size, values, length, wide, wide, normalize, ahead=False, brief=10, cubes=2 * CORES)
