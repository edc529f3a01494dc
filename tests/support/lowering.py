"""Running the passes for a target, without IREE."""

from typing import NamedTuple
from unittest import mock

import rudac as rd
from rudac.ir.demands import demands
from rudac.ir.text.printer import to_text
from rudac.lower import pipeline


class Lowered(NamedTuple):
    ir: str
    shared_bytes: int


class _Stop(Exception):
    pass


def lowered(function, *arguments, **options):
    """What the passes make of the arguments of `rd.compile`."""
    transform = pipeline.transform

    def stop_after(program, machine):
        transform(program, machine)
        raise _Stop(Lowered(to_text(program), demands(program, machine).shared_bytes))

    with mock.patch.object(pipeline, "transform", stop_after):
        try:
            rd.compile(function, *arguments, **options)
        except _Stop as stop:
            return stop.args[0]
    raise AssertionError("the passes did not run")
