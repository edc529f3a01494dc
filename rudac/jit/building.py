"""From a call to something that runs: through IREE and the disk cache, or in the interpreter.

`rudac.lower` is imported where it is used, so that a process that finds everything in the cache never loads it.
"""

import gc
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

from rudac.dsl import entry
from rudac.dsl.declare.definitions import Decorated
from rudac.dsl.entry import Pin, Traced
from rudac.dsl.state.guards import Guards
from rudac.errors import ArgumentError, CompileError, DeviceError
from rudac.ir import faults
from rudac.ir.accessors import bodies, launches
from rudac.ir.demands import demands
from rudac.ir.functions import copy_program
from rudac.ir.text.printer import to_text
from rudac.jit import progress, toolchain
from rudac.jit.records.store import Call, Records
from rudac.jit.sizing import sizing_parameters
from rudac.runtime.artifacts import cache as disk_cache
from rudac.runtime.artifacts import description
from rudac.runtime.artifacts.archive import Weights
from rudac.runtime.artifacts.artifact import Artifact
from rudac.runtime.artifacts.description import Description, Target
from rudac.runtime.devices import Device
from rudac.runtime.drivers import native
from rudac.runtime.drivers.interpreter import interpreting
from rudac.runtime.launcher import Launcher
from rudac.targets.machine import Demands, Machine


class Compiler(Protocol):
    """Turns MLIR into the contents of a `.vmfb` file, as `iree-compile` does with these flags."""

    def __call__(self, mlir: str, /, *flags: str) -> bytes: ...


_compiler: Compiler | None = None


def set_compiler(compiler: Compiler | None) -> None:
    """Use another source of compiled code, such as a store of it. None goes back to IREE's compiler."""
    global _compiler
    _compiler = compiler


class Prepared(NamedTuple):
    """What runs a call. It serves any other in which the guards hold, and each pin has its value."""

    guards: Guards
    pins: dict[Pin, float]
    launcher: Launcher


class Lowered(NamedTuple):
    """The input of IREE's compiler."""

    mlir: str
    flags: tuple[str, ...]
    description: Description


@progress.showing("running the passes")
def _transform(traced: Traced) -> Demands:
    """Run the passes on a trace's program, in place, and refuse what the machine cannot run."""
    from rudac.lower import pipeline

    pipeline.transform(traced.program, traced.machine)
    needs = demands(traced.program, traced.machine)
    if shortfall := traced.machine.shortfall(needs):
        raise DeviceError(f"'{traced.program.name}' needs {shortfall.missing}", shortfall.remedy)
    return needs


@contextmanager
def _without_collections() -> Iterator[None]:
    """Lowering makes millions of objects that last, and the garbage collector would take a quarter of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collections()
def lower(traces: Sequence[Traced], standalone: bool = False) -> Lowered:
    """One module with each trace's code, for its machine. The passes change the traces' programs.

    A `standalone` module is for saving: it names the lines at which it faults, and IREE's tools can call it too.
    """
    from rudac.lower import iree, module
    from rudac.lower.host.stages import Tables

    first = traces[0]
    # A kernel's units may differ between machines, so each target has its own.
    signature = replace(first.signature, units=None)
    targets = []
    tables = []
    refusals = set()
    for traced in traces:
        program, machine = traced.program, traced.machine
        if replace(traced.signature, units=None) != signature:
            raise CompileError(f"'{program.name}' has different results on {first.machine} and {machine}")
        ir = to_text(program)
        sites = faults.Sites(program).table
        if signature.is_kernel:
            # Its launch stands at its `def`, but a profile shows the line that called it.
            sites = [site for site in sites if site.kind is not faults.SiteKind.LINE]
        needs = _transform(traced)
        cpu_features = () if machine.is_gpu else machine.cpu.required_features
        kernels = sorted({launch.name for body in bodies(program) for launch in launches(body)})
        saved_sites = sites if standalone else []
        targets.append(Target(machine, cpu_features, needs, traced.signature.units, ir, saved_sites, kernels))
        tables.append((sites, kernels))
        refusals |= {op.attrs["message"] for body in bodies(program) for op in body.body.walk() if op.name == "require"}

    signature = replace(signature, sizing=sizing_parameters([traced.program for traced in traces], signature))
    described = Description(description.iree_version(), targets, signature, sorted(refusals))
    parts = [
        module.Part(traced.program, traced.machine, Tables(sites, kernels, described.refusals))
        for traced, (sites, kernels) in zip(traces, tables, strict=True)
    ]
    with progress.showing("writing MLIR"):
        mlir = module.emit_module(parts, signature, described.to_text(), standalone, native.runs_host_code())
    kernel_size = len(mlir) // max(sum(len(launches(body)) for body in bodies(first.program)), 1)
    return Lowered(mlir, iree.flags_for([traced.machine.driver for traced in traces], kernel_size), described)


def export_linalg(traces: Sequence[Traced]) -> str:
    """The traces as linalg on tensors. Their launches are lowered for their machines."""
    from rudac.lower import pipeline
    from rudac.lower.tensor.linalg.module import export

    signature = traces[0].signature
    with progress.showing(f"exporting {signature.name} as linalg"):
        # Stock IREE cannot make valid SPIR-V of cooperative matrices.
        programs = {replace(traced.machine, matrix_shapes=()): traced.program for traced in traces}
        return export(programs, signature, pipeline.transform)


def build(traces: Sequence[Traced], standalone: bool = False, weights: Weights | None = None) -> Artifact:
    """Lower the traces, and compile the result."""
    from rudac.lower import iree

    # The passes change the programs, and the export starts from what was traced.
    originals = [replace(traced, program=copy_program(traced.program)) for traced in traces if standalone]
    mlir, flags, described = lower(traces, standalone)
    compile_module = _compiler or iree.compile_module
    with progress.showing("running IREE"):
        data = description.seal(compile_module(mlir, *flags))

    @progress.showing(f"compiling {described.signature.name} to assembly, running IREE")
    def disassemble() -> str:
        return iree.assembly(mlir, *flags)

    return Artifact(data, described.ir, mlir, disassemble, partial(export_linalg, originals), weights or {})


def _entry(traced: Traced) -> disk_cache.Entry:
    sites = faults.Sites(traced.program)
    key = disk_cache.key_of(
        to_text(traced.program),
        # The text has no lines in it, but they decide which ops share a site.
        list(sites.numbers.values()),
        sites.line_numbers,
        traced.signature.to_json(),
        toolchain.back_end(traced.machine),
    )
    return disk_cache.Entry(key, sites.table)


def interpreted(traced: Traced, device: Device) -> Launcher:
    if device.target:
        _transform(traced)
    execute = interpreting(traced.program, device.strict, traced.signature.is_kernel)
    return Launcher(traced.signature, execute, device)


@progress.showing("tracing")
def trace(function: Decorated, arguments: Mapping[str, object], machine: Machine, units: object) -> Traced:
    definition = function._definition
    if units is not None and definition.role == "program":
        raise ArgumentError(f"'{definition.name}' is a program, and takes no units= or elements=")
    return entry.trace(definition, arguments, machine, units)


def prepare(function: Decorated, arguments: Mapping[str, object], device: Device, units: object) -> Prepared:
    """The code for a call. A record finds it without a trace; failing that, the trace's IR may find it."""
    if device.is_interpreter:
        traced = trace(function, arguments, device.machine, units)
        return Prepared(traced.guards, traced.pins, interpreted(traced, device))
    records = Records(Call(function, arguments, units, device.machine))
    if (recalled := records.recall()) and (launcher := disk_cache.load(recalled.entry, device)):
        return Prepared(recalled.guards, recalled.pins, launcher)
    traced = trace(function, arguments, device.machine, units)
    proof = records.prove(traced)
    found = _entry(traced)
    launcher = disk_cache.fetch(found, device, lambda: build([traced])._data)
    if proof:
        records.save(proof, found)
    return Prepared(traced.guards, traced.pins, launcher)
