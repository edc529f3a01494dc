"""Compares the MLIR that the working tree generates with that of a git revision.

The cases are the ops, the examples and random kernels. They come from the working tree, and both compilers get the
same ones. The revision's MLIR is kept in build/compare_mlir, so only the first comparison with it runs both.
"""

import argparse
import difflib
import io
import itertools
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tools.compare_mlir.cases import ROOT, STORE, Case, all_cases

#: How many lines of each difference are shown.
_DIFF_LINES = 30


def _git(*arguments: str) -> bytes:
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout


def _record(package_parent: Path, cases: list[Case], folder: Path) -> None:
    """Write the MLIR of each case that the folder lacks, with the `rudac` package that is in `package_parent`."""
    folder.mkdir(parents=True, exist_ok=True)
    missing = [case for case in cases if not (folder / case.filename).exists()]
    # An example would not compile again the ops that an earlier one had called, so each has a process of its own.
    batches = [[case] for case in missing if case.kind == "example"]
    batches.append([case for case in missing if case.kind != "example"])
    environment = os.environ | {"PYTHONPATH": f"{package_parent}{os.pathsep}{ROOT}"}
    command = [sys.executable, "-P", "-m", "tools.compare_mlir.record", str(folder)]
    for batch in filter(None, batches):
        subprocess.run(command, input=json.dumps(batch), text=True, env=environment, check=True)


def _record_revision(revision: str, cases: list[Case]) -> Path:
    commit = _git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}").decode().strip()
    with tempfile.TemporaryDirectory() as checkout:
        with tarfile.open(fileobj=io.BytesIO(_git("archive", commit, "rudac"))) as archive:
            archive.extractall(checkout, filter="data")
        _record(Path(checkout), cases, STORE / commit)
    return STORE / commit


def _differs(case: Case, before: Path, after: Path) -> bool:
    old, new = ((folder / case.filename).read_text() for folder in (before, after))
    if old != new:
        diff = difflib.unified_diff(old.splitlines(), new.splitlines(), "before", "after", n=2, lineterm="")
        print(f"{case.name} differs:", *(line[:200] for line in itertools.islice(diff, _DIFF_LINES)), sep="\n")
    return old != new


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.compare_mlir", description=__doc__)
    parser.add_argument("revision", help="such as HEAD or main")
    parser.add_argument("-k", metavar="REGEX", default="", help="only the cases whose names match")
    parser.add_argument("--kernels", type=int, default=300, help="how many random kernels (default: 300)")
    options = parser.parse_args()
    cases = all_cases(options.k, options.kernels)
    if not cases:
        parser.error(f"no case matches {options.k!r}")
    before = _record_revision(options.revision, cases)
    with tempfile.TemporaryDirectory() as after:
        _record(ROOT, cases, Path(after))
        different = [case.name for case in cases if _differs(case, before, Path(after))]
    print(f"{len(different)} of {len(cases)} cases differ", *different, sep="\n  ")
    return 1 if different else 0


if __name__ == "__main__":
    sys.exit(main())
