"""Random well-typed kernels, drawn by Hypothesis and compared across devices.

A kernel is the text of a module, whose `run(device)` launches it and returns its results.
`python -m tests.fuzz.random_kernels --help` describes the long run.
"""

from .number_rules import NumberWriter
from .plain import PlainWriter
from .programs import ProgramWriter
from .tiles import TileWriter
from .units import UnitWriter

WRITERS = {
    "unit": UnitWriter,
    "tile": TileWriter,
    "plain": PlainWriter,
    "numbers": NumberWriter,
    "program": ProgramWriter,
}
#: The kinds whose oracle is their own `run_in_python()`. For the others it is the interpreter.
JUDGED_IN_PYTHON = ("plain", "numbers", "program")
