"""What a program asks of the machine that runs it."""

from collections.abc import Iterator

from rudac.ir import dtypes
from rudac.ir.accessors import Launch, bodies, launches
from rudac.ir.core import Op, Program
from rudac.ir.ops import ARRAYS
from rudac.targets.capabilities import Capability, MatrixShape
from rudac.targets.machine import Demands, Machine

#: What it takes to compute with a type.
_TO_COMPUTE = {
    dtypes.I8: [Capability.INT8],
    dtypes.U8: [Capability.INT8],
    dtypes.I16: [Capability.INT16],
    dtypes.U16: [Capability.INT16],
    dtypes.F16: [Capability.FLOAT16, Capability.INT16],
    dtypes.BF16: [Capability.INT16],
    dtypes.F64: [Capability.FLOAT64],
}
#: What it takes to keep elements of so many bytes in a tensor.
_TO_STORE = {1: [Capability.INT8, Capability.STORAGE_8_BIT], 2: [Capability.STORAGE_16_BIT]}
#: What an op takes, whatever its types.
_TO_RUN = {"shuffle": [Capability.SHUFFLE], "sin": [Capability.FLOAT64], "cos": [Capability.FLOAT64]}

_ARRAY_ALIGNMENT = 16


def _capabilities(op: Op) -> Iterator[str]:
    for value in (*op.args, *op.results):
        yield from _TO_COMPUTE.get(value.dtype, ())
    if op.name == "view":
        yield from _TO_STORE.get(op.result.dtype.itemsize, ())
    yield from _TO_RUN.get(op.name, ())
    if op.name == "cooperative_product":
        yield MatrixShape(op.attrs["dtype"], *op.attrs["shape"]).feature


def _needs_int64(op: Op) -> bool:
    """Whether it is more than arithmetic on indices, which pairs of words can do."""
    if op.name in ("view", "mul_hi", *ARRAYS):
        return op.result.dtype.bits == 64
    return Capability.FLOAT64 in _capabilities(op)


def uses_int64(launch: Launch, machine: Machine) -> bool:
    """Whether a kernel's code for Vulkan has 64-bit integers."""
    return machine.is_sure_of(Capability.INT64) or any(map(_needs_int64, launch.body.walk()))


def _float_controls(used: set[str], machine: Machine) -> list[str]:
    optional = {16: Capability.FLOAT16, 64: Capability.FLOAT64}
    widths = [32, *(bits for bits, capability in optional.items() if capability in used)]
    return [control.feature(bits) for bits in widths for control in machine.float_controls(bits)]


def _array_bytes(launch: Launch, space: str) -> int:
    """The memory that a kernel's "shared" or "local" arrays take."""
    sizes = (op.attrs["size"] * op.result.dtype.itemsize for op in launch.body.walk() if op.name == space)
    return sum(size + -size % _ARRAY_ALIGNMENT for size in sizes)


def demands(program: Program, machine: Machine) -> Demands:
    kernels = [launch for body in bodies(program) for launch in launches(body)]
    used: set[str] = set()
    for launch in kernels:
        if uses_int64(launch, machine):
            used.add(Capability.INT64)
        for op in launch.body.walk():
            used.update(_capabilities(op))
    controls = _float_controls(used, machine) if machine.driver == "vulkan" else []
    return Demands(
        features=sorted(map(str, used)) + controls,
        units=max((launch.units or 0 for launch in kernels), default=0),
        shared_bytes=max((_array_bytes(launch, "shared") for launch in kernels), default=0),
        local_bytes=max((_array_bytes(launch, "local") for launch in kernels), default=0),
    )
