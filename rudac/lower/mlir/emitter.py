"""What host code and kernels share: scalar arithmetic, loops and branches."""

from functools import partial

from rudac.ir.core import Block, Op, Value
from rudac.ir.dtypes import accumulator
from rudac.ir.ops import ELEMENTWISE
from rudac.lower.mlir.arithmetic import compute
from rudac.lower.mlir.code import Code, Register


class Emitter:
    """Walks a block, and hands each op that is not element-wise to the method `emit_<name>`."""

    def __init__(self, code: Code) -> None:
        self.code = code
        self.scalars: dict[Value, Register] = {}

    def scalar(self, value: Value) -> Register:
        return self.scalars[value] if value.const is None else self.code.constant(value.const, accumulator(value.dtype))

    def number(self, value: Value) -> int | Register:
        """An integer, as Python's own if it is constant."""
        return self.scalar(value) if value.const is None else value.const

    def visit_block(self, block: Block) -> None:
        for op in block.ops[:-1]:
            self.visit(op)

    def visit(self, op: Op) -> None:
        if op.name in ELEMENTWISE:
            self.scalars[op.result] = compute(op, [self.scalar(arg) for arg in op.args])
        elif op.name != "view":  # A view is only its operands, which its users read.
            getattr(self, f"emit_{op.name}")(op)

    def pass_values(self, values: list[Value], receivers: list[Value]) -> list[Register]:
        """Pass values into or out of a region. Returns the registers of those that are not tiles."""
        return [self.scalar(value) for value in values if not value.type.is_tile]

    def bind(self, receivers: list[Value], registers: list[Register]) -> None:
        self.scalars.update(zip((value for value in receivers if not value.type.is_tile), registers, strict=True))

    def visit_arm(self, op: Op, region: Block) -> list[Register]:
        self.visit_block(region)
        return self.pass_values(region.yields, op.results)

    def emit_if(self, op: Op) -> None:
        then, otherwise = (partial(self.visit_arm, op, region) for region in op.regions)
        self.bind(op.results, self.code.if_else(self.scalar(op.args[0]), then, otherwise))

    def visit_iteration(self, op: Op, state: list[Register]) -> list[Register]:
        """From a loop's index and carried scalars, those of the next trip."""
        (body,) = op.regions
        self.bind(body.params, state)
        self.visit_block(body)
        return [state[0] + op.args[2].const, *self.pass_values(body.yields[1:], body.params[1:])]

    def iterate_until(self, op: Op, stop: Register, first: list[Register]) -> list[Register]:
        """Make a loop's trips up to `stop`. Returns the index and the carried scalars as they are then."""
        state = [first[0] < stop, *first]
        with self.code.while_loop(state):
            carried = self.visit_iteration(op, state[1:])
            # Comparing index + step with the end could overflow.
            more = self.scalar(op.regions[0].yields[0]) & self.scalar(op.args[2]).in_range(stop - state[1])
            state[:] = more, *carried
        return state[1:]

    def emit_for(self, op: Op) -> None:
        first = [self.scalar(op.args[0]), *self.pass_values(op.args[3:], op.regions[0].params[1:])]
        self.bind(op.results, self.iterate_until(op, self.scalar(op.args[1]), first)[1:])

    block, op, hand_over, receive = visit_block, visit, pass_values, bind  # TEMPORARY
    arm, trip, count = visit_arm, visit_iteration, iterate_until  # TEMPORARY

    def __init_subclass__(cls) -> None:  # TEMPORARY
        for old, new in {"op": "visit", "hand_over": "pass_values"}.items():
            if old in vars(cls):
                setattr(cls, new, vars(cls)[old])
