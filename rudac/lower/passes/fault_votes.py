"""Ends a GPU's `while` loop that has barriers, once any unit that waits at them has had a fault.

All those units have to leave in the same trip, so they vote. That takes barriers of its own, so it is seldom done.
"""

from rudac.ir.accessors import Launch, Loop, View
from rudac.ir.builder import Builder
from rudac.ir.core import FLAG, INDEX, Block, Type, Value, buffer_type, constant, view_type
from rudac.ir.dtypes import BOOL, U32
from rudac.ir.faults import TRIPS_AFTER_FAULT
from rudac.ir.rewriter import Rewriter


def _any_in_plane(builder: Builder, vote: Value, plane_dim: int) -> Value:
    builder.emit("sync_plane", [])
    for bit in range(plane_dim.bit_length() - 1):
        vote = builder.apply("or", vote, builder.value("shuffle", [vote, constant(1 << bit)], vote.type, xor=True))
    return vote


def _any_in_cube(builder: Builder, vote: Value, launch: Launch) -> Value:
    """Through a word of shared memory. The last barrier keeps the next vote from clearing it too soon."""
    word = Rewriter(launch.body, before=launch.body.ops[0]).value("shared", [], buffer_type(U32), size=1)
    whole = View(word, constant(True, BOOL), offset=constant(0), sizes=[], strides=[])
    view = builder.value("view", whole.operands, view_type(U32, 0))
    first, others = Builder(Block()), Builder(Block())
    first.emit("write", [view, constant(0, U32)], in_bounds=True)
    for arm in first, others:
        arm.emit("yield", [])
    is_first = builder.apply("eq", builder.value("unit_pos", [], INDEX), constant(0))
    builder.emit("if", [is_first], [], [first.block, others.block])
    builder.emit("sync_cube", [])
    builder.value("atomic", [view, vote], Type(U32), kind="max", in_bounds=True)
    builder.emit("sync_cube", [])
    outcome = builder.value("read", [view], Type(U32), in_bounds=True)
    builder.emit("sync_cube", [])
    return outcome


def end_together(loop: Loop, launch: Launch) -> None:
    """The vote is among the cube if the loop waits for the cube, and otherwise among the plane."""
    rewriter = Rewriter(loop.body, before=loop.body.terminator)
    is_multiple = rewriter.apply("eq", rewriter.apply("mod", loop.index, constant(TRIPS_AFTER_FAULT)), constant(0))
    is_due = rewriter.apply("and", is_multiple, rewriter.apply("lt", constant(0), loop.index))

    voting, waiting = Builder(Block()), Builder(Block())
    voting.location = loop.op.location
    vote = voting.apply("cast", voting.value("faulted", [], FLAG), dtype=U32)
    if any(op.name == "sync_cube" for op in loop.body.walk()):
        outcome = _any_in_cube(voting, vote, launch)
    else:
        outcome = _any_in_plane(voting, vote, launch.plane_dim)
    voting.emit("yield", [voting.apply("eq", outcome, constant(0, U32))])
    waiting.emit("yield", [constant(True, BOOL)])
    goes_on = rewriter.emit("if", [is_due], [FLAG], [voting.block, waiting.block]).result
    loop.condition = rewriter.apply("and", loop.condition, goes_on)
