"""Whether a constant argument, such as a layer's number, can be passed at run time without changing what code means.

The function has been traced with a parameter in its place. Code that needs the constant has failed to compile by then.
This finds the code that compiles either way, but differently.
"""

from collections.abc import Iterable

from rudac.ir.accessors import Call, view_of
from rudac.ir.core import Block, Op, Value
from rudac.ir.host_limits import unsupported_on_host
from rudac.ir.ops import COMPARISONS, DIVISIONS, ELEMENTWISE

#: These give the same bits at compile time and at run time.
_EXACT = {*COMPARISONS, *DIVISIONS, "add", "sub", "mul", "neg", "abs", "min", "max", "div", "sqrt"}
_EXACT |= {"and", "or", "xor", "not", "shl", "shr", "select", "cast"}


def _sensitive_operands(op: Op) -> list[Value]:
    """Those that the tracer or a back end treats otherwise if they are constants."""
    # A constant divisor or exponent is far faster, and a constant index into a tile may count from the end.
    if op.name in (*DIVISIONS, "pow", "extract", "insert", "shuffle"):
        return op.args[-1:]
    # Only one arm is traced, so a literal in it stays one, and no types are merged.
    if op.name == "if" or (op.name == "select" and any(arm.const is not None for arm in op.args[1:])):
        return op.args[:1]
    if op.name == "view":
        view = view_of(op.result)
        return [*view.sizes, *view.strides]
    return []


def _is_exact(op: Op, on_host: bool) -> bool:
    # Python's functions round a constant to a literal, which has no type.
    is_rounding = op.name == "cast" and op.args[0].dtype.is_float and not op.result.dtype.is_float
    return op.name in _EXACT and not is_rounding and not (on_host and unsupported_on_host(op))


def _is_indifferent(block: Block, folded: set[Value], on_host: bool) -> bool:
    """`folded` gathers the values that would have been constants."""
    for op in block.ops:
        if not folded.isdisjoint(op.args):
            if not folded.isdisjoint(_sensitive_operands(op)):
                return False
            if op.name == "call":
                params = [param for param, arg in Call(op).bindings.items() if arg in folded]
                if not is_indifferent_to(Call(op).callee.body, params):
                    return False
            elif op.name in ELEMENTWISE and all(arg.const is not None or arg in folded for arg in op.args):
                if not _is_exact(op, on_host):
                    return False
                folded.add(op.result)
        stays_on_host = on_host and op.name in ("for", "if")
        if not all(_is_indifferent(region, folded, stays_on_host) for region in op.regions):
            return False
    return True


def is_indifferent_to(body: Block, params: Iterable[Value]) -> bool:
    """Whether a function means what it would have meant, had it been traced with constants for these parameters."""
    return _is_indifferent(body, set(params), on_host=True)
