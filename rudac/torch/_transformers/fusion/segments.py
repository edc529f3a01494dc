"""The operations between two steps. They run as one rudac program, or in torch where that is faster."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import TypeAlias

import torch

from rudac import ops
from rudac.runtime.calls.source import Source
from rudac.runtime.interop.torch_tensors import dtype_of
from rudac.runtime.interop.torch_threads import following_torch
from rudac.torch._transformers.fusion import operations, race
from rudac.torch._transformers.fusion.graph import (
    Result,
    TensorValue,
    Value,
    Weight,
    assignment,
    base_of,
    expression,
    leaves,
    values_in,
)
from rudac.torch._transformers.fusion.program import Code, Instruction, Slot, fused
from rudac.torch._transformers.fusion.sizes import Extent
from rudac.torch._transformers.fusion.weights import Matrix

Tensors: TypeAlias = tuple[torch.Tensor, ...]
#: It takes the values of the symbols, and the inputs.
Run: TypeAlias = Callable[[tuple[int, ...], Tensors], Tensors]


def _quantized_operand(result: Result, matrices: Mapping[int, Matrix]) -> Matrix | None:
    """The quantised copy of the right operand, if this is a linear layer's own product."""
    if result.operation is not operations.LINEAR:
        return None
    operand = list(values_in(result.arguments))[1]
    weight = base_of(operand)
    if not isinstance(weight, Weight) or (matrix := matrices.get(id(weight.tensor))) is None:
        return None
    is_transpose = isinstance(operand, Result) and operand.arguments == (weight, (1, 0))
    return matrix if (is_transpose if matrix.is_transposed else operand is weight) else None


def _encoded(slots: Mapping[Value, Slot], places: Mapping[int, int], argument: object) -> object:
    """An operation's argument as the program takes it."""
    if isinstance(argument, Value):
        return slots[argument]
    if isinstance(argument, Extent):
        return argument.renamed(places)
    if isinstance(argument, tuple):
        return tuple(_encoded(slots, places, part) for part in argument)
    return dtype_of(argument) if isinstance(argument, torch.dtype) else argument


class Segment:
    """A function from the values of its `symbols` and its `inputs` to its `outputs`."""

    def __init__(
        self,
        outputs: Sequence[Result],
        aliases: Mapping[int, int],
        matrices: Mapping[int, Matrix],
        device: torch.device,
    ) -> None:
        """`matrices` has the weights that are quantised, by their `id`."""
        self.outputs = outputs
        self.inputs: list[TensorValue] = []
        self._matrices = matrices
        self._device = device
        self._weights: list[Weight] = []
        self._results: list[Result] = []
        #: For each linear layer that reads a quantised copy, its weight.
        self._quantized: dict[Result, Weight] = {}
        self._chosen: dict[Hashable, Run] = {}
        for output in outputs:
            self._collect(output)
        trees = [[x.shape for x in self.inputs], [result.arguments for result in self._results]]
        used = [symbol for leaf in leaves(trees) if isinstance(leaf, Extent) for symbol in leaf.symbols]
        self.symbols = list(dict.fromkeys(aliases.get(symbol, symbol) for symbol in used))
        self._places = {symbol: self.symbols.index(aliases.get(symbol, symbol)) for symbol in used}

    def _collect(self, value: Value) -> None:
        if value in self.inputs or value in self._weights or value in self._results:
            return
        if isinstance(value, Weight):
            self._weights.append(value)
        elif isinstance(value, Result) and (value.operation.is_view or value.stage == self.outputs[0].stage):
            operands = list(values_in(value.arguments))
            if matrix := _quantized_operand(value, self._matrices):
                # It is another weight than the floats, which something else might read.
                shape = tuple(map(Extent, matrix.quantized.shape))
                operands[1] = self._quantized[value] = Weight(-1, value.dtype, shape, matrix.floats)
            for operand in operands:
                self._collect(operand)
            self._results.append(value)
        else:
            assert isinstance(value, TensorValue)
            self.inputs.append(value)

    @cached_property
    def _code(self) -> Code:
        values: list[Value] = [*self.inputs, *self._weights, *self._results]
        slots = {value: Slot(at) for at, value in enumerate(values)}

        encoded = partial(_encoded, slots, self._places)
        instructions = []
        for result in self._results:
            arguments = list(result.arguments)
            if result in self._quantized:
                arguments[1] = self._quantized[result]
            operation = result.operation
            instructions.append(Instruction(operation.in_rudac, (*operation.leading, *map(encoded, arguments))))
        return Code(
            tuple(tuple(size.renamed(self._places) for size in x.shape) for x in self.inputs),
            tuple(weight.shape for weight in self._weights),
            tuple(instructions),
            tuple(slots[output] for output in self.outputs),
        )

    @cached_property
    def _in_rudac(self) -> Run:
        copies = self._quantized.values()
        weights: list[torch.Tensor | ops.Quantized] = [
            self._matrices[id(weight.tensor)].quantized if weight in copies else weight.tensor
            for weight in self._weights
        ]
        bound = fused.bind(weights=tuple(weights), code=self._code)

        def run(sizes: tuple[int, ...], inputs: Tensors) -> Tensors:
            with following_torch():
                return bound(sizes, inputs)

        return run

    @cached_property
    def _in_torch(self) -> Run:
        source = Source()
        source.add(f"{expression(self.inputs, source.constant)} = inputs")
        source.add(*[f"n{symbol} = sizes[{place}]" for symbol, place in self._places.items()])
        source.add(*[f"v{weight.number} = {source.constant(weight.tensor)}" for weight in self._weights])
        last_uses = {value: result for result in self._results for value in values_in(result.arguments)}
        for result in self._results:
            source.add(assignment(result, source.constant))
            spent = [value for value, user in last_uses.items() if user is result and value not in self.outputs]
            source.add(*[f"del v{value.number}" for value in spent])
        source.add(f"return {expression(tuple(self.outputs), source.constant)}")
        return source.function("(sizes, inputs)")

    def _choose(self, key: Hashable, sizes: tuple[int, ...], inputs: Tensors) -> Run:
        if self._quantized or torch.are_deterministic_algorithms_enabled():
            return self._in_rudac
        kind = self._code, tuple(x.dtype for x in (*self.inputs, *self._weights)), self._device, key
        ours, theirs = partial(self._in_rudac, sizes, inputs), partial(self._in_torch, sizes, inputs)
        return self._in_rudac if race.rudac_wins(kind, ours, theirs) else self._in_torch

    def __call__(self, sizes: tuple[int, ...], inputs: Tensors) -> Tensors:
        key = math.prod(sizes).bit_length(), torch.get_num_threads(), torch._C._get_deterministic_algorithms()
        run = self._chosen.get(key)
        if run is None:
            run = self._chosen[key] = self._choose(key, sizes, inputs)
        return run(sizes, inputs)
