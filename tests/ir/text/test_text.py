"""The IR's text form: what the printer writes parses back, and the parser refuses what is not valid."""

import math

import numpy as np
import pytest

import rudac as rd
from rudac import Mut, Tensor, f32
from rudac.dsl import entry
from rudac.ir.interpret.interpreter import interpret
from rudac.ir.text.parser import parse
from rudac.ir.text.printer import to_text

TEXT = """\
program "triangle" (%0: i64) {
  %1 = le i64(0), %0 : bool
  require %1 <message = "the count must not be negative">
  %2 = alloc i64(4) : buffer<i64>
  %3 = view %2, bool(true), i64(0), i64(4), i64(1) : view<i64, 1>
  launch i64(1), i64(1), i64(1) <name = "sum"> {
    %4 = iota : tile<i64, 4>
    %5 = for i64(0), %0, i64(1), %4 : tile<i64, 4> (%6: i64, %7: tile<i64, 4>) {
      %8 = add %7, %6 : tile<i64, 4>
      yield bool(true), %8
    }
    store %3, i64(0), %5, bool(true)
    yield
  }
  yield %3
}
"""


def test_text_parses_runs_and_prints_back():
    program = parse(TEXT)
    assert interpret(program, [np.int64(5)])[0].tolist() == [10, 11, 12, 13]
    assert to_text(program) == TEXT
    with pytest.raises(rd.ArgumentError, match="must not be negative"):
        interpret(program, [np.int64(-1)])


def test_traced_programs_survive_the_round_trip(monkeypatch):
    @rd.launch
    def kernel(x: Tensor[f32], out: Mut[Tensor[f32]]):
        t = x.load((rd.CUBE_POS, 0), (2, 2), fill=math.nan) + x.gather(rd.arange(2), fill=-math.inf)
        for i in range(rd.CUBE_COUNT):
            if x[0, i] > 1e-30:
                t[i] = rd.cumsum(t @ t.T, 0).max(1)
        out.store((0, 0), rd.concatenate((t[::-1, :1], t[0][:, None] * -0.0), 1))
        out[0, 0] = rd.u64(x[0, 0]) + (2**64 - 1) + rd.bf16(0.5)

    @rd.program
    def program(x: Tensor[f32]):
        rd.require(len(x) == 2, 'a "quoted" line,\nand π')
        out = rd.empty(x.shape, f32)
        kernel(x, out, cubes=1)
        return out

    x, texts, trace = np.array([[1, 2], [3, 4]], np.float32), [], entry.trace
    expected = program(x, device="interpret")

    def through_text(*arguments):
        traced = trace(*arguments)
        texts.append(to_text(traced.program))
        traced.program.body = parse(texts[0]).body
        texts.append(to_text(traced.program))
        return traced

    monkeypatch.setattr(entry, "trace", through_text)
    assert rd.program(program.__wrapped__)(x, device="interpret").tobytes() == expected.tobytes()
    assert texts[0] == texts[1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("add %7, %6", "add %7, f32(1.0)", "'add' cannot take"),
        ("add %7, %6", "add %7", "'add' cannot take"),
        ("add %7, %6", "div %7, %6", "'div' cannot take"),
        ("add %7, %6 : tile<i64, 4>", "add %7, %6 : tile<i64, 5>", "'add' cannot take"),
        ("add %7, %6", "blend %7, %6", "'blend' is not an op of a kernel"),
        ("add %7, %6", "slice %7 <starts = [1], steps = [1]>", "'slice' cannot take"),
        ("add %7, %6", "cumsum %7 <axis = 1>", "'cumsum' cannot take"),
        ("iota : tile<i64, 4>", "iota : tile<i64, 0>", "'iota' cannot take"),
        ("iota : tile<i64, 4>", "alloc i64(4) : buffer<i64>", "'alloc' is not an op of a kernel"),
        ("le i64(0), %0 : bool", "cube_pos <axis = 0> : i64", "'cube_pos' is not an op of a program"),
        ("%0, i64(1), %4", "%0, i64(0), %4", "'for' cannot take"),
        ("%0, i64(1), %4", "%0, %0, %4", "'for' cannot take"),
        ("yield bool(true), %8", "yield bool(true), %6", "'for' cannot take"),
        ("i64(0), %5, bool(true)", "i64(0), %8, bool(true)", "not in scope"),
        ("i64(0), %5, bool(true)", "%5, bool(true)", "'store' cannot take"),
        ("require %1", "require %0", "'require' cannot take"),
        ("    yield\n", "", "must end with its only yield"),
        ("yield %3", "yield %0", "yields only views"),
        ("yield %3", "yield %9", "%9 is not defined"),
        ("%8 = add", "%4 = add", "%4 is defined twice"),
        ("alloc i64(4)", "alloc u8(256)", "256 does not fit u8"),
        ("alloc i64(4)", "alloc i64(0.5)", "line 4: 0.5 does not fit i64"),
        ("bool(true), %8", "bool(1), %8", "line 10: 1 does not fit bool"),
        ("view<i64, 1>", "view<i64, 999999999999>", "does not fit a view's rank"),
        ("view<i64, 1>", "view<i64, -1>", "does not fit a view's rank"),
        ("iota : tile<i64, 4>", "iota : tile<i64, 4, lanes 1>", "does not fit the tile's axes"),
        ('name = "sum"', 'name = "\\x"', "line 6: cannot read"),
        ('name = "sum"', 'name = "sum", name = "sum"', "given twice"),
        pytest.param("yield %3", "if %1 {\n" * 2000 + "}\n" * 2000, "nest too deeply", id="deep"),
        ("%4 = iota", "%4 iota", "invalid IR text"),
    ],
)
def test_invalid_ir_is_refused(old, new, message):
    assert TEXT.count(old) == 1
    with pytest.raises(rd.CompileError, match=message):
        parse(TEXT.replace(old, new))
