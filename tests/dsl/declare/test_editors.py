"""What an editor shows of rudac, and what a type checker says of a user's kernels."""

import re
import subprocess
import sys

import pytest

import rudac as rd
from tests.support import ROOT

KERNEL = """
import rudac as rd
from rudac import Mut, Tensor, f32

@rd.launch
def kernel(x: Tensor[f32], out: Mut[Tensor[f32]]) -> None:
    """


def typed(text):
    """The editor's view, with the cursor after the text."""
    jedi = pytest.importorskip("jedi")
    return jedi.Script(KERNEL + text, project=jedi.Project(ROOT), environment=jedi.InterpreterEnvironment())


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("rd.", rd.__all__),
        ("rd.ops.", rd.ops.__all__),
        ("x.", ["load", "store", "gather", "shape"]),
        ("x.load(0, 8).", ["sum", "max", "astype", "reshape"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_completions(text, names):
    assert set(names) <= {completion.name for completion in typed(text).complete()}


@pytest.mark.parametrize(
    ("call", "parameter"),
    [
        ("rd.ops.attention(", "causal"),
        ("rd.ops.causal_conv1d(", "weight"),
        ("rd.where(", "condition"),
        ("rd.sigmoid(", "x"),
        ("x.load(", "fill"),
    ],
)
def test_signatures_and_docstrings(call, parameter):
    signature = typed(call).get_signatures()[0]
    assert parameter in [each.name for each in signature.params]
    assert signature.docstring(raw=True)


def test_mypy_accepts_the_tutorials_and_finds_a_mistake(tmp_path):
    pytest.importorskip("mypy")
    # Under the project's own settings, this reuses the cache of its check. A user's file need not be as strict.
    lenient = "# mypy: allow-untyped-defs, allow-untyped-calls, allow-any-generics\n"
    for page in ROOT.glob("docs/tutorials/*.md"):
        source = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
        (tmp_path / f"tutorial_{page.name[0]}.py").write_text(lenient + source)
    (tmp_path / "mistake.py").write_text(KERNEL + "out.store(0)")
    run = subprocess.run([sys.executable, "-m", "mypy", tmp_path], cwd=ROOT, capture_output=True, text=True)
    errors = [line for line in run.stdout.splitlines() if ": error:" in line]
    assert len(errors) == 1 and "mistake.py" in errors[0] and '"tile"' in errors[0], run.stdout + run.stderr
