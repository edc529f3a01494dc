"""Running an artifact with IREE's own tool."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np


def run_module(path, function, *arguments, outputs=1):
    """Returns the outputs, or the message of a refusal."""
    command = [shutil.which("iree-run-module", path=Path(sys.executable).parent), "--device=local-task"]
    for at, argument in enumerate(arguments):
        if isinstance(argument, np.ndarray):
            np.save(path.parent / f"in{at}.npy", argument)
        command.append(f"--input=@in{at}.npy" if isinstance(argument, np.ndarray) else f"--input={argument}")
    command += [f"--module={path}", f"--function={function}", *(f"--output=@out{at}.npy" for at in range(outputs))]
    run = subprocess.run(command, cwd=path.parent, capture_output=True, text=True, timeout=60)
    return run.stderr if run.returncode else [np.load(path.parent / f"out{at}.npy") for at in range(outputs)]
