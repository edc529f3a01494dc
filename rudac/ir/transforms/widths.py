"""Gives every weak float of a traced program its width, so that none is left in the IR.

A weak float is an f64 if anything needs more of it than an f32 holds. Otherwise it is computed in f32, so that an f32
kernel stays one. What depends only on sizes and scalar arguments is always exact, because the host computes it.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from rudac.errors import CompileError
from rudac.ir.accessors import Access, Call, TensorMap, TensorOp, TensorReduce, bodies, carried
from rudac.ir.core import Op, Program, Value, constant
from rudac.ir.dtypes import BOOL, F32, F64, WEAK64, DType
from rudac.ir.ops import REINDEXING, TENSOR_OPS
from rudac.ir.rewriter import Rewriter, erase_ops
from rudac.ir.transforms.constants import is_out_of_range
from rudac.ir.transforms.hoisting import hoist_weak_arithmetic

Graph = dict[Value, list[Value]]

#: Ops that add at most one rounding to the relative error of their operands.
_STABLE = {
    *("mul", "neg", "abs", "copysign", "sqrt", "min", "max", "select", "cast"),
    *("concat", "insert", "shuffle", "take", "materialise", *REINDEXING),
    *("view", "retype", "read", "write", "load", "store", "gather", "read_line", "write_line"),
    *("for", "if", "yield", "tensor_map"),
}


class _Flow(NamedTuple):
    """Values, and those that they go into."""

    inputs: Sequence[Value]
    outputs: Sequence[Value]


def _flows(op: Op) -> list[_Flow]:
    """An index does not go into the element that it picks, and what is written goes into its view."""
    if op.name == "tensor_map":
        map = TensorMap(op)
        reads = [_Flow([view], [element]) for view, element in zip(map.inputs, map.elements, strict=True)]
        return [*reads, _Flow([map.out, map.value], [map.out])]
    if op.name in TENSOR_OPS:
        return [_Flow(op.args, [TensorOp(op).out])]
    if op.name == "call":
        return [_Flow([arg], [param]) for param, arg in Call(op).bindings.items()]
    if op.regions:
        return [_Flow(value.sources, value.receivers) for value in carried(op)]
    if op.name in ("write", "write_line", "store", "scatter", "atomic"):
        access = Access(op)
        return [_Flow([access.view_value, *access.operands], [access.view_value, *op.results])]
    if op.name in ("load", "gather"):
        access = Access(op)
        return [_Flow([access.view_value, access.fill], op.results)]
    if op.name in ("read", "read_line", "view"):
        return [_Flow([op.args[0]], op.results)]
    if op.name in ("extract", "insert", "take", "shuffle"):
        *data, _index = op.args
        return [_Flow(data, op.results)]
    return [] if op.name == "yield" else [_Flow(op.args, op.results)]


def _reachable(starts: Iterable[Value], graph: Graph, avoiding: Iterable[Value] = ()) -> set[Value]:
    avoided = set(avoiding)
    found: set[Value] = set()
    pending = list(starts)
    while pending:
        value = pending.pop()
        if value not in found and value not in avoided:
            found.add(value)
            pending += graph.get(value, ())
    return found


def _weak(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if value.dtype.is_weak]


def _is_long_integer(value: Value) -> bool:
    """Whether an f32 cannot hold every value of its type."""
    return value.dtype.is_integer and value.dtype.bits >= 32


def _is_stable(op: Op) -> bool:
    if op.name == "div" and (divisor := op.args[1].const) is not None:
        mantissa, _ = math.frexp(divisor)
        return abs(mantissa) == 0.5  # Division by a power of two is exact.
    if op.name == "tensor_reduce":
        return TensorReduce(op).kind in _STABLE
    return op.name in _STABLE


class _Analysis:
    """Finds the weak values that have to be f64."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.ops = [op for body in bodies(program) for op in body.body.walk()]
        #: For each weak value, the weak values that it goes into.
        self.users: Graph = defaultdict(list)
        #: The reverse of `users`.
        self.sources: Graph = defaultdict(list)
        #: For each weak value, those that must have the same width.
        self.tied: Graph = defaultdict(list)
        #: Like `users`, but for long integers too.
        self.integer_users: Graph = defaultdict(list)
        for op in self.ops:
            for flow in _flows(op):
                self._connect(flow)

    def _connect(self, flow: _Flow) -> None:
        tied = _weak(value for value in flow.inputs if value.type.memory) + _weak(flow.outputs)
        for value in tied:
            for graph in (self.users, self.sources, self.tied):
                graph[value] += tied
        for value in flow.inputs:
            for output in flow.outputs:
                if value.dtype.is_weak and output.dtype.is_weak:
                    self.users[value].append(output)
                    self.sources[output].append(value)
                if output.dtype.is_weak or _is_long_integer(output):
                    self.integer_users[value].append(output)
                    if value.type.memory and output.type.memory:
                        # What is written through a view can be read through any other.
                        self.integer_users[output].append(value)

    def _weak_casts(self) -> list[Op]:
        """The conversions to a weak type."""
        return [op for op in self.ops if op.name == "cast" and op.result.dtype.is_weak]

    def _retyped_as(self, dtype: DType) -> list[Value]:
        """The weak buffers that were passed where this type is declared."""
        return [op.args[0] for op in self.ops if op.name == "retype" and op.result.dtype is dtype]

    def _spoiled_by_f32(self) -> Iterator[Value]:
        """What f32 would get wrong: a constant out of its range, and a quotient or a difference of long elements."""
        given = [*self.program.body.params, *(op.result for op in self.ops if op.name == "constant")]
        buffers = [value for value in given if value.type.memory and _is_long_integer(value)]
        from_long_elements = _reachable(buffers, self.integer_users)
        for op in self.ops:
            for flow in _flows(op):
                for value in _weak(flow.inputs):
                    loses_digits = value in from_long_elements and not _is_stable(op)
                    if loses_digits or is_out_of_range(value.const or 0, F32):
                        yield from _weak(flow.outputs)

    def _used_exactly(self) -> Iterator[Value]:
        """The weak values that become an f64, or an integer or a truth value without having been an f32 on the way."""
        from_narrow = [
            op.result for op in self._weak_casts() if op.args[0].dtype.is_float and op.args[0].dtype.bits <= 32
        ]
        already_rounded = _reachable(from_narrow, self.users)
        for op in self.ops:
            if op.regions or op.name in ("yield", "retype"):
                continue
            if op.name in TENSOR_OPS:
                dtype = TensorOp(op).out.dtype
            elif any(value.type.memory for value in op.args):
                continue
            else:
                dtype = op.result.dtype if op.results else BOOL
            if dtype is F64 or (not dtype.is_float and already_rounded.isdisjoint(op.args)):
                yield from _weak(op.args)

    def wide_values(self, on_host: set[Value], has_f64: bool) -> set[Value]:
        narrow = _reachable(self._retyped_as(F32), self.tied)
        for op in self.ops:
            if op.name == "retype" and op.args[0] in narrow and op.result.dtype is F64:
                problem = "a tensor that has no type of its own is used as f32 and as f64"
                raise CompileError(problem, "give it one with .astype", op.location)
        needed = self._retyped_as(F64) + _weak(on_host)
        needed += [view for view in self.program.body.yields if view.dtype is WEAK64]
        if has_f64:
            from_f64 = [op.result for op in self._weak_casts() if op.args[0].dtype is F64]
            needed += _reachable([*from_f64, *self._spoiled_by_f32()], self.users, avoiding=narrow)
            needed += self._used_exactly()
        return _reachable(needed, self.sources, avoiding=narrow)


class _Retyping:
    """Gives each weak value its width, with a cast wherever it is used in the other one."""

    def __init__(self, program: Program, on_host: set[Value], wide: set[Value]) -> None:
        self.body = program.body
        self.on_host = on_host
        self.wide = wide
        #: For a value that is also wanted in the other width, the cast that is to follow its definition.
        self.casts: dict[Value, Op] = {}

    def run(self) -> None:
        for op in self.body.walk():
            if op.name == "tensor_map":
                self._convert_element(TensorMap(op))
            elif op.regions:
                self._convert_carried(op)
            elif op.name != "yield" and _weak(op.args):
                self._convert_operands(op)
        for value in _weak(self.body.definitions()):
            value.type = replace(value.type, dtype=self._width(value))
        self._insert_casts()
        self._erase_identities()

    def _width(self, value: Value) -> DType:
        return F64 if value in self.wide else F32

    def _converted(self, value: Value, dtype: DType) -> Value:
        if value.const is not None:
            return constant(value.const, dtype)
        if self._width(value) is dtype or value.type.memory:
            return value
        if value not in self.casts:
            attrs = {"on_host": True} if value in self.on_host else {}
            location = value.op.location if value.op else None
            self.casts[value] = Op("cast", [value], [replace(value.type, dtype=dtype)], attrs, location=location)
        return self.casts[value].result

    def _operand_width(self, op: Op) -> DType:
        if deciding := _weak(op.results) or _weak(arg for arg in op.args if arg.type.memory):
            return self._width(deciding[0])
        if op.name == "cast" and op.result.dtype.is_float and op.result.dtype is not F64:
            return F32
        return F64 if all(arg in self.wide for arg in _weak(op.args) if arg.const is None) else F32

    def _convert_operands(self, op: Op) -> None:
        dtype = self._operand_width(op)
        if op.results and op.result in self.on_host and not op.result.dtype.is_float:
            op.attrs["on_host"] = True
        op.args = [self._converted(arg, dtype) if arg.dtype.is_weak else arg for arg in op.args]

    def _convert_element(self, map: TensorMap) -> None:
        if map.out.dtype.is_weak:
            map.body.terminator.args = [self._converted(map.value, self._width(map.out))]

    def _convert_carried(self, op: Op) -> None:
        """What a branch or a loop carries are the last operands of its yields, and of a loop itself."""
        senders = [region.terminator for region in op.regions]
        if op.name == "for":
            senders.append(op)
        for sender in senders:
            for position, result in enumerate(op.results, start=len(sender.args) - len(op.results)):
                if result.dtype.is_weak:
                    sender.args[position] = self._converted(sender.args[position], self._width(result))

    def _insert_casts(self) -> None:
        for block in list(self.body.blocks()):
            rewriter = Rewriter(block)
            for param in block.params:
                if param in self.casts:
                    rewriter.insert(self.casts[param])
            for op in rewriter:
                for result in op.results:
                    if result in self.casts:
                        rewriter.insert_after(self.casts[result])

    def _erase_identities(self) -> None:
        """Remove the conversions whose two types have turned out the same."""
        sources: dict[Value, Value] = {}
        for op in self.body.walk():
            if op.name in ("cast", "retype") and op.args[0].type == op.result.type:
                sources[op.result] = sources.get(op.args[0], op.args[0])
        erase_ops(self.body, lambda op: any(result in sources for result in op.results))
        self.body.replace(sources)


def settle_widths(program: Program, has_f64: bool) -> None:
    """Replace every weak type by f32 or f64. On a device without f64, only what the host computes is exact."""
    weak = [body for body in bodies(program) if any(_weak(op.args + op.results) for op in body.body.walk())]
    if weak:
        on_host = {value for body in weak for value in hoist_weak_arithmetic(body)}
        wide = _Analysis(program).wide_values(on_host, has_f64)
        for body in weak:
            _Retyping(body, on_host, wide).run()
