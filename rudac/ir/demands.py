"""What a program asks of the machine that runs it."""

from collections.abc import Iterator

from rudac.ir import dtypes
from rudac.ir.accessors import Launch, bodies, launches
from rudac.ir.core import Op, Program
from rudac.targets.capabilities import Capability, MatrixShape
from rudac.targets.machine import Demands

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


def _array_bytes(launch: Launch, space: str) -> int:
    """The memory that a kernel's "shared" or "local" arrays take."""
    sizes = (op.attrs["size"] * op.result.dtype.itemsize for op in launch.body.walk() if op.name == space)
    return sum(size + -size % _ARRAY_ALIGNMENT for size in sizes)


def demands(program: Program) -> Demands:
    kernels = [launch for body in bodies(program) for launch in launches(body)]
    # Every kernel has 64-bit indices.
    used: set[str] = {Capability.INT64}
    for launch in kernels:
        for op in launch.body.walk():
            used.update(_capabilities(op))
    return Demands(
        features=sorted(map(str, used)),
        units=max((launch.units or 0 for launch in kernels), default=0),
        shared_bytes=max((_array_bytes(launch, "shared") for launch in kernels), default=0),
        local_bytes=max((_array_bytes(launch, "local") for launch in kernels), default=0),
    )
