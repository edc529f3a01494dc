"""Functions in the IR: their text, their meaning, and moving code into and out of them."""

import numpy as np
import pytest

import rudac as rd
from rudac.ir.accessors import bodies, calls
from rudac.ir.effects import written_parameters
from rudac.ir.functions import Outliner, inline_calls, simplify_calls
from rudac.ir.interpret.interpreter import interpret
from rudac.ir.rewriter import rewrite_host
from rudac.ir.text.parser import parse
from rudac.ir.text.printer import to_text
from rudac.ir.verify import verify
from rudac.lower.passes.checks import number_sites

CALLING = """\
function @0 "put" (%0: buffer<i64>, %1: i64, %2: i64) {
  launch i64(1), i64(1), i64(1) <name = "put"> {
    %3 = view %0, bool(true), i64(0), i64(4), i64(1) : view<i64, 1>
    write %3, %1, %2
    yield
  }
  %4 = add %1, i64(1) : i64
  yield %4
}
function @1 "twice" (%0: buffer<i64>, %1: buffer<i64>, %2: i64) {
  %3 = call %1, %2, i64(7) <callee = @0> : i64
  %4 = call %1, %3, i64(7) <callee = @0> : i64
  yield
}
program "p" (%0: buffer<i64>, %1: buffer<i64>, %2: i64) {
  call %0, %1, %2 <callee = @1>
  yield
}
"""


def result_of(program, dtype=np.int64):
    verify(program)
    out = np.zeros(4, dtype)
    interpret(program, [np.zeros(4, dtype), out, np.int64(1)])
    return out.tolist()


def test_text_reads_back():
    assert to_text(parse(CALLING)) == CALLING


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("%3, i64(7) <callee = @0>", "%3, i64(7) <callee = @1>", "@1 is not defined"),
        ("function @1", "function @0", "@0 is defined twice"),
        ("callee = @1", "callee = 1", "needs a function"),
        ("call %0, %1, %2", "call %0, %2, %2", "'call' cannot take"),
        ("%4 = add %1, i64(1) : i64", "%4 = alloc %1 : buffer<i64>", "'call' cannot take"),
    ],
)
def test_a_wrong_call_is_refused(old, new, message):
    with pytest.raises(rd.CompileError, match=message):
        parse(CALLING.replace(old, new))


@pytest.mark.parametrize(("change", "parameters"), [(verify, [3, 3, 3]), (simplify_calls, [3, 2]), (inline_calls, [3])])
def test_inlining_keeps_the_meaning(change, parameters):
    program = parse(CALLING)
    change(program)
    assert [len(body.body.params) for body in bodies(program)] == parameters
    assert result_of(program) == [0, 7, 7, 0]
    assert written_parameters(program) == {program.body.params[1]}


@pytest.mark.parametrize(("lift_floats", "functions"), [(False, 2), (True, 1)])
def test_equal_code_shares_a_function(lift_floats, functions):
    pieces = [
        f"""%at{at} = add %n, i64({at}) : i64
        launch i64(1), i64(1), i64(1) <name = "k"> {{
        %sum{at} = add %wide, f32({number}) : f32
        write %y, %at{at}, %sum{at}
        yield
        }}"""
        for at, number in enumerate([1.0, 1.0, 2.0])
    ]
    program = parse(f"""program "p" (%a: buffer<f32>, %b: buffer<f32>, %n: i64) {{
        %y = view %b, bool(true), i64(0), i64(4), i64(1) : view<f32, 1>
        %narrow = cast %n : f16
        %wide = cast %narrow : f32
        {chr(10).join(pieces)}
        yield
        }}""")
    number_sites(program)
    outliner = Outliner()
    for op, rewriter in rewrite_host(program):
        if op.name == "launch":
            rewriter.erase()
            outliner.outline(rewriter, "k", [op], lift_floats)
    assert len(bodies(program)) == 1 + functions
    # The host cannot compute what comes from an f16, so the function does.
    assert not any(arg.defined_by("cast") for call in calls(program) for arg in call.op.args)
    assert result_of(program, np.float32) == [0, 2, 2, 3]
