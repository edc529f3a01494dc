"""The MLIR module of a program: its kernels and entry points for each target, and its description."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from textwrap import indent
from typing import NamedTuple

from rudac.ir.core import Op, Program
from rudac.ir.dtypes import BOOL, DType
from rudac.ir.signature import Signature
from rudac.lower import budget
from rudac.lower.backends import executable_target, kernel_function
from rudac.lower.dispatch import Interface
from rudac.lower.gpu import vulkan
from rudac.lower.host.batches import declarations
from rudac.lower.host.entry_points import Function, entry_points
from rudac.lower.host.hal import DEVICE
from rudac.lower.mlir.code import Code, Register
from rudac.lower.mlir.syntax import commas, quoted
from rudac.targets.machine import Machine

#: IREE wants a way to compute each grid, although every dispatch here brings its own.
_GRID = (
    "count(%device: !hal.device, %x: index) -> (index, index, index) { hal.return %x, %x, %x : index, index, index }"
)
#: Once two targets' functions are inlined, IREE merges their like blocks, and its jumps corrupt what they differ in.
_APART = "inlining_policy = #util.inline.never"

#: The layout, the attribute and the body of a kernel's function.
Kernel = tuple[str, str, str]


class Part(NamedTuple):
    """The program as it was traced and transformed for one machine."""

    program: Program
    machine: Machine
    #: The message for each site at which it can fault.
    faults: Sequence[str]


def _braces(opening: str, *parts: object) -> str:
    return "\n".join([f"{opening} {{", *(indent(str(part), "  ") for part in parts), "}"])


def _driver(machine: Machine) -> str:
    return machine.driver if machine.is_gpu else "local"


class _Kernels:
    """IREE loads every executable, so each has a variant for every target, if only an empty one.

    Each holds one kernel: in a SPIR-V module with several, their constants clash.
    """

    def __init__(self) -> None:
        self.interfaces: list[Interface] = []
        self._names: list[str] = []
        self._codes: dict[str, Code] = {}
        self._sizes: Counter[Machine] = Counter()
        self._variants: dict[Machine, list[Kernel]] = {}

    def charge(self, machine: Machine, size: int) -> None:
        """Count code towards the limit on one target's part of the module."""
        self._sizes[machine] += size
        if self._sizes[machine] > (limit := budget.scaled(budget.MODULE_SIZE)):
            raise budget.TooLarge(limit)

    def export(self, machine: Machine, launch: Op, interface: Interface) -> str:
        """Launches that come to the same code share it."""
        self.interfaces.append(interface)
        kernels = self._variants.setdefault(machine, [])
        with budget.refusing(f"the kernel '{launch.attrs['name']}'", launch.location):
            attribute, code = kernel_function(launch, interface, machine)
        if (kernel := (interface.layout, attribute, str(code))) in kernels:
            self.charge(machine, code.size // budget.REPEAT_DISCOUNT)
        else:
            self.charge(machine, code.size + budget.KERNEL)
            kernels.append(kernel)
            self._codes[kernel[2]] = code
        if len(kernels) > len(self._names):
            label = "".join(letter for letter in launch.attrs["name"] if letter.isascii() and letter.isalnum())
            self._names.append(f"kernel{len(self._names)}_{label}")
        name = self._names[kernels.index(kernel)]
        return f"@__{name}::@{machine.driver}::@{name}"

    def _variant(self, machine: Machine, at: int) -> str:
        kernels, name = self._variants[machine], self._names[at]
        layout, attribute, body = kernels[min(at, len(kernels) - 1)]
        body = body if at < len(kernels) else ""
        function = _braces(f"func.func @{name}() attributes {{{attribute}}}", body, "return")
        modes = self._codes[body].module_ops(name) if body else []
        if machine.driver == "vulkan" and hasattr(vulkan, "float_modes"):  # TEMPORARY
            modes = vulkan.float_modes(name, body)
        return _braces(
            f"hal.executable.variant public @{machine.driver} target(#{machine.driver})",
            f"hal.executable.export public @{name} ordinal(0) layout({layout}) {_GRID}",
            _braces("builtin.module", function, *modes),
        )

    def __str__(self) -> str:
        return "\n".join(
            _braces(f"hal.executable private @__{name}", *(self._variant(machine, at) for machine in self._variants))
            for at, name in enumerate(self._names)
        )


def _text(name: str, function: Function, attributes: str | None = None) -> str:
    """All are public, because IREE crashes on a private function that returns one value twice."""
    parameters = commas([f"{value}: {type}" for value, type in function.parameters])
    values, types = (commas([result[part] for result in function.results]) for part in (0, 1))
    header = f"util.func public @{quoted(name)}({parameters}) -> ({types})"
    ending = f"util.return {values} : {types}" if values else "util.return"
    return _braces(f"{header} attributes {{{commas([_APART, *filter(None, [attributes])])}}}", function.body, ending)


def _chooser(name: str, like: Function, machines: Sequence[Machine]) -> Function:
    """Calls the function of that name for the kind of device that the module was loaded on."""
    code = Code()
    parameters = [(code.fresh(BOOL), type) for _, type in like.parameters]
    device = code.handle(f"util.global.load {DEVICE} : !hal.device")

    def call(machine: Machine) -> list[Register]:
        results = [code.fresh(DType(type, "p", 64)) for _, type in like.results]
        values, types = (commas([parameter[part] for parameter in parameters]) for part in (0, 1))
        kinds = f"({types}) -> ({commas([result.type for result in results])})"
        code.emit(f"util.call @{quoted(f'{name}${machine.driver}')}({values}) : {kinds}", results)
        return results

    def choose(machine: Machine, *others: Machine) -> list[Register]:
        if not others:
            return call(machine)
        found, matches, key = code.fresh(BOOL), code.fresh(BOOL), f'"hal.device.id" :: "{_driver(machine)}*"'
        code.emit(f"hal.device.query<{device} : !hal.device> key({key}) : i1, i1 = false", [found, matches])
        return code.if_else(matches, partial(call, machine), partial(choose, *others))

    return Function(list(parameters), code, [(result, result.type) for result in choose(*machines)])


def emit_module(parts: Sequence[Part], signature: Signature, description: str, dense: bool) -> str:
    kernels, machines, branches = _Kernels(), [part.machine for part in parts], []
    for program, machine, faults in parts:
        with budget.refusing(f"the program '{program.name}'"):
            entries = entry_points(program, signature, machine, partial(kernels.export, machine), faults, dense)
            kernels.charge(machine, sum(function.body.size for function in entries.values()))
        branches += [_text(f"{name}${machine.driver}", function) for name, function in entries.items()]
    if len(parts) > 1:
        entries = {name: _chooser(name, function, machines) for name, function in entries.items()}
    attributes = [
        f"iree.abi.stub, iree.reflection = {{rudac = {quoted(description)}}}",
        "iree.abi.stub",
        "iree.abi.stub",
    ]
    devices = [f'#hal.device.target<"{_driver(machine)}", [#{machine.driver}]> : !hal.device' for machine in machines]
    device = f"#hal.device.select<[{commas(devices)}]> : !hal.device" if len(parts) > 1 else devices[0]
    module = _braces(
        f"module attributes {{stream.affinity.default = #hal.device.affinity<{DEVICE}>}}",
        f"util.global private {DEVICE} = {device}",
        *declarations(machines, kernels.interfaces),
        *map(_text, entries, entries.values(), attributes),
        *(branches if len(parts) > 1 else ()),
        kernels,
    )
    return "".join(f"#{machine.driver} = {executable_target(machine)}\n" for machine in machines) + module + "\n"
