"""The chunked gated delta rule of the examples, against its recurrence."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import rudac as rd
from tests.support import ROOT
from tests.support.devices import present

example = SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / "delta_rule.py")))
KEY, VALUE, SCALE = 12, 20, 0.25


@pytest.fixture(scope="module", params=["cpu", "vulkan"])
def device(request):
    return present(request.param)


def assert_right(results, tensors):
    for found, wanted in zip(results, example.recurrence(*tensors, SCALE), strict=True):
        assert_allclose(found.astype(np.float64), wanted, rtol=1e-5, atol=1e-5, equal_nan=False, strict=True)


def check(tensors, device, **options):
    assert_right(example.delta_rule(*tensors, SCALE, device=device, **options), tensors)


@pytest.mark.long
@pytest.mark.parametrize("rows", [(2, 3, 150), (1, 2, 0), (2, 1, 1), (1, 1, 63), (1, 1, 64), (3, 2, 65)], ids=str)
def test_any_batch_heads_and_length(rows, device):
    tensors = example.sample(*rows, KEY, VALUE)
    check(tensors, device)
    assert np.array_equal(tensors[-1], example.sample(*rows, KEY, VALUE)[-1])


@pytest.mark.parametrize(("step", "decay"), [(1, -2), (1, -200), (9, -1e30), (9, -np.inf)])
def test_strong_decay(step, decay, device):
    tensors = example.sample(1, 2, 100, KEY, VALUE)
    tensors[4][:, :, 1::step] = decay
    check(tensors, device)


def test_equal_keys_overwrite_each_other(device):
    keys, values = np.ones((1, 1, 64, 1), np.float32), np.arange(1, 65, dtype=np.float32).reshape(1, 1, 64, 1)
    beta, state = keys[..., 0], np.zeros((1, 1, 1, 1), np.float32)
    out, _ = example.delta_rule(keys, keys, values, beta, 0 * beta, state, 1, device=device)
    assert_allclose(out, values, rtol=1e-6)


def test_the_interpreter_finds_no_fault_with_an_odd_chunk():
    check(example.sample(1, 2, 7, 3, 2), "interpret", chunk=5)


def test_low_precision_inputs_keep_an_f32_state():
    tensors = example.sample(1, 1, 7, 3, 2)
    tensors[:4] = [x.astype(rd.bf16.numpy) for x in tensors[:4]]
    out, state = example.delta_rule(*tensors, SCALE, chunk=4, device="interpret")
    assert (out.dtype, state.dtype) == (rd.bf16.numpy, np.float32)
    for found, wanted, tolerance in zip((out, state), example.recurrence(*tensors, SCALE), (2**-8, 1e-5), strict=True):
        assert_allclose(found.astype(np.float64), wanted, rtol=tolerance, atol=1e-6)


@pytest.mark.parametrize(("at", "name"), [(1, "k"), (2, "v"), (3, "beta"), (4, "g"), (5, "initial")])
def test_shapes_must_agree(at, name):
    tensors = example.sample(1, 2, 7, KEY, VALUE)
    tensors[at] = tensors[at][:, :, 1:]
    with pytest.raises(rd.ArgumentError, match=f"'{name}'"):
        example.delta_rule(*tensors, SCALE)


@pytest.fixture(scope="module")
def portable(tmp_path_factory):
    present("vulkan")
    path = tmp_path_factory.mktemp("delta") / "delta_rule.vmfb"
    rd.compile(example.delta_rule, *example.specs(KEY, VALUE), rd.f32, target=["vulkan", "cpu"]).save(path)
    return path


@pytest.mark.parametrize("driver", ["local-task", "vulkan"])
@pytest.mark.parametrize("rows", [(1, 2, 40), (2, 3, 150), (1, 1, 0)], ids=str)
def test_stock_iree_runs_one_file_on_both_drivers(portable, driver, rows, tmp_path):
    tensors, tool = example.sample(*rows, KEY, VALUE), shutil.which("iree-run-module", path=Path(sys.executable).parent)
    command = [tool, f"--device={driver}", f"--module={portable}", "--function=delta_rule"]
    for at, tensor in enumerate(tensors):
        np.save(tmp_path / f"{at}.npy", tensor)
        command.append(f"--input=@{at}.npy")
    command += [f"--input={SCALE}", "--output=@out.npy", "--output=@state.npy"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert not run.returncode, run.stderr
    assert_right([np.load(tmp_path / name) for name in ("out.npy", "state.npy")], tensors)
