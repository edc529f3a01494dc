"""The commands that describe a file or this machine. Each one's docstring is its line in `rudac --help`."""

from argparse import Namespace
from dataclasses import replace

from rudac.cli import notation
from rudac.dsl.entry import Traced
from rudac.dsl.state.guards import Guards
from rudac.errors import DeviceError, RudacError
from rudac.ir.signature import Parameter, Signature
from rudac.jit import building
from rudac.runtime import devices
from rudac.runtime.artifacts import description, files, loading
from rudac.runtime.artifacts.description import Description, Target
from rudac.runtime.drivers import registry
from rudac.targets.machine import Machine


def _parameter_text(parameter: Parameter) -> str:
    prefix = "Mut " if parameter.mutable else ""
    return f"{parameter.name}: {prefix}{notation.type_text(parameter.dtype, parameter.shape)}"


def _signature_text(signature: Signature) -> str:
    text = f"{signature.name}({', '.join(map(_parameter_text, signature.parameters))})"
    results = ", ".join(notation.type_text(dtype, [None] * rank) for dtype, rank in signature.results)
    return f"{text} -> {results}" if results else text


def _demands_text(target: Target) -> str:
    demands = target.demands
    needs = []
    if demands.units:
        needs.append(f"{demands.units} units in a cube")
    if demands.shared_bytes:
        needs.append(f"{demands.shared_bytes} bytes of shared memory")
    if demands.local_bytes:
        needs.append(f"{demands.local_bytes} bytes of local memory")
    if target.machine.driver == "vulkan":
        needs += demands.features
    return ", ".join(needs) or "none"


def _runs_here(described: Description, target: Target) -> str:
    try:
        _, device = loading.choose(replace(described, targets=[target]), "it", None)
    except RudacError as error:
        return f"no, {error.message}"
    return f"yes, on {device.name}"


def _print_summary(described: Description) -> None:
    print(f"format: {described.format}")
    print(f"IREE: {described.iree_version}")
    print(f"{'kernel' if described.signature.is_kernel else 'program'}: {_signature_text(described.signature)}")
    for target in described.targets:
        print(f"target: {target.machine}")
        if target.cpu_features:
            print(f"  CPU features: {', '.join(target.cpu_features)}")
        print(f"  demands: {_demands_text(target)}")
        print(f"  runs here: {_runs_here(described, target)}")


def _traces(described: Description) -> list[Traced]:
    """A file holds only the IR, so the other stages are made again from that."""
    from rudac.ir.text.parser import parse  # It imports lark, which is slow, and no other command needs it.

    return [
        Traced(parse(target.ir), replace(described.signature, units=target.units), target.machine, Guards(), {})
        for target in described.targets
    ]


def inspect_file(options: Namespace) -> None:
    """Show what a .vmfb file holds, and whether it runs here."""
    described = description.read(files.read_file(options.file), options.file)
    if options.emit == "ir":
        print(described.ir.rstrip("\n"))
    elif options.emit == "linalg":
        print(building.export_linalg(_traces(described)).rstrip("\n"))
    elif options.emit:
        print(getattr(building.build(_traces(described), standalone=True), options.emit).rstrip("\n"))
    else:
        _print_summary(described)


def print_device(name: str, machine: Machine, model: str = "") -> None:
    print(f"{name}: {machine}, {model}" if model else f"{name}: {machine}")
    print(f"  planes of {machine.plane_dim}, {machine.max_units} units in a cube, {machine.shared_bytes} bytes shared")
    if machine.limits.has_small_buffers:
        print(f"  {machine.buffer_bytes} bytes in a tensor")
    if machine.lacks:
        print(f"  lacks {', '.join(machine.lacks)}")


def list_devices(options: Namespace) -> None:
    """List this machine's devices with their limits, and say why a driver is absent."""
    for driver in registry.runnable().values():
        try:
            for info in driver.devices():
                print_device(info.name, info.machine, info.model)
        except DeviceError as error:
            print(f"{driver.name}: absent")
            print(f"  {error.message.splitlines()[0]}")
            if error.remedy:
                print(f"  hint: {error.remedy}")
    print_device("interpret", devices.device("interpret").machine)
