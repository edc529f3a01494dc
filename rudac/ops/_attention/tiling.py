"""Every size that is chosen for speed. The kernels are right for any."""

from dataclasses import dataclass

import rudac.language as rd
from rudac.language import Comptime, bf16, f16, f32, f64
from rudac.ops._common.numerics import compute_type
from rudac.ops._common.types import FloatType


@dataclass(frozen=True)
class Tiling:
    """A block is `queries` by `keys`.

    With `edge_keys`, blocks that are partly hidden get that width and a loop of their own. Without, one loop takes both
    kinds, which is half the code.

    With `strip_keys`, a cube has several heads of keys, and its products take that many keys of each head in turn.
    """

    queries: int
    keys: int
    edge_keys: int | None = None
    strip_keys: int | None = None


@dataclass(frozen=True)
class Tilings:
    """For each kernel."""

    forward: Tiling
    decode: Tiling
    #: For the backward kernel that finds dk and dv.
    by_keys: Tiling
    #: For the backward kernel that finds dq, where that is a kernel of its own.
    by_queries: Tiling
    #: For decoding with so few queries on each head of keys that they would leave most of a vector's lanes empty.
    thin_decode: Tiling | None = None
    #: For decoding sequences of unequal lengths, with queries that would fill at most half of a block of `decode`.
    half_decode: Tiling | None = None
    #: These take the place of the last two, for a cache in which a token's heads lie side by side.
    interleaved: tuple[Tiling, ...] = ()


@dataclass(frozen=True)
class Config:
    """All that the kernels are specialised on, for one machine, type and head size."""

    key_size: int
    value_size: int
    #: The type of sums.
    accumulator: FloatType
    #: The type of both sides of a product.
    operand: FloatType
    tilings: Tilings
    #: Whether the scale comes before the product. That is less work, and leaves no multiplication that a compiler
    #: could fuse with what follows, so both passes round even huge scores alike.
    scales_queries: bool
    #: Whether the kernel that finds dk and dv finds dq too. Otherwise a second kernel recomputes the weights for that.
    fuses_dq: bool
    #: If the forward pass cuts its blocks of queries to one length, that is a multiple of this.
    query_step: int | None
    #: Work is split until there are about this many cubes.
    target_cubes: int
    #: When decoding splits the keys across cubes, each takes at least this many.
    min_split_keys: int
    #: The most heads of keys in a cube of an `interleaved` tiling.
    cube_heads: int
    #: The tokens that the search for documents and positions reads at a time.
    search_width: int


@rd.func
def _gpu_tilings(row_bytes: Comptime[int], has_matrix_units: Comptime[bool]) -> Tilings:
    """Shared memory has the block that a cube holds, and on CUDA two of those that it streams.

    Holding more tokens reads the others less often, as far as the sums fit the registers.
    """
    rows = rd.SHARED_BYTES // row_bytes
    if has_matrix_units and rows >= 96 and row_bytes <= 1024:
        held, streamed = (128, 64) if rows >= 208 else (64, 32)
        held_in_backward = 64 if rows >= 136 else 32
        return Tilings(
            forward=Tiling(held, streamed, edge_keys=32),
            decode=Tiling(16, streamed),
            by_keys=Tiling(32, held_in_backward),
            by_queries=Tiling(held_in_backward, 32),
        )
    side = 64 if rows >= 288 else 32 if rows >= 64 else 16
    return Tilings(
        forward=Tiling(side, side, edge_keys=min(side, 32)),
        decode=Tiling(16, side),
        by_keys=Tiling(side, side),
        by_queries=Tiling(side, side),
    )


@rd.func
def _cpu_tilings(row_bytes: Comptime[int], has_edges: Comptime[bool], is_paged: Comptime[bool]) -> Tilings:
    """Multiples of 48 fill every CPU's register blocks, and 64 wastes less at a diagonal. All fit a 512 KiB cache."""
    if row_bytes > 4096:
        side = 16 if row_bytes > 16384 else 48
        forward = Tiling(side, 48, edge_keys=48)
        backward = Tiling(side, side)
    else:
        # More queries read the keys less often, but waste more of the work along a diagonal.
        if has_edges:
            forward = Tiling(64, 96, edge_keys=96)
        elif 512 < row_bytes <= 2048:
            forward = Tiling(192 if row_bytes <= 1024 else 144, 96, edge_keys=96)
        else:
            forward = Tiling(96, 96, edge_keys=96)
        backward = Tiling(64, 64)
    # Pages are prefetched a whole block ahead, so the cache holds twice as many blocks.
    thin = Tiling(4, 32 if is_paged else 64)
    interleaved = Tiling(4, 64, strip_keys=8), Tiling(8, 64, strip_keys=8)
    return Tilings(forward, Tiling(16, 48), backward, backward, thin, Tiling(8, 32), interleaved)


@rd.func
def configure(
    key_size: Comptime[int],
    value_size: Comptime[int],
    dtype: FloatType,
    has_edges: Comptime[bool],
    is_paged: Comptime[bool],
) -> Config:
    """`has_edges` says that a diagonal or documents cut through the blocks."""
    accumulator = compute_type(dtype)
    operand = dtype if dtype in (f16, bf16) and rd.MATRIX_UNITS else accumulator
    element_bytes = 8 if operand == f64 else 4 if operand == f32 else 2
    row_bytes = (key_size + value_size) * element_bytes
    if rd.ON_GPU:
        tilings = _gpu_tilings(row_bytes, has_matrix_units=operand != accumulator)
    else:
        tilings = _cpu_tilings(row_bytes, has_edges, is_paged)
    return Config(
        key_size,
        value_size,
        accumulator,
        operand,
        tilings,
        scales_queries=not rd.ON_GPU,
        fuses_dq=not rd.ON_GPU,
        query_step=None if rd.ON_GPU else 16,
        target_cubes=512 if rd.ON_GPU else 32,
        min_split_keys=256 if rd.ON_GPU else 512,
        cube_heads=8,
        search_width=1024 if rd.ON_GPU else 512,
    )
