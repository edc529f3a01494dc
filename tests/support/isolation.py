"""Tests that run in a process of their own, where a crash or a hang is an ordinary failure."""

import functools
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect, /proc and fork")
_ERRORS = "ERROR", "Traceback", "Fatal", "Exception ignored", "leak"


def isolated(test):
    """The test's parameters reach it through `repr`. It has a cache of its own, and must end with no complaint."""

    @functools.wraps(test)
    def start(**parameters):
        script = f"import {test.__module__} as tests; tests.{test.__name__}.__wrapped__(**{parameters!r}); print('ran')"
        cache = Path(os.environ["RUDAC_CACHE_DIR"], os.urandom(8).hex())
        with subprocess.Popen(
            [sys.executable, "-X", "faulthandler", "-c", script],
            cwd=ROOT,
            env=os.environ | {"RUDAC_CACHE_DIR": str(cache)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        ) as process:
            try:
                output = process.communicate(timeout=180)[0]
            except subprocess.TimeoutExpired:
                # Each process of the group prints where it hangs.
                os.killpg(process.pid, signal.SIGABRT)
                output = process.communicate()[0]
        assert process.returncode == 0 and "ran\n" in output and not any(word in output for word in _ERRORS), output

    start.is_isolated = True
    return start
