"""What a program is compiled for, and whether that can meet the program's demands."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, NotRequired, Self, TypedDict

from rudac.targets.capabilities import COOPERATIVE_MATRIX, PORTABLE, Capability, FloatControl, MatrixShape
from rudac.targets.cpus import CPUS, Cpu
from rudac.targets.cuda import CudaArchitecture
from rudac.targets.limits import LIMITS, MAX_UNITS, DriverLimits


class Demands(NamedTuple):
    """The portable capabilities and matrix shapes that a program uses, and its largest cube and arrays."""

    features: list[str]
    units: int
    shared_bytes: int
    local_bytes: int = 0


class Shortfall(NamedTuple):
    """Why a machine cannot run a program. `missing` completes the sentence "the program needs ..."."""

    missing: str
    remedy: str


class MachineJson(TypedDict):
    driver: str
    architecture: str
    plane_dim: int
    max_units: int
    shared_bytes: int
    buffer_bytes: int
    lacks: list[str]
    avoids: NotRequired[list[str]]
    matrix_shapes: NotRequired[list[MatrixShape]]
    portable_shared_bytes: NotRequired[int | None]


@dataclass(frozen=True)
class Machine:
    """A kind of device, with all that decides the code for it. As text it is a target's name, such as "cuda:sm_80"."""

    #: "cpu", "interpret", "cuda", "vulkan", "hip" or "metal".
    driver: str
    architecture: str
    #: The units in a plane.
    plane_dim: int
    #: The most units in a cube, bytes of shared memory in a cube, and bytes in a tensor.
    max_units: int = MAX_UNITS
    shared_bytes: int = 4 << 20
    buffer_bytes: int = 1 << 62
    #: The features that the driver reports to be absent, by Vulkan's names.
    lacks: tuple[str, ...] = ()
    #: Those that some of a named target's devices lack. Code does without them where it can.
    avoids: tuple[str, ...] = ()
    #: On Vulkan, the widths of a plane among which code can choose, if any, and the most planes in a cube if it does.
    plane_dims: tuple[int, ...] = field(default=(), compare=False)
    max_planes: int = field(default=MAX_UNITS, compare=False)
    #: The cooperative matrices of a Vulkan device.
    matrix_shapes: tuple[MatrixShape, ...] = ()
    #: For a target whose code is to run on other cards too, the shared memory that they all have.
    portable_shared_bytes: int | None = None

    def __str__(self) -> str:
        return f"{self.driver}:{self.architecture}"

    @property
    def is_gpu(self) -> bool:
        return self.driver not in ("cpu", "interpret")

    @property
    def cpu(self) -> Cpu:
        """The vector registers of a machine that is a CPU."""
        return CPUS[self.architecture]

    @property
    def limits(self) -> DriverLimits:
        return LIMITS[self.driver]

    @property
    def default_units(self) -> int:
        """The size of the cubes that `elements=` launches."""
        return min(self.max_units, self.limits.default_units)

    @property
    def shared_budget(self) -> int:
        """The shared memory that tiles are sized and placed for. Only a kernel's own arrays may take more."""
        return self.portable_shared_bytes or self.shared_bytes

    @cached_property
    def capabilities(self) -> frozenset[Capability]:
        portable = frozenset(capability for capability in PORTABLE if capability not in self.lacks)
        if self.driver == "cuda":
            return portable | CudaArchitecture.parse(self.architecture).capabilities
        return portable

    def has(self, capability: Capability) -> bool:
        return capability in self.capabilities

    def is_sure_of(self, feature: str) -> bool:
        """Whether code may use one of Vulkan's features although it could do without."""
        return feature not in self.lacks and feature not in self.avoids

    def float_controls(self, bits: int) -> list[FloatControl]:
        """The modes that Vulkan code sets for floats of one width.

        f16 is only ever converted, which takes integer arithmetic unless every mode is there.
        """
        present = [control for control in FloatControl if self.is_sure_of(control.feature(bits))]
        if bits == 16:
            return present if len(present) == len(FloatControl) else []
        return [control for control in FloatControl if control in present or control is not FloatControl.DENORMALS]

    def at(self, plane_dim: int) -> Self:
        """The device as it is for code with planes of this width, if code can require that."""
        if plane_dim not in self.plane_dims:
            return self
        max_units = min(self.max_units, plane_dim * self.max_planes)
        return replace(self, architecture=f"plane{plane_dim}", plane_dim=plane_dim, max_units=max_units)

    def runs_code_for(self, architecture: str) -> bool:
        """A newer CUDA card runs an older one's code. On Vulkan, the width of a plane must be the same."""
        if self.driver == "cuda":
            return CudaArchitecture.parse(self.architecture).runs_code_for(CudaArchitecture.parse(architecture))
        return architecture == self.architecture

    def shortfall(self, wanted: Demands) -> Shortfall | None:
        if missing := [feature for feature in wanted.features if feature in self.lacks]:
            return Shortfall(
                f"{' and '.join(missing)}, which this device lacks", "use 32-bit types, a newer driver, or the CPU"
            )
        offered = {shape.feature for shape in self.matrix_shapes}
        if missing := [name for name in wanted.features if name.startswith(COOPERATIVE_MATRIX) and name not in offered]:
            return Shortfall(
                f"{' and '.join(missing)}, which this device lacks",
                f'compile it on this device, or with target="{self}", which uses no cooperative matrices',
            )
        if wanted.units > self.max_units:
            return Shortfall(
                f"{wanted.units} units in a cube, and this device has {self.max_units}", "launch smaller cubes"
            )
        if wanted.shared_bytes > self.shared_bytes:
            return Shortfall(
                f"{wanted.shared_bytes} bytes of shared memory, and this device has {self.shared_bytes}",
                "use smaller shared arrays",
            )
        local_bytes = self.limits.local_bytes
        if local_bytes is not None and wanted.local_bytes > local_bytes:
            return Shortfall(
                f"{wanted.local_bytes} bytes of local memory, and a unit of a GPU has {local_bytes}",
                "use smaller local arrays, or a Mut argument with a row for each unit",
            )
        return None

    def to_json(self) -> MachineJson:
        return MachineJson(
            driver=self.driver,
            architecture=self.architecture,
            plane_dim=self.plane_dim,
            max_units=self.max_units,
            shared_bytes=self.shared_bytes,
            buffer_bytes=self.buffer_bytes,
            lacks=list(self.lacks),
            avoids=list(self.avoids),
            matrix_shapes=list(self.matrix_shapes),
            portable_shared_bytes=self.portable_shared_bytes,
        )

    @classmethod
    def from_json(cls, saved: MachineJson) -> Self:
        return cls(
            saved["driver"],
            saved["architecture"],
            saved["plane_dim"],
            saved["max_units"],
            saved["shared_bytes"],
            saved["buffer_bytes"],
            tuple(saved["lacks"]),
            tuple(saved.get("avoids", ())),
            matrix_shapes=tuple(MatrixShape(*shape) for shape in saved.get("matrix_shapes", ())),
            portable_shared_bytes=saved.get("portable_shared_bytes"),
        )
