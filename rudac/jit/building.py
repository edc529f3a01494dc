"""From a trace to something that runs: through IREE and the disk cache, or in the interpreter."""

import hashlib
import json
from dataclasses import astuple
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from rudac.dsl.entry import Traced
from rudac.errors import DeviceError
from rudac.ir.interpreter import interpret
from rudac.ir.machine import demands
from rudac.ir.printer import to_text
from rudac.runtime import artifact, operands
from rudac.runtime import cache as disk
from rudac.runtime.artifact import Artifact
from rudac.runtime.devices import Device
from rudac.runtime.launcher import Executor, Launcher


def build(traced: Traced, dense: bool = False) -> Artifact:
    """Compile a trace, whose program the passes use up. With `dense`, IREE's own tools can call it too."""
    # A process that finds everything in the cache never loads the back end.
    from rudac.lower import iree, module, pipeline

    program, machine, ir = traced.program, traced.machine, to_text(traced.program)
    pipeline.transform(program, machine)
    if shortfall := machine.shortfall(needs := demands(program)):
        raise DeviceError(f"'{program.name}' needs {shortfall[0]}", shortfall[1])
    refusals = sorted({op.attrs["message"] for op in program.body.walk() if op.name == "require"})
    description = artifact.describe(traced.signature, machine, needs, refusals)
    mlir = module.emit_module(program, traced.signature, machine, description, dense)
    return Artifact(artifact.seal(iree.compile_module(mlir)), ir, mlir, lambda: iree.assembly(mlir))


@cache
def _compiler_digest() -> str:
    """Changes with any source that turns IR into an artifact."""
    root = Path(__file__).parents[1]
    sources = sorted(path for folder in ("ir", "lower", "runtime") for path in (root / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _interpreter(traced: Traced, strict: bool) -> Executor:
    def execute(values: list[Any], size: int) -> list[Any]:
        arguments: list[Any] = []
        for value in values:
            if isinstance(value, tuple):
                layout, address = value
                span = operands.memory(address + layout.low, layout.span) if layout.span else bytearray()
                arguments += [np.frombuffer(span, layout.dtype.numpy), *map(np.int64, layout.numbers)]
            else:
                arguments.append(np.float64(value) if isinstance(value, float) else np.int64(value))
        return interpret(traced.program, arguments, strict)

    return execute


def launcher(traced: Traced, device: Device) -> Launcher:
    if device.name == "interpret":
        return Launcher(traced.signature, _interpreter(traced, device.strict), device)
    target = astuple(traced.machine)
    parts = [to_text(traced.program), traced.signature.to_json(), target, artifact.iree_version(), _compiler_digest()]
    key = hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:40]
    return disk.fetch(key, device, lambda: build(traced)._data)
