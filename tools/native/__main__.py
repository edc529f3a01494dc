"""Build the runtime's native code again, after a change to its source or to IREE's version."""

from rudac.lower import iree
from rudac.runtime.drivers import native
from tools.native.module import MACHINES, source

for machine in MACHINES:
    native.path(machine.cpu.architecture).write_bytes(iree.compile_module(source(machine)))
