"""The command `rudac check`. Its docstring is its line in `rudac --help`."""

import os
import platform
from argparse import Namespace
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter

import numpy as np

import rudac as rd
from rudac import check as cases
from rudac.check.comparison import Case, as_list
from rudac.cli.reports import print_device
from rudac.errors import ArgumentError, DeviceError, RudacError
from rudac.runtime import process
from rudac.runtime.artifacts import probe
from rudac.runtime.devices import Device
from rudac.runtime.drivers import registry

_TIMING_SECONDS = 0.05


class _TimedCalls:
    """Runs each call once for its results, and then times it on copies that stay on the device."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.lines: list[str] = []

    def _on_device(self, argument: object) -> object:
        if isinstance(argument, rd.ops.Quantized):
            words, scales = (rd.to_device(array, self._device) for array in (argument.words, argument.scales))
            return replace(argument, words=words, scales=scales)  # type: ignore[arg-type]
        return rd.to_device(argument, self._device) if isinstance(argument, np.ndarray) else argument

    def __call__(self, function: Callable[..., object], /, *args: object, **kwargs: object) -> list[np.ndarray]:
        start = perf_counter()
        results = as_list(function(*args, **kwargs, device=self._device))
        first = perf_counter() - start
        if not self._device.is_interpreter:
            copies = list(map(self._on_device, args))
            named = {name: self._on_device(argument) for name, argument in kwargs.items()}
            timing = rd.benchmark(lambda: function(*copies, **named, device=self._device), _TIMING_SECONDS)
            self.lines.append(f"{function.__name__:<28}{timing.median * 1e3:9.3f} ms, after {first:.1f} s at first")
        return results


def _run(name: str, case: Case, device: Device) -> str:
    """Print a case's part of the report, and return its outcome."""
    calls, outcome = _TimedCalls(device), "passed"
    try:
        case(calls)
    except (AssertionError, RudacError) as error:
        message = error.message if isinstance(error, RudacError) else str(error)
        outcome = "skipped" if isinstance(error, DeviceError) and message.endswith("this device lacks") else "FAILED"
        calls.lines += message.splitlines()
    print(f"{outcome:<8}{name}", *(f"          {line}" for line in calls.lines), sep="\n", flush=True)
    return outcome


def _print_machine(device: Device) -> None:
    versions = rd.__version__, process.iree_release(), np.__version__, platform.python_version()
    print("rudac {}, IREE {}, NumPy {}, Python {}".format(*versions))
    print(f"{platform.platform()}, {os.cpu_count()} CPUs")
    print_device(device.name, device.machine, device.info.model if device.is_gpu else "")
    if device.is_gpu and (release := registry.get(device.driver).release()):
        print(f"  driver {release}")
    print(flush=True)


def check(options: Namespace) -> None:
    """Check the language and the ops on a device against NumPy, time them, and print a report."""
    words = options.only or [""]
    chosen = {name: case for name, case in cases.CASES.items() if any(word in name for word in words)}
    if not chosen:
        raise ArgumentError(f"no case has {' or '.join(words)} in its name", f"the cases are {', '.join(cases.CASES)}")
    device, start = rd.device(options.device), perf_counter()
    _print_machine(device)
    if device.is_gpu:
        wrong = probe.failures(device, device.machine)
        print(f"{'FAILED' if wrong else 'passed':<8}probe: {', '.join(wrong or probe.SUBJECTS)}", flush=True)
        if wrong:
            raise DeviceError(f"{device.name} failed the probe, so nothing else can run on it")
    outcomes = Counter(_run(name, case, device) for name, case in chosen.items())
    counts = ", ".join(f"{count} {outcome.lower()}" for outcome, count in outcomes.items())
    print(f"\n{counts}, in {perf_counter() - start:.0f} s")
    if outcomes["FAILED"]:
        raise DeviceError(f"{device.name} failed the check", "please paste the report into a bug")
