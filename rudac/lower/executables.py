"""A module's kernels, as IREE's executables.

Each executable holds one kernel, because in a SPIR-V module with several, their constants clash. IREE loads every
executable, so each has a variant for every target. A target that has fewer kernels than another gets empty ones.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from rudac.ir.accessors import Launch
from rudac.lower import budget
from rudac.lower.backends import emit_kernel, kernel_attribute
from rudac.lower.dispatch import Interface, KernelSymbol, pipeline_layout
from rudac.lower.mlir.code import Code
from rudac.lower.mlir.syntax import braces
from rudac.targets.machine import Machine


def _any_grid(machine: Machine) -> str:
    """IREE wants a way to compute each grid, although host code brings its own."""
    header = "count(%device: !hal.device, %x: index) -> (index, index, index)"
    return f"{header} {{ hal.return %x, %x, %x : index, index, index }}"


@dataclass(frozen=True)
class _Kernel:
    """A kernel's function. Two are equal if their text is."""

    layout: str
    attribute: str
    text: tuple[str, ...]
    code: Code = field(compare=False)


def _letters(name: str) -> str:
    """What a symbol can have of a name."""
    return "".join(letter for letter in name if letter.isascii() and letter.isalnum())


def _executable_name(kernel_name: str) -> str:
    return f"__{kernel_name}"


class Executables:
    """Collects the kernels of all targets, as their host code launches them.

    `prefix` opens each name, and `workgroup_count` gives the region of an export that computes its grid.
    """

    def __init__(
        self, machines: Sequence[Machine], prefix: str = "kernel", workgroup_count: Callable[[Machine], str] = _any_grid
    ) -> None:
        self._prefix = prefix
        self._workgroup_count = workgroup_count
        self._kernels: dict[Machine, list[_Kernel]] = {machine: [] for machine in machines}
        #: The targets' kernels at one position in their lists share an executable, and so a name.
        self._names: list[str] = []
        self._sizes: Counter[Machine] = Counter()

    def charge(self, machine: Machine, size: int) -> None:
        """Count code towards the limit on one target's part of the module."""
        self._sizes[machine] += size
        limit = budget.scaled(budget.MODULE_SIZE)
        if self._sizes[machine] > limit:
            raise budget.TooLarge(limit)

    def add(self, machine: Machine, launch: Launch, interface: Interface) -> KernelSymbol:
        """Emit a launch's kernel. Launches that come to the same code share it."""
        with budget.refusing(f"the kernel '{launch.name}'", launch.op.location):
            code = emit_kernel(launch, interface, machine)
        return self.add_code(machine, launch.name, code, interface.layout, launch.units)

    def add_code(self, machine: Machine, label: str, code: Code, layout: str, units: int | None = None) -> KernelSymbol:
        attribute = kernel_attribute(units, machine)
        kernel = _Kernel(layout, attribute, tuple(code.module_ops("kernel", attribute)), code)
        kernels = self._kernels[machine]
        if kernel in kernels:
            self.charge(machine, code.size // budget.REPEAT_DISCOUNT)
        else:
            self.charge(machine, code.size + budget.KERNEL)
            kernels.append(kernel)
        position = kernels.index(kernel)
        if position == len(self._names):
            self._names.append(f"{_letters(self._prefix)}{position}_{_letters(label)}")
        name = self._names[position]
        return KernelSymbol(_executable_name(name), machine.driver, name)

    def empty_kernels(self) -> list[KernelSymbol]:
        return [
            KernelSymbol(_executable_name(name), machine.driver, name)
            for machine, kernels in self._kernels.items()
            for name in self._names[len(kernels) :]
        ]

    def __str__(self) -> str:
        executables = []
        for position, name in enumerate(self._names):
            variants = [
                _variant(name, self._kernel_at(position, machine), machine, self._workgroup_count(machine))
                for machine in self._kernels
            ]
            executables.append(braces(f"hal.executable private @{_executable_name(name)}", *variants))
        return "\n".join(executables)

    def _kernel_at(self, position: int, machine: Machine) -> _Kernel:
        kernels = self._kernels[machine]
        if position < len(kernels):
            return kernels[position]
        return _Kernel(pipeline_layout(1), kernel_attribute(machine.plane_dim, machine), text=(), code=Code())


def _variant(name: str, kernel: _Kernel, machine: Machine, grid: str) -> str:
    return braces(
        f"hal.executable.variant public @{machine.driver} target(#{machine.driver})",
        *(
            f"hal.executable.export public @{export} ordinal({number}) layout({layout}) {grid}"
            for number, (export, layout) in enumerate(kernel.code.exports(name, kernel.layout).items())
        ),
        braces("builtin.module", *kernel.code.module_ops(name, kernel.attribute)),
    )
