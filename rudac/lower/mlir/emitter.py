"""The walk from IR to MLIR, with what host code and kernels share: scalar arithmetic, loops and branches."""

from functools import partial

from rudac.ir.accessors import Branch, Loop
from rudac.ir.core import Block, Op, Value
from rudac.ir.dtypes import accumulator
from rudac.ir.ops import ELEMENTWISE
from rudac.lower.mlir.arithmetic import compute
from rudac.lower.mlir.code import Code, Register


class Emitter:
    """Visits the ops of a block in order. One that is not element-wise goes to the method `emit_<name>`."""

    def __init__(self, code: Code) -> None:
        self.code = code
        #: The register of each value that has been computed. Tiles have none.
        self.scalars: dict[Value, Register] = {}

    def scalar(self, value: Value) -> Register:
        if value.const is None:
            return self.scalars[value]
        return self.code.constant(value.const, accumulator(value.dtype))

    def number(self, value: Value) -> int | Register:
        """An integer. A constant stays a Python number, so that arithmetic on it is folded."""
        return self.scalar(value) if value.const is None else int(value.const)

    def visit_block(self, block: Block) -> None:
        for op in block.statements:
            self.visit(op)

    def visit(self, op: Op) -> None:
        if op.name in ELEMENTWISE:
            self.scalars[op.result] = compute(op, [self.scalar(arg) for arg in op.args])
        else:
            getattr(self, f"emit_{op.name}")(op)

    def emit_view(self, op: Op) -> None:
        """A view needs no code: its users read its operands."""

    # Control flow

    def pass_values(self, values: list[Value], receivers: list[Value]) -> list[Register]:
        """Pass values into or out of a region. Returns the registers of those that are not tiles."""
        return [self.scalar(value) for value in values if not value.type.is_tile]

    def bind(self, receivers: list[Value], registers: list[Register]) -> None:
        """The other end of `pass_values`: give the registers to a region's parameters or to an op's results."""
        scalars = [value for value in receivers if not value.type.is_tile]
        self.scalars.update(zip(scalars, registers, strict=True))

    def visit_arm(self, op: Op, region: Block) -> list[Register]:
        """Emit one arm of an `if`, and return what it yields."""
        self.visit_block(region)
        return self.pass_values(region.yields, op.results)

    def emit_if(self, op: Op) -> None:
        branch = Branch(op)
        then = partial(self.visit_arm, op, branch.then)
        otherwise = partial(self.visit_arm, op, branch.otherwise)
        self.bind(op.results, self.code.if_else(self.scalar(branch.condition), then, otherwise))

    def visit_iteration(self, op: Op, state: list[Register]) -> list[Register]:
        """Emit a loop's body. `state` has the index and then the carried scalars, and so has the result."""
        loop = Loop(op)
        self.bind(loop.body.params, state)
        self.visit_block(loop.body)
        next_index = state[0] + self.number(loop.step)
        return [next_index, *self.pass_values(loop.updates, loop.params)]

    def iterate_until(self, op: Op, stop: Register, first: list[Register]) -> list[Register]:
        """Run a loop from the index and carried scalars in `first`, up to `stop`. Returns them as they are then."""
        loop = Loop(op)
        state = [first[0] < stop, *first]
        with self.code.while_loop(state):
            _, index, *carried = state
            following = self.visit_iteration(op, [index, *carried])
            # Comparing index + step with the end could overflow.
            goes_on = self.scalar(loop.condition) & self.scalar(loop.step).in_range(stop - index)
            state[:] = goes_on, *following
        _, *last = state
        return last

    def emit_for(self, op: Op) -> None:
        loop = Loop(op)
        first = [self.scalar(loop.start), *self.pass_values(loop.inits, loop.params)]
        _, *results = self.iterate_until(op, self.scalar(loop.stop), first)
        self.bind(op.results, results)
