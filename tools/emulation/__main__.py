"""The host's side: it compiles each call of a case, sends it to the emulated Python, and checks what comes back."""

import argparse
import inspect
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

import rudac as rd
from rudac.check import CASES
from rudac.check.comparison import as_list


def start_worker(root: Path) -> subprocess.Popen[bytes]:
    folders = root / "packages", Path(rd.__file__).parents[1]
    environment = os.environ | {"PYTHONHOME": str(root / "usr"), "PYTHONPATH": os.pathsep.join(map(str, folders))}
    # SVE would only slow the emulator down, and several threads run the team whatever this machine has.
    qemu = [root / "usr/bin/qemu-aarch64-static", "-L", root, "-cpu", "max,sve=off,sme=off,pauth=off"]
    environment |= {"RUDAC_THREADS": "3", "OPENBLAS_NUM_THREADS": "1"}
    environment.pop("RUDAC_CPU", None)
    command = [*qemu, root / "usr/bin/python3.11", "-m", "tools.emulation.worker"]
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


class EmulatedCalls:
    def __init__(self, worker: subprocess.Popen[bytes], target: str, folder: Path) -> None:
        self._worker = worker
        self._target = target
        self._path = folder / "case.vmfb"

    def __call__(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> list[np.ndarray]:
        grid = {name: kwargs.pop(name) for name in ("cubes", "elements") if name in kwargs}
        units = kwargs.pop("units", 64 if "elements" in grid else None)
        rd.compile(function, *args, **kwargs, units=units, target=self._target).save(self._path)
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        arguments = {name: value for name, value in given.items() if isinstance(value, np.ndarray | rd.ops.Quantized)}
        pickle.dump((self._path, arguments, grid), self._worker.stdin)
        self._worker.stdin.flush()
        returned, afterwards = pickle.load(self._worker.stdout)
        if isinstance(returned, rd.RudacError):
            raise returned
        for name, value in arguments.items():
            if isinstance(value, np.ndarray):
                value[...] = afterwards[name]
        return as_list(returned)


def team_seconds(worker: subprocess.Popen[bytes]) -> float:
    """The time for which the runtime's own threads have run."""
    statuses = [path.read_text().split() for path in Path(f"/proc/{worker.pid}/task").glob("*/stat")]
    return sum(int(fields[13]) for fields in statuses if fields[1] == "(rudac-worker)") / os.sysconf("SC_CLK_TCK")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.emulation")
    parser.add_argument("root", type=Path, help="the folder that install.sh has filled")
    parser.add_argument("--target", default="aarch64-bf16")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD")
    options = parser.parse_args()
    with start_worker(options.root.resolve()) as worker, tempfile.TemporaryDirectory() as folder:
        runnable = pickle.load(worker.stdout)
        if options.target not in runnable:
            sys.exit(f"the emulated CPU runs only {', '.join(runnable)}")
        call = EmulatedCalls(worker, f"cpu:{options.target}", Path(folder))
        for name, case in CASES.items():
            if any(word in name for word in options.only):
                case(call)
                print(f"passed  {name}", flush=True)
        if options.only == [""] and not team_seconds(worker):
            sys.exit("the team of threads has done no work")
    sys.exit(worker.returncode)


main()
