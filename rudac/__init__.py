"""rudac: write a kernel in Python, compile it through IREE, and run it with or without Python."""

from rudac import language as _language
from rudac import ops
from rudac.jit.gradients import grad, vjp
from rudac.jit.inputs import Parameters, Spec
from rudac.jit.kernel import compile
from rudac.jit.timing import Timing, benchmark
from rudac.jit.tuning import autotune
from rudac.language import *  # noqa: F403
from rudac.runtime.artifacts.artifact import Artifact, load
from rudac.runtime.device_arrays import DeviceArray
from rudac.runtime.devices import device, devices, synchronize
from rudac.runtime.interop.arrays import to_device
from rudac.runtime.profiling import Profile, profile

__version__ = "0.1.0"

__all__ = [
    "Artifact",
    "DeviceArray",
    "Parameters",
    "Profile",
    "Spec",
    "Timing",
    "autotune",
    "benchmark",
    "compile",
    "device",
    "devices",
    "grad",
    "load",
    "ops",
    "profile",
    "synchronize",
    "to_device",
    "vjp",
]
__all__ += _language.__all__
