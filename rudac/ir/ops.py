"""The op set, and helpers for reading ops' operands. `docs/architecture.md` describes each op."""

import math
from typing import NamedTuple

from rudac.ir.core import Op, Program, Value


class Elementwise(NamedTuple):
    """An op applied to each element. Its operands are scalars, or tiles of the result's shape."""

    arity: int
    kinds: str
    compares: bool = False


FLOATS, INTEGERS, NUMBERS, BITS, ANY = "f", "iu", "iuf", "biu", "biuf"

ELEMENTWISE = {
    **dict.fromkeys(("add", "sub", "mul", "floordiv", "mod"), Elementwise(2, NUMBERS)),
    **dict.fromkeys(("neg", "abs"), Elementwise(1, NUMBERS)),
    **dict.fromkeys(("min", "max"), Elementwise(2, ANY)),
    **dict.fromkeys(("eq", "ne", "lt", "le"), Elementwise(2, ANY, compares=True)),
    **dict.fromkeys(("and", "or", "xor"), Elementwise(2, BITS)),
    **dict.fromkeys(("shl", "shr", "mul_hi"), Elementwise(2, INTEGERS)),
    **dict.fromkeys(("div", "pow"), Elementwise(2, FLOATS)),
    **dict.fromkeys(("sqrt", "floor", "ceil", "exp", "exp2", "log", "log2", "log1p"), Elementwise(1, FLOATS)),
    **dict.fromkeys(("tanh", "erf", "sin", "cos"), Elementwise(1, FLOATS)),
    "not": Elementwise(1, BITS),
    "fma": Elementwise(3, FLOATS),
    "select": Elementwise(3, ANY),
    "cast": Elementwise(1, ANY),
    "bitcast": Elementwise(1, NUMBERS),
}

#: Ops that only renumber a tile's elements.
REINDEXING = frozenset({"broadcast", "reshape", "transpose", "slice", "extract"})

#: Ops that must run even if nothing uses a result of theirs.
EFFECTS = frozenset({"write", "store", "atomic", "sync_cube", "sync_plane", "print", "prefetch", "trim", "require"})
EFFECTS |= {"copy_async", "copy_commit", "copy_wait", "copy_out", "check", "clear"}

#: Ops that take a view and an index for each of its axes, and reach one element.
ELEMENT_ACCESSES = frozenset({"read", "write", "atomic"})

#: The most cubes in one launch: runtimes count them in 32 bits.
MAX_CUBES = 2**31 - 1


class View(NamedTuple):
    """The operands of a `view` op. Offset and strides count elements. No access goes through an invalid view."""

    buffer: Value
    valid: Value
    offset: Value
    sizes: list[Value]
    strides: list[Value]

    @property
    def unit_axis(self) -> int | None:
        """The last axis along which neighbours are known to be adjacent in memory."""
        return max((axis for axis, stride in enumerate(self.strides) if stride.const == 1), default=None)


def view_of(value: Value) -> View:
    assert value.op is not None
    buffer, valid, offset, *layout = value.op.args
    return View(buffer, valid, offset, layout[: len(value.shape)], layout[len(value.shape) :])


def written_buffers(launch: Op) -> set[Value]:
    writes = (op for op in launch.regions[0].walk() if op.name in ("write", "store", "atomic", "copy_out"))
    return {view_of(op.args[0]).buffer for op in writes}


def allocates_after_writing(program: Program) -> bool:
    """Whether a temporary may be allocated once a kernel has written to an argument."""
    results = {view_of(view).buffer for view in program.body.yields}
    has_written = False
    for outer in program.body.ops:
        # A loop's next trip follows its last launch.
        ops = [outer, *(op for region in outer.regions if outer.name != "launch" for op in region.walk())]
        written = (buffer for op in ops if op.name == "launch" for buffer in written_buffers(op))
        has_written = has_written or any(buffer.op is None or buffer.op.name in ("for", "if") for buffer in written)
        if has_written and any(op.name == "alloc" and op.result not in results for op in ops):
            return True
    return False


def cube_position(number: int, cubes: tuple[int, ...], axis: int | None) -> int:
    """What `cube_pos` gives in the cube of that number. With no axis, it is the number."""
    return number if axis is None else number // math.prod(cubes[:axis]) % cubes[axis]


def carried(op: Op) -> list[list[Value]]:
    """For each result of a `for` or an `if`: the result, and the values that stand for it in the op's regions."""
    if op.name == "if":
        return [list(web) for web in zip(op.results, *(region.yields for region in op.regions), strict=True)]
    if op.name == "for":
        body = op.regions[0]
        return [list(web) for web in zip(op.results, op.args[3:], body.params[1:], body.yields[1:], strict=True)]
    return []


def interleaves(op: Op) -> bool:
    """Whether the op is a reshape that merges a last axis of 2 or 4 into the one before it."""
    source, shape = op.args[0].shape, op.result.shape
    return op.name == "reshape" and source[:-2] == shape[:-1] and source[-1] in (2, 4) and source[-1] < shape[-1]


def axis_map(op: Op) -> list[int | None] | None:
    """For each result axis of a reindexing op, the operand axis that moves with it, if one does.

    None for a reshape that splits or merges axes.
    """
    source, shape = op.args[0].shape, op.result.shape
    if op.name == "transpose":
        return list(op.attrs["order"])
    if op.name == "broadcast":
        return [axis if source and source[axis] > 1 else None for axis in range(len(shape))]
    if op.name == "extract":
        return [axis for axis in range(len(source)) if axis != op.attrs["axis"]]
    if op.name == "slice":
        return list(range(len(shape)))
    if [size for size in source if size > 1] != [size for size in shape if size > 1]:
        return None
    long_axes = (axis for axis, size in enumerate(source) if size > 1)
    return [next(long_axes) if size > 1 else None for size in shape]
