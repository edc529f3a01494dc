"""Moves weak float arithmetic on sizes and scalar arguments out of kernels and maps, to the host, which has f64."""

from rudac.ir.core import Block, Op, Program, Value
from rudac.ir.ops import DIVISIONS, ELEMENTWISE
from rudac.ir.rewriter import Rewriter, erase_ops


def _host_supports(op: Op) -> bool:
    """The host has no narrow types, and lacks a few ops."""
    if op.name not in ELEMENTWISE or not op.result.type.is_scalar:
        return False
    if op.name in ("mul_hi", "fma", "count_ones", "leading_zeros"):
        return False
    if op.name in DIVISIONS and op.result.dtype.is_float:
        return False
    return not any(1 < value.dtype.bits < 32 for value in (*op.args, op.result))


def _host_can_compute(op: Op, on_host: set[Value]) -> bool:
    return _host_supports(op) and all(arg.const is not None or arg in on_host for arg in op.args)


def _take_from_kernel(kernel: Block, on_host: set[Value]) -> list[Op]:
    """Remove the weak ops that the host can compute, and the ops that they need. Returns them in order."""
    movable = []
    for op in kernel.walk():
        # A branch of the kernel may be there to keep a zero from a division.
        can_fault = op.name in DIVISIONS and not op.args[1].const
        if _host_can_compute(op, on_host) and not can_fault:
            movable.append(op)
            on_host.add(op.result)
    moved: set[Op] = set()
    needed: set[Value] = set()
    for op in reversed(movable):
        if op.result in needed or any(value.dtype.is_weak for value in (*op.args, op.result)):
            moved.add(op)
            needed.update(op.args)
        else:
            on_host.remove(op.result)
    erase_ops(kernel, lambda op: op in moved)
    return [op for op in movable if op in moved]


def _hoist_within(block: Block, on_host: set[Value]) -> None:
    on_host.update(block.params)
    rewriter = Rewriter(block)
    for op in rewriter:
        if op.name in ("launch", "tensor_map"):
            (body,) = op.regions
            for moved in _take_from_kernel(body, on_host):
                rewriter.insert(moved)
        elif op.regions:
            for region in op.regions:
                _hoist_within(region, on_host)
            on_host.update(op.results)
        elif _host_can_compute(op, on_host):
            on_host.add(op.result)


def hoist_weak_arithmetic(program: Program) -> set[Value]:
    """Returns the scalars that the host has."""
    on_host: set[Value] = set()
    _hoist_within(program.body, on_host)
    return {value for value in on_host if value.type.is_scalar}
