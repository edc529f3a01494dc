"""What host code and kernels share: scalar arithmetic, loops and branches."""

from functools import partial

from rudac.ir.core import Block, Op, Value
from rudac.ir.dtypes import accumulator
from rudac.ir.ops import ELEMENTWISE
from rudac.lower.arithmetic import compute
from rudac.lower.mlir import Code, Register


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

    def block(self, block: Block) -> None:
        for op in block.ops[:-1]:
            self.op(op)

    def op(self, op: Op) -> None:
        if op.name in ELEMENTWISE:
            self.scalars[op.result] = compute(op, [self.scalar(arg) for arg in op.args])
        elif op.name != "view":  # A view is only its operands, which its users read.
            getattr(self, f"emit_{op.name}")(op)

    def hand_over(self, values: list[Value], receivers: list[Value]) -> list[Register]:
        """Pass values into or out of a region. Returns the scalars among them."""
        return [self.scalar(value) for value in values if value.type.is_scalar]

    def _receive(self, receivers: list[Value], registers: list[Register]) -> None:
        self.scalars.update(zip((value for value in receivers if value.type.is_scalar), registers, strict=True))

    def emit_if(self, op: Op) -> None:
        def arm(region: Block) -> list[Register]:
            self.block(region)
            return self.hand_over(region.yields, op.results)

        then, otherwise = (partial(arm, region) for region in op.regions)
        self._receive(op.results, self.code.branch(self.scalar(op.args[0]), then, otherwise))

    def emit_for(self, op: Op) -> None:
        (body,), (start, stop), step = op.regions, map(self.scalar, op.args[:2]), op.args[2].const

        def trip(index: Register, state: list[Register]) -> list[Register]:
            self._receive(body.params, [index, *state])
            self.block(body)
            return self.hand_over(body.yields[1:], body.params[1:])

        state = [start < stop, start, *self.hand_over(op.args[3:], body.params[1:])]
        with self.code.repeat(state):
            index = state[1]
            carried = trip(index, state[2:])
            # Comparing index + step with the end could overflow.
            more = self.scalar(body.yields[0]) & self.code.integer(step).indexes(stop - index)
            state[:] = more, index + step, *carried
        self._receive(op.results, state[2:])
