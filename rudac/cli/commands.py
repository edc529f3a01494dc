"""What each command does. Its docstring is its line in `rudac --help`."""

import inspect
import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import rudac as rd
from rudac.cli import arrays, functions, notation
from rudac.dsl.entry import Traced
from rudac.dsl.guards import Guards
from rudac.errors import ArgumentError, DeviceError, RudacError
from rudac.ir.signature import Signature
from rudac.jit import building
from rudac.runtime import description, devices, files
from rudac.runtime.artifact import Artifact, check_destination
from rudac.runtime.gpus import REMEDIES, gpus
from rudac.targets.machine import Machine


def _refuse_shared_files(outputs: Sequence[str], inputs: Sequence[str]) -> None:
    """Each output needs a file of its own, unless it is thrown away."""
    taken = {files.identity(path): f"the input {path}" for path in inputs}
    for path in outputs:
        file = files.identity(path)
        if file in taken and file != files.identity(os.devnull):
            raise ArgumentError(f"the output {path} is the same file as {taken[file]}", "give it a file of its own")
        taken[file] = f"the output {path}"


def compile_function(options: Namespace) -> None:
    """Compile a program, a kernel or an op to a .vmfb file."""
    if options.output is None and not options.emit:
        raise ArgumentError("there is nowhere to put the result", "give -o FILE, --emit, or both")
    function, source = functions.find(options.function)
    signature = inspect.signature(function)
    args, kwargs, examples = notation.arguments(options.arguments, [*signature.parameters], notation.described)
    if options.output is not None:
        printed = ["/dev/stdout"] if options.emit else []
        _refuse_shared_files([*printed, options.output], [source, *examples])
        check_destination(options.output)
    try:
        # By position, a parameter named "target" or "units" is not taken for the option.
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ArgumentError(
            f"{options.function}: {error}", f"the parameters are {', '.join(signature.parameters)}"
        ) from None
    bound.apply_defaults()
    units = options.units and tuple(options.units)
    artifact = rd.compile(function, *bound.args, target=options.target or "cpu", units=units, **bound.kwargs)
    text = options.emit and getattr(artifact, options.emit)
    if options.output is not None:
        artifact.save(options.output)
    if text:
        print(text.rstrip("\n"))


def _output_files(words: Sequence[str], labels: list[str]) -> list[tuple[str, list[str]]]:
    """Each file that -o names, with the outputs that it will hold."""
    paths = [word.removeprefix("@") for word in words]
    if labels and len(paths) == 1 and arrays.is_archive(paths[0]):
        return [(paths[0], labels)]
    if paths and len(paths) != len(labels):
        raise ArgumentError(
            f"-o needs one file for each output ({', '.join(labels)}), but has {len(paths)}",
            "put arguments before -o; a single .npz or .safetensors file takes all the outputs",
        )
    return [(path, [label]) for path, label in zip(paths, labels, strict=False)]


def run(options: Namespace) -> None:
    """Run a .vmfb file, and print or save its results and then its Mut arguments."""
    function = rd.load(options.file, options.device)
    signature = function.signature
    names = [parameter.name for parameter in signature.parameters]
    changed = [parameter.name for parameter in signature.parameters if parameter.mutable]
    labels = [*(f"result[{at}]" for at in range(len(signature.results))), *changed]
    wanted = _output_files(options.output or [], labels)
    if signature.is_kernel and options.cubes is None and options.elements is None:
        raise ArgumentError(f"'{signature.name}' is a kernel, and needs --cubes or --elements")
    args, kwargs, inputs = notation.arguments(options.arguments, names, lambda text, _: notation.value(text))
    _refuse_shared_files([path for path, _ in wanted], [options.file, *inputs])
    for path, _ in wanted:
        files.destination(path)  # A place that cannot be written is refused before the work is done.

    returned = function(*args, cubes=options.cubes, elements=options.elements, **kwargs)
    given = dict(zip(names, args, strict=False)) | kwargs
    results = returned if signature.returns_tuple else [returned] * len(signature.results)
    outputs = dict(zip(labels, [*results, *(given[name] for name in changed)], strict=True))
    if wanted:
        files.write_files({path: arrays.encode(path, {x: outputs[x] for x in held}) for path, held in wanted})
    else:
        for label, array in outputs.items():
            print(f"{label}: {notation.value_text(array)}")


def _signature_text(signature: Signature) -> str:
    parameters = (f"{p.name}: {'Mut ' * p.mutable}{notation.type_text(p.dtype, p.shape)}" for p in signature.parameters)
    results = ", ".join(notation.type_text(dtype, [None] * rank) for dtype, rank in signature.results)
    return f"{signature.name}({', '.join(parameters)})" + (f" -> {results}" if results else "")


def _verdict(fields: dict[str, Any], target: dict[str, Any]) -> str:
    try:
        _, device = description.choose({**fields, "targets": [target]}, "it", None)
    except RudacError as error:
        return f"no, {error.message}"
    return f"yes, on {device.name}"


def _print_target(fields: dict[str, Any], target: dict[str, Any]) -> None:
    driver, demands = target["machine"]["driver"], target["demands"]
    is_compile_only = any(machine.driver == driver for machine in devices.COMPILE_ONLY)
    print(f"target: {target['target']}{' (compile-only)' * is_compile_only}")
    if target["cpu_features"]:
        print(f"  CPU features: {', '.join(target['cpu_features'])}")
    needs = [f"{demands['units']} units in a cube"] if demands["units"] else []
    needs += [f"{size} bytes of {kind} memory" for kind in ("shared", "local") if (size := demands[f"{kind}_bytes"])]
    needs += demands["features"] if driver == "vulkan" else []
    print(f"  demands: {', '.join(needs) or 'none'}")
    print(f"  runs here: {_verdict(fields, target)}")


def _rebuilt(signature: Signature, targets: list[dict[str, Any]]) -> Artifact:
    from rudac.ir.text.parser import parse  # Its grammar library is slow to import, and no other command needs it.

    def traced(target: dict[str, Any]) -> Traced:
        machine = Machine(**{**target["machine"], "lacks": tuple(target["machine"]["lacks"])})
        return Traced(parse(target["ir"]), replace(signature, units=target["units"]), machine, Guards(), {})

    return building.build([*map(traced, targets)], dense=True)


def inspect_file(options: Namespace) -> None:
    """Show what a .vmfb file holds, and whether it runs here."""
    fields = description.read(files.read_file(options.file), options.file)
    signature, targets = Signature.from_json(fields["signature"]), fields["targets"]
    if options.emit == "ir":
        print("\n".join(target["ir"] for target in targets).rstrip("\n"))
    elif options.emit:
        print(getattr(_rebuilt(signature, targets), options.emit).rstrip("\n"))
    else:
        print(f"format: {fields['rudac_format']}\nIREE: {fields['iree']}")
        print(f"{'kernel' if signature.is_kernel else 'program'}: {_signature_text(signature)}")
        for target in targets:
            _print_target(fields, target)


def _print_device(device: devices.Device) -> None:
    machine = device.machine
    print(f"{device.name}: {machine}" + (f", {device.gpu.info['name']}" if machine.is_gpu else ""))
    print(f"  planes of {machine.plane_dim}, {machine.max_units} units in a cube, {machine.shared_bytes} bytes shared")
    if machine.driver == "vulkan":
        print(f"  {machine.buffer_bytes} bytes in a tensor")
    if machine.lacks:
        print(f"  lacks {', '.join(machine.lacks)}")


def list_devices(options: Namespace) -> None:
    """List this machine's devices with their limits, and say why a driver is absent."""
    for driver in "cpu", *REMEDIES, "interpret":
        try:
            names = [f"{driver}:{number}" for number in range(len(gpus(driver)))] if driver in REMEDIES else [driver]
            for name in names:
                _print_device(rd.device(name))
        except DeviceError as error:
            print(f"{driver}: absent\n  {error.message}" + (f"\n  hint: {error.remedy}" if error.remedy else ""))


ALL = {"compile": compile_function, "run": run, "inspect": inspect_file, "devices": list_devices}
