"""The MLIR module of a program: its kernels, its entry points and its description."""

from textwrap import indent

from rudac.ir.core import Op, Program
from rudac.ir.machine import Machine
from rudac.ir.signature import Signature
from rudac.lower.backends import executable_target, kernel_function
from rudac.lower.dispatch import Interface
from rudac.lower.hal import DEVICE, EXECUTABLE, VARIANT
from rudac.lower.host import Function, entry_points
from rudac.lower.mlir import names, quoted

#: IREE wants a way to compute each grid, although every dispatch here brings its own.
_GRID = (
    "count(%device: !hal.device, %x: index) -> (index, index, index) { hal.return %x, %x, %x : index, index, index }"
)


def _braces(opening: str, *parts: object) -> str:
    return "\n".join([f"{opening} {{", *(indent(str(part), "  ") for part in parts), "}"])


def _executable(kernels: dict[tuple[str, str, str], str]) -> str:
    exports, functions = [], []
    for at, ((layout, attribute, body), name) in enumerate(kernels.items()):
        exports.append(f"hal.executable.export public @{name} ordinal({at}) layout({layout}) {_GRID}")
        functions.append(_braces(f"func.func @{name}() attributes {{{attribute}}}", body, "return"))
    variant = f"hal.executable.variant public {VARIANT} target(#target)"
    return _braces(
        f"hal.executable private {EXECUTABLE}", _braces(variant, *exports, _braces("builtin.module", *functions))
    )


def _entry(name: str, function: Function, description: str | None) -> str:
    parameters = names([f"{value}: {type}" for value, type in function.parameters])
    values, types = (names([result[part] for result in function.results]) for part in (0, 1))
    reflection = f", iree.reflection = {{rudac = {quoted(description)}}}" if description else ""
    header = f"util.func public @{quoted(name)}({parameters}) -> ({types}) attributes {{iree.abi.stub{reflection}}}"
    return _braces(header, function.body, f"util.return {values} : {types}" if values else "util.return")


def emit_module(program: Program, signature: Signature, machine: Machine, description: str, dense: bool) -> str:
    kernels: dict[tuple[str, str, str], str] = {}

    def export(launch: Op, interface: Interface) -> str:
        """Launches that come to the same code share it."""
        label = "".join(letter for letter in launch.attrs["name"] if letter.isascii() and letter.isalnum())
        code = interface.layout, *kernel_function(launch, interface, machine)
        return kernels.setdefault(code, f"kernel{len(kernels)}_{label}")

    functions = entry_points(program, signature, machine, export, dense).items()
    entries = [_entry(*named, None if at else description) for at, named in enumerate(functions)]
    driver = machine.driver if machine.is_gpu else "local"
    module = _braces(
        f"module attributes {{stream.affinity.default = #hal.device.affinity<{DEVICE}>}}",
        f'util.global private {DEVICE} = #hal.device.target<"{driver}", [#target]> : !hal.device',
        *entries,
        *([_executable(kernels)] if kernels else []),
    )
    return f"#target = {executable_target(machine)}\n{module}\n"
