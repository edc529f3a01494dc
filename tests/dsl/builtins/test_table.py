"""The table of builtins agrees with what `rudac` exports."""

from types import FunctionType

import rudac as rd
from rudac.dsl.builtins.table import RUDAC_BUILTINS


def test_every_exported_builtin_has_a_row():
    exported = [getattr(rd, name) for name in rd.__all__]
    functions = [value for value in exported if isinstance(value, FunctionType)]
    builtins = {function for function in functions if function.__module__.startswith("rudac.dsl.builtins.")}
    assert builtins == set(RUDAC_BUILTINS)
