"""Software pipelining: a loop starts the loads of its next few trips while it works on this one's.

Each of those tiles has several stages in shared memory, which the trips use in rotation.
"""

import math
from collections.abc import Callable

from rudac.ir.accessors import Dot, Loop
from rudac.ir.core import Op, Value
from rudac.ir.dtypes import U64
from rudac.ir.transforms.slicing import backward_slice
from rudac.lower.gpu.distribute.copies import Copies
from rudac.lower.gpu.distribute.cube import has_many_products
from rudac.lower.gpu.distribute.indices import Index
from rudac.lower.gpu.distribute.products.operands import narrow_sources
from rudac.lower.gpu.distribute.tiles import Tiles

_MIN_STAGES, _MAX_STAGES = 2, 4


def _bytes(loads: list[Op]) -> int:
    return sum(math.prod(load.result.shape) * load.result.dtype.itemsize for load in loads)


def _made_each_trip(loop: Loop) -> set[Value]:
    return {*loop.body.params, *(result for op in loop.body.ops for result in op.results)}


def loads_to_pipeline(loop: Loop, copies: Copies) -> list[Op]:
    """The operands of a loop's products, and whatever is small beside those, if its place follows from the index."""
    if has_many_products(loop):
        # A wait is a small part of so long a trip, and the addresses of later trips would take registers.
        return []
    varying = _made_each_trip(loop)
    loads = [
        op
        for op in loop.body.ops
        if op.name == "load" and copies.can_copy_async(op.result)
        if backward_slice(op.args).inputs & varying == {loop.index}
    ]
    # What an inner loop multiplies is loaded seldom enough as it is.
    in_inner_loops = {op for inner in loop.body.walk() if inner.name == "for" for op in inner.walk()}
    dots = [Dot(op) for op in loop.body.walk() if op.name == "dot" and op not in in_inner_loops]
    operands = {tile for dot in dots for operand in (dot.left, dot.right) for tile in narrow_sources(operand)}
    small = _bytes([load for load in loads if load.result in operands]) // 2
    return [load for load in loads if load.result in operands or _bytes([load]) <= small]


class SoftwarePipeline:
    """`lower` is what lowers one op of the tile kernel. The loop has to carry the number of its trip's stage."""

    def __init__(self, tiles: Tiles, copies: Copies, loop: Loop, loads: list[Op], lower: Callable[[Op], None]) -> None:
        self._tiles = tiles
        self._builder = tiles.builder
        self._copies = copies
        self._loop = loop
        self._lower = lower
        # More stages hide more latency, but two cubes should still fit a multiprocessor.
        fitting = tiles.machine.shared_budget // 3 // _bytes(loads)
        self._stages = max(_MIN_STAGES, min(_MAX_STAGES, fitting))
        varying = _made_each_trip(loop)
        addressing = backward_slice([arg for load in loads for arg in load.args]).ops
        #: What has to run again for a later trip's index.
        self._ops = [*(op for op in addressing if op.result in varying), *loads]
        self._buffers = {
            load.result: tiles.allocate(load.result, copies.is_packed(load.result), self._stages) for load in loads
        }

    def prologue(self) -> None:
        """Before the loop: fill all stages but the last."""
        start = self._tiles.scalar(self._loop.start)
        for trip in range(self._stages - 1):
            self._fetch(start, trips_ahead=trip, stage=self._builder.constant_index(trip))

    def begin_trip(self, index: Value, stage: Value) -> Value:
        """Wait for this trip's stage, and refill that of the trip before. Returns the next trip's stage."""
        builder, apply = self._builder, self._builder.apply
        last = self._stages - 1
        self._wait(pending=self._stages - 2)
        previous = apply("select", apply("eq", stage, 0), last, apply("sub", stage, 1))
        self._fetch(index, trips_ahead=last, stage=Index.of(builder, previous, high=last))
        for tile, buffer in self._buffers.items():
            self._tiles.define_in_shared(tile, buffer.stage(Index.of(builder, stage, high=last)))
        return apply("select", apply("eq", stage, last), 0, apply("add", stage, 1))

    def epilogue(self) -> None:
        """After the loop: a `break` may have left copies in flight."""
        self._wait(pending=0)

    def _fetch(self, index: Value, trips_ahead: int, stage: Index) -> None:
        """Start a later trip's loads, if the loop gets that far. They are one group of copies even if it does not."""
        builder, apply = self._builder, self._builder.apply
        stop = self._tiles.scalar(self._loop.stop)
        distance = trips_ahead * self._loop.step.const

        def start_loads() -> None:
            later = {self._loop.index: apply("add", index, distance)}
            for op in self._ops:
                self._lower(op.clone(later))
            for tile, buffer in self._buffers.items():
                self._copies.start_load(buffer.stage(stage), later[tile])

        # A difference that wraps is a long way from the end.
        remaining = apply("bitcast", apply("sub", stop, index), dtype=U64)
        builder.branch(builder.all(apply("lt", index, stop), apply("lt", distance, remaining)), start_loads)
        builder.ir.emit("copy_commit", [])

    def _wait(self, pending: int) -> None:
        self._builder.ir.emit("copy_wait", [buffer.view for buffer in self._buffers.values()], pending=pending)
