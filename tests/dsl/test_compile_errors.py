"""What the language refuses, and how it says so."""

import linecache
import runpy
import textwrap
from typing import TypeVar

import numpy as np
import pytest

import rudac as rd
from rudac import Array, Mut, f32

TEMPLATE = """\
import math
import numpy as np
import rudac as rd
from rudac import Mut, Tensor, f32, i32, u8, u32

@rd.struct
class Box:
    value: int

@rd.func
def helper(value: int, count: rd.Comptime[int] = 1):
    return value

@rd.launch
def fill(target: Mut[Tensor[f32]]):
    target[0] = 1

@rd.{role}
def subject(x: Tensor[f32], out: Mut[Tensor[i32]], n: int):
{body}
"""

#: A body, whose last line is at fault unless another ends in "#", and a part of the message.
KERNELS = [
    # Objects that hold a value of a branch that has ended.
    ("if n: r = range(n + 1)\nelse: return\nfor i in r: pass", "was made in a run-time branch"),
    ("if n: load = x[n + 1 :].load\nelse: return\nload(0, 4)", "was made in a run-time branch"),
    ("if n: text = f'{n + 1}'\nelse: return\nprint(text)", "was made in a run-time branch"),
    # A literal that may start a running total is still an int to the user.
    ("y = 1\ny //= u8", "'int' and"),
    ("y = 1\ny = y.max()", "'int' object has no attribute"),
    # Python that has no meaning here.
    ("f = lambda: 1", "lambda is not supported"),
    ("def inner(): pass", "nested def is not supported"),
    ("raise ValueError", "raise is not supported"),
    ("try: pass #\nfinally: pass", "'try' is not supported"),
    ("with x: pass", "'with' is not supported"),
    ("match n: #\n    case 1: pass", "'match' is not supported"),
    ("global total", "global is not supported"),
    ("del n", "del is not supported"),
    ("yield n", "'yield' is not supported"),
    ("n = rd.UNIT_POS", "not available in a tile kernel"),
    ("super().method()", "super is not supported"),
    ("for i in range(n): pass #\nelse: pass", "else clause"),
    ("while True: pass", "never ends"),
    ("math.factorial(n)", "must be known at compile time"),
    ("rd.ldexp(1.0, n / 2)", "exponent of ldexp must be an integer"),
    ("n is 1 + n", "only with None"),
    # Python that would mean something else if it were let through.
    ("items = [1] * 2\nitems += [n]", "cannot be changed in place"),
    ("items = [1]\nitems[0] = n", "cannot assign to an item"),
    ("later = (n * k for k in (1, 2))", "generator"),
    ("rd.zeros((2, 2))[[1, 0]]", "list cannot be a subscript"),
    ("x[[1, 0]]", "list cannot be a subscript"),
    ("x[-1]", "does not count from the end"),
    ("if rd.arange(4) > 1: pass", "no single truth value"),
    ("if x: pass", "no truth value"),
    ("a = b = Box(1)\nif n: a = Box(2)\nb.value = 3", "chosen or replaced"),
    ("if n: a = b = Box(1)\nelse: a = b = Box(2)\na.value = 3", "chosen or replaced"),
    # Types.
    ("i32(n) + u32(n)", "cannot mix i32 with u32"),
    ("u8(n) + 300", "300 does not fit u8"),
    ("out[0] = x[0]", "holds i32, and cannot take"),
    ("x[0] = 1", "read-only"),
    ("x[0.5]", "must be an integer"),
    ("x[0] & 1", "needs integers"),
    ("n >> -1", "negative shift count"),
    ("n ** n", "exponent"),
    ("rd.bitcast(n, f32)", "cannot bitcast"),
    ("rd.cast(n, 'f32')", "expected an element type"),
    ("x[0, 0]", "does not fit the f32 tensor 'x' with 1 axes"),
    ("helper(0.5)", "holds i64"),
    ("helper()", "missing a required argument"),
    ("rd.Tile(4)", "rd.Tile is an annotation"),
    ("Mut[Tensor[f32]](4)", "rd.Tensor is an annotation"),
    ("rd.exp((n, x))", "not (a value of type i64, the f32 tensor 'x' with 1 axes)"),
    ("rd.exp(x.load)", "not the method 'load'"),
    ("n + math.factorial(2000)", "an integer of 19053 bits does not fit i64"),
    ("Box(1).size", "no field or method 'size'"),
    # Variables.
    ("missing", "'missing' is not defined"),
    ("if n: y = 1\ny", "not assigned on every path"),
    ("for i in range(n): pass\ni", "not assigned on every path"),
    ("y = x[0]\nif n: y = n\ny", "of type i64 on one path and a value of type f32 on another"),
    ("y = x[0]\nfor i in range(n):\n    y = rd.f64(y) #", "on one path"),
    ("y = x if n else out", "a different tensor"),
    ("k = -1\nfor i in range(n):\n    x[k] + missing #\n    k = i", "'missing' is not defined"),
    # Comptime.
    ("rd.zeros(n)", "must be known at compile time"),
    ("rd.unroll(n)", "must be known at compile time"),
    ("helper(1, n)", "'count' must be known at compile time"),
    ("(1, 2)[n]", "must be known at compile time"),
    ("range(n)[0]", "it is a range with run-time bounds"),
    ("rd.static(x[0])", "cannot specialise"),
    ("rd.static_assert(x.ndim == 2, f'rank {x.ndim}')", "rank 1"),
    ("1 // 0", "by zero"),
    # Tiles.
    ("rd.zeros(3) + rd.zeros(4)", "do not broadcast"),
    ("rd.zeros((2, 3)) @ rd.zeros((2, 3))", "inner sizes differ"),
    ("rd.zeros(6).reshape(4, -1)", "cannot reshape"),
    ("rd.zeros(3)[3]", "out of range"),
    ("rd.zeros(3).sum(1)", "axis 1 is out of range"),
    ("rd.zeros(3)[2:2]", "empty"),
    ("rd.dot(rd.zeros(2), rd.zeros(2), np.ones(2))", "precision is None or"),
    ("rd.empty(3, f32)", "not available in a kernel"),
    ("fill(x, cubes=1)", "not available in a kernel"),
]

PROGRAMS = [
    ("n = 1 if x.sum() > 0 else 2", "no truth value"),
    ("rd.CUBE_POS", "not available in a program"),
    ("fill(x, cubes=1)", "'x' is read-only"),
    ("fill(out, cubes=1)", "holds i32, but must hold f32"),
    ("fill(rd.empty(1, f32))", "needs cubes="),
    ("fill(rd.empty(1, f32), cubes=1, units=0)", "must be positive"),
    ("fill(rd.empty(1, f32), cubes=np.ones(2), elements=1)", "not both"),
    ("rd.cumsum(x, np.ones(2))", "an axis must be an integer"),
]


def refusal(folder, role, body):
    path = folder / "subject.py"
    path.write_text(TEMPLATE.format(role=role, body=textwrap.indent(body, "    ")))
    subject, grid = runpy.run_path(str(path))["subject"], {"cubes": 1} if role == "launch" else {}
    with pytest.raises(rd.CompileError) as caught:
        subject(np.ones(4, np.float32), np.ones(4, np.int32), 2, device="interpret", **grid)
    assert caught.value.location.file == str(path)
    return caught.value


@pytest.mark.parametrize(
    ("role", "body", "message"), [("launch", *case) for case in KERNELS] + [("program", *case) for case in PROGRAMS]
)
def test_is_refused_at_its_line(role, body, message, tmp_path):
    error, lines = refusal(tmp_path, role, body), body.splitlines()
    assert message in error.message
    at_fault = next((line for line in lines if line.endswith("#")), lines[-1])
    assert error.location.text == "    " + at_fault


@pytest.mark.parametrize(
    ("role", "body", "message"),
    [
        ("launch", "return n", "returns a value"),
        ("program", "return n", "returns only tensors"),
    ],
)
def test_a_wrong_result_is_refused(role, body, message, tmp_path):
    assert message in refusal(tmp_path, role, body).message


def test_the_message_shows_the_calls_a_caret_and_a_remedy():
    @rd.func
    def inner(x):
        return len("é") + x[-1]

    @rd.func
    def outer(x):
        return 2 * inner(x)

    @rd.launch
    def kernel(x: Mut[Array[f32]]):
        x[0] = outer(x)

    with pytest.raises(rd.CompileError) as caught:
        kernel(np.ones(2, np.float32), cubes=1, device="interpret")
    line = inner.__wrapped__.__code__.co_firstlineno + 2
    assert str(caught.value).splitlines()[1:] == [
        f'  File "{__file__}", line {line + 8}, in kernel',
        "    x[0] = outer(x)",
        "           ^^^^^^^^",
        f'  File "{__file__}", line {line + 4}, in outer',
        "    return 2 * inner(x)",
        "               ^^^^^^^^",
        f'  File "{__file__}", line {line}, in inner',
        '    return len("é") + x[-1]',
        "                      ^^^^^",
        "hint: write x[len(x) - 1]",
    ]


def test_bad_parameters_are_refused_at_the_first_call():
    @rd.launch
    def untyped(n): ...

    @rd.launch
    def reserved(units: int): ...

    @rd.launch
    def mutable_scalar(n: Mut[int]): ...

    for kernel, message in [(untyped, "needs a type"), (reserved, "launch keyword"), (mutable_scalar, "can be Mut")]:
        with pytest.raises(rd.CompileError, match=message) as caught:
            kernel(1, cubes=1, device="interpret")
        assert f"def {kernel.__name__}(" in caught.value.location.text


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        ("1 / 0", "cannot evaluate the annotation '1 / 0': division by zero"),
        (np.ones(2), "needs a type"),
        (Array[np.ones(2)], "is not an element type"),
        (Array[TypeVar("T", int, str)], "'str'> is not an element type"),
    ],
)
def test_a_wrong_annotation_is_refused_at_its_parameter(annotation, message):
    @rd.launch
    def kernel(x: annotation): ...

    with pytest.raises(rd.CompileError, match=message) as caught:
        kernel(np.ones(2, np.int64), cubes=1, device="interpret")
    assert "def kernel(" in caught.value.location.text


def test_a_message_may_hold_any_character():
    @rd.program
    def program(n: int):
        rd.require(n > 0, "π \ud800")

    with pytest.raises(rd.ArgumentError, match=r"π \\ud800"):
        program(0)


def test_a_builtin_outside_a_kernel():
    with pytest.raises(rd.CompileError, match="only inside a kernel"):
        rd.zeros(3)


CELL = "@rd.launch\ndef kernel(out: rd.Mut[rd.Array[int]]):\n    out[0] = {}\n"


def test_without_source_the_error_names_the_way_out():
    scope = {"rd": rd}
    exec(CELL.format(1), scope)
    with pytest.raises(rd.CompileError, match=r"(?s)cannot find the source.*\.py file"):
        scope["kernel"](np.zeros(1, np.int64), cubes=1, device="interpret")


def test_a_kernel_redefined_in_a_notebook_cell_runs_the_newest(monkeypatch):
    scope, out = {"rd": rd}, np.zeros(1, np.int64)
    for value in (1, 2):
        # IPython keeps a cell's source in linecache, with no time stamp.
        text = CELL.format(value)
        monkeypatch.setitem(linecache.cache, "<cell>", (len(text), None, text.splitlines(True), "<cell>"))
        exec(compile(text, "<cell>", "exec"), scope)
        scope["kernel"](out, cubes=1, device="interpret")
        assert out[0] == value


@pytest.mark.parametrize(
    ("body", "remedy"),
    [
        ("rd.concatenat", "did you mean rd.concatenate?"),
        ("rd.sum(x.load(0, 4))", "t.sum()"),
        ("x.load(0, 4).to(i32)", "astype"),
        ("x[rd.arange(4)]", "x.gather"),
        ("t = x.load(0, 4)\nt[t > 0] = 0", "rd.where"),
        ("t = x.load(0, 4)\nt[::2] = 0", "rd.stack"),
        ("x.load(0, 4) * np.arange(4)", "Tensor argument"),
    ],
)
def test_a_habit_from_numpy_or_triton_gets_its_remedy(body, remedy, tmp_path):
    assert remedy in refusal(tmp_path, "launch", body).remedy
