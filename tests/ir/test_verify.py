"""The verifier holds each op to its row of the table."""

import numpy as np
import pytest

import rudac as rd
from rudac.ir.interpret.interpreter import interpret
from tests.support.passes import kernel

TILE = "%t = load %x, i64(0), i64(0), f32(0.0) : T\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("%e = read %x, %n, %n <fast = true> : f32", "'read' has no attribute 'fast'"),
        ("%e = add %n, %n <in_bounds = true> : i64", "'add' has no attribute 'in_bounds'"),
        ("%e = read %x, %n, %n <in_bounds = 1> : f32", "needs true or false for 'in_bounds', not 1"),
        ("%e = read %x, %n, %n <site = true> : f32", "needs an integer for 'site', not True"),
        ("check bool(true) <problem = 3>", "needs a string for 'problem'"),
        ("%u = transpose %t <order = 1> : T", "needs a list of integers for 'order'"),
        ("%i = cube_pos <axis = 3> : i64", r"needs one of \(0, 1, 2\) for 'axis'"),
        ('%u = reduce %t <kind = "xor", axis = 0> : tile<f32, 32>', "needs one of .* for 'kind'"),
        ("%u = cumsum %t : T", "needs the attribute 'axis'"),
        ("%i = cube_pos : i64 {\nyield\n}", "'cube_pos' takes 0 region"),
        ("if bool(true) {\nyield\n}", "'if' takes 2 region"),
        ("sync_cube", "'sync_cube' is not an op of a kernel"),
        ("%c = retype %a : buffer<f32>", "'retype' is not an op of a kernel"),
        ("%p = dot %t, %t, f64(0.0) : T", "'dot' cannot take"),
        ("%p = dot %t, %t, %t, %t : T", "'dot' cannot take"),
    ],
)
def test_an_op_that_differs_from_its_row_is_refused(text, message):
    with pytest.raises(rd.CompileError, match=message):
        kernel(TILE + text)


@pytest.mark.parametrize("accumulator", ["%t", "f32(3.0)"])
def test_a_product_may_have_an_accumulator(accumulator):
    program = kernel(f"{TILE} %p = dot %t, %t, {accumulator} : T\n store %y, i64(0), i64(0), %p, bool(true)")
    x, y = np.full(1, 3, np.float32), np.zeros(1, np.float32)
    interpret(program, [x, y, np.int64(1)])
    assert y.tolist() == [12]
