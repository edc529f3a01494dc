"""The performance page and its plot are made from the saved results."""

import shutil

import pytest

from benchmarks import plot, publish, results
from benchmarks.results import Run
from benchmarks.timing import Outcome, Row, race

REMEDY = "run python -m benchmarks.publish"


@pytest.fixture
def copies(tmp_path, monkeypatch):
    """The results, the page and the plot, where a test may change them."""
    for module, name in (results, "PATH"), (publish, "PAGE"), (publish, "PLOT"):
        original = getattr(module, name)
        monkeypatch.setattr(module, name, shutil.copyfile(original, tmp_path / original.name))


def test_the_page_is_current():
    page = publish.PAGE.read_text(encoding="utf-8")
    assert publish.render(page, results.load()) == page, REMEDY


def test_the_plot_is_current():
    assert plot.draw(results.load()) == publish.PLOT.read_text(encoding="utf-8"), REMEDY


def test_saving_a_group_replaces_only_its_rows(copies):
    before = results.load()
    rows = [Row("matmul, 9 cubed", 0.5, "x", floor=0.8, ours=10, peer=20, measure="GFLOP/s")]
    results.update({"matmul": Run.of_rows("an abacus", rows)})
    publish.publish()

    after = results.load()
    assert after.pop("matmul").rows == rows
    assert after == {group: run for group, run in before.items() if group != "matmul"}
    page = publish.PAGE.read_text(encoding="utf-8")
    assert "| matmul, 9 cubed | 10 against 20 GFLOP/s | 0.50x | >= 0.8, **missed** |" in page
    assert "The rows of `matmul` were measured on an abacus." in page
    assert before["matmul"].rows[0].case not in page
    assert "0.50x to 0.50x" in publish.PLOT.read_text(encoding="utf-8")


@pytest.mark.parametrize("flops", [0, 1e6])
def test_a_measured_row_survives_saving(flops, copies):
    row = race("nothing", lambda: None, lambda: None, seconds=0, floor=None, flops=flops, pause=0)
    results.update({"matmul": Run.of_rows("this machine", [row])})
    assert results.load()["matmul"].rows == [row]


def test_a_group_that_no_table_shows_is_refused():
    runs = results.load() | {"new_group": Run("this machine", [])}
    with pytest.raises(ValueError, match="new_group"):
        publish.render(publish.PAGE.read_text(encoding="utf-8"), runs)


def test_the_plot_has_a_line_only_for_groups_that_have_run():
    drawing = plot.draw({"linear": Run.of_rows("this machine", [Outcome(1, 2, 2, "ggml").row("a case", 1)])})
    assert [label for label in plot.LINES if f">{label}<" in drawing] == ["Linear layers"]
