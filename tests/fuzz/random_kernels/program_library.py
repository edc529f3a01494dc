"""What random programs call: kernels, each with its meaning in NumPy, and their inputs."""

from functools import partial
from types import FunctionType, SimpleNamespace

import numpy as np

import rudac as rd
from rudac import Mut, Tensor

TABLE = np.arange(40) * 7 % 11 - 5


@rd.launch
def running_rows(out: Mut[Tensor[int]]):
    for at in range(1, out.shape[1]):
        out[rd.CUBE_POS, at] += out[rd.CUBE_POS, at - 1]


@rd.launch
def add_tiles(out: Mut[Tensor[int]], other: Tensor[int]):
    at = 4 * rd.CUBE_POS
    out.store(at, out.load(at, 4) + other.load(at, 4, fill=7))


@rd.launch
def add_positions(out: Mut[Tensor[int]], factor: int):
    if rd.ABSOLUTE_POS < len(out):
        out[rd.ABSOLUTE_POS] += factor * rd.ABSOLUTE_POS


@rd.func
def bumped(x, amount):
    x += amount
    return x


@rd.program
def rolled(x: Mut[Tensor[int]]):
    x[1:] = x[:-1]


def _add_tiles(out, other, cubes):
    out += np.concatenate([other, np.full(len(out), 7)])[: len(out)]


def _topk(x, k, axis):
    positions = np.take(np.argsort(~x, axis, kind="stable"), range(k), axis).astype(int)
    return np.take_along_axis(x, positions, axis), positions


#: The globals of a program that NumPy runs. Nothing of the compiler takes part.
IN_NUMPY = {
    "rd": SimpleNamespace(**vars(np) | {"argsort": partial(np.argsort, kind="stable"), "topk": _topk}),
    "np": np,
    "TABLE": TABLE,
    "running_rows": lambda out, cubes: np.cumsum(out, 1, out=out),
    "add_tiles": _add_tiles,
    "add_positions": lambda out, factor, elements: np.add(out, factor * np.arange(len(out)), out=out),
    "bumped": bumped.__wrapped__,
    "rolled": rolled.__wrapped__,
}

#: How `x` lies in the array that holds it: that array's shape, and the view.
LAYOUTS = {
    "dense": lambda a, b, c: ((a, b, c), lambda base: base),
    "padded": lambda a, b, c: ((a, b, c + 2), lambda base: base[..., 1:-1]),
    "spaced": lambda a, b, c: ((a, b, 2 * c), lambda base: base[..., ::2]),
    "reversed": lambda a, b, c: ((a, b, c), lambda base: base[::-1, ::-1]),
    "transposed": lambda a, b, c: ((c, b, a), lambda base: base.T),
}


def inputs(layout, shape, n):
    """The array that holds `x`, and the arguments."""
    numbers, (outer, view) = np.random.default_rng(n), LAYOUTS[layout](*shape)
    base, y = numbers.integers(-9, 10, outer), numbers.integers(-9, 10, shape[1:])
    y.flags.writeable = False
    return base, {"x": view(base), "y": y, "n": n}


def outcomes(program, layout, cases, **options):
    """Each result and its shape, and all of the memory around `x`."""
    found = []
    for case in cases:
        base, arguments = inputs(layout, *case)
        results = program(**arguments, **options)
        found += [base, *map(np.array, results), *(np.array([*np.shape(result), -1]) for result in results)]
    return found


def in_numpy(program):
    return FunctionType(program.__wrapped__.__code__, {**IN_NUMPY, "__builtins__": __builtins__})
