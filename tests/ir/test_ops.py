"""A new row of the table of ops has to be complete, and the interpreter has to know it."""

import pytest

from rudac.ir import arithmetic
from rudac.ir.interpret.interpreter import HostInterpreter
from rudac.ir.interpret.tile_interpreter import PURE, TileLaunch
from rudac.ir.interpret.unit_interpreter import UnitLaunch
from rudac.ir.interpret.whole_tensors import ElementInterpreter
from rudac.ir.ops import CASTS, ELEMENTWISE, OPS, SITE, Level


def test_an_op_that_can_fault_can_have_a_site():
    assert all(SITE in row.attributes for row in OPS.values() if row.fault)


def test_every_elementwise_op_has_a_numpy_rule():
    assert arithmetic.RULES.keys() == ELEMENTWISE.keys() - CASTS


@pytest.mark.parametrize(
    ("level", "interpreter", "others"),
    [
        (Level.HOST, HostInterpreter, ()),
        (Level.TILE, TileLaunch, PURE),
        (Level.UNIT, UnitLaunch, ()),
        (Level.ELEMENT, ElementInterpreter, ()),
    ],
)
def test_the_interpreter_runs_exactly_the_ops_of_each_level(level, interpreter, others):
    methods = {name.removeprefix("run_") for name in dir(interpreter) if name.startswith("run_")}
    assert {*methods, *others, *ELEMENTWISE, "yield"} == {name for name, row in OPS.items() if level in row.level}
