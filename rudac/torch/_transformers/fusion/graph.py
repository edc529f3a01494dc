"""What a trace records. Generated Python knows value 3 as v3."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from rudac.ops._common.types import AnyTensor
from rudac.torch._transformers.fusion.sizes import Extent, Shape


class Operation(NamedTuple):
    """A pure function with two implementations, which take the same arguments."""

    in_torch: Callable[..., torch.Tensor]
    #: An `@rd.func`.
    in_rudac: Callable[..., AnyTensor]
    #: A view is made again wherever it is needed, so it is never copied, and writes through it reach its base.
    is_view: bool = False
    #: What `in_rudac` takes before the arguments. A closure would be checked in every call.
    leading: tuple[object, ...] = ()


@dataclass(eq=False)
class Value:
    """Anything that the traced call holds at run time."""

    number: int


@dataclass(eq=False)
class TensorValue(Value):
    """An argument or a step's result, unless it is one of the subclasses."""

    dtype: torch.dtype
    shape: Shape


@dataclass(eq=False)
class Weight(TensorValue):
    tensor: torch.Tensor


@dataclass(eq=False)
class Result(TensorValue):
    operation: Operation
    #: Values, extents, constants and tuples of those.
    arguments: tuple[object, ...]
    #: How many steps had to be done before it.
    stage: int


@dataclass
class Step:
    """A call that stays in Python. It may have effects, so each is made once, in order."""

    #: With a `method`, the value that has it.
    function: Callable[..., object] | Value
    method: str | None
    arguments: tuple[object, ...]
    keywords: Mapping[str, object]
    #: One value, or a tuple of them that it unpacks.
    results: Value | tuple[Value, ...]
    #: It comes after the operations of the stages before this.
    stage: int
    #: A dict of further keywords.
    more_keywords: Value | None = None


@dataclass
class Trace:
    #: Lines of Python that name the arguments' parts and sizes, and return `MISS` if the trace is not for them.
    guards: list[str] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    returned: object = None
    #: Each symbol that the guards hold equal to an earlier one.
    aliases: dict[int, int] = field(default_factory=dict)


def leaves(tree: object) -> Iterator[object]:
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, tuple | list) and not isinstance(tree, Extent):
        for part in tree:
            yield from leaves(part)
    else:
        yield tree


def values_in(tree: object) -> Iterator[Value]:
    return (leaf for leaf in leaves(tree) if isinstance(leaf, Value))


def base_of(value: Value) -> Value:
    """The value whose memory a view lies in."""
    while isinstance(value, Result) and value.operation.is_view:
        value = next(values_in(value.arguments))
    return value


def expression(tree: object, constant: Callable[[object], str]) -> str:
    """Python for a tree of values, extents and constants. `constant` gives a name to anything else."""
    if isinstance(tree, Value):
        return f"v{tree.number}"
    if isinstance(tree, Extent):
        return tree.source()
    if isinstance(tree, dict):
        return "{" + "".join(f"{constant(key)}: {expression(part, constant)}, " for key, part in tree.items()) + "}"
    if isinstance(tree, tuple | list):
        parts = "".join(f"{expression(part, constant)}, " for part in tree)
        return f"[{parts}]" if isinstance(tree, list) else f"({parts})"
    return constant(tree)


def assignment(result: Result, constant: Callable[[object], str]) -> str:
    """Python that computes a result with torch."""
    return f"v{result.number} = {constant(result.operation.in_torch)}{expression(result.arguments, constant)}"
