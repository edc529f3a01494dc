"""The last resort for a kernel whose shared tiles do not fit: they go in a new tensor, which barriers order as well."""

from rudac.ir.builder import Builder
from rudac.ir.core import INDEX, Block, Op, Value, buffer_type, constant
from rudac.ir.dtypes import U32
from rudac.lower.gpu.distribute.writer import TRUE

#: So many cubes fill any GPU. Each takes several of the launch's in turn, which bounds the tensor.
_MOST_CUBES, _MOST_WORDS = 1024, 1 << 26


def move_to_tensor(launch: Op) -> list[Op]:
    """Returns the host's ops, which go in front of the launch."""
    (arena, *ops), total = launch.regions[0].ops, launch.args[0]
    words = arena.attrs["size"]
    step, host, kernel = constant(max(min(_MOST_CUBES, _MOST_WORDS // words), 1)), Builder(Block()), Builder(Block())
    launch.args[0] = host.apply("min", total, step)
    tensor = host.value("alloc", [host.apply("mul", launch.args[0], constant(words))], buffer_type(U32))

    own, trip = kernel.value("cube_pos", [], INDEX), Builder(Block([Value(INDEX)]))
    start = kernel.apply("mul", own, constant(words))
    trip.block.ops = ops[:-1]
    trip.block.replace({op.result: trip.block.params[0] for op in trip.block.walk() if op.name == "cube_pos"})
    for op in trip.block.walk():
        if op.name == "view" and op.args[0] is arena.result:
            op.args[0], op.args[2] = tensor, kernel.apply("add", start, op.args[2])
    trip.emit("sync_cube", [])
    trip.emit("yield", [TRUE])
    kernel.emit("for", [own, total, step], [], [trip.block])
    kernel.emit("yield", [])
    launch.regions = [kernel.block]
    return host.block.ops
