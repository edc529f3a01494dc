"""Checking `rd.vjp` against central differences of the program itself, in f64."""

import numpy as np

import rudac as rd


def sample(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).uniform(-1, 1, shape)


def _results(program, arguments, device):
    copies = {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in arguments.items()}
    returned = program(**copies, device=device)
    return returned if isinstance(returned, tuple) else (returned,)


def assert_matches_differences(program, names, device="interpret", step=1e-6, tolerance=1e-6, **arguments):
    """Compares the derivative along one random direction for each variable. The differences run in the interpreter."""
    results = _results(program, arguments, "interpret")
    seeds = [sample(*result.shape, seed=at).astype(result.dtype) for at, result in enumerate(results)]
    given = {name: value.copy("K") if isinstance(value, np.ndarray) else value for name, value in arguments.items()}
    gradients = rd.vjp(program, names, results=len(seeds))(*seeds, **given, device=device)
    for name, gradient in zip(names, gradients, strict=True):
        x = arguments[name]
        assert (gradient.shape, gradient.dtype) == (x.shape, x.dtype)
        direction = sample(*x.shape, seed=9).astype(x.dtype)
        above, below = (_results(program, arguments | {name: x + h * direction}, "interpret") for h in (step, -step))
        wanted = sum((seed * (a - b)).sum() for seed, a, b in zip(seeds, above, below, strict=True)) / (2 * step)
        assert wanted != 0, f"the test does not depend on '{name}'"
        np.testing.assert_allclose((gradient * direction).sum(), wanted, tolerance, tolerance, err_msg=name)
