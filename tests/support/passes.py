"""Testing a pass from text to text, and reading the code that a function comes to."""

import re
from textwrap import dedent
from unittest import mock

import rudac as rd
from rudac.ir.text.parser import parse
from rudac.ir.text.printer import to_text
from rudac.ir.verify import verify
from rudac.jit import building
from rudac.runtime.artifacts import description


def kernel(body):
    """A launch with the row-major views %x and %y. In `body`, T0 and T1 are square tiles with those lanes."""
    body = re.sub(r"\bT(\d)\b", r"tile<f32, 32x32, lanes \1>", re.sub(r"\bT\b", "tile<f32, 32x32>", body))
    return parse(f"""program "p" (%a: buffer<f32>, %b: buffer<f32>, %n: i64) {{
        launch %n, i64(1), i64(1) <name = "k"> {{
        %x = view %a, bool(true), i64(0), %n, %n, %n, i64(1) : view<f32, 2>
        %y = view %b, bool(true), i64(0), %n, %n, %n, i64(1) : view<f32, 2>
        {body.strip()}
        yield
        }}
        yield
        }}""")


def check(step, text, make=kernel):
    """Lines that start with - are only in the input, and those with + only in the output."""
    lines = dedent(text).splitlines()
    before, after = (make("\n".join(line.lstrip("+-") for line in lines if line[:1] != other)) for other in "+-")
    step(before)
    verify(before)
    assert to_text(before) == to_text(after)


def stages_of(function, *args, **kwargs):
    """`rd.compile` for a test that reads only text. IREE runs once, for `assembly`, and the artifact cannot be run."""
    with mock.patch.object(building, "_compiler", lambda *_: b""), mock.patch.object(description, "seal"):
        return rd.compile(function, *args, **kwargs)
