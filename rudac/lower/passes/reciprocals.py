"""Divides by multiplying, where the host knows the divisor. A GPU has no instruction for a division of integers.

With reciprocal = ceil(2**63 / b), a // b is reciprocal * a >> 63, for 0 <= a < 2**32 and 0 < b <= 2**31. Any other
operands take the division that was there.
"""

from collections.abc import Hashable

from rudac.ir.accessors import Launch
from rudac.ir.builder import Builder
from rudac.ir.core import Block, Op, Program, Value
from rudac.ir.dtypes import I64, U32, U64
from rudac.ir.host_limits import unsupported_on_host
from rudac.ir.ops import DIVISIONS, ELEMENTWISE
from rudac.ir.rewriter import Rewriter, rewrite, rewrite_host
from rudac.ir.transforms.broadcasting import Arithmetic
from rudac.ir.transforms.slicing import backward_slice
from rudac.lower.passes.dead_code import remove_dead_code

_MAX_DIVISOR = 1 << 31


def _reciprocal(host: Builder, divisor: Value) -> Value:
    """0 if the divisor has none."""
    emit, wide = Arithmetic(host), host.apply("cast", divisor, dtype=I64)
    fits = emit("and", emit("lt", 0, wide), emit("le", wide, _MAX_DIVISOR))
    return emit("select", fits, emit("add", emit("floordiv", I64.max, emit("max", wide, 1)), 1), 0)


def _by_multiplying(builder: Builder, dividend: Value, divisor: Value, reciprocal: Value) -> list[Value]:
    """Each product is of two words."""
    emit = Arithmetic(builder)

    def low_word(x: Value) -> Value:
        return builder.apply("cast", builder.apply("cast", x, dtype=U32), dtype=U64)

    factor, bits = low_word(dividend), builder.apply("cast", reciprocal, dtype=U64)
    carry = emit("shr", emit("mul", low_word(bits), factor), 32)
    quotient = emit("shr", emit("add", emit("mul", emit("shr", bits, 32), factor), carry), 31)
    rest = emit("sub", factor, emit("mul", low_word(quotient), low_word(divisor)))
    return [builder.apply("cast", value, dtype=dividend.dtype) for value in (quotient, rest)]


def _divide(builder: Builder, dividend: Value, divisor: Value, reciprocal: Value) -> list[Value]:
    """The quotient and the remainder."""
    emit = Arithmetic(builder)
    is_short = emit("le", builder.apply("cast", dividend, dtype=U64), U32.max)
    is_usual = emit("and", is_short, emit("ne", reciprocal, 0))
    usual, general = builder.nested(Block()), builder.nested(Block())
    usual.emit("yield", _by_multiplying(usual, dividend, divisor, reciprocal))
    general.emit("yield", [general.apply(name, dividend, divisor) for name in ("floordiv", "mod")])
    return builder.emit("if", [is_usual], [dividend.type] * 2, [usual.block, general.block]).results


def _is_for_host(op: Op) -> bool:
    is_integer = not any(value.dtype.is_float for value in (*op.args, *op.results))
    return op.name in ELEMENTWISE and is_integer and not unsupported_on_host(op)


def _is_worth_it(op: Op, captures: set[Value]) -> bool:
    """A cube's own position is worked out once, and not for each element."""
    if op.name not in DIVISIONS or not _is_for_host(op) or op.args[1].const is not None:
        return False
    dividend, divisor = (backward_slice([arg], stop_at=lambda part: part.result in captures) for arg in op.args)
    return divisor.inputs <= captures and all(map(_is_for_host, divisor.ops)) and not dividend.inputs <= captures


def _use_reciprocals(launch: Launch, host: Rewriter) -> bool:
    """Returns whether it changed the kernel."""
    if not any(op.name in DIVISIONS and op.args[1].const is None for op in launch.body.walk()):
        return False
    captures = set(launch.body.captures())
    chosen = {op for op in launch.body.walk() if _is_worth_it(op, captures)}
    on_host: dict[Value, Value] = {}
    divisions: dict[Hashable, list[Value]] = {}
    results: dict[Value, Value] = {}
    for op in launch.body.walk():
        if op in chosen:
            for part in backward_slice([op.args[1]], stop_at=lambda part: part.result in captures).ops:
                operands = [on_host.get(arg, arg) for arg in part.args]
                on_host[part.result] = host.apply(part.name, *operands, dtype=part.result.dtype)
    for op, rewriter in rewrite(launch.body):
        if op in chosen:
            dividend, divisor = op.args
            key = rewriter.block, dividend.key, divisor
            if key not in divisions:
                divisions[key] = _divide(rewriter, dividend, divisor, _reciprocal(host, on_host.get(divisor, divisor)))
            results[op.result] = divisions[key][op.name == "mod"]
            rewriter.erase()
    launch.body.replace(results)
    return bool(chosen)


def use_reciprocals(program: Program) -> None:
    changes = [_use_reciprocals(Launch(op), host) for op, host in rewrite_host(program) if op.name == "launch"]
    if any(changes):
        remove_dead_code(program)
