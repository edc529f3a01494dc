"""Compares random kernels of each kind in turn, on every device here, and goes on after a failure.

A kernel is named by its kind and seed. To see one that failed, made small: --kind KIND --seed SEED --shrink 200
"""

import argparse
import hashlib
import itertools
import os
import sys
import tempfile
import time
from collections import Counter

from . import JUDGED_IN_PYTHON, WRITERS
from .search import drawn, shrunk
from .worker import Worker, places


def compare(worker, kinds, first, count):
    seen, compared, failed = set(), Counter(), []
    for seed, kind in ((seed, kind) for seed in itertools.count(first) for kind in kinds):
        if len(seen) == count:
            break
        start, source = time.perf_counter(), drawn(kind, seed)
        # Kernels that differ only in their inputs count as one.
        digest = hashlib.sha256(source.partition("def run(")[0].encode()).hexdigest()[:12]
        if digest in seen:
            continue
        found = worker.failures(kind, seed, source, names := places(kind, seed))
        # The writers do not follow constants, so now and then an index comes to a negative one, which is refused.
        if found and all("does not count from the end" in error for error in found.values()):
            continue
        seen.add(digest)
        compared.update((kind, name) for name in ["", *names])
        verdict, seconds = "FAILED" if found else "agrees", time.perf_counter() - start
        print(f"{kind} {seed} {digest} {verdict} in {seconds:.1f} s on {' '.join(names)}", flush=True)
        for name, error in found.items():
            print(f"    {name}: {error}".replace("\n", "\n        "), flush=True)
        failed += [f"{kind} {seed}"] * bool(found)
    for kind in kinds:
        counts = ", ".join(f"{number} on {name}" for (of, name), number in compared.items() if of == kind and name)
        oracle = "CPython" if kind in JUDGED_IN_PYTHON else "the interpreter"
        print(f"{compared[kind, '']} distinct {kind} kernels, against {oracle}: {counts}")
    print(f"{len(failed)} of {len(seen)} failed", *failed, sep="; ")
    return bool(failed)


def shrink(worker, kind, seed, attempts):
    source = drawn(kind, seed)
    found = worker.failures(kind, seed, source, places(kind, seed))
    for name, error in itertools.islice(found.items(), 1):

        def fails_alike(other, name=name, error=error):
            return worker.failures(kind, seed, other, [name]).get(name, "").split(":")[0] == error.split(":")[0]

        source = shrunk(kind, seed, fails_alike, attempts)
        print(f"{name}: {worker.failures(kind, seed, source, [name]).get(name)}", file=sys.stderr)
    print(source)
    return bool(found)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz.random_kernels", description=__doc__)
    parser.add_argument("--count", type=int, default=300, help="how many distinct kernels to compare")
    parser.add_argument("--seed", type=int, default=0, help="the first seed of each kind")
    parser.add_argument("--kind", choices=WRITERS, help="only this kind")
    parser.add_argument("--shrink", type=int, metavar="N", help="print one kernel, after N tries to shrink its failure")
    options = parser.parse_args()
    if options.shrink is not None and not options.kind:
        parser.error("--shrink needs --kind")
    with tempfile.TemporaryDirectory() as os.environ["RUDAC_CACHE_DIR"]:
        if options.shrink is None:
            return compare(Worker(), [options.kind] if options.kind else [*WRITERS], options.seed, options.count)
        return shrink(Worker(), options.kind, options.seed, options.shrink)


if __name__ == "__main__":
    sys.exit(main())
