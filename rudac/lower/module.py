"""The MLIR module of a program: its entry points and its kernels for each target, and its description."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from rudac.ir.core import Program
from rudac.ir.signature import COMMANDS_SUFFIX, STRIDED_SUFFIX, Signature
from rudac.lower import budget
from rudac.lower.backends import executable_target
from rudac.lower.dispatch import Hosts, KernelSymbol
from rudac.lower.executables import Executables
from rudac.lower.host.emitters import VmHost
from rudac.lower.host.entry_points import choose_by_device, entry_points
from rudac.lower.host.functions import Library, VmFunction, name_for_target
from rudac.lower.host.hal import DEVICE, Hal, device_id
from rudac.lower.host.native.emitters import NativeHost
from rudac.lower.host.native.entry_points import HostExecutable, native_entry
from rudac.lower.host.stages import Tables, stages
from rudac.lower.mlir.pointers import has_trampoline
from rudac.lower.mlir.syntax import braces, commas, quoted
from rudac.targets.machine import Machine


class Part(NamedTuple):
    """The program as it was traced and transformed for one machine."""

    program: Program
    machine: Machine
    tables: Tables


def _hosts(machine: Machine, standalone: bool, runs_native: bool) -> Hosts:
    if machine.is_gpu or not has_trampoline(machine.cpu.architecture):
        return Hosts.VM
    if standalone:
        return Hosts.VM | Hosts.NATIVE
    return Hosts.NATIVE if runs_native else Hosts.VM


def emit_module(
    parts: Sequence[Part], signature: Signature, description: str, standalone: bool, runs_native: bool
) -> str:
    """The runtime reads `description` back from the compiled module.

    IREE's own tools can call a `standalone` module. Any other has only the host code that this process would run, and
    `runs_native` says whether that is native on the CPU.
    """
    machines = [part.machine for part in parts]
    executables = Executables(machines)
    library = Library()
    hosts = [_hosts(machine, standalone, runs_native) for machine in machines]
    staged = []
    for part, part_hosts in zip(parts, hosts, strict=True):
        with budget.refusing(f"the program '{part.program.name}'"):
            add_kernel = partial(executables.add, part.machine)
            staged.append(stages(part.program, part.machine, add_kernel, part.tables, part_hosts, standalone))
    has_arena = any(part_stages.plan for part_stages in staged)
    entries = {}
    native_entries = []
    for part, part_stages, part_hosts in zip(parts, staged, hosts, strict=True):
        with budget.refusing(f"the program '{part.program.name}'"):
            if Hosts.VM in part_hosts:
                earlier = library.size
                host = VmHost(library, part.machine, part_stages)
                entries[part.machine] = entry_points(host, part_stages, signature, has_arena, standalone)
                executables.charge(part.machine, library.size - earlier)
            if Hosts.NATIVE in part_hosts:
                reflection = {} if standalone else {"rudac": description}
                native = NativeHost(part.machine, part_stages)
                code = HostExecutable(native, part_stages, signature)
                if not standalone:
                    executables.charge(part.machine, native.library.size)
                symbol = executables.add_code(part.machine, "host", code, code.layout)
                native_entries.append(native_entry(native, symbol, library, reflection))
    empty_kernels = executables.empty_kernels()
    module = braces(
        f"module attributes {{stream.affinity.default = #hal.device.affinity<{DEVICE}>}}",
        f"util.global private {DEVICE} = {_device(machines)}",
        str(library),
        *(_functions(entries, signature, description) if entries else []),
        *native_entries,
        *([_naming(empty_kernels)] if empty_kernels else []),
        str(executables),
    )
    aliases = "".join(f"#{machine.driver} = {executable_target(machine)}\n" for machine in machines)
    return f"{aliases}{module}\n"


def _naming(kernels: list[KernelSymbol]) -> str:
    """A function that names these kernels, and that nothing calls. IREE drops a variant that no function names."""
    function = VmFunction.write([], lambda code: [Hal(code).look_up(kernel)[1] for kernel in kernels])
    return function.definition("rudac.empty_kernels")


def _device(machines: list[Machine]) -> str:
    """The attribute for the kinds of device that the module can be loaded on."""
    targets = [f'#hal.device.target<"{device_id(machine)}", [#{machine.driver}]> : !hal.device' for machine in machines]
    return targets[0] if len(targets) == 1 else f"#hal.device.select<[{commas(targets)}]> : !hal.device"


def _functions(entries: dict[Machine, dict[str, VmFunction]], signature: Signature, description: str) -> list[str]:
    """The entry points. If there are several targets, one that they all have calls the right one's function."""
    machines = list(entries)
    exported = entries[machines[0]]
    for_one_target = []
    if len(machines) > 1:
        common = {name for name in exported if all(name in functions for functions in entries.values())}
        exported = {name: choose_by_device(name, exported[name], machines) for name in exported if name in common}
        for machine, functions in entries.items():
            for name, function in functions.items():
                if name in common:
                    for_one_target.append(function.definition(name_for_target(name, machine)))
                else:
                    exported[name] = function
    described = signature.name + (STRIDED_SUFFIX if signature.name + STRIDED_SUFFIX in exported else COMMANDS_SUFFIX)
    definitions = []
    for name, function in exported.items():
        attributes = ["iree.abi.stub"]
        if name == described:
            attributes.append(f"iree.reflection = {{rudac = {quoted(description)}}}")
        definitions.append(function.definition(name, *attributes))
    return definitions + for_one_target
