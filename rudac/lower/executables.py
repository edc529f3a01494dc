"""A module's kernels, as IREE's executables.

Each executable holds one kernel, because in a SPIR-V module with several, their constants clash. IREE loads every
executable, so each has a variant for every target. A target that has fewer kernels than another gets empty ones.
"""

from collections import Counter
from dataclasses import dataclass, field, replace

from rudac.ir.accessors import Launch
from rudac.lower import budget
from rudac.lower.backends import emit_kernel, kernel_attribute
from rudac.lower.dispatch import Interface, KernelSymbol
from rudac.lower.mlir.code import Code
from rudac.lower.mlir.syntax import braces
from rudac.targets.machine import Machine

#: IREE wants a way to compute each grid, although every dispatch here brings its own.
_GRID = (
    "count(%device: !hal.device, %x: index) -> (index, index, index) { hal.return %x, %x, %x : index, index, index }"
)


@dataclass(frozen=True)
class _Kernel:
    """A kernel's function. Two are equal if their text is."""

    layout: str
    attribute: str
    body: str
    code: Code = field(compare=False)


def _executable_name(kernel_name: str) -> str:
    return f"__{kernel_name}"


class Executables:
    """Collects the kernels of all targets, as their host code launches them."""

    def __init__(self) -> None:
        self._kernels: dict[Machine, list[_Kernel]] = {}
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
        kernel = _Kernel(interface.layout, kernel_attribute(launch, machine), str(code), code)
        kernels = self._kernels.setdefault(machine, [])
        if kernel in kernels:
            self.charge(machine, code.size // budget.REPEAT_DISCOUNT)
        else:
            self.charge(machine, code.size + budget.KERNEL)
            kernels.append(kernel)
        position = kernels.index(kernel)
        if position == len(self._names):
            label = "".join(letter for letter in launch.name if letter.isascii() and letter.isalnum())
            self._names.append(f"kernel{position}_{label}")
        name = self._names[position]
        return KernelSymbol(_executable_name(name), machine.driver, name)

    def __str__(self) -> str:
        executables = []
        for position, name in enumerate(self._names):
            variants = [_variant(name, self._kernel_at(position, machine), machine) for machine in self._kernels]
            executables.append(braces(f"hal.executable private @{_executable_name(name)}", *variants))
        return "\n".join(executables)

    def _kernel_at(self, position: int, machine: Machine) -> _Kernel:
        kernels = self._kernels[machine]
        return kernels[position] if position < len(kernels) else replace(kernels[-1], body="", code=Code())


def _variant(name: str, kernel: _Kernel, machine: Machine) -> str:
    function = braces(f"func.func @{name}() attributes {{{kernel.attribute}}}", kernel.body, "return")
    return braces(
        f"hal.executable.variant public @{machine.driver} target(#{machine.driver})",
        f"hal.executable.export public @{name} ordinal(0) layout({kernel.layout}) {_GRID}",
        braces("builtin.module", function, *kernel.code.module_ops(name)),
    )
