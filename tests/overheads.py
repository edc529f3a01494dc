"""A plugin for pytest that keeps a run from spending time on what is not being tested."""

import gc
import os

import pytest

from rudac.ir.accessors import bodies
from rudac.ir.verify import verify
from rudac.lower import pipeline


def _contents(program):
    """All that the verifier reads."""
    contents = []

    def add(block):
        values = [*block.params]
        for op in block.ops:
            contents.append((op, op.name, dict(op.attrs), len(op.args), len(op.results), len(op.regions)))
            values += op.args
            values += op.results
            for region in op.regions:
                add(region)
        contents.append((values, [value.type for value in values]))

    for body in bodies(program):
        add(body.body)
    return contents


class _VerifyChanges:
    """The IR is verified after every pass, but about half of the passes leave a given program as it was."""

    def __init__(self):
        self._valid = None

    def __call__(self, program):
        if (contents := _contents(program)) != self._valid:
            verify(program)
            self._valid = contents


def pytest_configure(config):
    pipeline.verify = _VerifyChanges()

    # These reach xdist's workers, and the processes that tests start. Without bytecode, each compiles all of rudac.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # Idle threads would spin on the cores of other workers.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    """Modules and tests last for the whole run, so the garbage collector need not look at them again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        session.config.add_cleanup(gc.unfreeze)
        gc.set_threshold(20_000)
        gc.enable()


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """Neighbouring tests share variants, so a worker takes one long stretch. When idle, it takes from another's.

    `--dist` cannot be in `addopts`, since a bundle has no xdist.
    """
    from xdist.scheduler import WorkStealingScheduling

    return WorkStealingScheduling(config, log) if config.getoption("dist") == "load" else None
