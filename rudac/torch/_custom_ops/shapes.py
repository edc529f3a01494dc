"""The results of any program, as empty tensors. Its trace says how their sizes follow from those of the arguments."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import torch
from torch import SymBool, SymFloat, SymInt, Tensor

from rudac.dsl.declare.hints import Hint
from rudac.dsl.entry import Input, Traced
from rudac.errors import ArgumentError
from rudac.ir.accessors import Branch, Loop, view_of
from rudac.ir.builder import fold
from rudac.ir.core import Value, constant
from rudac.ir.dtypes import BOOL, F64, I64, DType
from rudac.ir.signature import Parameter
from rudac.jit import building
from rudac.jit.kernel import Kernel
from rudac.runtime import devices
from rudac.runtime.interop import torch_tensors
from rudac.torch._arguments import Arguments

#: Under `torch.compile` it may be a symbol, which notes what has been assumed of it whenever it is tested.
Number: TypeAlias = float | SymInt | SymFloat | SymBool

#: The ops on sizes that keep a symbol one. Any other op needs the numbers themselves.
_SYMBOLIC: dict[str, Callable[..., Number]] = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "neg", "eq", "ne", "lt", "le")
} | {"min": torch.sym_min, "max": torch.sym_max}


class _Evaluator:
    """It computes only what it is asked for, so that the graph is specialised on no more than its sizes need."""

    def __init__(self, known: Mapping[Value, Number]) -> None:
        self._known = dict(known)

    def __call__(self, value: Value) -> Number:
        if value.const is not None:
            return value.const
        if value not in self._known:
            self._known[value] = self._compute(value)
        return self._known[value]

    def _compute(self, value: Value) -> Number:
        op = value.op
        assert op is not None
        if op.name == "for":
            return self._after_loop(Loop(op))[value]
        if op.name == "if":
            arm = Branch(op).then if self(Branch(op).condition) else Branch(op).otherwise
            return self(arm.yields[op.results.index(value)])
        if op.name == "select":
            condition, yes, no = op.args
            return self(yes if self(condition) else no)
        operands = [self(arg) for arg in op.args]
        if op.name in _SYMBOLIC and op.args[0].dtype is I64:
            if op.name in ("floordiv", "mod") and operands[1] == 0:
                return 0  # The call itself is refused.
            return _SYMBOLIC[op.name](*operands)
        numbers = [bool(x) if arg.dtype is BOOL else x for x, arg in zip(operands, op.args, strict=True)]
        folded = fold(op.name, [constant(x, arg.dtype) for x, arg in zip(numbers, op.args, strict=True)], value.dtype)
        return folded.const if folded else 0

    def _after_loop(self, loop: Loop) -> dict[Value, Number]:
        scalars = [at for at, result in enumerate(loop.results) if result.type.is_scalar]
        outer = {value: self(value) for value in loop.body.captures() if value.type.is_scalar}
        state = {at: self(loop.inits[at]) for at in scalars}
        for index in range(*(int(self(bound)) for bound in loop.bounds)):
            trip = _Evaluator(outer | {loop.index: index} | {loop.params[at]: state[at] for at in scalars})
            state = {at: trip(loop.updates[at]) for at in scalars}
            if not trip(loop.condition):
                break
        results = {loop.results[at]: state[at] for at in scalars}
        self._known.update(results)
        return results


def _example(number: Number) -> float | None:
    """A value that a symbol may have, unless it depends on elements. Asking for it assumes nothing."""
    return number.node.hint if isinstance(number, SymInt | SymFloat | SymBool) else number


class _Call:
    """A call's arguments as the tracer takes them, and the numbers that the traced program's parameters then hold."""

    def __init__(self, program: Kernel, arguments: Arguments) -> None:
        #: For each run-time argument: a scalar, or a tensor's sizes and strides.
        self.numbers: list[list[Number]] = []
        hints = program._definition.hints
        self.described = {name: self._describe(arguments[name], hint, name) for name, hint in hints.items()}

    def _describe(self, value: object, hint: Hint, name: str) -> object:
        hint = hint.option(is_struct=False)
        if isinstance(value, Tensor):
            shape, strides = ((value.numel(),), (1,)) if hint.flat else (value.shape, value.stride())
            self.numbers.append([*shape, *strides])
            dtype = torch_tensors.dtype_of(value.dtype)
            if dtype is None:
                raise ArgumentError(f"'{name}' holds {value.dtype}, which rudac has no type for")
            parameter = Parameter(name, dtype, (None,) * len(shape), None, hint.mutable, hint.flat)
            examples = [int(example) for example in map(_example, shape) if example is not None]
            return Input(parameter, tuple(examples) if len(examples) == len(shape) else None)
        if hint.kind == "tuple" and isinstance(value, list | tuple):
            parts = zip(value, hint.items(len(value)) or (), strict=False)
            return tuple(self._describe(item, part, f"{name}[{at}]") for at, (item, part) in enumerate(parts))
        if hint.kind == "scalar" and isinstance(value, int | float | SymInt | SymFloat | SymBool):
            self.numbers.append([value])
            dtype = hint.of if isinstance(hint.of, DType) else (I64 if isinstance(value, int | SymInt) else F64)
            return Input(Parameter(name, dtype), _example(value))
        return value

    def known(self, traced: Traced) -> Iterator[tuple[Value, Number]]:
        params = iter(traced.program.body.params)
        for parameter, numbers in zip(traced.signature.parameters, self.numbers, strict=True):
            values = [next(params) for _ in parameter.types]
            yield from zip(values[len(values) - len(numbers) :], numbers, strict=True)


def empty_results(program: Kernel, arguments: Arguments, device: torch.device) -> list[Tensor]:
    call = _Call(program, arguments)
    traced = building.trace(program, call.described, devices.device("cpu").machine, units=None)
    for (position, axis), pinned in traced.pins.items():
        # `rd.static` has used this number, so the graph holds only for it.
        torch._check(call.numbers[position][axis or 0] == pinned)
    evaluate = _Evaluator(dict(call.known(traced)))
    return [
        torch.empty(
            [*map(evaluate, view_of(result).sizes)], dtype=getattr(torch, result.dtype.numpy_name), device=device
        )
        for result in traced.program.body.yields
    ]
