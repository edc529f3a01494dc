"""Which buffers of a forward pass may be the same, and which ops read and write them.

A *memory* is a set of buffers that loops and branches carry into each other. One of them stands for it.
"""

from collections import defaultdict
from collections.abc import Iterator

from rudac.ir.accessors import Constant, Launch, TensorOp, carried, view_of
from rudac.ir.core import Block, Op, Value, constant
from rudac.ir.effects import written_buffers
from rudac.ir.gradients.forward import Extent, Forward
from rudac.ir.ops import CONTROL_FLOW, TENSOR_OPS
from rudac.ir.transforms.disjoint_sets import DisjointSets


def captured_buffers(op: Op) -> list[Value]:
    """Those that a kernel, or the region of a map, takes from the host."""
    captures = [value for region in op.regions for value in region.captures() if value.type.memory]
    return [view_of(value).buffer if value.type.is_view else value for value in captures]


class Memories:
    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._hidden = {op for call in forward.custom_passes.values() for op in call.ops}
        self._sets = DisjointSets[Value]()
        ops = list(self.walk(forward.block))
        carried_buffers: list[Value] = []
        for op in ops:
            for item in carried(op):
                if item.result.type.is_buffer:
                    carried_buffers += map(self.source, item.values)
                    for value in item.values:
                        self._sets.union(item.result, self.source(value))
        #: The buffers of each memory that has several.
        self.carried: defaultdict[Value, list[Value]] = defaultdict(list)
        for buffer in dict.fromkeys(carried_buffers):
            self.carried[self.of(buffer)].append(buffer)

        self.reads = {op: [*map(self.of, self._read_by(op))] for op in ops}
        self.writes = {op: [*map(self.of, self._written_by(op))] for op in ops}
        self.readers: defaultdict[Value, list[Op]] = defaultdict(list)
        self.writers: defaultdict[Value, list[Op]] = defaultdict(list)
        for op in ops:
            for memory in dict.fromkeys(self.reads[op]):
                self.readers[memory].append(op)
            for memory in dict.fromkeys(self.writes[op]):
                self.writers[memory].append(op)
        self._positions = {op: position for position, op in enumerate(ops)}
        #: For an op in a loop, the position of the outermost one.
        self._loop_starts: dict[Op, int] = {}
        for loop in reversed([op for op in ops if op.name == "for"]):
            self._loop_starts.update(dict.fromkeys(self.walk(loop.regions[0]), self._positions[loop]))
        #: The ops that are the first to use a buffer after its allocation, and that write it.
        self.first_writes: set[Op] = set()
        for block in (forward.block, *(region for op in ops if op.name in CONTROL_FLOW for region in op.regions)):
            self._find_first_writes(block)

    def statements(self, block: Block) -> list[Op]:
        """A call that has a backward pass of its own is only its allocations, and the op that stands for it."""
        return [op for op in block.statements if op not in self._hidden or op.name == "alloc"]

    def walk(self, block: Block) -> Iterator[Op]:
        for op in self.statements(block):
            yield op
            if op.name in CONTROL_FLOW:
                for region in op.regions:
                    yield from self.walk(region)

    def source(self, buffer: Value) -> Value:
        """The buffer without any other name that it has been given."""
        while buffer not in self._forward.arguments and (op := buffer.defined_by("retype", "alias")):
            buffer = op.args[0]
        return buffer

    def of(self, buffer: Value) -> Value:
        return self._sets.find(self.source(buffer))

    def extent(self, source: Value) -> Extent:
        """That of an argument, a constant or an allocation."""
        if source in self._forward.arguments:
            return self._forward.arguments[source]
        assert source.op
        count = constant(Constant(source.op).count) if source.op.name == "constant" else source.op.args[0]
        return Extent(constant(0), count)

    def _read_by(self, op: Op) -> list[Value]:
        if call := self._forward.custom_passes.get(op):
            return [view.buffer for view in call.inputs]
        if op.name in TENSOR_OPS:
            return [*(view_of(view).buffer for view in TensorOp(op).inputs), *captured_buffers(op)]
        return captured_buffers(op) if op.name == "launch" else []

    def _written_by(self, op: Op) -> list[Value]:
        if call := self._forward.custom_passes.get(op):
            return [view.buffer for view in call.outputs]
        if op.name in TENSOR_OPS:
            return [view_of(TensorOp(op).out).buffer]
        if op.name == "launch":
            written = written_buffers(Launch(op))
            return [buffer for buffer in captured_buffers(op) if buffer in written]
        return []

    def _find_first_writes(self, block: Block) -> None:
        unused = set()
        for op in self.statements(block):
            if op.name == "alloc":
                unused.add(op.result)
            elif op.name in CONTROL_FLOW:
                unused.clear()
            elif self.writes[op]:
                call = self._forward.custom_passes.get(op)
                buffers = {view.buffer for view in call.outputs} if call else set(self._written_by(op))
                if buffers <= unused:
                    self.first_writes.add(op)
                unused -= {*map(self.source, buffers)}

    def is_written_later(self, memory: Value, op: Op, by_itself: bool) -> bool:
        """Whether an op that runs after this one may write there. With `by_itself`, this one counts too."""
        writers = self.writers[memory]
        first = self._loop_starts.get(op, self._positions[op] + (not by_itself))
        return bool(writers) and self._positions[writers[-1]] >= first
