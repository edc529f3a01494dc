"""Walks a forward pass from its end, and emits the backward pass."""

from rudac.errors import CompileError
from rudac.ir.accessors import Branch, Launch, Loop, TensorOp, View, carried, view_of
from rudac.ir.builder import Builder
from rudac.ir.core import INDEX, Block, Op, Value, constant
from rudac.ir.dtypes import BOOL, F32, I64
from rudac.ir.gradients.activity import Activity
from rudac.ir.gradients.arrays import Arrays
from rudac.ir.gradients.counts import Counts
from rudac.ir.gradients.forward import CustomPass, Forward, Term
from rudac.ir.gradients.heaps import Heaps
from rudac.ir.gradients.memory import Memories
from rudac.ir.gradients.saving import Saved
from rudac.ir.gradients.scalars import Scalars, TripState, count_trips
from rudac.ir.gradients.shadows import Shadows
from rudac.ir.gradients.terms.regions import hoist_tables
from rudac.ir.gradients.terms.rules import RULES
from rudac.ir.gradients.terms.step import Step
from rudac.ir.ops import CONTROL_FLOW, TENSOR_OPS


class _Reversal:
    def __init__(self, forward: Forward, builder: Builder) -> None:
        self._forward = forward
        self._builder = builder
        self._arrays = Arrays(builder)
        self._scalars = Scalars(builder)
        self._counts = Counts(forward.equal)
        self._memories = memories = Memories(forward)
        self._activity = Activity(forward, memories)
        #: Those of each block as it was traced. More are added to it from here on.
        self._statements = {block: memories.statements(block) for block in self._host_blocks()}
        control_flow = [op for op in memories.walk(forward.block) if op.name in CONTROL_FLOW]
        self._used_in = {op: self._activity.used_in(op) for op in control_flow}
        wanted = [memory for memory in memories.carried if memory in self._activity.anywhere and memory.dtype.is_float]
        self._saved = Saved(forward, memories, self._arrays, self._scalars)
        for block, statements in self._statements.items():
            for op in statements:
                if op.name == "tensor_map":
                    hoist_tables(block, op)
        self._shadows = Shadows(self._arrays, self._scalars, self._counts, memories, Heaps(forward, memories, wanted))
        self._trips = {op: count_trips(Loop(op)) for op in control_flow if op.name == "for" and self._used_in[op]}

    def _host_blocks(self) -> list[Block]:
        ops = self._memories.walk(self._forward.block)
        return [self._forward.block, *(region for op in ops if op.name in CONTROL_FLOW for region in op.regions)]

    def run(self) -> list[View]:
        location = self._builder.location
        first_serial = constant(0).serial
        for result, gradient in self._forward.seeds:
            if self._memories.of(result.buffer) in self._activity.anywhere and result.buffer.dtype.is_float:
                self._shadows.add(result, Term(gradient))
        self._block(self._forward.block)
        self._saved.finish()
        self._builder.location = location
        gradients: list[View] = []
        for variable in self._forward.variables:
            gradients.append(self._gradient_of(variable, gradients, first_serial))
        return gradients

    def _gradient_of(self, variable: View, others: list[View], first_serial: int) -> View:
        """A new tensor, which shares its buffer with nothing."""
        arrays, dtype = self._arrays, variable.buffer.dtype
        term = self._shadows.take(variable, clears=False)
        if term is None:
            return arrays.zeros(variable.sizes, dtype)
        buffer = term.view.buffer
        alloc = buffer.defined_by("alloc")
        is_own = buffer.serial > first_serial and all(other.buffer is not buffer for other in others)
        if term.order is None or alloc is None or not is_own or buffer.dtype is not dtype:
            return arrays.copy(term.view, dtype)
        # It is the same number, but by this value a program knows that it can return the buffer.
        alloc.args = [self._forward.arguments[variable.buffer].length]
        return arrays.dense(buffer, variable.sizes)

    def _block(self, block: Block) -> None:
        for op in reversed(self._statements[block]):
            self._builder.location = op.location
            if call := self._forward.custom_passes.get(op):
                self._custom_pass(self._step(op), call)
            elif op.name in TENSOR_OPS:
                self._tensor_op(self._step(op))
            elif op.name == "launch":
                self._launch(op)
            elif op.name in CONTROL_FLOW and self._used_in[op]:
                backward = self._control_flow(op)
                if block is self._forward.block:
                    self._saved.connect_tapes(op, backward)

    # Ops

    def _step(self, op: Op) -> Step:
        parts = self._arrays, self._scalars, self._counts, self._forward.machine
        return Step(op, *parts, self._activity, self._saved, self._shadows)

    def _take(self, op: Op, written: View) -> Term | None:
        was_active = self._activity.is_active(written.buffer, op)
        if not was_active and not self._activity.reads_active(op):
            return None
        return self._shadows.take(written, clears=was_active and op not in self._memories.first_writes)

    def _tensor_op(self, step: Step) -> None:
        op = step.op
        gradient = self._take(op, view_of(TensorOp(op).out))
        if gradient and self._activity.reads_active(op):
            if op.name not in RULES:
                raise step.refusal(f"'{op.name.removeprefix('tensor_')}'")
            RULES[op.name](step, gradient)

    def _custom_pass(self, step: Step, call: CustomPass) -> None:
        terms = [self._take(step.op, output) for output in call.outputs]
        needed = [step.is_active(view) for view in call.inputs]
        if any(terms) and any(needed):
            gradients = [
                term and self._arrays.converted(term.view, output.buffer.dtype)
                for term, output in zip(terms, call.outputs, strict=True)
            ]
            for view, term in zip(call.inputs, call.backward(step, gradients, needed), strict=True):
                if term:
                    step.add(view, term)

    def _launch(self, op: Op) -> None:
        if self._activity.reads_active(op) and any(map(self._shadows.has, self._memories.writes[op])):
            raise CompileError(
                f"the kernel '{Launch(op).name}' has no gradient",
                "launch it from an @rd.program that returns new tensors, and give that one a backward pass with "
                "@program.defvjp",
                op.location,
            )

    # Loops and branches

    def _control_flow(self, op: Op) -> Op:
        local = {value for region in op.regions for value in region.definitions()}
        with self._shadows.pinned(memory for memory in self._used_in[op] if memory not in local):
            return self._loop(Loop(op)) if op.name == "for" else self._branch(Branch(op))

    def _branch(self, branch: Branch) -> Op:
        arms = []
        for arm in branch.op.regions:
            arms.append(Block())
            with self._forward.region(arms[-1]):
                self._scalars.repeat(arm.statements)
                self._block(arm)
                self._builder.emit("yield", [])
        self._builder.location = branch.op.location
        return self._builder.emit("if", [self._scalars(branch.condition)], [], arms)

    def _trip_state(self, loop: Loop, trips: Value) -> TripState:
        changing = []
        for item in carried(loop.op):
            if item.param and item.param in self._forward.invariants:
                self._scalars.copies[item.param] = self._scalars(item.sources[0])
            elif item.result.type.is_scalar and item.result is not self._trips[loop.op]:
                changing.append(item.result)
            elif item.param and item.result.type.is_scalar:
                self._scalars.copies[item.param] = constant(0)
        apply = self._builder.apply
        root = apply("cast", apply("sqrt", apply("cast", trips, dtype=F32)), dtype=I64)
        return TripState(self._builder, self._scalars, loop, changing, spacing=apply("max", root, constant(1)))

    def _loop(self, loop: Loop) -> Op:
        builder, emit = self._builder, self._arrays.emit
        trips = self._scalars(self._trips[loop.op])
        state = self._trip_state(loop, trips)
        types = [value.type for value in state.first_checkpoint]
        body = Block([Value(INDEX), *map(Value, types)])
        with self._forward.region(body):
            done, *checkpoint = body.params
            checkpoint = state.enter(emit("sub", emit("sub", trips, 1), done), checkpoint)
            self._block(loop.body)
            builder.emit("yield", [constant(True, BOOL), *checkpoint])
        builder.location = loop.op.location
        return builder.emit("for", [constant(0), trips, constant(1), *state.first_checkpoint], types, [body])


def emit_backward(forward: Forward, builder: Builder) -> list[View]:
    """Emit the backward pass, and make the forward one save what that needs. Returns each variable's gradient."""
    return _Reversal(forward, builder).run()
