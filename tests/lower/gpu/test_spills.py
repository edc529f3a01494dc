"""`ptxas` keeps the ops' tiles in registers. The forward delta rule includes the recurrent kernel."""

import itertools

import pytest

import rudac as rd
from rudac import bf16, f32, ops
from rudac.lower import iree
from tests.lower.gpu.inspection import assemble_ptx

#: The kernel with the most to hold. It alone is checked on every change.
HARDEST = "backward", 128, bf16, "sm_90"
#: With sm_90a's shared memory, the forward pass has a longer pipeline.
CASES = [
    pytest.param(*case, marks=pytest.mark.long if case == HARDEST else pytest.mark.slow)
    for case in (
        *itertools.product(("forward", "backward"), (64, 128), (bf16, f32), ("sm_80", "sm_90")),
        *itertools.product(["forward"], (64, 128), [bf16], ["sm_90a"]),
    )
]


@pytest.mark.parametrize(("direction", "size", "dtype", "architecture"), CASES, ids=str)
def test_the_delta_rule_does_not_spill(direction, size, dtype, architecture, tmp_path, monkeypatch):
    monkeypatch.setattr(iree, "_FLAGS", (*iree._FLAGS, f"--iree-hal-dump-executable-binaries-to={tmp_path}"))
    x, gate = rd.Spec(("b", "s", "h", size), dtype), rd.Spec(("b", "s", "h"), f32)
    if direction == "forward":
        op, specs, kernels = ops.chunk_gated_delta_rule, [x] * 3, ["recur", "solveall", "scan"]
    else:
        op, specs, kernels = ops.gated_delta_rule_backward, [x] * 4, ["solveall", "scan", "scanback", "addpartials"]
    rd.compile(op, *specs, gate, gate, normalize_qk=True, target=f"cuda:{architecture}")
    (ptx,) = tmp_path.glob("*.ptx")
    assert assemble_ptx(ptx.read_text(), architecture, tmp_path) == dict.fromkeys(kernels, 0)
