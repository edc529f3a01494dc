"""Watching the interpreter as it runs."""

import contextlib
from unittest import mock

from rudac.ir.interpret.interpreter import HostInterpreter
from rudac.ir.interpret.tile_interpreter import TileLaunch


@contextlib.contextmanager
def watching(name, observe):
    """Call `observe(op, *operands)` before each op of that name runs, on the host or in a tile kernel."""

    def watched(interpreter_class):
        execute = interpreter_class.execute

        def observing(interpreter, op, operands):
            if op.name == name:
                observe(op, *operands)
            return execute(interpreter, op, operands)

        return mock.patch.object(interpreter_class, "execute", observing)

    with watched(HostInterpreter), watched(TileLaunch):
        yield
