"""The modules through which host code hands numbers to Python. `rudac.ir.signature` says what it sends."""

import operator
import time

from rudac.ir.signature import APPEND, CLOCK
from rudac.runtime import process
from rudac.runtime.process import IreeObject


class Report(list[int]):
    """The numbers that host code has appended."""

    clock = staticmethod(time.perf_counter_ns)


def reporting_module(name: str, report: Report) -> IreeObject:
    """Its functions run no bytecode. That would handle a pending signal, and IREE would swallow the exception."""
    interface = process.iree().PyModuleInterface(name, lambda _: report)
    interface.export(APPEND, "0I_v", list.append)
    interface.export(CLOCK, "0v_I", operator.methodcaller("clock"))
    return interface.create()
