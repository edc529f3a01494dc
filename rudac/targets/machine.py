"""What a program is compiled for, and what its kernels ask of that."""

from dataclasses import dataclass
from typing import NamedTuple

from rudac.ir.core import Op, Program

#: Vulkan's names for what a type needs: to compute with it, and to keep it in a buffer.
_TO_COMPUTE = {"f64": ["shaderFloat64"], "f16": ["shaderFloat16", "shaderInt16"], "bf16": ["shaderInt16"]}
_TO_COMPUTE |= {f"{kind}{bits}": [f"shaderInt{bits}"] for kind in "iu" for bits in (8, 16)}
_TO_STORE = {1: ["shaderInt8", "storageBuffer8BitAccess"], 2: ["storageBuffer16BitAccess"]}
#: A GPU reserves this much for every unit that it can hold at once, and a software driver takes it from its stack.
_GPU_LOCAL_BYTES = 64 << 10


class Demands(NamedTuple):
    """The optional features that a program uses, and its largest cube, shared memory and local memory."""

    features: list[str]
    units: int
    shared_bytes: int
    local_bytes: int = 0


def _features(op: Op) -> list[str]:
    names = [name for value in (*op.args, *op.results) for name in _TO_COMPUTE.get(value.dtype.name, ())]
    names += _TO_STORE.get(op.result.dtype.itemsize, ()) if op.name == "view" else ()
    return names + {"shuffle": ["subgroupShuffle"], "sin": ["shaderFloat64"], "cos": ["shaderFloat64"]}.get(op.name, [])


def _bytes(launch: Op, space: str) -> int:
    arrays = (op for op in launch.regions[0].walk() if op.name == space)
    return sum(-(-op.attrs["size"] * op.result.dtype.itemsize // 16) * 16 for op in arrays)


def demands(program: Program) -> Demands:
    launches = program.launches()
    features = {name for launch in launches for op in launch.regions[0].walk() for name in _features(op)}
    units = max((launch.attrs.get("units", 0) for launch in launches), default=0)
    shared, local = (max((_bytes(launch, space) for launch in launches), default=0) for space in ("shared", "local"))
    return Demands(sorted({"shaderInt64", *features}), units, shared, local)


@dataclass(frozen=True)
class Machine:
    """`driver` is "cpu", "interpret" or a GPU's. `lacks` names the optional features that it does not have."""

    driver: str
    architecture: str
    plane_dim: int
    max_units: int = 1024
    shared_bytes: int = 4 << 20
    buffer_bytes: int = 1 << 62
    lacks: tuple[str, ...] = ()

    @property
    def is_gpu(self) -> bool:
        return self.driver not in ("cpu", "interpret")

    @property
    def has_matrix_units(self) -> bool:
        """Whether it has the instructions of `rudac.ir.matrices`."""
        return self.driver == "cuda" and int(self.architecture.removeprefix("sm_")) >= 80

    @property
    def default_units(self) -> int:
        """The cube that `elements=` launches."""
        return min(self.max_units, 1024 if self.driver == "cpu" else 256)

    def shortfall(self, wanted: Demands) -> tuple[str, str] | None:
        """What is missing for a program to run, and the remedy."""
        if missing := [name for name in wanted.features if name in self.lacks]:
            return f"{' and '.join(missing)}, which this device lacks", "use 32-bit types, a newer driver, or the CPU"
        if wanted.units > self.max_units:
            return f"{wanted.units} units in a cube, and this device has {self.max_units}", "launch smaller cubes"
        if wanted.shared_bytes > self.shared_bytes:
            problem = f"{wanted.shared_bytes} bytes of shared memory, and this device has {self.shared_bytes}"
            return problem, "use smaller shared arrays"
        if self.is_gpu and wanted.local_bytes > _GPU_LOCAL_BYTES:
            problem = f"{wanted.local_bytes} bytes of local memory, and a unit of a GPU has {_GPU_LOCAL_BYTES}"
            return problem, "use smaller local arrays, or a Mut argument with a row for each unit"
        return None

    def __str__(self) -> str:
        return f"{self.driver}:{self.architecture}"
