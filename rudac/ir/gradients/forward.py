"""A forward pass, as the front end hands it over to be differentiated."""

from collections.abc import Callable, Container, Hashable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from rudac.ir.accessors import View, bodies
from rudac.ir.core import Block, Op, Program, Value
from rudac.ir.rewriter import erase_ops
from rudac.targets.machine import Machine


class Term(NamedTuple):
    """A gradient, or a part of one.

    With an `order`, the view is all of its buffer, and is in C order once its axes are taken in that order.
    """

    view: View
    order: tuple[int, ...] | None = None


class Extent(NamedTuple):
    """The part of a buffer that its views may reach."""

    start: Value
    length: Value


class Replay(Protocol):
    """Gives the backward pass what a value held at one place in the forward pass."""

    def scalar(self, value: Value) -> Value: ...

    def tensor(self, view: View) -> View: ...


class CustomPass(NamedTuple):
    """A call that has a backward pass of its own. Its `ops` are not looked into."""

    ops: list[Op]
    inputs: list[View]
    outputs: list[View]
    #: Takes the gradient of each output, or None for zeros, and whether each input needs one. Gives those that do.
    backward: Callable[[Replay, list[View | None], list[bool]], list[Term | None]]


@dataclass
class Recording:
    """What is noted while a forward pass is traced."""

    #: The recording that was going on when this one began.
    outer: "Recording | None"
    #: Each is filed under an op that directly follows its own, and that stands for the call.
    custom_passes: dict[Op, CustomPass] = field(default_factory=dict)


@dataclass
class Forward:
    block: Block
    custom_passes: Mapping[Op, CustomPass]
    #: The buffer of each argument. No two arguments have the same, because each is the result of an `alias`.
    arguments: Mapping[Value, Extent]
    #: The arguments to differentiate by. None of them repeats an element.
    variables: list[View]
    #: Each result, with its gradient.
    seeds: list[tuple[View, View]]
    machine: Machine
    #: For a size, an older one or a constant that it is known to equal.
    equal: Mapping[Hashable, Value]
    #: The scalars that a loop carries, but is known not to change.
    invariants: Container[Value]
    #: Makes the builder append to a region, in which a custom backward pass can be traced.
    region: Callable[[Block], AbstractContextManager[object]]


def erase_aliases(program: Program) -> None:
    """Put each buffer back in the place of its aliases."""
    for body in bodies(program):
        sources: dict[Value, Value] = {}
        for op in body.body.walk():
            if op.name == "alias":
                sources[op.result] = sources.get(op.args[0], op.args[0])
        if sources:
            erase_ops(body.body, lambda op: op.name == "alias")
            body.body.replace(sources)
