"""From a trace to something that runs: through IREE and the disk cache, or in the interpreter."""

import hashlib
from collections.abc import Sequence
from dataclasses import astuple, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from rudac.dsl.entry import Traced
from rudac.errors import CompileError, DeviceError
from rudac.ir import faults
from rudac.ir.core import Program
from rudac.ir.demands import demands
from rudac.ir.interpret.interpreter import interpret
from rudac.ir.text.printer import to_text
from rudac.runtime import cache as disk
from rudac.runtime import description, operands
from rudac.runtime.artifact import Artifact
from rudac.runtime.devices import Device
from rudac.runtime.launcher import Executor, Launcher
from rudac.targets.machine import Demands


def _transform(traced: Traced) -> Demands:
    """Run the passes, and refuse what the machine cannot run."""
    from rudac.lower import pipeline

    pipeline.transform(traced.program, traced.machine)
    if shortfall := traced.machine.shortfall(needs := demands(traced.program)):
        raise DeviceError(f"'{traced.program.name}' needs {shortfall[0]}", shortfall[1])
    return needs


def build(traces: Sequence[Traced], dense: bool = False) -> Artifact:
    """Compile a trace for each target. The passes use their programs up. With `dense`, IREE's tools can call it too."""
    # A process that finds everything in the cache never loads the back end.
    from rudac.lower import iree, module

    signature, targets, parts = replace(traces[0].signature, units=None), [], []
    for traced in traces:
        program, machine, ir = traced.program, traced.machine, to_text(traced.program)
        if replace(traced.signature, units=None) != signature:
            raise CompileError(f"'{program.name}' has different results on {traces[0].machine} and {machine}")
        sites, needs = faults.Sites(program).table, _transform(traced)
        targets.append(description.describe_target(machine, needs, traced.signature.units, ir, sites if dense else []))
        messages = [faults.message(number, site if dense else None) for number, site in enumerate(sites)]
        parts.append(module.Part(program, machine, messages))
    refusals = sorted({op.attrs["message"] for x in traces for op in x.program.body.walk() if op.name == "require"})
    mlir = module.emit_module(parts, signature, description.describe(signature, targets, refusals), dense)
    ir = "\n".join(target["ir"] for target in targets)
    launches = max(len(traces[0].program.launches()), 1)
    flags = iree.flags_for([traced.machine.driver for traced in traces], len(mlir) // launches)
    return Artifact(description.seal(iree.compile_module(mlir, *flags)), ir, mlir, lambda: iree.assembly(mlir, *flags))


@cache
def _compiler_digest() -> str:
    """Changes with any source that turns IR into an artifact."""
    root = Path(__file__).parents[1]
    sources = sorted(path for folder in ("targets", "ir", "lower", "runtime") for path in (root / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def interpreter(program: Program, strict: bool) -> Executor:
    def execute(values: list[Any], size: int) -> list[Any]:
        arguments: list[Any] = []
        for value in values:
            if isinstance(value, tuple):
                layout, address = value
                span = operands.memory(address + layout.low, layout.span) if layout.span else bytearray()
                arguments += [np.frombuffer(span, layout.dtype.numpy), *map(np.int64, layout.numbers)]
            else:
                arguments.append(np.float64(value) if isinstance(value, float) else np.int64(value))
        return interpret(program, arguments, strict)

    return execute


def launcher(traced: Traced, device: Device) -> Launcher:
    if device.name == "interpret":
        if device.target:
            _transform(traced)
        return Launcher(traced.signature, interpreter(traced.program, device.strict), device)
    versions = description.iree_version(), _compiler_digest()
    sites = faults.Sites(traced.program)
    program = to_text(traced.program), list(sites.numbers.values())
    key = disk.key_of(program, traced.signature.to_json(), astuple(traced.machine), versions)
    return disk.fetch(key, device, lambda: build([traced])._data, sites.table)
