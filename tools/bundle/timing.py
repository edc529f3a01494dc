"""The GPU benchmarks, from a bundle's artifacts. The exit status is 1 if a target was missed."""

import sys

import torch

from benchmarks import gpu
from benchmarks.timing import report
from tools.bundle import store

store.install()
if store.IS_BUILDING:
    for driver in store.MACHINES.keys() - {"cpu"}:
        for group in gpu.GROUPS:
            assert not list(group(gpu.Bench(driver, 0, rehearsal=True)))
elif not torch.cuda.is_available():
    print("Nothing was timed: the peers need torch with CUDA.")
else:
    sys.exit(report(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", gpu.gpu(0.3)))
