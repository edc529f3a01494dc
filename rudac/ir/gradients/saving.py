"""Gives the backward pass the tensors that the forward pass had.

| the tensor is | the backward pass |
|---|---|
| a temporary that fusion would keep out of memory | computes it again, so that it fuses there too |
| never changed afterwards | reads it where it is |
| overwritten later | reads a copy |
| made or changed in a loop or a branch | pops it from a *tape*, onto which each trip has pushed it |
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from rudac.ir.accessors import TensorOp, View, view_of
from rudac.ir.builder import Builder
from rudac.ir.core import Block, Op, Value, buffer_type, constant
from rudac.ir.effects import has_effect
from rudac.ir.gradients.arrays import Arrays
from rudac.ir.gradients.forward import Forward
from rudac.ir.gradients.memory import Memories, captured_buffers
from rudac.ir.gradients.scalars import RunningTotal, Scalars
from rudac.ir.ops import CONTROL_FLOW

#: The longest chain of maps that is computed again for one tensor.
_MAX_RECOMPUTED = 12


class _Tape(NamedTuple):
    """Its `alloc` gets a size once all of its loop has been differentiated."""

    alloc: Op
    pushed: RunningTotal
    left: RunningTotal


class Saved:
    def __init__(self, forward: Forward, memories: Memories, arrays: Arrays, scalars: Scalars) -> None:
        self._forward = forward
        self._memories = memories
        self._arrays = arrays
        self._scalars = scalars
        self._outermost = set(forward.block.ops)
        self._found: dict[Hashable, View] = {}
        self._recomputed: dict[Value, Value] = {}
        #: What has yet to be put in the forward pass, before an op and after it.
        self._added: defaultdict[tuple[Op, bool], list[Op]] = defaultdict(list)
        self._tapes: list[_Tape] = []
        #: The memories that hold reductions, and what maps make of those alone. Storing them costs next to nothing.
        self._small: set[Value] = set()
        for op in memories.statements(forward.block):
            reads = memories.reads[op]
            if op.name == "tensor_reduce" or (op.name == "tensor_map" and reads and self._small.issuperset(reads)):
                self._small.update(memories.writes[op])

    def get(self, op: Op, view: View, is_after: bool = False) -> View:
        """What the view held just before the op, or just after it. The builder must be in the op's backward block."""
        key = op, is_after, *(value.key for value in view.operands)
        if key not in self._found:
            self._found[key] = self._find(op, view, is_after)
        return self._found[key]

    def _find(self, op: Op, view: View, is_after: bool) -> View:
        is_outermost = op in self._outermost
        source = self._memories.source(view.buffer)
        is_visible = source in self._forward.arguments or source.defined_by("constant") or source.op in self._outermost
        is_changed = self._memories.is_written_later(self._memories.of(source), op, by_itself=not is_after)
        if is_outermost and not is_changed:
            return view._replace(buffer=self._recompute(view.buffer, _MAX_RECOMPUTED))
        if is_visible and not is_changed:
            # A `retype` in the region is out of scope here.
            buffer = source if source.type == view.buffer.type else self._retyped(source, view.buffer)
            return self._scalars.view(view)._replace(buffer=buffer)
        there = Arrays(Builder(Block(ops=self._added[op, is_after])))
        there.builder.location = op.location
        if is_outermost:
            # The strides have to be the values that the backward pass uses.
            return self._arrays.dense(there.copy(view).buffer, view.sizes)
        return self._through_tape(there, view)

    def _retyped(self, source: Value, like: Value) -> Value:
        return self._arrays.builder.value("retype", [source], like.type)

    # Computing again

    def _cheap_writer(self, buffer: Value) -> Op | None:
        """The map that makes a temporary, if only the backward pass would make it reach memory."""
        memories = self._memories
        writers = memories.writers[buffer]
        alloc = buffer.defined_by("alloc")
        if alloc is None or alloc.attrs.get("clear") or buffer in self._small or len(writers) != 1:
            return None
        (op,) = writers
        if op.name != "tensor_map" or op not in self._outermost or captured_buffers(op):
            return None
        if any(map(has_effect, op.regions[0].walk())):
            return None
        for reader in memories.readers[buffer]:
            is_fused = reader.name in ("tensor_map", "tensor_reduce") and reader in self._outermost
            if not is_fused or buffer in captured_buffers(reader):
                return None
        for memory in memories.reads[op]:
            is_product = any(writer.name == "tensor_matmul" for writer in memories.writers[memory])
            is_epilogue = is_product and memories.readers[memory] == [op]
            if is_epilogue or memories.is_written_later(memory, op, by_itself=True):
                return None
        return op

    def _recompute(self, buffer: Value, depth: int) -> Value:
        """A buffer that holds the same, which may be that one."""
        if buffer not in self._recomputed:
            op = self._cheap_writer(buffer) if depth else None
            if op is None:
                return buffer
            views = [view_of(view) for view in TensorOp(op).inputs]
            inputs = [view._replace(buffer=self._recompute(view.buffer, depth - 1)) for view in views]
            copy = self._arrays.buffer(self._memories.extent(buffer).length, buffer.dtype)
            out = view_of(TensorOp(op).out)._replace(buffer=copy)
            self._arrays.op("tensor_map", [out, *inputs], op.clone({}).regions)
            self._recomputed[buffer] = copy
        return self._recomputed[buffer]

    # Tapes

    def _through_tape(self, there: Arrays, view: View) -> View:
        alloc = Op("alloc", [], [buffer_type(view.buffer.dtype)], location=there.builder.location)
        tape = _Tape(alloc, RunningTotal(), RunningTotal())
        self._tapes.append(tape)
        count = there.product(view.sizes)
        start = there.emit("sub", tape.pushed.add(there.builder, count), count)
        there.assign(there.dense(alloc.result, view.sizes, start), view)

        here, sizes = self._arrays, [*map(self._scalars, view.sizes)]
        return here.dense(alloc.result, sizes, tape.left.add(here.builder, here.emit("neg", here.product(sizes))))

    def connect_tapes(self, forward: Op, backward: Op) -> None:
        """Call this after the backward pass of each outermost loop or branch.

        A copy of its scalar code runs first, to find the size of each tape.
        """
        if not self._tapes:
            return
        for region in forward.regions:
            self._insert_in(region)
        ends = [tape.pushed.thread([forward], constant(0)) for tape in self._tapes]
        builder = Builder(Block(ops=self._added[forward, False]))
        builder.location = forward.location
        # A check may be what keeps a loop from going on for ever, or from dividing by zero.
        dry_run = Scalars(builder, keeps_checks=True)
        dry_run.repeat([forward])
        for tape, end in zip(self._tapes, ends, strict=True):
            tape.alloc.args = [dry_run(end)]
            builder.insert(tape.alloc)
            tape.left.thread([backward], end)
        self._tapes = []

    def _insert_in(self, block: Block) -> None:
        ops, block.ops = block.ops, []
        for op in ops:
            block.ops += [*self._added.pop((op, False), ()), op, *self._added.pop((op, True), ())]
            if op.name in CONTROL_FLOW:
                for region in op.regions:
                    self._insert_in(region)

    def finish(self) -> None:
        """Put the copies in the forward pass."""
        self._insert_in(self._forward.block)
