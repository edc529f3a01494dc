"""A first call is traced in place. If a later one makes a function that serves it too, it becomes a call of that."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from rudac.ir.core import Block, Op, Value
from rudac.ir.ops import DIVISIONS
from rudac.ir.transforms.slicing import backward_slice


class Redirection(NamedTuple):
    """`ops`, in `block`, do what `call` does. The buffers that they allocate for results are among its arguments."""

    block: Block
    ops: list[Op]
    call: Op


def _uses(ops: Iterable[Op]) -> Counter[Value]:
    return Counter(arg for op in ops for inner in op.walk() for arg in inner.args)


def _replacement(ops: list[Op], call: Op, uses: Counter[Value], inner_calls: list[Op]) -> list[Op] | None:
    """The call, with the arithmetic that it or later code needs. None if later code needs more than that.

    `uses` counts the arguments of all redirections too. `inner_calls` are those that go away with these ops.
    """
    inside = set(ops)
    allocs = [op for op in ops if op.name == "alloc" and op.result in call.args]
    own_uses = _uses([*ops, *inner_calls])
    needed_later = [result for op in ops for result in op.results if uses[result] > own_uses[result]]
    counts = [alloc.args[0] for alloc in allocs]
    before = backward_slice(counts, stop_at=lambda op: op not in inside)
    after = backward_slice(needed_later, stop_at=lambda op: op not in inside)
    if any(value.op in inside and value.op not in allocs for value in before.inputs | after.inputs):
        return None
    # The function's checks have to come before a division by zero.
    if any(op.name in DIVISIONS and op.args[1].const is None for op in before.ops):
        return None
    return list(dict.fromkeys([*before.ops, *allocs, call, *after.ops]))


def _lies_in(redirection: Redirection, ops: set[Op]) -> bool:
    return bool(redirection.ops) and ops.issuperset(redirection.ops)


def redirect(redirections: list[Redirection], bodies: list[Block]) -> None:
    """This comes after tracing, which takes the ops that it has made to stay."""
    uses = _uses(op for body in bodies for op in body.ops)
    uses += _uses(redirection.call for redirection in redirections)
    dropped: set[Op] = set()
    # An outer call comes first, and takes those that were traced within it along.
    for block, ops, call in sorted(redirections, key=lambda redirection: -len(redirection.ops)):
        members = set(ops)
        positions = [position for position, op in enumerate(block.ops) if op in members]
        if not positions or not dropped.isdisjoint(ops):
            continue
        present = [block.ops[position] for position in positions]
        within = {inner for op in present for inner in op.walk()}
        inner_calls = [other.call for other in redirections if other.call is not call and _lies_in(other, within)]
        if replacement := _replacement(present, call, uses, inner_calls):
            block.ops[positions[0] : positions[-1] + 1] = replacement
            dropped |= within
