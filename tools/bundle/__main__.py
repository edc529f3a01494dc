"""`build` writes a bundle. In that folder, `run` checks and times it. Other arguments go to pytest."""

import argparse
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
_SOURCES = ("rudac", "tests", "examples", "benchmarks", "tools", "pyproject.toml", "README.md")
#: All are pure Python, so a copy runs on any version.
_CARRIED = ("pytest", "_pytest", "py", "pluggy", "iniconfig", "packaging", "pygments", "lark")


def _copy(source: Path, folder: Path) -> None:
    if source.is_dir():
        shutil.rmtree(folder / source.name, ignore_errors=True)
        shutil.copytree(source, folder / source.name, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        shutil.copy(source, folder)


def _fill(folder: Path, targets: list[str]) -> None:
    """Artifacts that are there already stay, so a second build compiles only what has changed."""
    shutil.rmtree(folder / "cache", ignore_errors=True)
    for name in "artifacts", "site":
        (folder / name).mkdir(parents=True, exist_ok=True)
    for name in _SOURCES:
        _copy(ROOT / name, folder)
    for name in _CARRIED:
        origin = Path(importlib.util.find_spec(name).origin)
        _copy(origin.parent if origin.name == "__init__.py" else origin, folder / "site")
    (folder / "targets.json").write_text(json.dumps(targets))


def _work(folder: Path, options: argparse.Namespace, arguments: list[str]) -> int:
    """Building and running take the same steps, so that the one makes all that the other asks for."""
    drivers = [target.partition(":")[0] for target in json.loads((folder / "targets.json").read_text())]
    paths = [str(folder), *filter(None, [os.environ.get("PYTHONPATH")]), *[str(folder / "site")] * options.bare]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "RUDAC_BUNDLE": options.command}
    environment["RUDAC_TEST_REQUIRE"] = ",".join(drivers)
    environment["RUDAC_TEST_GPUS"] = ",".join(driver for driver in drivers if driver != "cpu")
    steps = {"check": ["pytest", "-p", "tools.bundle.plugin", "-q", *arguments], "time": ["tools.bundle.timing"]}
    statuses = [
        subprocess.run([sys.executable, "-m", *command], cwd=folder, env=environment).returncode
        for step, command in steps.items()
        if options.only in (None, step)
    ]
    return int(any(statuses))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.bundle", description=__doc__, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    build, run = commands.add_parser("build"), commands.add_parser("run")
    build.add_argument("folder", type=Path)
    build.add_argument(
        "--target", action="append", help="one for each driver; cuda:sm_80 and vulkan:plane32 by default"
    )
    for command in build, run:
        command.add_argument("--only", choices=("check", "time"), help="take one of the two steps")
    options, arguments = parser.parse_known_args()
    options.bare = not all(map(importlib.util.find_spec, _CARRIED))
    if options.command == "run":
        if not (ROOT / "targets.json").exists():
            parser.error("this is not a bundle: go to the folder that `build` wrote")
        return _work(ROOT, options, arguments)
    folder = options.folder.resolve()
    if folder.exists() and any(folder.iterdir()) and not (folder / "targets.json").exists():
        parser.error(f"{folder} holds something other than a bundle")
    _fill(folder, options.target or ["cuda:sm_80", "vulkan:plane32"])
    return _work(folder, options, arguments)


if __name__ == "__main__":
    sys.exit(main())
