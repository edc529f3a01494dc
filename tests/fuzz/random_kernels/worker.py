"""Runs the long mode's kernels in another process, so that a crash or a hang is only a failure."""

import contextlib
import faulthandler
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import rudac as rd
from tests.support.devices import vulkan_at_rest

from . import JUDGED_IN_PYTHON
from .comparison import Comparison, lanes_for

#: A kernel that takes this many seconds counts as hung.
PATIENCE = 90
#: One tile kernel in four also runs in the interpreter as it is lowered for one of these.
GPU_TARGETS = ("cuda:sm_80", None, None, None, "cuda:sm_80", None, None, None, "vulkan:plane32", None, None, None)


def places(kind, seed):
    """The interpreter is left out where it is the oracle."""
    names = [device.name for device in rd.devices() if device.name != "interpret" or kind in JUDGED_IN_PYTHON]
    names += ["linalg"] * (kind == "program")
    return names + [target for target in [GPU_TARGETS[seed % len(GPU_TARGETS)]] if target and kind == "tile"]


def failures(kind, seed, source, names):
    """The error on each device that has one."""
    found, comparison = {}, None
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    for name in names:
        try:
            comparison = comparison or Comparison(kind, source)
            if name == "linalg":
                comparison.check_linalg(seed)
            else:
                device = rd.device("interpret", target=name) if name in GPU_TARGETS else rd.device(name)
                comparison.check(device, lanes_for(kind, seed))
        except Exception as error:
            found[name] = f"{type(error).__name__}: {str(error).strip()[:1000]}"
    faulthandler.cancel_dump_traceback_later()
    return found


class Worker:
    _resting = contextlib.ExitStack()

    def __init__(self):
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), self.start)

    @classmethod
    def start(cls):
        cls._resting.enter_context(vulkan_at_rest())

    def failures(self, kind, seed, source, names):
        try:
            return self.pool.submit(failures, kind, seed, source, names).result()
        except BrokenProcessPool:
            self.__init__()
            return dict.fromkeys(names, "Crash: the process died or hung")
