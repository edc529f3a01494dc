"""Products in tile kernels: inner products, wide strips, depths that are cut short, and narrow operands."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rudac as rd
from rudac import Comptime, Mut, Tensor, f32
from rudac.lower import pipeline
from rudac.lower.cpu.passes.layout import choose_layouts
from rudac.lower.cpu.passes.scratch import plan_scratch
from rudac.lower.cpu.tile import kernel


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


@rd.launch
def overhanging(a: Tensor, b: Tensor, out: Mut[Tensor], start: int):
    """`out[0]` can stop at the end of the longer operand. In `out[1]`, the fill counts."""
    for fill in rd.unroll(2):
        left, right = a.load((0, start), (8, 96), fill=fill), b.load((start, 0), (96, 24), fill=fill)
        out[fill].store((0, 0), left @ right)


def test_a_product_stops_where_both_operands_end():
    random = np.random.default_rng(0)
    for a_depth, b_depth, start in (96, 96, 0), (37, 37, 0), (5, 70, 3), (70, 5, 0), (40, 33, -50), (9, 9, 20):
        a, b = (random.integers(-9, 9, shape).astype(np.float32) for shape in ((8, a_depth), (b_depth, 24)))
        a[0, -1] = np.inf
        overhanging(a, b, out := np.empty((2, 8, 24), np.float32), start, cubes=1)
        for fill in 0, 1:
            left = np.pad(a, ((0, 0), (50, 150)), constant_values=fill)[:, 50 + start :][:, :96]
            right = np.pad(b, ((50, 150), (0, 0)), constant_values=fill)[50 + start :][:96]
            with np.errstate(invalid="ignore"):
                assert_array_equal(out[fill], (left[:, :, None] * right).sum(axis=1))


@rd.launch
def dequantising(x: Tensor, w: Tensor, scales: Tensor, out: Mut[Tensor], rows: Comptime[int]):
    """`x @ w.T`, where each 32 weights of a row share a scale."""
    total = rd.zeros((rows, 16), f32)
    for start in range(0, x.shape[1], 256):
        blocks = w.load((0, start), (16, 256)).astype(f32).reshape(16, 8, 32)
        weights = (blocks * scales.load((0, start // 32), (16, 8)).astype(f32)[:, :, None]).reshape(16, 256)
        total += x.load((0, start), (rows, 256)) @ weights.T
    out.store((0, 0), total)


@rd.launch
def widening(x: Tensor, w: Tensor, out: Mut[Tensor], rows: Comptime[int]):
    out.store((0, 0), x.load((0, 0), (rows, 64)) @ w.load((0, 0), (64, 64)))


@pytest.fixture
def stored_tiles(monkeypatch):
    """The types of the tiles that kernels keep in memory."""
    types = []

    def watching(launch, cpu):
        plan = plan_scratch(launch, cpu)
        types.extend((tile.dtype, sorted(tile.shape)) for tile in plan.offsets)
        return plan

    monkeypatch.setattr(kernel, "plan_scratch", watching)
    return types


@pytest.mark.parametrize("rows", [1, 3])
def test_dequantised_weights_are_never_stored(rows, stored_tiles):
    random = np.random.default_rng(0)
    x, w = random.integers(-9, 9, (rows, 608)).astype(np.float32), random.integers(-128, 128, (16, 608), np.int8)
    scales = random.integers(1, 5, (16, 19)).astype(np.float16)
    dequantising(x, w, scales, out := np.empty((rows, 16), np.float32), rows, cubes=1)
    assert_array_equal(out, x @ (w * scales.astype(np.float32).repeat(32, axis=1)).T)
    assert [dtype for dtype, shape in stored_tiles if np.prod(shape) == 16 * 256] == [rd.i8]


@pytest.mark.parametrize("rows", [2, 9])
def test_a_narrow_operand_is_widened_as_it_is_read(rows, stored_tiles):
    random = np.random.default_rng(0)
    x, w = random.integers(-9, 9, (rows, 64)).astype(np.float32), random.integers(-9, 9, (64, 64)).astype(np.float16)
    widening(x, w, out := np.empty((rows, 64), np.float32), rows, cubes=1)
    assert_array_equal(out, x @ w)
    assert [dtype for dtype, shape in stored_tiles if shape == [64, 64]] == [rd.f16]


@rd.launch
def byte_products(x: Tensor, w: Tensor, out: Mut[Tensor]):
    out.store((0, 0), x.load((0, 0), (3, 141)) @ w.load((0, 0), (16, 141)).T)


def test_bytes_are_multiplied_in_pairs(target, tmp_path):
    specs = [rd.Spec((f"rows{at}", f"columns{at}"), dtype) for at, dtype in enumerate((rd.i8, rd.i8, rd.i32))]
    artifact = rd.compile(byte_products, *specs, target=target)
    assert re.search("pmaddwd|vpdpwssd", artifact.assembly) or "x86" not in target
    artifact.save(tmp_path / "bytes.vmfb")
    x, w = (np.random.default_rng(rows).integers(-128, 128, (rows, 141), np.int8) for rows in (3, 16))
    x[0], w[0] = -128, -128
    rd.load(tmp_path / "bytes.vmfb")(x, w, out := np.empty((3, 16), np.int32), cubes=1)
    assert_array_equal(out, x.astype(np.int32) @ w.T.astype(np.int32))


@rd.launch
def update_in_place(x: Mut[Tensor[rd.f16]], w: Tensor[f32], top: int, left: int, is_wanted: bool) -> None:
    """Each store follows a shallow product. Only the first may be written while its operands are still being read."""
    at, shape, weights = (top, left), (8, 19), w.load((0, 0), (8, 8))
    x[0].store(at, x[0].load(at, shape) + weights @ w.load((0, 0), shape), mask=is_wanted)
    x[1].store(at, 1 + weights @ x[1].load(at, shape).astype(f32))
    x[2].store(at, x[2].load((top - 1, left), shape) + weights @ w.load((0, 0), shape))


@pytest.mark.parametrize(("top", "left"), [(1, 2), (5, 2), (1, 9), (0, 0)])
@pytest.mark.parametrize("is_wanted", [True, False])
def test_a_shallow_product_is_stored_in_place_only_where_that_is_safe(top, left, is_wanted):
    random = np.random.default_rng(0)
    x, w = random.integers(-3, 4, (3, 10, 24)).astype(np.float16), random.integers(-3, 4, (8, 19)).astype(np.float32)
    padded = np.pad(x.astype(float), [(0, 0), (1, 8), (0, 19)])
    tile, above = padded[:, top + 1 : top + 9, left : left + 19], padded[2, top : top + 8, left : left + 19]
    tile[:] = tile[0] + is_wanted * w[:, :8] @ w, 1 + w[:, :8] @ tile[1], above + w[:, :8] @ w
    update_in_place(x, w, top, left, is_wanted, cubes=1)
    assert_array_equal(x, padded[:, 1:11, :24])
