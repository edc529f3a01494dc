"""Names for the operands, regions and attributes of ops, so that no pass has to count positions.

`Loop`, `Launch`, `Access` and their like each wrap an op. They hold nothing else, so they follow its changes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rudac.ir.arithmetic import Array
from rudac.ir.core import Block, Function, Op, Program, Value
from rudac.ir.dtypes import I64


@dataclass(slots=True)
class Loop:
    """`results = for start, stop, step, *inits (index, *params) { ...; yield condition, *updates }`"""

    op: Op

    @property
    def start(self) -> Value:
        return self.op.args[0]

    @property
    def stop(self) -> Value:
        return self.op.args[1]

    @property
    def step(self) -> Value:
        """A positive constant."""
        return self.op.args[2]

    @property
    def bounds(self) -> list[Value]:
        """Start, stop and step."""
        return self.op.args[:3]

    @property
    def inits(self) -> list[Value]:
        """The carried values before the first trip."""
        return self.op.args[3:]

    @property
    def body(self) -> Block:
        return self.op.regions[0]

    @property
    def index(self) -> Value:
        return self.body.params[0]

    @property
    def params(self) -> list[Value]:
        """The carried values as a trip finds them."""
        return self.body.params[1:]

    @property
    def condition(self) -> Value:
        """Whether the loop may go on after this trip. It is false after a `break`."""
        return self.body.yields[0]

    @condition.setter
    def condition(self, condition: Value) -> None:
        self.body.yields[0] = condition

    @property
    def updates(self) -> list[Value]:
        """The carried values as a trip leaves them."""
        return self.body.yields[1:]

    @property
    def results(self) -> list[Value]:
        return self.op.results

    @property
    def is_while(self) -> bool:
        """Whether only its condition ends it."""
        return self.stop.const == I64.max


@dataclass(slots=True)
class Branch:
    """`results = if condition { then } { otherwise }`"""

    op: Op

    @property
    def condition(self) -> Value:
        return self.op.args[0]

    @property
    def then(self) -> Block:
        return self.op.regions[0]

    @property
    def otherwise(self) -> Block:
        return self.op.regions[1]

    @property
    def arms(self) -> list[tuple[Block, bool]]:
        """Each region, with the value that the condition has in it."""
        return [(self.then, True), (self.otherwise, False)]

    @property
    def results(self) -> list[Value]:
        return self.op.results


class Carried(NamedTuple):
    """A value that flows out of a loop or a branch.

    In a loop, `sources` are the init and the update, and `param` stands for it in the body. In a branch, `sources` are
    what the arms yield.
    """

    result: Value
    param: Value | None
    sources: list[Value]

    @property
    def receivers(self) -> list[Value]:
        """The values that the sources flow into."""
        return [self.result] if self.param is None else [self.result, self.param]

    @property
    def values(self) -> list[Value]:
        """The result, and then the others in program order."""
        if self.param is None:
            return [self.result, *self.sources]
        init, update = self.sources
        return [self.result, init, self.param, update]


def carried(op: Op) -> list[Carried]:
    """One item for each result of a `for` or an `if`. Other ops have none."""
    if op.name == "if":
        branch = Branch(op)
        arms = zip(op.results, branch.then.yields, branch.otherwise.yields, strict=True)
        return [Carried(result, None, [then, otherwise]) for result, then, otherwise in arms]
    if op.name == "for":
        loop = Loop(op)
        trips = zip(op.results, loop.params, loop.inits, loop.updates, strict=True)
        return [Carried(result, param, [init, update]) for result, param, init, update in trips]
    return []


@dataclass(slots=True)
class Launch:
    """`launch x, y, z { body }` runs a kernel once for each cube of a grid."""

    op: Op

    @property
    def cubes(self) -> list[Value]:
        """The count along each of the grid's three axes."""
        return self.op.args

    @cubes.setter
    def cubes(self, cubes: list[Value]) -> None:
        self.op.args = cubes

    @property
    def body(self) -> Block:
        return self.op.regions[0]

    @body.setter
    def body(self, body: Block) -> None:
        self.op.regions = [body]

    @property
    def name(self) -> str:
        return self.op.attrs["name"]

    @property
    def units(self) -> int | None:
        """The units in a cube, or None for a tile kernel."""
        return self.op.attrs.get("units")

    @property
    def plane_dim(self) -> int:
        """The units in a plane. Only a unit kernel has planes."""
        return self.op.attrs["plane_dim"]

    @property
    def is_checked(self) -> bool:
        return self.op.attrs.get("checked", True)

    @property
    def flushes_denormals(self) -> bool:
        return self.op.attrs.get("flush_denormals", False)

    @property
    def is_from_tiles(self) -> bool:
        return self.op.attrs.get("from_tiles", False)


def launches(program: Program) -> list[Launch]:
    """Those in its own body, and not those of the functions that it calls."""
    return [Launch(op) for op in host_ops(program.body) if op.name == "launch"]


@dataclass(slots=True)
class Call:
    """`results = call *arguments <callee>`"""

    op: Op

    @property
    def callee(self) -> Function:
        return self.op.attrs["callee"]

    @property
    def bindings(self) -> dict[Value, Value]:
        """The argument for each of the function's parameters."""
        return dict(zip(self.callee.body.params, self.op.args, strict=True))

    @property
    def first_site(self) -> int:
        """What is added to the number of each fault site in the function."""
        return self.op.attrs.get("site", 0)


def host_ops(block: Block) -> Iterator[Op]:
    """The ops of host code, in program order. The ops of kernels are left out."""
    for op in block.ops:
        yield op
        if op.name in ("for", "if"):
            for region in op.regions:
                yield from host_ops(region)


def calls(program: Program) -> list[Call]:
    return [Call(op) for op in host_ops(program.body) if op.name == "call"]


def bodies(program: Program) -> list[Program]:
    """The program, and then each function that it reaches. Each comes before all that it calls."""
    finished: dict[Program, None] = {}

    def visit(body: Program) -> None:
        for call in reversed(calls(body)):
            if call.callee not in finished:
                visit(call.callee)
        finished[body] = None

    visit(program)
    return list(reversed(finished))


class View(NamedTuple):
    """The operands of a `view` op. Offset and strides count elements. No access goes through an invalid view."""

    buffer: Value
    valid: Value
    offset: Value
    sizes: list[Value]
    strides: list[Value]

    @property
    def operands(self) -> list[Value]:
        return [self.buffer, self.valid, self.offset, *self.sizes, *self.strides]

    @property
    def unit_axis(self) -> int | None:
        """The last axis along which neighbours are known to be adjacent in memory."""
        return max((axis for axis, stride in enumerate(self.strides) if stride.const == 1), default=None)


def view_of(value: Value) -> View:
    """The parts of a view. Loops and branches never carry one, so it always comes straight from a `view` op."""
    assert value.op is not None
    buffer, valid, offset, *layout = value.op.args
    rank = len(value.shape)
    return View(buffer, valid, offset, layout[:rank], layout[rank:])


@dataclass(slots=True)
class Access:
    """An op that takes a view, its indices, and then operands of its own:

    read view, *indices                 load view, *indices, fill
    write view, *indices, value         store view, *indices, value, mask
    atomic view, *indices, *operands    gather view, rows, fill
    read_line view, *indices            scatter view, rows, *offsets, value, mask
    write_line view, *indices, *values  prefetch view, *indices
    prefetch_element view, *indices     prefetch_rows view, rows
    """

    op: Op

    @property
    def view_value(self) -> Value:
        return self.op.args[0]

    @property
    def view(self) -> View:
        return view_of(self.view_value)

    @property
    def buffer(self) -> Value:
        return self.view.buffer

    @property
    def _index_count(self) -> int:
        return 1 if self.op.name in ("gather", "prefetch_rows") else len(self.view_value.shape)

    @property
    def indices(self) -> list[Value]:
        """Those of the element, or of a tile's first element. A gather's or a scatter's first is a tile of rows."""
        return self.op.args[1 : 1 + self._index_count]

    @property
    def operands(self) -> list[Value]:
        """All that follows the indices."""
        return self.op.args[1 + self._index_count :]

    @property
    def value(self) -> Value:
        """What a `write`, a `store` or a `scatter` puts in memory."""
        return self.operands[0]

    @property
    def mask(self) -> Value:
        """Which elements a `store` or a `scatter` writes."""
        return self.op.args[-1]

    @property
    def fill(self) -> Value:
        """What a `load` or a `gather` gives outside the view."""
        return self.op.args[-1]

    @property
    def tile(self) -> Value:
        """The tile that is read or written."""
        return self.value if self.op.name in ("store", "scatter") else self.op.result


@dataclass(slots=True)
class Dot:
    """`dot left, right[, accumulator]` is `accumulator + left @ right`."""

    op: Op

    @property
    def left(self) -> Value:
        return self.op.args[0]

    @property
    def right(self) -> Value:
        return self.op.args[1]

    @property
    def accumulator(self) -> Value | None:
        return self.op.args[2] if len(self.op.args) > 2 else None


@dataclass(slots=True)
class Constant:
    """`buffer = constant <data = "...">`"""

    op: Op

    @property
    def hex(self) -> str:
        return self.op.attrs["data"]

    @property
    def count(self) -> int:
        return len(self.hex) // (2 * self.op.result.dtype.itemsize)

    @property
    def array(self) -> Array:
        """The elements, in a read-only array of one axis."""
        return np.frombuffer(bytes.fromhex(self.hex), self.op.result.dtype.numpy)


@dataclass(slots=True)
class TensorOp:
    """An op on whole tensors. It takes the view that it writes, and then those that it reads."""

    op: Op

    @property
    def out(self) -> Value:
        return self.op.args[0]

    @property
    def inputs(self) -> list[Value]:
        return self.op.args[1:]


class TensorMap(TensorOp):
    """`tensor_map out, *inputs (*indices, *elements) { ...; yield value }`"""

    @property
    def body(self) -> Block:
        return self.op.regions[0]

    @property
    def indices(self) -> list[Value]:
        """The place in `out` of the element that is being computed."""
        return self.body.params[: len(self.out.shape)]

    @property
    def elements(self) -> list[Value]:
        """What each input holds there."""
        return self.body.params[len(self.out.shape) :]

    @property
    def value(self) -> Value:
        return self.body.yields[0]


class _Combining(TensorOp):
    @property
    def source(self) -> Value:
        return self.op.args[1]

    @property
    def kind(self) -> str:
        return self.op.attrs["kind"]


class TensorReduce(_Combining):
    """`tensor_reduce out, source`"""

    @property
    def axes(self) -> tuple[int, ...]:
        return self.op.attrs["axes"]

    @property
    def gives_index(self) -> bool:
        return self.kind in ("argmin", "argmax")


class TensorScan(_Combining):
    """`tensor_scan out, source`"""

    @property
    def axis(self) -> int:
        return self.op.attrs["axis"]


class TensorMatmul(TensorOp):
    """`tensor_matmul out, left, right`"""

    @property
    def left(self) -> Value:
        return self.op.args[1]

    @property
    def right(self) -> Value:
        return self.op.args[2]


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
