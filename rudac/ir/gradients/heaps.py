"""The shadows of buffers that loops and branches carry.

Which buffer a variable holds is known only when the program runs. So all the buffers of one memory have their shadows
in one *heap*, where each allocation takes the next free part. Wherever the forward pass carries a buffer, it is made
to carry that buffer's place in the heap too, and the backward pass has only scalars to find again.
"""

from rudac.ir.accessors import carried
from rudac.ir.builder import Builder
from rudac.ir.core import Block, Op, Value, constant
from rudac.ir.gradients.forward import Forward
from rudac.ir.gradients.memory import Memories
from rudac.ir.gradients.scalars import RunningTotal, carry_index
from rudac.ir.ops import CONTROL_FLOW


class Heaps:
    """Adds this bookkeeping to a forward pass."""

    def __init__(self, forward: Forward, memories: Memories, wanted: list[Value]) -> None:
        self._forward = forward
        self._memories = memories
        self._totals = {memory: RunningTotal() for memory in wanted}
        #: For each buffer, what has to be added to an offset in it to give one in the heap.
        self.places: dict[Value, Value] = {}
        #: The number of elements in each memory's heap.
        self.sizes: dict[Value, Value] = {}
        if not wanted:
            return
        start = Builder(Block())
        for memory in wanted:
            for buffer in memories.carried[memory]:
                if buffer in forward.arguments or buffer.defined_by("constant"):
                    self._reserve(start, buffer)
        self._place_in(forward.block)
        forward.block.ops[:0] = start.block.ops
        for memory, total in self._totals.items():
            self.sizes[memory] = total.thread(forward.block.statements, constant(0))

    def _reserve(self, builder: Builder, buffer: Value) -> None:
        start, length = self._memories.extent(buffer)
        end = self._totals[self._memories.of(buffer)].add(builder, length)
        self.places[buffer] = builder.apply("sub", builder.apply("sub", end, length), start)

    def _place_in(self, block: Block) -> None:
        visible = set(self._memories.statements(block))
        hidden = {op for anchor in visible if (call := self._forward.custom_passes.get(anchor)) for op in call.ops}
        ops, block.ops = block.ops, []
        builder = Builder(block)
        unplaced: list[Value] = []
        for op in ops:
            if op.name in CONTROL_FLOW and op in visible:
                self._carry_places(op)
            builder.insert(op)
            if op.name == "alloc" and self._memories.of(op.result) in self._totals:
                unplaced.append(op.result)
            # The ops of a call stay in a row, since the front end may yet replace them by a call of a function.
            while unplaced and op not in hidden:
                builder.location = op.location
                self._reserve(builder, unplaced.pop(0))

    def _carry_places(self, op: Op) -> None:
        items = [item for item in carried(op) if self._memories.of(item.result) in self._totals]
        for item in items:
            self.places[item.result], param = carry_index(op)
            if item.param and param:
                self.places[item.param] = param
        for region in op.regions:
            self._place_in(region)
        senders = [op.args, op.regions[0].yields] if op.name == "for" else [region.yields for region in op.regions]
        for item in items:
            for sent, source in zip(senders, item.sources, strict=True):
                sent.append(self.places[self._memories.source(source)])
