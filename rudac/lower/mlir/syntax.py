"""How MLIR spells types, literals, strings and lists."""

import re
from collections.abc import Iterable

import numpy as np

from rudac.ir.dtypes import BOOL, UNSIGNED, DType


def opaque_type(name: str) -> DType:
    """The type of a value that is not a number, such as a pointer or a buffer, by its name in MLIR."""
    return DType(name, "p", 64)


POINTER = opaque_type("!llvm.ptr")
#: The attributes of a loop that LLVM must not unroll.
ROLLED = "{loop_annotation = #llvm.loop_annotation<unroll = <disable = true>>}"


def type_name(dtype: DType, lanes: int = 0) -> str:
    """A scalar type, or with `lanes` a vector type. MLIR's integers have no sign: each instruction picks one."""
    element = f"i{dtype.bits}" if dtype is BOOL or dtype.is_integer else dtype.name
    return f"vector<{lanes}x{element}>" if lanes else element


def literal(number: float, dtype: DType) -> str:
    """A float is written as its bits, which is exact, and also spells infinity and NaN."""
    if dtype is BOOL:
        return "true" if number else "false"
    if not dtype.is_float:
        return str(int(number))
    with np.errstate(over="ignore"):
        return hex(int(dtype(number).view(UNSIGNED[dtype.bits].numpy)))


def quoted(text: str) -> str:
    """A string literal. Quotes, backslashes and all that is not printable ASCII are escaped."""
    escaped = re.sub(rb'["\\\x00-\x1f\x7f-\xff]', lambda found: b"\\%02X" % found[0][0], text.encode())
    return f'"{escaped.decode()}"'


def commas(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def braces(opening: str, *parts: str) -> str:
    """An op with one region, in which the parts are indented."""
    body = "\n".join(["", *filter(None, parts)]).replace("\n", "\n  ")
    return f"{opening} {{{body}\n}}"
