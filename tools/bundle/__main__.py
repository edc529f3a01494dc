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
_DEFAULT_TARGETS = ["cuda:sm_80", "vulkan:plane32"]
_SOURCES = ("rudac", "tests", "examples", "benchmarks", "tools", "pyproject.toml", "README.md")
#: The packages that the other machine may lack. All are pure Python, so a copy runs on any version.
_CARRIED = ("pytest", "_pytest", "py", "pluggy", "iniconfig", "packaging", "pygments", "lark")


def _copy(source: Path, folder: Path) -> None:
    if source.is_dir():
        shutil.rmtree(folder / source.name, ignore_errors=True)
        shutil.copytree(source, folder / source.name, ignore=shutil.ignore_patterns("__pycache__"))
    else:
        shutil.copy(source, folder)


def _installed(name: str) -> Path:
    """A package's folder, or a module's file."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        sys.exit(f"building a bundle needs {name}, which is not installed")
    origin = Path(spec.origin)
    return origin.parent if origin.name == "__init__.py" else origin


def _fill(folder: Path, targets: list[str]) -> None:
    """Artifacts that are there already stay, so a second build compiles only what has changed."""
    shutil.rmtree(folder / "cache", ignore_errors=True)
    for name in "artifacts", "site":
        (folder / name).mkdir(parents=True, exist_ok=True)
    for name in _SOURCES:
        _copy(ROOT / name, folder)
    for name in _CARRIED:
        _copy(_installed(name), folder / "site")
    (folder / "targets.json").write_text(json.dumps(targets))


def _environment(folder: Path, command: str) -> dict[str, str]:
    drivers = [target.partition(":")[0] for target in json.loads((folder / "targets.json").read_text())]
    paths = [str(folder)]
    if inherited := os.environ.get("PYTHONPATH"):
        paths.append(inherited)
    if not all(map(importlib.util.find_spec, _CARRIED)):
        paths.append(str(folder / "site"))
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "RUDAC_BUNDLE": command,
        "RUDAC_TEST_REQUIRE": ",".join(drivers),
        "RUDAC_TEST_GPUS": ",".join(driver for driver in drivers if driver != "cpu"),
    }


def _check_and_time(folder: Path, options: argparse.Namespace, pytest_arguments: list[str]) -> int:
    """Building and running take the same steps, so that the one makes all that the other asks for."""
    steps = {
        "check": ["pytest", "-p", "tools.bundle.plugin", "-q", "-m", "not slow", *pytest_arguments],
        "time": ["tools.bundle.timing"],
    }
    environment = _environment(folder, options.command)
    statuses = [
        subprocess.run([sys.executable, "-m", *command], cwd=folder, env=environment).returncode
        for step, command in steps.items()
        if options.only in (None, step)
    ]
    return 1 if any(statuses) else 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tools.bundle", description=__doc__, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    build = commands.add_parser("build")
    build.add_argument("folder", type=Path)
    build.add_argument(
        "--target", action="append", help=f"one for each driver; {' and '.join(_DEFAULT_TARGETS)} by default"
    )
    for command in build, commands.add_parser("run"):
        command.add_argument("--only", choices=("check", "time"), help="take one of the two steps")
    options, pytest_arguments = parser.parse_known_args()

    if options.command == "run":
        folder = ROOT
        if not (folder / "targets.json").exists():
            parser.error("this is not a bundle: go to the folder that `build` wrote")
    else:
        folder = options.folder.resolve()
        if folder.exists() and any(folder.iterdir()) and not (folder / "targets.json").exists():
            parser.error(f"{folder} holds something other than a bundle")
        _fill(folder, options.target or _DEFAULT_TARGETS)
    return _check_and_time(folder, options, pytest_arguments)


if __name__ == "__main__":
    sys.exit(main())
