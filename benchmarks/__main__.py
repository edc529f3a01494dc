"""Run the benchmarks, and print a table. The exit status is 1 if a target was missed."""

import argparse
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import numba
import torch

from benchmarks.attention import (
    attention,
    attention_backward,
    attention_bf16,
    attention_masks,
    attention_memory,
    decode,
    real_layer,
)
from benchmarks.delta import delta, delta_decode, delta_training, gates
from benchmarks.gpu import gpu
from benchmarks.matmul import matmul
from benchmarks.models import alternating, qwen_decode, qwen_prefill, qwen_training, smol_decode, smol_prefill
from benchmarks.overheads import overheads
from benchmarks.programs import programs
from benchmarks.timing import Row, report
from benchmarks.units import units
from rudac.runtime.devices import host_target, thread_count

GROUPS = {
    group.__name__: group
    for group in (
        attention,
        attention_bf16,
        attention_backward,
        decode,
        attention_masks,
        attention_memory,
        real_layer,
        delta,
        delta_training,
        delta_decode,
        gates,
        qwen_prefill,
        qwen_decode,
        qwen_training,
        smol_prefill,
        smol_decode,
        alternating,
        matmul,
        units,
        programs,
        overheads,
        gpu,
    )
}


def run(name: str, seconds: float) -> Iterator[Row]:
    """A group draws the same inputs whichever groups ran before it."""
    torch.manual_seed(0)
    return GROUPS[name](seconds)


parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("groups", nargs="*", metavar="group", help=f"any of {', '.join(GROUPS)}; all by default")
parser.add_argument("--seconds", type=float, default=5, help="the least time to spend on each row")
options = parser.parse_args()
if unknown := set(options.groups) - GROUPS.keys():
    parser.error(f"there is no group named {', '.join(unknown)}")

torch.set_num_threads(thread_count())
numba.set_num_threads(thread_count())
named = re.search("model name.*: (.*)", Path("/proc/cpuinfo").read_text()) if os.path.exists("/proc/cpuinfo") else None
machine = named[1] if named else platform.machine()
rows = (row for name in options.groups or GROUPS for row in run(name, options.seconds))
sys.exit(report(f"{machine}, {host_target()}, {thread_count()} threads, torch {torch.__version__}", rows))
