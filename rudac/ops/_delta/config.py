"""The sizes and types that the delta rule's kernels are specialised on, and how they are chosen for a device."""

import math
import os
from dataclasses import dataclass
from typing import Literal

import rudac.language as rd
from rudac.language import Comptime, bf16, f16, f64
from rudac.ops._common.numerics import compute_type
from rudac.ops._common.types import FloatType

MAX_CHUNK_SIZE = 256
#: With a decay for each channel, a chunk's own products do not run on matrix units or in register blocks.
CHANNEL_CHUNK_SIZE = 16

#: It decides how much work goes into one launch, and never a result.
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

Algorithm = Literal["recurrent", "chunked", "backward"]


@dataclass(frozen=True)
class Config:
    key_size: int
    #: How many of the state's value features a cube holds.
    value_block: int
    chunk_size: int
    #: The tokens for which a cube adds up the partial gradients.
    sum_tokens: int
    #: The type of the state, and of all sums.
    compute: FloatType
    #: The type of both sides of a large matrix product.
    operand: FloatType
    normalize_qk: bool
    #: Whether a launch of its own solves all chunks in parallel, so that the scan only reads their solutions.
    presolve: bool
    #: Up to this length, the recurrence is faster than a chunk.
    max_recurrent_tokens: int
    #: How many cubes it takes to keep the device busy.
    min_cubes: int


@rd.func
def _floor_power_of_two(limit: Comptime[int]) -> int:
    return 1 << int(math.log2(max(limit, 1)))


@rd.func
def _even_block(size: int, longest: int) -> int:
    """The length of the fewest equal blocks that cover `size`, rounded up to whole vectors of 16."""
    if size <= longest:
        return size
    blocks = rd.cdiv(size, longest)
    return min(longest, rd.cdiv(size, 16 * blocks) * 16)


@rd.func
def _cpu_sizes(algorithm: Algorithm, key_bytes: int, value_size: int, max_chunk: int | None) -> tuple[int, int]:
    """`(value_block, chunk_size)`.

    The work per token grows with a chunk's length, so the best chunk is the shortest that fills the register blocks.
    The backward pass also stores a state for each chunk, which favours longer ones.
    """
    max_rows = _floor_power_of_two((256 << 10) // key_bytes)
    best_chunk = 32 if algorithm == "backward" else 16
    return _even_block(value_size, min(max_rows, 128)), min(max_chunk or best_chunk, max_rows)


@rd.func
def _gpu_sizes(
    algorithm: Algorithm, key_bytes: int, value_size: int, max_chunk: int | None, matrix_units: bool, shared_bytes: int
) -> tuple[int, int]:
    """`(value_block, chunk_size)`. Shared memory holds a few tiles of whole keys, and registers hold the state."""
    tiles = 6 if algorithm == "backward" else 4
    max_rows = _floor_power_of_two(min(shared_bytes, 96 << 10) // (tiles * key_bytes))
    # With over 64 key features, the registers have no room for the larger tiles.
    is_large = matrix_units and key_bytes <= 128
    best_block = 64 if is_large and algorithm != "recurrent" else 32
    best_chunk = 64 if is_large and algorithm == "chunked" else 32
    padded_value_size = _floor_power_of_two(2 * value_size - 1)
    value_block = min(max_rows, best_block, padded_value_size)
    chunk_size = min(max_rows, best_chunk, _floor_power_of_two(max_chunk or best_chunk))
    return value_block, chunk_size


@rd.func
def configure(
    algorithm: Comptime[Algorithm],
    key_size: Comptime[int],
    value_size: Comptime[int],
    dtype: FloatType,
    normalize_qk: Comptime[bool],
    max_chunk: Comptime[int | None],
    by_channel: Comptime[bool],
) -> Config:
    """`max_chunk` is the longest chunk that the caller allows, and `by_channel` whether each has its own decay."""
    if max_chunk is not None:
        max_chunk = min(max_chunk, MAX_CHUNK_SIZE)
    if by_channel and (max_chunk is None or rd.ON_GPU):
        max_chunk = min(max_chunk or CHANNEL_CHUNK_SIZE, CHANNEL_CHUNK_SIZE)
    compute = compute_type(dtype)
    matrix_units = bool(rd.MATRIX_UNITS) and dtype in (f16, bf16)
    if matrix_units:
        operand, key_bytes = dtype, key_size * 2
    else:
        operand, key_bytes = compute, key_size * (8 if compute == f64 else 4)
    if rd.ON_GPU:
        block, chunk = _gpu_sizes(algorithm, key_bytes, value_size, max_chunk, matrix_units, rd.SHARED_BYTES)
    else:
        block, chunk = _cpu_sizes(algorithm, key_bytes, value_size, max_chunk)
    return Config(
        key_size,
        block,
        chunk,
        # A GPU's unit keeps an address for each element that it adds up.
        sum_tokens=min(chunk, 8) if rd.ON_GPU else chunk,
        compute=compute,
        operand=operand,
        normalize_qk=normalize_qk,
        presolve=bool(rd.ON_GPU),
        max_recurrent_tokens=4 if rd.ON_GPU else 10,
        min_cubes=4096 if rd.ON_GPU else 2 * CORES,
    )
