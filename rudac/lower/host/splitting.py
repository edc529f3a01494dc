"""Splits long host code into functions, since IREE's time for one grows with its branches times its length."""

from rudac.ir.builder import Builder
from rudac.ir.core import Block, Function, Op, Value
from rudac.ir.ops import CONTROL_FLOW

#: A piece ends once it has so many loops and branches, or so many ops.
_MAX_CONTROL_OPS = 24
_MAX_OPS = 2000


def _pieces(block: Block) -> list[list[Op]]:
    pieces: list[list[Op]] = [[]]
    control_ops = size = 0
    for op in block.statements:
        if control_ops >= _MAX_CONTROL_OPS or size >= _MAX_OPS:
            pieces.append([])
            control_ops = size = 0
        pieces[-1].append(op)
        for inner in op.walk():
            control_ops += inner.name in CONTROL_FLOW
            size += 1
    return pieces


def _call_of(name: str, piece: list[Op], used_later: set[Value]) -> Op:
    """A call that takes the piece's place. Its results are the very values that the piece's ops gave."""
    results = [result for op in piece for result in op.results if result in used_later]
    whole = Block([], [*piece, Op("yield", results, [])])
    copies = {value: Value(value.type) for value in whole.captures()}
    call = Op("call", list(copies), [])
    body = Block(list(copies.values()))
    for op in whole.ops:
        Builder(body).clone(op, copies)
    call.attrs["callee"] = Function(name, body)
    call.results = results
    for result in results:
        result.op = call
    return call


def _split(name: str, block: Block) -> None:
    for op in block.ops:
        for region in op.regions:
            _split(name, region)
    pieces = _pieces(block)
    if len(pieces) > 1:
        used_later = set(block.yields)
        calls = []
        for piece in reversed(pieces):
            calls.append(_call_of(name, piece, used_later))
            used_later.update(calls[-1].args)
        block.ops = [*reversed(calls), block.terminator]


def split_long_blocks(function: Function) -> None:
    """The pieces may yield buffers, as only the functions of a stage can."""
    _split(function.name, function.body)
