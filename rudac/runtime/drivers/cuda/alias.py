"""Lets IREE find NVIDIA's library.

IREE opens it as libcuda.so. Containers often have only libcuda.so.1, and a toolkit's libcuda.so may be a stub. But the
loader first looks among the libraries that are loaded. So this loads an empty one of that name, which depends on the
real one.
"""

import sys
from functools import cache

from rudac.runtime.drivers import elf
from rudac.runtime.drivers.cuda import api


@cache
def load_alias() -> None:
    """Raises `OSError` if NVIDIA's library is not there."""
    api.library()
    if sys.platform == "linux":
        elf.load_alias("libcuda.so", api.LIBRARY, {})
