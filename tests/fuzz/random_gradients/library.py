"""What random programs call, and their inputs."""

import numpy as np

import rudac as rd
from rudac import Mut, Tensor, f64
from tests.fuzz.random_kernels.program_library import LAYOUTS

TABLE = np.cos(np.arange(60.0))
IDS = np.array([[3, 0, 3], [7, 1, 4]])


@rd.func
def bumped(x, amount):
    x += amount
    return x


@rd.program
def rolled(x: Mut[Tensor[f64]]):
    x[1:] = x[:-1] * x[1:]


@rd.func
def bent(a, b):
    """For `rd.elementwise`: it branches, and its loop depends on the element."""
    total = a * b
    for _ in range(2 if a > 0.1 else 1):
        total = rd.sin(total) + b
    if b > 0.2:
        return total * a
    return total


def inputs(layout, shape, n):
    """The array that holds `x`, and the arguments."""
    numbers, (outer, view) = np.random.default_rng(n), LAYOUTS[layout](*shape)
    base, y = numbers.uniform(-1, 1, outer), numbers.uniform(-1, 1, shape[:0:-1] if n % 2 else shape[1:])
    y.flags.writeable = False
    return base, {"x": view(base), "y": y.T if n % 2 else y, "n": n}
