"""Passes that settle what crosses from the host into a kernel."""

from functools import partial, reduce

from rudac.ir.builder import Builder
from rudac.ir.core import INDEX, Block, Op, Program, Value, constant
from rudac.ir.dtypes import F32, F64, I64, U32
from rudac.lower.passes.scalars import derivation
from rudac.targets.machine import Machine


def _flatten(body: Block, cubes: list[Value]) -> None:
    """A GPU divides 32-bit numbers several times as fast, and a count of cubes fits."""
    kernel = Builder(Block())
    flat = kernel.value("cube_pos", [], INDEX)
    number, x, y = (kernel.apply("cast", value, dtype=U32) for value in (flat, *cubes[:2]))
    row = kernel.apply("floordiv", number, x)
    narrow = kernel.apply("mod", number, x), kernel.apply("mod", row, y), kernel.apply("floordiv", row, y)
    known = {"cube_pos": [*(kernel.apply("cast", value, dtype=I64) for value in narrow), flat], "cube_count": cubes}
    body.replace({op.result: known[op.name][op.attrs.get("axis", 3)] for op in body.walk() if op.name in known})
    body.ops[:0] = kernel.block.ops


def flatten_grids(program: Program) -> None:
    """Launch along one axis, and work the position out in the kernel. No device's limits on an axis then matter."""
    for block in list(program.body.blocks()):
        ops, block.ops = block.ops, []
        host = Builder(block)
        for op in ops:
            if op.name == "launch":
                _flatten(op.regions[0], op.args)
                op.args = [reduce(partial(host.apply, "mul"), op.args), constant(1), constant(1)]
            block.ops.append(op)


def limit_tensors(program: Program, machine: Machine) -> None:
    """Refuse new tensors that the device cannot address."""
    message = f"a new tensor can take at most {machine.buffer_bytes} bytes on this device"
    for block in list(program.body.blocks()) if machine.driver in ("vulkan", "metal") else ():
        ops, block.ops = block.ops, []
        host = Builder(block)
        for op in ops:
            if op.name == "alloc":
                most = constant(machine.buffer_bytes // op.result.dtype.itemsize)
                host.emit("require", [host.apply("le", op.args[0], most)], message=message)
            block.ops.append(op)


def _stays_on_host(op: Op) -> bool:
    """A float argument arrives as an f64, and arithmetic on sizes is done in f64, which not every GPU has."""
    if op.attrs.get("on_host"):
        return True
    return op.name == "cast" and op.args[0].op is None and (op.args[0].dtype, op.result.dtype) == (F64, F32)


def sink_scalars(program: Program) -> None:
    """Copy into each kernel the views and the arithmetic that it uses.

    The host then passes few words, and computes only grids, sizes and checks.
    """
    for launch in program.launches():
        (body,), copies = launch.regions, dict[Value, Value]()
        prologue = [op.clone(copies) for op in derivation(body.captures(), _stays_on_host)[0]]
        body.replace(copies)
        body.ops[:0] = prologue
