"""Make the tables of docs/performance.md, and docs/performance.svg, from `results.json`.

The page's prose is written by hand. What lies between `<!-- generated: GROUP ... -->` and `<!-- end -->` is replaced by
a table of those groups' rows. In place of groups, `setups` asks for the list of what they ran on.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from benchmarks import plot, results
from benchmarks.results import Record, Run
from benchmarks.timing import TABLE_HEADER

DOCS = Path(__file__).parents[1] / "docs"
PAGE, PLOT = DOCS / "performance.md", DOCS / "performance.svg"

#: The group that `benchmarks.assembly` saves, whose records have columns of their own.
ASSEMBLY = "assembly"

_GENERATED = re.compile(r"(<!-- generated: ([\w ]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def _line(cells: Iterable[object]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def record_table(records: list[Record]) -> str:
    columns = list(records[0])
    lines = [_line(columns), "|---" * len(columns) + "|"]
    return "\n".join(lines + [_line(record.values()) for record in records])


def _timing_table(groups: list[str], runs: dict[str, Run]) -> str:
    lines = [_line(row.cells()) for group in groups if group in runs for row in runs[group].rows]
    if not lines:
        return "Nothing has been measured yet."
    return "\n".join([f"`python -m benchmarks {' '.join(groups)}`", "", TABLE_HEADER, *lines])


def _setups(runs: dict[str, Run]) -> str:
    groups_by_setup: dict[str, list[str]] = {}
    for group, run in runs.items():
        if group != ASSEMBLY:
            groups_by_setup.setdefault(run.setup, []).append(group)
    usual = max(groups_by_setup, key=lambda setup: len(groups_by_setup[setup]))
    lines = [f"Measured on {usual}."]
    for setup, groups in groups_by_setup.items():
        if setup != usual:
            lines.append(f"The rows of `{' '.join(groups)}` were measured on {setup}.")
    return "\n".join(lines)


def _content(names: list[str], runs: dict[str, Run]) -> str:
    if names == ["setups"]:
        return _setups(runs)
    if names == [ASSEMBLY]:
        run = runs[ASSEMBLY]
        return f"`python -m benchmarks.assembly`, with {run.setup}\n\n{record_table(run.records)}"
    return _timing_table(names, runs)


def render(page: str, runs: dict[str, Run]) -> str:
    """The page with its generated parts made afresh."""
    shown = {name for match in _GENERATED.finditer(page) for name in match[2].split()}
    if missing := runs.keys() - shown:
        raise ValueError(f"no table of {PAGE.name} shows {', '.join(sorted(missing))}")
    return _GENERATED.sub(lambda match: f"{match[1]}{_content(match[2].split(), runs)}\n\n{match[3]}", page)


def publish() -> None:
    runs = results.load()
    PAGE.write_text(render(PAGE.read_text(encoding="utf-8"), runs), encoding="utf-8")
    PLOT.write_text(plot.draw(runs), encoding="utf-8")


if __name__ == "__main__":
    publish()
