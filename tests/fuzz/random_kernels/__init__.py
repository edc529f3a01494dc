"""Random well-typed kernels, drawn by Hypothesis and compared across devices.

A kernel is the text of a module, whose `run(device)` launches it and returns its results.
`python -m tests.fuzz.random_kernels --help` describes the long run.
"""

from .writers.number_rules import NumberWriter
from .writers.plain import PlainWriter
from .writers.programs import ProgramWriter
from .writers.tiles import TileWriter
from .writers.units import UnitWriter

WRITERS = {
    "unit": UnitWriter,
    "tile": TileWriter,
    "plain": PlainWriter,
    "numbers": NumberWriter,
    "program": ProgramWriter,
}
#: The kinds whose oracle is their own `run_in_python()`. For the others it is the interpreter.
JUDGED_IN_PYTHON = ("plain", "numbers", "program")
