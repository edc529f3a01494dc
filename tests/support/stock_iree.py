"""IREE's own tools, with nothing of rudac's in between."""

import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from unittest import mock

import iree.runtime
import numpy as np

import rudac as rd
from rudac.jit import building

_LOCAL = "--iree-hal-target-device=local"
BACKENDS = {
    "llvm-cpu": [_LOCAL, "--iree-hal-local-target-device-backends=llvm-cpu", "--iree-llvmcpu-target-cpu=host"],
    "vmvx": [_LOCAL, "--iree-hal-local-target-device-backends=vmvx"],
    "vulkan": ["--iree-hal-target-device=vulkan"],
    "cuda": ["--iree-hal-target-device=cuda", "--iree-cuda-target=sm_80"],
    "rocm": ["--iree-hal-target-device=hip", "--iree-rocm-target=gfx942"],
    "metal": ["--iree-hal-target-device=metal", "--iree-metal-compile-to-metallib=false"],
}


def _tool(name):
    return shutil.which(name, path=Path(sys.executable).parent)


def linalg_of(function, *args, **kwargs):
    """`rd.compile(...).linalg`, without the time that the artifact's own code takes."""
    with mock.patch.object(building, "build", lambda traces, **_: building.export_linalg(traces)):
        return rd.compile(function, *args, **kwargs)


def iree_compile(text, backend="llvm-cpu", *flags):
    """Adds only the flags that the text's first line asks for."""
    asked = [word for word in text.partition("\n")[0].split() if word.startswith("--")]
    command = [_tool("iree-compile"), "-", *BACKENDS[backend], *asked, *flags]
    run = subprocess.run(command, input=text.encode(), capture_output=True, timeout=600)
    assert not run.returncode, run.stderr.decode(errors="replace")[:3000]
    return run.stdout


@cache
def _local_device():
    """It is kept for ever, since a buffer that outlives its device is a segfault."""
    return iree.runtime.Config("local-sync")


def load(data, name):
    """A function of arrays that gives a list. What the call leaves in each argument's buffer is copied back."""
    config = _local_device()
    context = iree.runtime.SystemContext(config=config)
    context.add_vm_module(iree.runtime.VmModule.copy_buffer(context.instance, data))

    def call(*arguments):
        given = [iree.runtime.asdevicearray(config.device, x) if isinstance(x, np.ndarray) else x for x in arguments]
        try:
            returned = context.modules.module[name](*given)
        finally:
            for array, buffer in zip(arguments, given, strict=True):
                if isinstance(array, np.ndarray) and array.tobytes() != buffer.to_host().tobytes():
                    array[...] = buffer.to_host()
        results = returned if isinstance(returned, tuple) else [] if returned is None else [returned]
        return [np.array(result.to_host()) for result in results]

    return call


def run_module(path, function, *arguments, outputs=1, device="local-task"):
    """Returns the outputs, or the message of a refusal."""
    command = [_tool("iree-run-module"), f"--device={device}"]
    for at, argument in enumerate(arguments):
        if isinstance(argument, np.ndarray):
            np.save(path.parent / f"in{at}.npy", argument)
        command.append(f"--input=@in{at}.npy" if isinstance(argument, np.ndarray) else f"--input={argument}")
    command += [f"--module={path}", f"--function={function}", *(f"--output=@out{at}.npy" for at in range(outputs))]
    run = subprocess.run(command, cwd=path.parent, capture_output=True, text=True, timeout=60)
    return run.stderr if run.returncode else [np.load(path.parent / f"out{at}.npy") for at in range(outputs)]
