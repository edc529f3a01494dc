"""Weights as IREE parameters."""

import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import rudac as rd
from rudac import Mut, Tensor, bf16, f32
from tests.support.devices import present


@rd.struct
class Layer:
    scale: Tensor[bf16]
    shift: Tensor[f32] | None


@rd.program
def apply(layers: tuple[Layer, ...], x: Tensor[f32], total: Mut[Tensor[f32]]) -> Tensor[f32]:
    for layer in layers:
        x = x * layer.scale.astype(f32)
        if layer.shift is not None:
            x = x + layer.shift
    total += x
    return x


X = np.arange(6, dtype=np.float32).reshape(2, 3)
SCALE = np.array([2, -1, 3], ml_dtypes.bfloat16)
#: One array stands twice, and another is not in C order.
LAYERS = Layer(SCALE, np.asfortranarray(X + 10)), Layer(SCALE, None)
EXPECTED = (X * [2, -1, 3] + X + 10) * [2, -1, 3]


@pytest.mark.parametrize(("device", "driver"), [("cpu", "local-task"), ("vulkan", "vulkan")])
def test_irees_runner_reads_the_weights_from_the_archive(device, driver, tmp_path):
    present(device)
    artifact = rd.compile(apply, rd.Parameters(LAYERS), X, X, target=device)
    artifact.save(tmp_path / "apply.vmfb")
    artifact.save_parameters(tmp_path / "apply.irpa")
    np.save(tmp_path / "x.npy", X)
    command = [shutil.which("iree-run-module", path=Path(sys.executable).parent), f"--device={driver}"]
    command += ["--module=apply.vmfb", "--function=apply", "--input=@x.npy", "--input=2x3xf32=1"]
    command += ["--output=@y.npy", "--output=@total.npy"]
    subprocess.run([*command, "--parameters=apply.irpa"], cwd=tmp_path, check=True)
    assert (np.load(tmp_path / "y.npy") == EXPECTED).all()
    assert (np.load(tmp_path / "total.npy") == EXPECTED + 1).all()

    without = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert without.returncode and "parameter" in without.stderr
    assert (rd.load(tmp_path / "apply.vmfb")(LAYERS, X, X.copy()) == EXPECTED).all()


def test_parameters_are_read_only_arrays():
    with pytest.raises(rd.ArgumentError, match="'total' is Mut"):
        rd.compile(apply, LAYERS, X, rd.Parameters(X))
    with pytest.raises(rd.ArgumentError, match=r"'layers\[0\].scale' .* must be a NumPy array"):
        rd.compile(apply, rd.Parameters([Layer(rd.Spec((3,), bf16), None)]), X, X)
