"""Products with few rows, whose operands both lie along the depth."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rudac as rd
from rudac import Comptime, Mut, Tensor
from rudac.lower import pipeline
from rudac.lower.passes.layout import choose_layouts


@rd.launch
def products(a: Tensor, b: Tensor, wide: Mut[Tensor], tall: Mut[Tensor], sizes: Comptime[tuple]):
    rows, columns, depth = sizes
    left, right = a.load((0, 0), (rows, depth)), b.load((0, 0), (columns, depth))
    wide.store((0, 0), left @ right.T + rd.arange(columns))
    tall.store((0, 0), 2 * (right @ left.T))


@pytest.mark.parametrize(("sizes", "dtype"), [((7, 47, 131), np.float32), ((5, 32, 256), np.int32)])
def test_values(sizes, dtype, target, tmp_path, monkeypatch):
    thin = []

    def watching(program, target):
        choose_layouts(program, target)
        thin.extend(op.attrs.get("thin") for op in program.body.walk() if op.name == "dot")

    monkeypatch.setattr(pipeline, "choose_layouts", watching)
    specs = [rd.Spec((f"rows{at}", f"columns{at}"), dtype) for at in range(4)]
    rd.compile(products, *specs, sizes, target=target).save(tmp_path / "products.vmfb")
    assert thin == [True, True]
    for rows, columns, depth in sizes, (2, 18, 100):
        a, b = (np.random.default_rng(count).integers(-9, 9, (count, depth)).astype(dtype) for count in (rows, columns))
        wide, tall = np.zeros((rows, columns), dtype), np.zeros((columns, rows), dtype)
        rd.load(tmp_path / "products.vmfb")(a, b, wide, tall, cubes=1)
        assert_array_equal(wide, a @ b.T + np.arange(columns))
        assert_array_equal(tall, 2 * b @ a.T)
