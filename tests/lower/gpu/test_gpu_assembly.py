"""What CUDA's code for tile kernels looks like, and what `ptxas` says of it."""

import shutil

import pytest

from benchmarks.assembly import assemble
from tests.support.devices import unavailable


@pytest.mark.parametrize(
    ("case", "architecture"),
    [
        pytest.param("attention, size 128, causal", "sm_90", marks=pytest.mark.long),
        pytest.param("attention, size 64", "sm_80", marks=pytest.mark.long),
        ("matmul, tiles of 128 by 128 by 32", "sm_80"),
    ],
)
def test_products_run_on_tensor_cores(case, architecture, tmp_path):
    if not shutil.which("ptxas"):
        unavailable("tools", "ptxas is not on the PATH")
    found = assemble(case, architecture, tmp_path)
    assert all(name in found.ptx for name in ("mma.sync.aligned.m16n8k16", "ldmatrix.sync", "cp.async.cg"))
    assert ".local" not in found.ptx
    assert found.spilled_bytes == 0
