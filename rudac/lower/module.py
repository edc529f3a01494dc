"""The MLIR module of a program: its kernels, its entry points and its description."""

from textwrap import indent

from rudac.ir.core import Op, Program
from rudac.ir.signature import STRIDED_SUFFIX, Signature
from rudac.lower import host
from rudac.lower.cpu.kernel import emit_kernel
from rudac.lower.dispatch import Interface
from rudac.lower.mlir import names, quoted
from rudac.lower.targets import Target

_UNTOUCHED = "translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>"


def _braces(opening: str, *parts: str) -> str:
    return "\n".join([f"{opening} {{", *(indent(part, "  ") for part in parts), "}"])


def _executable(kernels: dict[tuple[str, str], str]) -> str:
    # IREE wants a way to compute each grid, although every dispatch here brings its own.
    grid = "count(%device: !hal.device, %x: index) -> (index, index, index) { hal.return %x, %x, %x : index, index, index }"
    exports, functions = [], []
    for at, ((layout, body), name) in enumerate(kernels.items()):
        exports.append(f"hal.executable.export public @{name} ordinal({at}) layout({layout}) {grid}")
        functions.append(f"func.func @{name}() attributes {{{_UNTOUCHED}}} {{\n{body}\n  return\n}}")
    variant = _braces(
        "hal.executable.variant public @cpu target(#cpu)", *exports, _braces("builtin.module", *functions)
    )
    return _braces("hal.executable private @__kernels", variant)


def _entry(name: str, function: host.Function, reflection: str = "") -> str:
    header = f"util.func public @{quoted(name)}({names(function.parameters)}) -> ({names(function.results)})"
    return f"{header} attributes {{iree.abi.stub{reflection}}} {{\n{function.body}\n}}"


def emit_module(program: Program, signature: Signature, target: Target, description: str, dense: bool) -> str:
    kernels: dict[tuple[str, str], str] = {}

    def export(launch: Op, interface: Interface) -> str:
        """Launches that come to the same code share it."""
        label = "".join(letter for letter in launch.attrs["name"] if letter.isascii() and letter.isalnum())
        code = interface.layout, emit_kernel(launch, interface, target)
        return kernels.setdefault(code, f"kernel{len(kernels)}_{label}")

    strided, reflection = signature.name + STRIDED_SUFFIX, f", iree.reflection = {{rudac = {quoted(description)}}}"
    parts = [_entry(strided, host.strided_entry(program, export), reflection)]
    parts += [_entry(signature.name, host.dense_entry(signature, strided))] if dense else []
    parts += [_executable(kernels)] if kernels else []
    module = _braces(
        "module attributes {stream.affinity.default = #hal.device.affinity<@__device>}",
        'util.global private @__device = #hal.device.target<"local", [#cpu]> : !hal.device',
        *parts,
    )
    return f"#cpu = {target.attribute}\n{module}\n"
