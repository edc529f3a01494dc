"""Runs one seed's program in torch, and its `rd.vjp` on devices."""

import runpy
import tempfile
from pathlib import Path
from types import FunctionType

import numpy as np
import torch

import rudac as rd

from . import library, oracle
from .writer import GradientWriter

_IN_TORCH = {
    **vars(library),
    "rd": oracle.NAMESPACE,
    "bent": oracle.bent,
    "bumped": library.bumped.__wrapped__,
    "rolled": library.rolled.__wrapped__,
}


def _in_torch(program, variables, layout, case):
    """The gradient of each result, and then what should come of them: the results, the gradients, and `x`."""
    base, arguments = library.inputs(layout, *case)
    leaves = [torch.tensor(arguments[name].copy(), requires_grad=True) for name in "xy"]
    # The strides of `x` decide which of its reshapes are views.
    _, view = library.LAYOUTS[layout](*case[0])
    memory = oracle.new(torch.zeros(base.shape, dtype=torch.float64))
    x, y = oracle.Array(memory.memory, view(memory.positions)), oracle.new(leaves[1])
    x[...] = oracle.new(leaves[0])
    results = [result.value for result in FunctionType(program.__wrapped__.__code__, _IN_TORCH)(x, y, case[1])]
    numbers = np.random.default_rng(0)
    seeds = [numbers.uniform(-1, 1, result.shape) for result in results]
    total = sum((result * torch.as_tensor(seed)).sum() for result, seed in zip(results, seeds, strict=True))
    gradients = torch.autograd.grad(
        total + 0 * sum(map(torch.sum, leaves)), [leaves["xy".index(name)] for name in variables]
    )
    return seeds, [value.detach().numpy() for value in (*results, *gradients, x.value)]


def compare(seed, devices):
    """Returns how many comparisons there were. A case in which torch's numbers overflow has none."""
    writer = GradientWriter(seed)
    source = writer.source()
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "random_program.py")).write_text(source)
        program = runpy.run_path(str(path))["program"]
    variables = writer.pick(("x", "y"), ("y", "x"), ("x",), ("y",))
    backward = rd.vjp(program, variables, with_value=True)
    count = 0
    for case in writer.cases:
        seeds, wanted = _in_torch(program, variables, writer.layout, case)
        if not all(np.isfinite(array).all() for array in wanted):
            continue
        for device in devices:
            _, arguments = library.inputs(writer.layout, *case)
            found = [*backward(*seeds, **arguments, device=device), arguments["x"]]
            for ours, theirs in zip(found, wanted, strict=True):
                tolerance = 1e-9 * max(1, np.abs(theirs).max(initial=0))
                np.testing.assert_allclose(
                    ours, theirs, 0, tolerance, err_msg=f"{device}, {case}\n{source}", strict=True
                )
            count += 1
    return count
