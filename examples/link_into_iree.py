"""Links rudac's attention into a model that is written in MLIR. IREE's own tools then build the model and run it."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import rudac as rd

# Self-attention with a residual connection. It only declares `@attention`, which the export defines.
MODEL = """
!tokens = tensor<1x?x4x32xf32>

func.func private @attention(!tokens, !tokens, !tokens) -> !tokens

func.func @model(%x: !tokens) -> !tokens {
  %attended = func.call @attention(%x, %x, %x) : (!tokens, !tokens, !tokens) -> !tokens
  %sum = arith.addf %x, %attended : !tokens
  return %sum : !tokens
}
"""


def tool(folder: Path, name: str, *arguments: str) -> None:
    subprocess.run([Path(sys.executable).with_name(name), *arguments], cwd=folder, check=True)


def reference(x: np.ndarray) -> np.ndarray:
    scores = np.einsum("bqhd,bkhd->bhqk", x, x) / np.sqrt(x.shape[-1])
    weights = np.exp(scores - scores.max(-1, keepdims=True)) * np.tri(x.shape[1])
    return x + np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), x)


def main() -> None:
    spec = rd.Spec((1, "tokens", 4, 32), rd.f32)
    exported = rd.compile(rd.ops.attention, spec, spec, spec, causal=True).linalg
    x = np.random.default_rng(0).standard_normal((1, 100, 4, 32), np.float32)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "attention.mlir").write_text(exported)
        (folder / "model.mlir").write_text(MODEL)
        np.save(folder / "x.npy", x)
        tool(folder, "iree-link", "model.mlir", "--link-module=attention.mlir", "-o", "linked.mlir")
        tool(
            folder,
            "iree-compile",
            "linked.mlir",
            "--iree-hal-target-device=local",
            "--iree-hal-local-target-device-backends=llvm-cpu",
            "--iree-llvmcpu-target-cpu=host",
            # The first line of the export names the flags that it needs.
            "--iree-input-demote-f64-to-f32=false",
            "--iree-hal-link-executables=false",
            "-o=model.vmfb",
        )
        run = "--module=model.vmfb", "--device=local-task", "--function=model", "--input=@x.npy", "--output=@y.npy"
        tool(folder, "iree-run-module", *run)
        error = np.abs(np.load(folder / "y.npy") - reference(x.astype(np.float64))).max()
    print(f"the linked model is within {error:.1e} of NumPy")
    assert error < 1e-5


if __name__ == "__main__":
    main()
