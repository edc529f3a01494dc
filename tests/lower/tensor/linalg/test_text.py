"""What the exported text looks like. Nothing here compiles it."""

import re
import runpy

import numpy as np
import pytest

import rudac as rd
from rudac import Tensor, f32, i64
from tests.support.stock_iree import linalg_of

STANDARD = {"func", "arith", "math", "scf", "tensor", "linalg"}
CUBE = rd.Spec(("a", "b", "c"), f32)


def ops_in(text):
    return set(re.findall(r"(?:= |^ *)([a-z_]+\.[a-z_.]+)", text, re.MULTILINE))


def others_in(text):
    return {op for op in ops_in(text) if op.partition(".")[0] not in STANDARD}


@rd.program
def block(x: Tensor[f32], w: Tensor[f32]):
    y = (x - x.mean(-1, keepdims=True)) @ w
    return rd.softmax(y @ y.mT, axis=-1)


def test_fixed_sizes_give_only_standard_dialects():
    text = linalg_of(block, rd.Spec((2, 5, 8), f32), rd.Spec((8, 3), f32))
    assert not others_in(text) and "iree" not in text
    assert {"linalg.matmul", "linalg.batch_matmul", "linalg.reduce", "linalg.transpose", "math.exp"} <= ops_in(text)
    assert '@"block"(%v0: tensor<2x5x8xf32>, %v1: tensor<8x3xf32>) -> (tensor<2x5x5xf32>)' in text


def test_run_time_sizes_add_only_the_checks():
    text = linalg_of(block, CUBE, rd.Spec(("c", "d"), f32))
    function, _ = text.split("func.func private")
    assert not others_in(function) and others_in(text) == {"util.status.check_ok"}
    assert "tensor.extract" not in ops_in(text)


SLICES = [
    *("x[n]", "x[:, -1]", "x[n, :, -1]", "x[1:, :n, n:-1]", "x[::2, 1::3]", "x[:, n:][:, 1:]"),
    *("x.transpose(2, 0, 1)[1:, None]", "x.reshape(-1, x.shape[2])[n:, 1:]", "x.reshape(-1)[n : n + 7]"),
    "x.reshape(len(x), x.shape[1], 2, x.shape[2] // 2)[:, :, 1]",
]
UPDATE = """
import rudac as rd

@rd.program
def update(x: rd.Mut[rd.Tensor[rd.f32]], n: rd.i64):
    part = {}
    part += 1.0
"""


def update_through(view, spec, folder):
    (path := folder / "update.py").write_text(UPDATE.format(view))
    return linalg_of(runpy.run_path(str(path))["update"], spec, i64)


@pytest.mark.parametrize("spec", [CUBE, rd.Spec((4, 5, 6), f32)], ids=["named", "fixed"])
@pytest.mark.parametrize("view", SLICES)
def test_views_become_slices(view, spec, tmp_path):
    ops = ops_in(update_through(view, spec, tmp_path))
    assert {"tensor.extract_slice", "tensor.insert_slice"} <= ops and "tensor.extract" not in ops


def test_a_view_that_crosses_rows_is_no_slice_of_the_rows(tmp_path):
    assert "[4] [4] [1] : tensor<24xf32>" in update_through("x.reshape(-1)[4:8]", rd.Spec((4, 6), f32), tmp_path)


def test_the_first_line_has_the_flags_that_are_needed():
    @rd.program
    def scaled(x: Tensor[f32], factor: f32):
        return x * factor

    assert linalg_of(scaled, np.ones(3, np.float32), 2.0).startswith("module")
    assert linalg_of(scaled, np.ones(3, np.float32), f32).startswith("// iree-compile needs --iree-input-demote-f64")


def test_atomics_are_refused_for_vulkan():
    @rd.launch
    def count(total: rd.Mut[Tensor[rd.i32]]):
        rd.atomic_add(total, 0, 1)

    with pytest.raises(rd.CompileError, match="'count' has atomics"):
        linalg_of(count, rd.Spec((1,), rd.i32), target="vulkan:plane32", units=32)


def test_nothing_walks_a_view_that_is_known_to_be_empty(tmp_path):
    ops = ops_in(update_through("x[4:, 1]", rd.Spec((4, 6), f32), tmp_path))
    assert not ops & {"tensor.extract_slice", "tensor.insert_slice", "arith.addf"}
