"""Turning a piece of host code into a function, which equal pieces share."""

from collections.abc import Hashable, Sequence

from rudac.ir.builder import Builder
from rudac.ir.core import Block, Function, Op, Value
from rudac.ir.dtypes import F32, F64
from rudac.ir.host_limits import HostValues
from rudac.ir.transforms.slicing import backward_slice


def structure(body: Block) -> Hashable:
    """Equal for two blocks without captures if they differ only in the locations of ops that cannot fault."""
    numbers = {param: number for number, param in enumerate(body.params)}
    parts: list[Hashable] = [param.type for param in body.params]
    for op in body.walk():
        defined = [*op.results, *(param for region in op.regions for param in region.params)]
        operands = [numbers[arg] if arg.const is None else arg.key for arg in op.args]
        parts.append((op.name, *operands, *op.attrs.items(), op.location if "site" in op.attrs else None))
        for value in defined:
            numbers[value] = len(numbers)
            parts.append(value.type)
    return tuple(parts)


def _make_relative(body: Block, call: Op) -> None:
    """Move the location and the fault site from a function's ops to its call.

    A call has room for one of each, so ops that fault at several sites keep theirs, and the call has none.
    """
    faulting = {op.attrs["site"]: op.location for op in body.walk() if "site" in op.attrs}
    if len(faulting) > 1 or any(op.name == "call" for op in body.walk()):
        call.location = None
        call.attrs["site"] = 0
        return
    for site, location in faulting.items():
        call.attrs["site"] = site
        call.location = location
    for op in body.walk():
        op.location = None
        if "site" in op.attrs:
            op.attrs["site"] = 0


def _lift_floats(body: Block, call: Op) -> None:
    """A constant exponent stays, since back ends turn such a power into products."""
    for op in body.walk():
        for position, arg in enumerate(op.args):
            if arg.const is not None and arg.dtype in (F32, F64) and op.name != "pow":
                op.args[position] = Value(arg.type)
                body.params.append(op.args[position])
                call.args.append(arg)


class Outliner:
    """Makes the functions of one program, whose fault sites have been numbered."""

    def __init__(self) -> None:
        self._functions: dict[Hashable, Function] = {}
        self._on_host = HostValues()

    def _can_be_argument(self, op: Op) -> bool:
        return op.name != "view" and op.result in self._on_host

    def outline(self, builder: Builder, name: str, ops: Sequence[Op], lift_floats: bool = False) -> Op:
        """Emit a call that does what these ops do. They are in no block, and nothing else uses their results.

        With `lift_floats`, their float constants become arguments, so that code which differs in those is shared too.
        """
        piece = Block([], [*ops, Op("yield", [], [])])
        piece.ops[:0] = backward_slice(piece.captures(), stop_at=self._can_be_argument).ops
        call = builder.emit("call", piece.captures())
        copies = {arg: Value(arg.type) for arg in call.args}
        body = Block(list(copies.values()))
        body.ops = [op.clone(copies) for op in piece.ops]
        _make_relative(body, call)
        if lift_floats:
            _lift_floats(body, call)
        call.attrs["callee"] = self._functions.setdefault((name, structure(body)), Function(name, body))
        return call
