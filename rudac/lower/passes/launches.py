"""Passes that settle what crosses from the host into a kernel."""

from rudac.ir.accessors import Launch, launches
from rudac.ir.core import INDEX, Op, Program, Value, constant
from rudac.ir.dtypes import F32, F64, I64, U32
from rudac.ir.host_limits import HostValues
from rudac.ir.rewriter import Rewriter, rewrite_host
from rudac.ir.transforms.slicing import backward_slice
from rudac.targets.machine import Machine

#: A kernel takes results from the host if computing them again would need so many ops, or so many more arguments.
_MAX_SUNK_OPS = 200
_MAX_MORE_INPUTS = 16


def _position_from_number(launch: Launch) -> None:
    """Make a kernel work out its place in the grid from its cube's number."""
    replacements: dict[Value, Value] = {}
    queries = [op for op in launch.body.walk() if op.name in ("cube_pos", "cube_count")]
    prologue = Rewriter(launch.body)
    number = prologue.value("cube_pos", [], INDEX)
    # A GPU divides 32-bit numbers several times as fast, and a count of cubes fits.
    narrow, width, height = (prologue.apply("cast", value, dtype=U32) for value in (number, *launch.cubes[:2]))
    row = prologue.apply("floordiv", narrow, width)
    x = prologue.apply("mod", narrow, width)
    y = prologue.apply("mod", row, height)
    z = prologue.apply("floordiv", row, height)
    position = [prologue.apply("cast", value, dtype=I64) for value in (x, y, z)]
    for op in queries:
        axis = op.attrs.get("axis")
        if axis is None:
            replacements[op.result] = number
        else:
            replacements[op.result] = position[axis] if op.name == "cube_pos" else launch.cubes[axis]
    launch.body.replace(replacements)


def flatten_grids(program: Program) -> None:
    """Launch along one axis, and work the position out in the kernel. No device's limits on an axis then matter."""
    for op, host in rewrite_host(program):
        if op.name == "launch":
            launch = Launch(op)
            _position_from_number(launch)
            x, y, z = launch.cubes
            launch.cubes = [host.apply("mul", host.apply("mul", x, y), z), constant(1), constant(1)]


def limit_tensors(program: Program, machine: Machine) -> None:
    """Refuse new tensors that the device cannot address."""
    if not machine.limits.has_small_buffers:
        return
    message = f"a new tensor can take at most {machine.buffer_bytes} bytes on this device"
    for op, host in rewrite_host(program):
        if op.name == "alloc":
            (count,) = op.args
            most = constant(machine.buffer_bytes // op.result.dtype.itemsize)
            host.emit("require", [host.apply("le", count, most)], message=message)


def _stays_on_host(op: Op) -> bool:
    """A float argument arrives as an f64, and arithmetic on sizes is done in f64, which not every GPU has."""
    if op.attrs.get("on_host"):
        return True
    if op.name != "cast":
        return False
    (source,) = op.args
    return source.op is None and source.dtype is F64 and op.result.dtype is F32


def _ops_to_sink(launch: Launch, on_host: HostValues) -> list[Op]:
    captures = launch.body.captures()
    most = backward_slice(captures, stop_at=_stays_on_host)
    least = backward_slice(captures, stop_at=lambda op: op.name != "view" and op.result in on_host)
    # Late in a long program, a size may have come through every layer.
    is_long = len(most.ops) > len(least.ops) + _MAX_SUNK_OPS or len(most.inputs) > len(least.inputs) + _MAX_MORE_INPUTS
    return least.ops if is_long else most.ops


def sink_scalars(program: Program) -> None:
    """Copy into each kernel the views and the arithmetic that it uses.

    The host then passes few words, and computes only grids, sizes and checks.
    """
    on_host = HostValues()
    for launch in launches(program):
        copies: dict[Value, Value] = {}
        prologue = Rewriter(launch.body)
        for op in _ops_to_sink(launch, on_host):
            prologue.clone(op, copies)
        launch.body.replace(copies)
