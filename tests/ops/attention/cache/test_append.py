"""Appending to a cache, alone and in an artifact that then attends to it."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rudac as rd
from rudac import Mut, Tensor, f32, i32, ops
from tests.ops.attention.cache.cases import DECODING, dense_caches, expected, paged
from tests.support.attention import SIZE, normal

LENGTHS = np.int32([0, 13, 5])


def appending(counts, page_size, is_packed):
    """The arguments, and the caches as they must be afterwards. Five heads are copied in two parts."""
    ends = LENGTHS + counts
    before, after = dense_caches(LENGTHS, capacity=21, heads=5), dense_caches(ends, capacity=21, heads=5)
    new = [np.concatenate([x[at, LENGTHS[at] : ends[at]] for at in range(3)]) for x in after]
    new = [x[None] if is_packed else x.reshape(3, -1, 5, SIZE) for x in new]
    options = {"cu_seqlens": np.cumsum([0, *counts])} if is_packed else {}
    if page_size:
        *before, _ = paged(*before, LENGTHS, None, page_size)
        *after, options["block_table"] = paged(*after, ends, None, page_size)
    return [*before, *new, LENGTHS.copy()], options, after


def check_append(device, counts, page_size, is_packed):
    arguments, options, after = appending(counts, page_size, is_packed)
    ops.append_to_cache(*arguments, **options, device=device)
    assert_array_equal(arguments[:2], after)
    assert_array_equal(arguments[4], LENGTHS)


@pytest.mark.parametrize("page_size", [None, 1, 7])
def test_tokens_land_at_each_length(page_size):
    check_append("interpret", [8, 8, 8], page_size, is_packed=False)
    check_append("interpret", [9, 0, 1], page_size, is_packed=True)


def test_heads_first_and_keys_beside_values():
    arguments, options, after = appending([2, 2, 2], 7, is_packed=False)
    both = np.stack(arguments[:2], axis=1)
    turned = [x.swapaxes(1, 2) for x in (both[:, 0], both[:, 1], *arguments[2:4])]
    ops.append_to_cache(*turned, LENGTHS, **options, layout="bhsd", device="interpret")
    assert_array_equal(both.swapaxes(0, 1), after)


def check_refusals(device):
    """The last sequence is at fault, so the others would have been written by then."""
    faults = [("k_lengths", 2, -1), ("k_lengths", 2, 19), ("block_table", (2, 1), 9), ("block_table", (2, 0), -1)]
    for name, index, value in [*faults, ("cu_seqlens", 3, 7), ("cu_seqlens", 2, 9)]:
        (*tensors, lengths), options, _ = appending([2, 1, 3], 7, is_packed=True)
        options["k_lengths"], before = lengths, np.stack(tensors[:2])
        options[name][index] = value
        with pytest.raises(rd.KernelFault, match=f"'{name}' (must|names)"):
            ops.append_to_cache(*tensors, **options, device=device)
        assert_array_equal(tensors[:2], before)


def test_a_refused_append_writes_nothing():
    check_refusals("interpret")


@pytest.mark.long
def test_on_a_device(op_device):
    for page_size in 1, 7, 256:
        check_append(op_device, [9, 0, 1], page_size, is_packed=True)
    check_refusals(op_device)


@pytest.mark.parametrize(
    ("at", "shape", "message"),
    [
        (1, (3, 20, 5, SIZE), "'v_cache' must have the shape"),
        (1, (3, 21, 5, 8), "'v' must have the heads and the features"),
        (3, (3, 1, 5, SIZE), "'v' must have the batch size"),
        (4, (2,), "'k_lengths' must have the shape"),
    ],
)
def test_bad_shapes_are_refused(at, shape, message):
    arguments, _, _ = appending([2, 2, 2], None, is_packed=False)
    arguments[at] = np.zeros(shape, arguments[at].dtype)
    with pytest.raises(rd.ArgumentError, match=message):
        ops.append_to_cache(*arguments, device="interpret")


@rd.program
def decode(
    q: Tensor[f32], caches: Mut[Tensor[f32]], new: Tensor[f32], lengths: Tensor[i32], table: Tensor[i32]
) -> Tensor[f32]:
    ops.append_to_cache(caches[0], caches[1], new[0], new[1], lengths, block_table=table)
    ends = lengths + 1
    return ops.attention(q, caches[0], caches[1], k_lengths=ends, block_table=table, causal=True, align="bottom_right")


def compile_decode(target):
    shapes = ("b", 1, 5, SIZE), (2, "pages", "size", 5, SIZE), (2, "b", 1, 5, SIZE)
    specs = [rd.Spec(shape, f32) for shape in shapes] + [rd.Spec(["b"], i32), rd.Spec(["b", "width"], i32)]
    return rd.compile(decode, *specs, target=target)


@pytest.mark.long
def test_an_artifact_appends_attends_and_checks(tmp_path):
    compile_decode("cpu").save(tmp_path / "decode.vmfb")
    step, (q,) = rd.load(tmp_path / "decode.vmfb"), normal((3, 1, 5, SIZE))
    wanted = expected(q, *dense_caches(LENGTHS + 1, capacity=21, heads=5), LENGTHS + 1, **DECODING)[0]
    for page_size in 1, 7:
        arguments, options, after = appending([1, 1, 1], page_size, is_packed=False)
        caches, new, table = np.stack(arguments[:2]), np.stack(arguments[2:4]), options["block_table"]
        with pytest.raises(rd.KernelFault, match="'block_table' names a page"):
            step(q, caches, new, LENGTHS, table + np.int32([[0], [0], [100]]))
        assert_array_equal(caches, arguments[:2])
        assert_allclose(step(q, caches, new, LENGTHS, table), wanted, atol=1e-5)
        assert_array_equal(caches, after)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["hip:gfx942", "metal"])
def test_it_compiles_for_other_gpus(target, tmp_path):
    compile_decode(target).save(tmp_path / "decode.vmfb")
    assert b"attend_split" in (tmp_path / "decode.vmfb").read_bytes()
