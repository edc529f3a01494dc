"""Packs a kernel's shared tiles into one array, the arena, and moves that to a tensor if shared memory is too small."""

from rudac.ir.accessors import Launch, Loop, view_of
from rudac.ir.builder import Builder
from rudac.ir.core import INDEX, Block, Op, Value, buffer_type, constant
from rudac.ir.dtypes import U32
from rudac.ir.rewriter import Rewriter, erase_ops
from rudac.lower.gpu.distribute.builder import TRUE

#: So many cubes fill any GPU. With its arena in a tensor, a launch has no more, nor more words than this in all.
_MAX_CUBES = 1024
_MAX_WORDS = 1 << 26


def overlap(first: range, second: range) -> bool:
    return first.start < second.stop and second.start < first.stop


def _live_ranges(body: Block) -> dict[Op, range]:
    """For each `shared` op, the ops from it to its last use. One that a loop uses lives to the loop's end."""
    times = {op: time for time, op in enumerate(body.walk())}
    last_uses = {op: time for op, time in times.items() if op.name == "shared"}
    for op, time in times.items():
        used = op.args
        if op.name == "for":
            used, time = Loop(op).body.captures(), times[Loop(op).body.terminator]
        for value in used:
            if value.type.is_view and (array := view_of(value).buffer.defined_by("shared")):
                last_uses[array] = max(last_uses[array], time)
    return {array: range(times[array], last + 1) for array, last in last_uses.items()}


def _place(live_ranges: dict[Op, range]) -> dict[Op, range]:
    """The words of each array. The largest go first, each in the lowest gap that is free for all its life."""
    places: dict[Op, range] = {}
    for array in sorted(live_ranges, key=lambda array: -array.attrs["size"]):
        taken = [words for other, words in places.items() if overlap(live_ranges[other], live_ranges[array])]
        place = range(array.attrs["size"])
        for words in sorted(taken, key=lambda words: words.start):
            if overlap(place, words):
                place = range(words.stop, words.stop + len(place))
        places[array] = place
    return places


def pack_arena(body: Block) -> int:
    """Returns the arena's size in words. If there is one, it is the kernel's first op."""
    places = _place(_live_ranges(body))
    if not places:
        return 0
    size = max(place.stop for place in places.values())
    erase_ops(body, lambda op: op in places)
    arena = Rewriter(body).value("shared", [], buffer_type(U32), size=size)
    for op in body.walk():
        if op.name == "view" and (array := view_of(op.result).buffer.op) in places:
            op.args = view_of(op.result)._replace(buffer=arena, offset=constant(places[array].start)).operands
    return size


def move_arena_to_tensor(launch: Launch, host: Builder) -> None:
    """The last resort. Barriers order a tensor as well, so only the views change. `host` writes in front of the launch.

    Each cube has its own part of the tensor. To bound that, fewer cubes run, and each takes several positions in turn.
    """
    arena, *statements = launch.body.statements
    words = arena.attrs["size"]
    positions, *other_axes = launch.cubes
    max_cubes = constant(max(1, min(_MAX_CUBES, _MAX_WORDS // words)))
    cubes = host.apply("min", positions, max_cubes)
    tensor = host.value("alloc", [host.apply("mul", cubes, constant(words))], buffer_type(U32))

    kernel = Builder(Block())
    cube = kernel.value("cube_pos", [], INDEX)
    own_part = kernel.apply("mul", cube, constant(words))
    position = Value(INDEX)
    trip = Block([position], statements)
    trip.replace({op.result: position for op in trip.walk() if op.name == "cube_pos"})
    for op in trip.walk():
        if op.name == "view" and (view := view_of(op.result)).buffer is arena.result:
            op.args = view._replace(buffer=tensor, offset=kernel.apply("add", own_part, view.offset)).operands
    with kernel.inside(trip):
        kernel.emit("sync_cube", [])
        kernel.emit("yield", [TRUE])
    kernel.emit("for", [cube, positions, max_cubes], [], [trip])
    kernel.emit("yield", [])
    launch.cubes = [cubes, *other_axes]
    launch.body = kernel.block
