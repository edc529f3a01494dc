"""Apple's GPUs. Code is compiled for them, but none of it has run on one."""

from rudac.runtime.drivers.interface import CompileOnlyDriver


class MetalDriver(CompileOnlyDriver):
    name = "metal"
