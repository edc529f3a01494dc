"""The published figures, in `results.json`: for each group of benchmarks, its latest rows and what they ran on."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from benchmarks.timing import Row

PATH = Path(__file__).with_name("results.json")

Record = dict[str, str | float]


class Run(NamedTuple):
    """`setup` names the hardware, the versions and the options. A record of a timing has the fields of a `Row`."""

    setup: str
    records: list[Record]

    @classmethod
    def of_rows(cls, setup: str, rows: list[Row]) -> "Run":
        records = [{name: value for name, value in asdict(row).items() if value is not None} for row in rows]
        return cls(setup, records)

    @property
    def rows(self) -> list[Row]:
        return [Row(**record) for record in self.records]


def load() -> dict[str, Run]:
    return {group: Run(**run) for group, run in json.loads(PATH.read_text(encoding="utf-8")).items()}


def update(runs: dict[str, Run]) -> None:
    """Replace these groups' runs, and keep the others. Each record has a line of its own, so that diffs are legible."""
    entries = []
    for group, run in (load() | runs).items():
        records = ",\n".join(f"    {json.dumps(record)}" for record in run.records)
        entries.append(f'  "{group}": {{"setup": {json.dumps(run.setup)}, "records": [\n{records}\n  ]}}')
    PATH.write_text("{\n" + ",\n".join(entries) + "\n}\n", encoding="utf-8")
