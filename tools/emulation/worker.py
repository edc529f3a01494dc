"""The emulated side: it loads and calls each artifact that stdin names, and writes the outcome to stdout."""

import pickle
import sys

import rudac as rd
from rudac.runtime.drivers.cpu import runnable_targets


def reply(message: object) -> None:
    pickle.dump(message, sys.stdout.buffer)
    sys.stdout.buffer.flush()


reply(runnable_targets())
while sys.stdin.buffer.peek(1):
    path, arguments, grid = pickle.load(sys.stdin.buffer)
    try:
        reply((rd.load(path)(**arguments, **grid), arguments))
    except rd.RudacError as error:
        reply((error, arguments))
