"""Specialises a program for dense arguments, so that its views show which slices they are.

With the strides known, most of a reshape's tests are decided, and most of the strides that a loop carries never change.
"""

from collections.abc import Hashable, Iterator
from itertools import islice
from typing import NamedTuple

from rudac.ir.accessors import Branch, carried, host_ops
from rudac.ir.builder import Builder, fold
from rudac.ir.core import INDEX, Block, Op, Program, Value, constant
from rudac.ir.dtypes import BOOL
from rudac.ir.ops import CONTROL_FLOW, ELEMENTWISE
from rudac.ir.rewriter import erase_carried
from rudac.ir.signature import Parameter, Signature
from rudac.lower.tensor.linalg.analyses.facts import Facts
from rudac.lower.tensor.linalg.analyses.polynomials import ZERO


class Argument(NamedTuple):
    """A parameter of the exported function. `value` is a scalar or a buffer, and a size that is fixed is a constant."""

    value: Value
    parameter: Parameter | None
    sizes: list[Value]


class _Simplifier:
    """Copies host code. It folds constants, and decides comparisons of polynomials."""

    def __init__(self) -> None:
        self._replacements: dict[Value, Value] = {}
        self._facts = Facts()

    def _new(self, values: list[Value]) -> list[Value]:
        return [self._replacements.get(value, value) for value in values]

    def copy(self, ops: list[Op], builder: Builder) -> None:
        for op in ops:
            builder.location = op.location
            args = self._new(op.args)
            if op.name in ELEMENTWISE:
                self._replacements[op.result] = self._compute(op, args, builder)
            elif op.name == "if" and args[0].const is not None:
                arm = Branch(op).then if args[0].const else Branch(op).otherwise
                self.copy(arm.statements, builder)
                self._replacements.update(zip(op.results, self._new(arm.yields), strict=True))
            elif op.name in CONTROL_FLOW:
                self._copy_control_flow(op, builder)
            elif op.name not in ("require", "check"):
                builder.clone(op, self._replacements)
            elif not args[0].const:
                builder.clone(op, self._replacements)
                self._facts.assume(args[0])

    def _copy_control_flow(self, op: Op, builder: Builder) -> None:
        regions = [Block([Value(param.type) for param in region.params]) for region in op.regions]
        for old, new in zip(op.regions, regions, strict=True):
            self._replacements.update(zip(old.params, new.params, strict=True))
            with self._facts.scope():
                self.copy(old.ops, builder.nested(new))
        copy = builder.emit(op.name, self._new(op.args), [result.type for result in op.results], regions, **op.attrs)
        self._replacements.update(zip(op.results, copy.results, strict=True))

    def _compute(self, op: Op, args: list[Value], builder: Builder) -> Value:
        dtype = op.result.dtype
        if op.attrs:
            return fold(op.name, args, dtype) or builder.shared(op.name, args, op.result.type, **op.attrs)
        result = self._decide(op.name, args) or builder.apply(op.name, *args, dtype=dtype)
        if result.op:
            self._facts.define(result.op)
        number = self._facts.expanded(result).const if result.type == INDEX else None
        return result if number is None else constant(number)

    def _decide(self, name: str, args: list[Value]) -> Value | None:
        if name not in ("eq", "ne", "select") or args[-1].type != INDEX:
            return None
        difference = self._facts.polynomial(args[-2]) - self._facts.polynomial(args[-1])
        if name != "select":
            return None if difference.const is None else constant((difference == ZERO) == (name == "eq"), BOOL)
        # Where the two choices are equal whenever the first is taken, the second will always do.
        condition, _, otherwise = args
        zeros = self._facts.consequences(condition).zeros
        return otherwise if difference == ZERO or any(difference.over(zero) for zero in zeros) else None


def _redundant_carried(op: Op, facts: Facts) -> Iterator[tuple[Value, dict[Value, Value]]]:
    """The results that never change or that repeat another, each with the replacements for its receivers."""

    def key(value: Value) -> Hashable:
        return facts.expanded(value) if value.type == INDEX else value.key

    inner = {value for region in op.regions for value in region.definitions()}
    seen: dict[Hashable, list[Value]] = {}
    for item in carried(op):
        first, second = item.sources
        if (second is item.param or key(first) == key(second)) and first not in inner:
            yield item.result, dict.fromkeys(item.receivers, first)
        elif (earlier := seen.setdefault((key(first), key(second)), item.receivers))[0] is not item.result:
            yield item.result, dict(zip(item.receivers, earlier, strict=True))


def _drop_redundant_carried(block: Block) -> dict[Value, Value]:
    facts = Facts()
    for op in host_ops(block):
        facts.define(op)
    replacements: dict[Value, Value] = {}
    for op in host_ops(block):
        for result, equal in list(_redundant_carried(op, facts)):
            replacements |= equal
            erase_carried(op, result)
    for old, new in replacements.items():
        while new in replacements:
            new = replacements[new]
        replacements[old] = new
    return replacements


def _dense_arguments(
    params: list[Value], signature: Signature, builder: Builder, replacements: dict[Value, Value]
) -> list[Argument]:
    arguments = []
    named: dict[str, Value] = {}
    remaining = iter(params)
    for parameter in signature.parameters:
        value, *layout = islice(remaining, len(parameter.types))
        sizes = []
        if parameter.shape is not None:
            rank = len(parameter.shape)
            offset, sizes, strides = layout[0], layout[1 : 1 + rank], layout[1 + rank :]
            replacements[offset] = constant(0)
            stride = constant(1)
            for axis, wanted in reversed(list(enumerate(parameter.shape))):
                replacements[strides[axis]] = stride
                if isinstance(wanted, int):
                    sizes[axis] = replacements.setdefault(sizes[axis], constant(wanted))
                first = named.setdefault(wanted, sizes[axis]) if isinstance(wanted, str) else sizes[axis]
                stride = builder.apply("mul", stride, first)
        arguments.append(Argument(value, parameter, sizes))
    # A kernel's counts of cubes are left.
    return [*arguments, *(Argument(count, None, []) for count in remaining)]


def for_dense_arguments(program: Program, signature: Signature) -> tuple[Program, list[Argument]]:
    """A copy of the program, whose only parameters are the arguments' values and sizes."""
    builder = Builder(Block())
    replacements: dict[Value, Value] = {}
    arguments = _dense_arguments(program.body.params, signature, builder, replacements)
    params = [value for argument in arguments for value in (argument.value, *argument.sizes) if value.const is None]
    body = Block(params, builder.block.ops + [op.clone(replacements) for op in program.body.ops])
    while True:
        ops, body = body.ops, Block(params)
        _Simplifier().copy(ops, Builder(body))
        if not (redundant := _drop_redundant_carried(body)):
            return Program(program.name, body), arguments
        body.replace(redundant)
