"""Products with few rows: inner products, whose operands both lie along the depth, and wide strips."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rudac as rd
from rudac import Comptime, Mut, Tensor
from rudac.lower import pipeline
from rudac.lower.cpu.passes.layout import choose_layouts


@rd.launch
def products(a: Tensor, b: Tensor, wide: Mut[Tensor], tall: Mut[Tensor], sizes: Comptime[tuple]):
    rows, columns, depth = sizes
    left, right = a.load((0, 0), (rows, depth)), b.load((0, 0), (columns, depth))
    wide.store((0, 0), left @ right.T + rd.arange(columns))
    tall.store((0, 0), 2 * (right @ left.T))


@pytest.mark.parametrize(("sizes", "dtype"), [((7, 47, 131), np.float32), ((5, 32, 256), np.int32)])
def test_inner_products(sizes, dtype, target, tmp_path, monkeypatch):
    chosen = []

    def watching(program, cpu):
        choose_layouts(program, cpu)
        chosen.extend(op.attrs.get("inner_product") for op in program.body.walk() if op.name == "dot")

    monkeypatch.setattr(pipeline, "choose_layouts", watching)
    specs = [rd.Spec((f"rows{at}", f"columns{at}"), dtype) for at in range(4)]
    rd.compile(products, *specs, sizes, target=target).save(tmp_path / "products.vmfb")
    assert chosen == [True, True]
    for rows, columns, depth in sizes, (2, 18, 100):
        a, b = (np.random.default_rng(count).integers(-9, 9, (count, depth)).astype(dtype) for count in (rows, columns))
        wide, tall = np.zeros((rows, columns), dtype), np.zeros((columns, rows), dtype)
        rd.load(tmp_path / "products.vmfb")(a, b, wide, tall, cubes=1)
        assert_array_equal(wide, a @ b.T + np.arange(columns))
        assert_array_equal(tall, 2 * b @ a.T)


@rd.launch
def few_rows(a: Tensor, b: Tensor, out: Mut[Tensor], sizes: Comptime[tuple]):
    rows, columns, depth = sizes
    out.store((0, 0), a.load((0, 0), (rows, depth)) @ b.load((0, 0), (depth, columns)))


@pytest.mark.parametrize(("sizes", "dtype"), [((2, 301, 37), np.float32), ((1, 128, 16), np.float64)])
def test_wide_strips(sizes, dtype, target, tmp_path):
    specs = [rd.Spec((f"rows{at}", f"columns{at}"), dtype) for at in range(3)]
    rd.compile(few_rows, *specs, sizes, target=target).save(tmp_path / "few_rows.vmfb")
    launch, random = rd.load(tmp_path / "few_rows.vmfb"), np.random.default_rng(0)
    for rows, columns, depth in sizes, (1, 1, 3), (1, 65, 16), (sizes[0], sizes[1] - 17, 5):
        a, b = (random.integers(-9, 9, shape).astype(dtype) for shape in ((rows, depth), (depth, columns)))
        launch(a, b, out := np.zeros((rows, columns), dtype), cubes=1)
        assert_array_equal(out, a @ b)
