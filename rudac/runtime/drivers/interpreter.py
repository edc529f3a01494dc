"""Runs a program's IR in the interpreter, taking the same arguments as compiled code."""

import numpy as np

from rudac.errors import Location, in_user_code
from rudac.ir.core import Program
from rudac.ir.interpret.interpreter import interpret
from rudac.runtime import profiling
from rudac.runtime.drivers.interface import Argument, Executor
from rudac.runtime.operands import Operand


def _parameters(argument: Argument) -> list[np.ndarray | np.generic]:
    """The values of the IR's parameters that carry an argument."""
    if isinstance(argument, Operand):
        layout = argument.layout
        buffer = np.frombuffer(argument.span() if layout.span else bytearray(), layout.dtype.numpy)
        return [buffer, *map(np.int64, layout.numbers)]
    return [np.float64(argument) if isinstance(argument, float) else np.int64(argument)]


def interpreting(program: Program, strict: bool, is_kernel: bool = False) -> Executor:
    def observe(name: str, seconds: float, location: Location | None) -> None:
        profiling.record(name, seconds, None if is_kernel else in_user_code(location))

    def execute(arguments: list[Argument], size: int) -> list[object]:
        values = [value for argument in arguments for value in _parameters(argument)]
        return list(interpret(program, values, strict, observe if profiling.active.get() else None))

    return execute
