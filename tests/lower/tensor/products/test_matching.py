"""Prologues and epilogues, in each schedule. The elements are small integers, so that every sum is exact."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rudac as rd
from rudac import Mut, Tensor, f32
from tests.support.devices import present

RANDOM = np.random.default_rng(0)
#: Rows, depth and columns that reach every schedule, with and without a split of the depth.
SIZES = [(7, 5, 9), (1, 300, 45), (5, 100, 70), (70, 133, 3), (2, 33000, 5), (40, 150, 141), (20, 2100, 30)]


def integers(*shape, dtype=np.float32):
    return RANDOM.integers(-3, 4, shape).astype(dtype)


def only_products(profile):
    return all(launch.name.startswith("matmul") for launch in profile.launches)


@rd.program
def quantised_layer(x: Tensor, w: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return rd.maximum(x @ ((w.astype(f32) + 1) * scale).T + bias, 0.0)


def check_quantised_layer(rows, depth, columns, scale_shape, bias_shape, device="cpu"):
    x, w = integers(rows, depth), integers(columns, depth, dtype=np.int8)
    scale, bias = integers(*scale_shape), integers(*bias_shape)
    found = quantised_layer(x, w, scale, bias, device=device)
    assert_array_equal(found, np.maximum(x @ ((w + 1) * scale).T + bias, 0))


def test_weights_are_dequantised_in_the_product_however_the_scale_broadcasts():
    with rd.profile() as profile:
        for rows, depth, columns in SIZES:
            for scale_shape in (columns, 1), (1, depth), (1, 1), (columns, depth):
                check_quantised_layer(rows, depth, columns, scale_shape, (1, columns))
    assert only_products(profile)


def test_an_epilogue_may_broadcast_its_input_or_the_product():
    for rows, depth, columns in SIZES:
        for bias_shape in (rows, 1), (1, 1), (rows, columns):
            check_quantised_layer(rows, depth, columns, (columns, 1), bias_shape)
        check_quantised_layer(rows, depth, 1, (1, 1), (1, 11))
        check_quantised_layer(1, depth, columns, (1, 1), (6, 1))


def test_prologues_and_epilogues_as_lowered_for_cuda():
    for rows, depth, columns in (3, 5, 7), (2, 70, 5), (17, 40, 18):
        check_quantised_layer(rows, depth, columns, (columns, 1), (1, columns), present("cuda:sm_80"))


@rd.program
def scaled_rows(x: Tensor, w: Tensor, scale: Tensor) -> Tensor:
    return x @ (w.astype(f32) * scale)


def test_rows_are_dequantised_whichever_input_is_broadcast():
    x = integers(301)
    for w_columns, scale_columns in (77, 77), (77, 1), (1, 77), (1, 1):
        w, scale = integers(301, w_columns, dtype=np.int8), integers(301, scale_columns)
        assert_array_equal(scaled_rows(x, w, scale), x @ (w * scale))


@rd.program
def accumulate(total: Mut[Tensor], a: Tensor, b: Tensor) -> None:
    total += (a @ b).mT * 2


def test_an_epilogue_updates_a_transposed_tensor_in_place():
    with rd.profile() as profile:
        for rows, depth, columns in [*SIZES, (2, 2, 2)]:
            total, a, b = integers(9, columns, rows + 1), integers(9, rows, depth), integers(depth, columns)
            expected = total.copy()
            expected[..., :rows] += (a @ b).transpose(0, 2, 1) * 2
            accumulate(total[..., :rows], a, b)
            assert_array_equal(total, expected)
    assert only_products(profile)


@rd.program
def causal_scores(q: Tensor, k: Tensor) -> Tensor:
    return rd.where(rd.arange(len(q))[:, None] >= rd.arange(len(k)), q @ k.T, -1.0)


@pytest.mark.slow
def test_an_epilogue_knows_its_indices():
    for rows, depth, columns in SIZES:
        q, k = integers(rows, depth), integers(columns, depth)
        assert_array_equal(causal_scores(q, k), np.where(np.tri(rows, columns), q @ k.T, -1))
