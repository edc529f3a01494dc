"""The examples and the manual's snippets check their own results, and the manual's links and names are complete."""

import os
import re
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

import rudac as rd
from tests.support import ROOT, SELF_CONTAINED_EXAMPLES

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    """The shell blocks that use the product. The others install it, or run the benchmarks."""
    return [block for block in blocks(page, "sh") if re.search(r"^(rudac|iree-run-module) ", block, re.MULTILINE)]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"`[^`]+`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = (page.parent / path).resolve() if path else page
        yield target, anchor


LONG_EXAMPLES = "link_into_iree.py", "model_kernels.py", "ring_attention.py", "delta_rule.py"


@pytest.mark.parametrize(
    "path",
    [pytest.param(path, marks=[pytest.mark.long] * (path.name in LONG_EXAMPLES)) for path in SELF_CONTAINED_EXAMPLES],
    ids=lambda path: path.name,
)
def test_example(path, capsys):
    runpy.run_path(str(path), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(("name", "count"), [("recipes", 7), ("model_kernels", 6)])
def test_recipes_on_vulkan(name, count, vulkan, capsys):
    runpy.run_path(str(ROOT / f"examples/{name}.py"))["check"](vulkan)
    assert capsys.readouterr().out.count("largest error") == count


def test_the_manual_quotes_the_recipes_as_they_are():
    quoted, source = blocks(ROOT / "docs/recipes.md", "py"), (ROOT / "examples/model_kernels.py").read_text()
    assert len(quoted) >= 5 and [block for block in quoted if block not in source] == []


@pytest.mark.parametrize("page", [x for x in PAGES if blocks(x, "python") or commands(x)], ids=lambda page: page.name)
def test_snippets(page, tmp_path, monkeypatch):
    """A page's Python runs as one file, and then its commands run in the folder that it leaves."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(rd, "benchmark", partial(rd.benchmark, seconds=0))
    if source := "\n".join(blocks(page, "python")):
        assert "assert" in source
        for extra in re.findall(r"^\s*(?:import|from) (?:rudac\.)?(torch|transformers)\b", source, re.MULTILINE):
            pytest.importorskip(extra)
        Path("snippets.py").write_text(source)
        runpy.run_path(str(tmp_path / "snippets.py"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for block in commands(page):
        run = subprocess.run(["bash", "-ec", block], capture_output=True, text=True, timeout=300)
        assert run.returncode == 0, block + run.stderr


def test_links_resolve():
    for page in PAGES:
        for target, anchor in links(page):
            assert target.exists(), f"{page.name} links to {target}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {target.name}#{anchor}"
        for path in re.findall(r"`((?:examples|tests|benchmarks|tools)/[\w./]+)`", prose(page)):
            assert (ROOT / path).exists(), f"{page.name} names {path}"


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links(PAGES[0])}


def test_every_public_name_is_in_the_manual():
    code = " ".join(span for page in PAGES for span in re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.DOTALL))
    words = set(re.findall(r"\w+", code))
    # The manual shortens families: "`rd.plane_sum`, `_prod`", "each has `_X`, `_Y` and `_Z` forms" and "`i8` to `i64`".
    for stem, endings in re.findall(r"`rd\.([a-z]+)_\w+(?:\([^`]*\))?`((?: `_\w+(?:\([^`]*\))?`)+)", code):
        words |= {stem + ending for ending in re.findall(r"`(_\w+)", endings)}
    words |= {word + axis for word in words if word.isupper() for axis in {"_X", "_Y", "_Z"} & words}
    words |= {f"{kind}{bits}" for kind in "iu" for bits in (16, 32) if {f"{kind}8", f"{kind}64"} <= words}
    assert {*rd.__all__, *rd.ops.__all__} - words == set()
