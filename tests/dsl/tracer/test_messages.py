"""The names in error messages, and what helps to debug a program."""

import runpy
import textwrap

import numpy as np
import pytest

import rudac as rd
from rudac import Tensor, f32

TEMPLATE = """\
import rudac as rd
from rudac import Tensor, f32, ops

@rd.struct
class Box:
    value: int

@rd.program
def subject(x: Tensor[f32], w: Tensor[f32]):
{body}
"""
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def error_of(body, folder):
    (path := folder / "subject.py").write_text(TEMPLATE.format(body=textwrap.indent(body, "    ")))
    with pytest.raises(rd.RudacError) as caught:
        runpy.run_path(str(path))["subject"](X, X.T, device="interpret")
    return caught.value


@pytest.mark.parametrize(
    ("body", "remedy"),
    [
        ("rd.onez(3)", "did you mean rd.ones?"),
        ("rd.zero_like(x)", "did you mean rd.zeros_like?"),
        ("rd.cube_pos", "did you mean rd.CUBE_POS?"),
        ("rd.mean(x)", "as in t.mean()"),
        ("rd.float32", "write rd.f32"),
        ("rd.program_id(0)", "rd.CUBE_POS_X"),
        ("rd.attention", "did you mean rd.ops.attention?"),
        ("ops.rmsnorm(x)", "did you mean ops.rms_norm?"),
        ("rd.qqq", "docs/language.md"),
        ("total = x\nreturn totl", "did you mean total?"),
        ("Box(1).valeu", "did you mean .value?"),
        ("breakpoint()", 'device="interpret"'),
    ],
)
def test_a_hint_has_the_nearest_real_name(body, remedy, tmp_path):
    assert remedy in error_of(body, tmp_path).remedy


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("hidden = x @ w\nbias = rd.zeros(5)\nreturn hidden + bias", "the shapes of 'hidden' and 'bias' do not"),
        ("return x @ w + rd.zeros(5)", "the shapes of 'x @ w' and 'rd.zeros(5)' do not"),
        ("normed = ops.rms_norm(x)\nreturn normed[4]", "on axis 0 of 'normed'"),
        ("scores = x * 2\nrow = scores[0]\nreturn row[7]", "on axis 0 of 'row'"),
        ("row = x[0]\nrow += 1", "'x' is read-only"),
    ],
)
def test_a_message_names_the_users_variable(body, message, tmp_path):
    assert message in error_of(body, tmp_path).message


@rd.program
def talkative(x: Tensor[f32]):
    y = x.copy()
    for row in range(len(x)):
        y[row] *= 2
        print(row, y[row], f"of {y.shape[0]}: {y.sum():.1f}")
    return y.sum()


def test_an_interpreted_program_prints_once(capsys):
    printed = "0 [0. 2. 4.] of 2: 18.0\n1 [ 6.  8. 10.] of 2: 30.0\n"
    talkative(X, device="interpret")
    assert capsys.readouterr().out == printed
    rd.grad(talkative, "x")(X, device="interpret")
    assert capsys.readouterr().out == printed
    with pytest.raises(rd.CompileError, match="print works only in the interpreter"):
        talkative(X)


def test_a_kernel_under_a_timing_command_says_why_it_has_no_source():
    scope = {}
    # This is how IPython compiles a cell that starts with %%time.
    exec(compile(TEMPLATE.format(body="    return x"), "<timed exec>", "exec"), scope)
    with pytest.raises(rd.CompileError, match=r"under %%time(.|\n)*a cell of its own"):
        scope["subject"](X, X, device="interpret")
