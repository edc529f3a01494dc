"""The scalar ops that host code cannot have, because IREE's virtual machine cannot compute them.

It has no registers narrower than 32 bits, no wide multiplication, no count of bits, and no exact multiply-add.
"""

from typing import NamedTuple

from rudac.ir.core import Op, Value
from rudac.ir.dtypes import F64
from rudac.ir.ops import DIVISIONS
from rudac.ir.transforms.slicing import backward_slice


class Unsupported(NamedTuple):
    """The two parts of an error message."""

    what: str
    remedy: str


def unsupported_on_host(op: Op) -> Unsupported | None:
    for value in (*op.args, *op.results):
        if value.type.is_scalar and value.dtype.bits in (8, 16):
            return Unsupported(str(value.dtype), "use a type of 32 or 64 bits")
    if op.name in ("mul_hi", "count_ones", "leading_zeros") or (op.name == "fma" and op.result.dtype is F64):
        return Unsupported(f"{op.name} on {op.result.dtype}", "compute this in a kernel")
    if op.name in DIVISIONS and op.result.dtype.is_float:
        return Unsupported("// or % on floats", "use integers, or compute this in a kernel")
    return None


class HostValues:
    """The values of host code that the host can compute. Each kernel computes the others for itself."""

    def __init__(self) -> None:
        self._is_supported: dict[Op, bool] = {}

    def _has(self, value: Value) -> bool:
        return value.op is None or self._is_supported.get(value.op, True)

    def __contains__(self, value: Value) -> bool:
        for op in backward_slice([value], stop_at=self._is_supported.__contains__).ops:
            self._is_supported[op] = not unsupported_on_host(op) and all(map(self._has, op.args))
        return self._has(value)
