"""Showing calls in `torch.profiler`. If that is running, the caller has imported torch, so this never does."""

import sys
from contextlib import AbstractContextManager


def is_running() -> bool:
    """Every call asks this. Another thread may be half way through importing torch."""
    profiler = sys.modules.get("torch.autograd.profiler")
    return profiler is not None and getattr(profiler, "_is_profiler_enabled", False)


def event(name: str) -> AbstractContextManager[object]:
    """Unlike `record_function`, this does not go through the dispatcher, and takes under a microsecond."""
    return sys.modules["torch"]._C._profiler._RecordFunctionFast(f"rudac.{name}")
