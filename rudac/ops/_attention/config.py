"""Every size that is chosen for speed. The kernels are right for any."""

from dataclasses import dataclass
from typing import Any

import rudac as rd
from rudac import Comptime, bf16, f16, f32, f64
from rudac.ops._rows import wide_type


@dataclass(frozen=True)
class Tiling:
    """A block is `queries` by `keys`.

    With `edge_keys`, blocks that are partly hidden get that width and a loop of their own. Without, one loop takes both
    kinds, which is half the code.
    """

    queries: int
    keys: int
    edge_keys: int | None = None


@dataclass(frozen=True)
class Config:
    """Sums are kept in `wide`, and both sides of a product are of type `operand`.

    With `scales_queries`, the scale comes before the product. That is less work, and leaves no multiplication that a
    compiler could fuse with what follows, so both passes round even huge scores alike.

    `by_keys` is for the kernel that finds dk and dv. It finds dq too if it `is_fused`, and otherwise a second
    kernel does, which recomputes the weights and is tiled as `by_queries`.

    Work is split until there are about `cubes`, but a decoding cube takes at least `least_keys`. The search for
    documents and positions reads `scan` tokens at a time.
    """

    key_size: int
    value_size: int
    wide: Any
    operand: Any
    scales_queries: bool
    forward: Tiling
    decode: Tiling
    by_keys: Tiling
    by_queries: Tiling
    is_fused: bool
    cubes: int
    least_keys: int
    scan: int


@rd.func
def _gpu_tilings(row_bytes: Comptime[int], matrix_units: Comptime[bool]) -> tuple[Tiling, ...]:
    """For the forward pass, decoding, `by_keys` and `by_queries`.

    Shared memory has the block that a cube holds, and on CUDA two of those that it streams. Holding more tokens reads
    the others less often, as far as the sums fit the registers.
    """
    rows = rd.SHARED_BYTES // row_bytes
    if matrix_units and rows >= 96 and row_bytes <= 1024:
        held, streamed = (128, 64) if rows >= 208 else (64, 32)
        kept = 64 if rows >= 136 else 32
        return Tiling(held, streamed, 32), Tiling(16, streamed), Tiling(32, kept), Tiling(kept, 32)
    side = 64 if rows >= 288 else 32 if rows >= 64 else 16
    return Tiling(side, side, min(side, 32)), Tiling(16, side), Tiling(side, side), Tiling(side, side)


@rd.func
def configure(key_size: Comptime[int], value_size: Comptime[int], dtype: Any, banded: Comptime[bool]) -> Config:
    """`banded` says that a diagonal or documents cut through the blocks."""
    wide = wide_type(dtype)
    operand = dtype if dtype in (f16, bf16) and rd.MATRIX_UNITS else wide
    row_bytes = (key_size + value_size) * (8 if operand == f64 else 4 if operand == f32 else 2)
    if rd.ON_GPU:
        forward, decode, by_keys, by_queries = _gpu_tilings(row_bytes, operand != wide)
        return Config(
            key_size, value_size, wide, operand, False, forward, decode, by_keys, by_queries, False, 512, 256, 1024
        )

    # Multiples of 48 fill the register blocks of every CPU, and 64 wastes less at an edge. Blocks fit a 512 KiB cache.
    if row_bytes > 4096:
        side = 16 if row_bytes > 16384 else 48
        forward, decode, by_keys = Tiling(side, 48, 24), Tiling(16, 48), Tiling(side, side)
    else:
        # More queries read the keys less often, but waste more of the work along a diagonal.
        queries = 96 if not 512 < row_bytes <= 2048 else 192 if row_bytes <= 1024 else 144
        forward = Tiling(64, 96, 32) if banded else Tiling(queries, 96, 24)
        decode, by_keys = Tiling(16, 48), Tiling(64, 64)
    return Config(key_size, value_size, wide, operand, True, forward, decode, by_keys, by_keys, True, 32, 512, 512)
