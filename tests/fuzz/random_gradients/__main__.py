"""Compare the gradients of random programs with torch's."""

import argparse
import sys
import traceback

from .comparison import compare
from .writer import GradientWriter

parser = argparse.ArgumentParser(prog="python -m tests.fuzz.random_gradients", description=__doc__)
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--count", type=int, default=100)
parser.add_argument("--devices", nargs="+", default=["interpret", "cpu"])
parser.add_argument("--show", action="store_true", help="print each program")
options = parser.parse_args()

comparisons, failed = 0, []
for seed in range(options.first, options.first + options.count):
    if options.show:
        print(GradientWriter(seed).source())
    try:
        comparisons += compare(seed, options.devices)
    except Exception:
        failed.append(seed)
        print(f"seed {seed}:\n{traceback.format_exc(limit=-3)}", flush=True)
print(f"{comparisons} comparisons; failed seeds: {failed}")
sys.exit(bool(failed))
