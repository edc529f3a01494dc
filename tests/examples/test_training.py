"""The recipe of a hybrid block that is trained with `rd.grad`."""

import runpy

import numpy as np
import pytest

from examples.training import hybrid
from tests.support import ROOT


def small():
    return hybrid.new_model(vocabulary=16, width=64, hidden=32), hybrid.counting(2, 6, 16, seed=0)


def test_a_step_lowers_the_loss():
    model, tokens = small()
    first, second = (hybrid.train_step(model, tokens, 0.1, device="interpret") for _ in range(2))
    assert second < 0.9 * first


def test_a_step_is_that_of_torch():
    pytest.importorskip("transformers")
    torch, torch_hybrid = map(pytest.importorskip, ("torch", "benchmarks.training.torch_hybrid"))
    model, tokens = small()
    copy = torch_hybrid.parameters(model)
    wanted = torch_hybrid.train_step(copy, torch.from_numpy(tokens), 1.0)
    np.testing.assert_allclose(hybrid.train_step(model, tokens, 1.0, device="interpret"), wanted, 1e-5)
    for ours, theirs in zip(model.weights(), (weight for group in copy for weight in group), strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), 0, 1e-5)


@pytest.mark.slow
def test_the_exported_step_learns(capsys):
    runpy.run_path(str(ROOT / "examples/training/hybrid.py"), run_name="__main__")
    assert "the loss fell" in capsys.readouterr().out
