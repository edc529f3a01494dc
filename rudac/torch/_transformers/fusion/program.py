"""The one program that runs every segment. It is specialised on the segment's code."""

from collections.abc import Callable
from typing import NamedTuple

import rudac as rd
from rudac import Comptime, Float, Tensor, ops
from rudac.ops._common.types import AnyTensor
from rudac.torch._transformers.fusion.sizes import Extent, Shape


class Slot(NamedTuple):
    """A place among the inputs, the weights and the results so far, in that order."""

    number: int


class Instruction(NamedTuple):
    #: An `@rd.func`.
    function: Callable[..., AnyTensor]
    #: Slots, extents, constants and tuples of those.
    arguments: tuple[object, ...]


class Code(NamedTuple):
    """Layers that compute alike have equal code, and so share a compiled program."""

    input_shapes: tuple[Shape, ...]
    weight_shapes: tuple[Shape, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[Slot, ...]


@rd.func
def _size(extent: Comptime[Extent], sizes: tuple[int, ...]) -> int:
    size = extent.factor
    for symbol in extent.symbols:
        size = size * sizes[symbol]
    return size


@rd.func
def _resolved(argument: Comptime[object], slots: tuple[object, ...], sizes: tuple[int, ...]) -> object:
    if isinstance(argument, Slot):
        return slots[argument.number]
    if isinstance(argument, Extent):
        return _size(argument, sizes)
    if isinstance(argument, tuple):
        return tuple([_resolved(part, slots, sizes) for part in argument])
    return argument


@rd.program
def fused(
    sizes: tuple[int, ...],
    inputs: tuple[AnyTensor, ...],
    weights: tuple[Tensor[Float] | ops.Quantized, ...],
    code: Comptime[Code],
) -> tuple[Tensor[Float], ...]:
    given = *inputs, *weights
    for tensor, shape in zip(given, (*code.input_shapes, *code.weight_shapes), strict=True):
        for size, extent in zip(tensor.shape, shape, strict=True):
            known = size if extent.symbols else rd.static(size)
            rd.require(known == _size(extent, sizes), "a tensor in a fused layer does not have the shape of its trace")
    results: tuple[AnyTensor, ...] = ()
    for function, arguments in code.instructions:
        results = *results, function(*[_resolved(argument, (*given, *results), sizes) for argument in arguments])
    return tuple([results[slot.number - len(given)] for slot in code.outputs])
