"""Gives every weak float of a traced program its width, so that none is left in the IR.

A weak float is an f64 if anything needs more of it than an f32 holds. Otherwise it is computed in f32, so that an f32
kernel stays one. What depends only on sizes and scalar arguments is always exact, because the host computes it.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from rudac.dsl.values.typing_rules import is_lost_in
from rudac.errors import CompileError
from rudac.ir.core import Block, Op, Program, Value, constant
from rudac.ir.dtypes import BOOL, F32, F64, WEAK64, DType
from rudac.ir.ops import ELEMENTWISE, REINDEXING, carried

Graph = dict[Value, list[Value]]

#: Ops that add at most one rounding to the relative error of their operands.
_STABLE = {"mul", "neg", "abs", "sqrt", "min", "max", "select", "cast", "concat", "insert", "shuffle", *REINDEXING}
_STABLE |= {"view", "retype", "read", "write", "load", "store", "gather", "for", "if", "yield"}


def _closure(starts: Iterable[Value], graph: Graph, barred: Iterable[Value] = ()) -> set[Value]:
    stops, found, pending = set(barred), set[Value](), list(starts)
    while pending:
        if (value := pending.pop()) not in found and value not in stops:
            found.add(value)
            pending += graph.get(value, ())
    return found


def _flows(op: Op) -> Iterator[tuple[list[Value], list[Value]]]:
    """Values, and those that they go into. An index does not go into what it picks, and a write goes into its view."""
    if op.regions:
        for web in carried(op):
            yield (web[1::2], web[::2]) if op.name == "for" else (web[1:], web[:1])
    elif op.name in ("write", "store", "atomic"):
        yield [op.args[0], *op.args[1 + len(op.args[0].shape) :]], [op.args[0], *op.results]
    elif op.name in ("read", "load", "gather", "view"):
        yield [op.args[0], *(op.args[-1:] if op.name in ("load", "gather") else ())], op.results
    elif op.name in ("extract", "insert", "shuffle"):
        yield op.args[:-1], op.results
    elif op.name != "yield":
        yield op.args, op.results


def _weak(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if value.dtype.is_weak]


def _host_can_compute(op: Op) -> bool:
    """The host has no narrow types, and lacks a few ops."""
    if op.name not in ELEMENTWISE or op.name in ("mul_hi", "fma") or not op.result.type.is_scalar:
        return False
    if op.name in ("floordiv", "mod") and op.result.dtype.is_float:
        return False
    return not any(1 < value.dtype.bits < 32 for value in (*op.args, op.result))


def _hoist(program: Program) -> set[Value]:
    """Move out of each kernel the weak arithmetic that the host can do. Returns the values that the host has."""
    on_host = set(program.body.params)

    def has_operands(op: Op) -> bool:
        return all(arg.const is not None or arg in on_host for arg in op.args)

    def taken_from(kernel: Block) -> list[Op]:
        movable = []
        for op in kernel.walk():
            # A branch of the kernel may be there to keep a zero from a division.
            can_fault = op.name in ("floordiv", "mod") and not op.args[1].const
            if _host_can_compute(op) and has_operands(op) and not can_fault:
                movable.append(op)
                on_host.add(op.result)
        moved, wanted = set(), set[Value]()
        for op in reversed(movable):
            if op.result in wanted or _weak((*op.args, op.result)):
                moved.add(op)
                wanted.update(op.args)
        for block in list(kernel.blocks()):
            block.ops = [op for op in block.ops if op not in moved]
        on_host.difference_update(op.result for op in movable if op not in moved)
        return [op for op in movable if op in moved]

    def visit(block: Block) -> None:
        on_host.update(block.params)
        ops, block.ops = block.ops, []
        for op in ops:
            if op.name == "launch":
                block.ops += taken_from(op.regions[0])
            elif op.regions:
                for region in op.regions:
                    visit(region)
                on_host.update(op.results)
            elif _host_can_compute(op) and has_operands(op):
                on_host.add(op.result)
            block.ops.append(op)

    visit(program.body)
    return {value for value in on_host if value.type.is_scalar}


class _Analysis:
    def __init__(self, program: Program) -> None:
        self.program, self.ops = program, list(program.body.walk())
        #: Between weak values: where each goes, what each comes from, and which must have one width.
        self.users: Graph = defaultdict(list)
        self.sources: Graph = defaultdict(list)
        self.tied: Graph = defaultdict(list)
        #: The same as `users`, for long integers too.
        self.integer_users: Graph = defaultdict(list)
        for op in self.ops:
            for inputs, outputs in _flows(op):
                self._connect(inputs, outputs)

    def _connect(self, inputs: list[Value], outputs: list[Value]) -> None:
        tied = _weak([*(value for value in inputs if value.type.memory), *outputs])
        for value in tied:
            for graph in (self.users, self.sources, self.tied):
                graph[value] += tied
        for value in inputs:
            if value.dtype.is_weak:
                self.users[value] += _weak(outputs)
            for output in outputs:
                if output.dtype.is_weak or (output.dtype.is_integer and output.dtype.bits >= 32):
                    self.integer_users[value].append(output)
                    # What is written through a view can be read through any other.
                    self.integer_users[output] += [value] if value.type.memory and output.type.memory else []
                if output.dtype.is_weak and value.dtype.is_weak:
                    self.sources[output].append(value)

    def _entering(self, *dtypes: DType) -> list[Value]:
        """The weak values that were converted from one of these types."""
        return _weak(op.result for op in self.ops if op.name == "cast" and op.args[0].dtype in dtypes)

    def _retyped(self, dtype: DType) -> list[Value]:
        return [op.args[0] for op in self.ops if op.name == "retype" and op.result.dtype is dtype]

    def _beyond_f32(self) -> Iterator[Value]:
        """What f32 would get wrong: a constant out of its range, and a quotient or a difference of long elements."""
        buffers = (value for value in self.program.body.params if value.type.memory)
        long = (value for value in buffers if value.dtype.is_integer and value.dtype.bits >= 32)
        from_elements = _closure(long, self.integer_users)
        for op in self.ops:
            divisor = op.args[1].const if op.name == "div" else None
            is_stable = op.name in _STABLE or (divisor is not None and abs(math.frexp(divisor)[0]) == 0.5)
            for inputs, outputs in _flows(op):
                for value in _weak(inputs):
                    if (value in from_elements and not is_stable) or is_lost_in(value.const or 0, F32):
                        yield from _weak(outputs)

    def _leaving(self) -> Iterator[Value]:
        """The weak values that become an f64, an integer or a truth, and have not been an f32 on their way."""
        narrow = {op.args[0].dtype for op in self.ops if op.name == "cast" and op.args[0].dtype.bits <= 32}
        rounded = _closure(self._entering(*(dtype for dtype in narrow if dtype.is_float)), self.users)
        for op in self.ops:
            if op.regions or op.name in ("yield", "retype") or any(value.type.memory for value in op.args):
                continue
            dtype = op.result.dtype if op.results else BOOL
            is_discrete = not dtype.is_float and rounded.isdisjoint(op.args)
            if dtype is F64 or is_discrete:
                yield from _weak(op.args)

    def wide(self, on_host: set[Value], has_f64: bool) -> set[Value]:
        """The weak values that are to be f64."""
        fixed = _closure(self._retyped(F32), self.tied)
        for op in self.ops:
            if op.name == "retype" and op.args[0] in fixed and op.result.dtype is F64:
                problem = "a tensor that has no type of its own is used as f32 and as f64"
                raise CompileError(problem, "give it one with .astype", op.location)
        needed = [*self._retyped(F64), *_weak(on_host)]
        needed += [view for view in self.program.body.yields if view.dtype is WEAK64]
        if has_f64:
            exact = _closure([*self._entering(F64), *self._beyond_f32()], self.users, fixed)
            needed += [*exact, *self._leaving()]
        return _closure(needed, self.sources, fixed)


class _Rewriter:
    def __init__(self, program: Program, on_host: set[Value], wide: set[Value]) -> None:
        self.program, self.on_host, self.wide = program, on_host, wide
        #: For a value that is also wanted in the other width, the cast that is to follow its definition.
        self.casts: dict[Value, Op] = {}

    def width(self, value: Value) -> DType:
        return F64 if value in self.wide else F32

    def converted(self, value: Value, dtype: DType) -> Value:
        if value.const is not None:
            return constant(value.const, dtype)
        if self.width(value) is dtype or value.type.memory:
            return value
        if value not in self.casts:
            attrs = {"on_host": True} if value in self.on_host else {}
            location = value.op.location if value.op else None
            self.casts[value] = Op("cast", [value], [replace(value.type, dtype=dtype)], attrs, location=location)
        return self.casts[value].result

    def _operand_width(self, op: Op) -> DType:
        deciding = _weak([*op.results, *(arg for arg in op.args if arg.type.memory)])
        if deciding:
            return self.width(deciding[0])
        if op.name == "cast" and op.result.dtype.is_float and op.result.dtype is not F64:
            return F32
        operands = [arg for arg in _weak(op.args) if arg.const is None]
        return F64 if all(arg in self.wide for arg in operands) else F32

    def _convert_operands(self, op: Op) -> None:
        if op.regions:
            lists = [region.yields for region in op.regions] + ([op.args] if op.name == "for" else [])
            for from_end, result in enumerate(reversed(op.results), 1):
                for values in lists if result.dtype.is_weak else ():
                    values[-from_end] = self.converted(values[-from_end], self.width(result))
        elif op.name != "yield" and _weak(op.args):
            dtype = self._operand_width(op)
            if op.results and op.result in self.on_host and not op.result.dtype.is_float:
                op.attrs["on_host"] = True
            op.args = [self.converted(arg, dtype) if arg.dtype.is_weak else arg for arg in op.args]

    def run(self) -> None:
        body, same = self.program.body, dict[Value, Value]()
        for op in body.walk():
            self._convert_operands(op)
        for block in list(body.blocks()):
            for value in _weak([*block.params, *(result for op in block.ops for result in op.results)]):
                value.type = replace(value.type, dtype=self.width(value))
            ops, block.ops = block.ops, [self.casts[param] for param in block.params if param in self.casts]
            for op in ops:
                block.ops += [op, *(self.casts[result] for result in op.results if result in self.casts)]
        for op in body.walk():
            if op.name in ("cast", "retype") and op.args[0].type == op.result.type:
                same[op.result] = same.get(op.args[0], op.args[0])
        for block in list(body.blocks()):
            block.ops = [op for op in block.ops if not (op.results and op.result in same)]
        body.replace(same)


def settle_widths(program: Program, has_f64: bool) -> None:
    """On a device without f64, only the host's share is exact."""
    if _weak(value for op in program.body.walk() for value in op.args + op.results):
        on_host = _hoist(program)
        _Rewriter(program, on_host, _Analysis(program).wide(on_host, has_f64)).run()
