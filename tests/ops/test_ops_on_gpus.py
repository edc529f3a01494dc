"""Every op once, forward and backward, as it is lowered for each GPU. `RUDAC_TEST_GPUS` runs all their tests on one."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rudac as rd
from rudac import ops
from rudac.runtime.drivers import registry
from tests.fuzz import random_attention
from tests.support import convolution, delta_rule, gates
from tests.support.devices import GPUS, present

BF16 = rd.bf16.numpy
#: The interpreter finds races in these.
LOWERED = ["cuda:sm_80", "vulkan:plane8", "vulkan:plane32", "vulkan:plane64"]


def attention_arrays(queries, keys, size, heads=(2, 1)):
    shapes = [(1, queries, heads[0], size)] * 2 + [(1, keys, heads[1], size)] * 2
    return gates.normal(*shapes, dtype=BF16)


@pytest.mark.parametrize("name", [*LOWERED, *GPUS])
def test_attention(name):
    sizes = (20, 140, 32, (1, 1)) if "cuda" in name else (17, 40, 4, (1, 1))
    random_attention.check(attention_arrays(*sizes), {"causal": True, "align": "bottom_right"}, present(name))


@pytest.mark.parametrize("name", ["cuda:sm_90", *GPUS])
def test_attention_with_options_and_when_decoding(name):
    documents = {"q_documents": np.int32([[0, 1, 1]]), "k_documents": np.int32([[0] * 10 + [1] * 15 + [-1]])}
    options = {"dropout": 0.25, "softcap": 5.0, "bias": gates.normal((3, 26), dtype=BF16)[0], **documents}
    random_attention.check(attention_arrays(3, 26, 24), options, present(name))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("cpu", marks=pytest.mark.long),
        *GPUS,
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("vulkan", "cuda:sm_90") if name not in GPUS),
    ],
)
@pytest.mark.parametrize(
    "size", [128, *(pytest.param(size, marks=[] if GPUS else pytest.mark.slow) for size in (64, 256))]
)
def test_attention_at_the_sizes_of_models(name, size):
    random_attention.check(attention_arrays(333, 333, size), {"causal": True}, present(name))


@pytest.mark.parametrize("name", [*LOWERED, *GPUS])
def test_delta_rule(name):
    tokens, size, chunk = (36, 16, 32) if "cuda" in name else (6, 4, 4)
    arrays = delta_rule.sample(1, tokens, 1, 1, size, size, BF16)
    delta_rule.check(*arrays, present(name), chunk_size=chunk, normalize_qk=True)


@pytest.mark.parametrize("name", [*LOWERED, *GPUS])
def test_gates_norm_and_convolution(name):
    device = present(name)
    grad, x, gate, z, weight = gates.normal(*[(3, 40)] * 3, 3, 40)
    gates.check_sigmoid(grad, x, gate, device)
    gates.check_softplus(grad, x, z, device)
    gates.check_norm(grad, x, gate, weight, device)
    convolution.check(*convolution.sample(1, 5, 6, 2), device, activation="silu")


@pytest.mark.parametrize("name", ["vulkan", "cuda"])
def test_device_arrays_chain_from_op_to_op(name, monkeypatch):
    x = gates.normal((1, 20, 1, 8))[0]
    device = present(name)
    there = rd.to_device(x, device)
    with monkeypatch.context() as patch:
        for copy in "upload", "download":
            patch.setattr(registry.get(name), copy, lambda *_: pytest.fail("a copy went through the host"))
        out = ops.sigmoid_gate(ops.attention(there, there, there), there)
    assert out.device == device
    wanted = random_attention.plain(x, x, x, x, np.float64)[0] / (1 + np.exp(-x))
    np.testing.assert_allclose(out.numpy(), wanted, atol=1e-5)


def test_stock_iree_runs_attention_on_vulkan(vulkan, tmp_path):
    x, spec = gates.normal((1, 20, 1, 8))[0], rd.Spec((1, 20, 1, 8), rd.f32)
    rd.compile(ops.attention, spec, spec, spec, causal=True, target="vulkan").save(tmp_path / "attention.vmfb")
    np.save(tmp_path / "x.npy", x)
    command = [shutil.which("iree-run-module", path=Path(sys.executable).parent), "--device=vulkan"]
    command += ["--module=attention.vmfb", "--function=attention", *["--input=@x.npy"] * 3, "--output=@out.npy"]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=60)
    wanted = random_attention.plain(x, x, x, x, np.float64, causal=True)[0]
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), wanted, atol=1e-5)
