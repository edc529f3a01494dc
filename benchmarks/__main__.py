"""Run the benchmarks, and print a table. The exit status is 1 if a target was missed."""

import argparse
import platform
import re
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import numba
import torch

from benchmarks import results
from benchmarks.attention import (
    attention,
    attention_backward,
    attention_bf16,
    attention_masks,
    attention_memory,
    decode,
    paged_decode,
    real_layer,
)
from benchmarks.compile_time import compile_time
from benchmarks.delta import delta, delta_decode, delta_training, gates, kda
from benchmarks.generation.groups import generation, generation_hybrid
from benchmarks.generation.linear import linear
from benchmarks.gpu import gpu
from benchmarks.kernels.recipes import recipes
from benchmarks.kernels.sorting import sorting
from benchmarks.matmul import batched_products, matmul, square_products, thin_products
from benchmarks.models import alternating, encoders, qwen, qwen_training, smol
from benchmarks.overheads import overheads
from benchmarks.programs import fusion, programs, short_axes
from benchmarks.publish import publish
from benchmarks.timing import Row, report
from benchmarks.training.groups import gradients
from benchmarks.units import units
from rudac.runtime.drivers.cpu import host_target
from rudac.runtime.drivers.workers import thread_count

GROUPS = {
    group.__name__: group
    for group in (
        attention,
        attention_bf16,
        attention_backward,
        decode,
        paged_decode,
        attention_masks,
        attention_memory,
        real_layer,
        delta,
        delta_training,
        delta_decode,
        kda,
        gates,
        smol,
        qwen,
        encoders,
        qwen_training,
        alternating,
        generation,
        generation_hybrid,
        linear,
        matmul,
        thin_products,
        batched_products,
        square_products,
        units,
        programs,
        fusion,
        short_axes,
        recipes,
        sorting,
        gradients,
        overheads,
        compile_time,
        gpu,
    )
}


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search("model name.*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return found[1] if found else platform.machine()


def installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "absent"


def describe_setup(seconds: float) -> str:
    hardware = f"{thread_count()} threads of {cpu_name()} ({host_target()})"
    if torch.cuda.is_available():
        hardware += f" and {torch.cuda.get_device_name()}"
    peers = "torch", "transformers", "onnxruntime", "openvino", "llama-cpp-python"
    packages = ", ".join(f"{name} {installed_version(name)}" for name in peers)
    return f"{hardware}, with {packages}, Python {platform.python_version()} and `--seconds {seconds:g}`"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="group", help=f"any of {', '.join(GROUPS)}; all by default")
    parser.add_argument("--seconds", type=float, default=5, help="the least time to spend on each row")
    parser.add_argument("--save", action="store_true", help="put the rows in results.json, and so in the manual")
    options = parser.parse_args()
    if unknown := set(options.groups) - GROUPS.keys():
        parser.error(f"there is no group named {', '.join(unknown)}")

    torch.set_num_threads(thread_count())
    numba.set_num_threads(thread_count())
    setup = describe_setup(options.seconds)

    def measure() -> Iterator[Row]:
        for group in options.groups or GROUPS:
            # A group draws the same inputs whichever groups ran before it.
            torch.manual_seed(0)
            rows = []
            for row in GROUPS[group](options.seconds):
                rows.append(row)
                yield row
            if options.save and rows:
                results.update({group: results.Run.of_rows(setup, rows)})
                publish()

    return 1 if report(setup, measure()) else 0


if __name__ == "__main__":
    sys.exit(main())
