"""NumPy arrays that a program uses as tensors."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rudac as rd
from rudac import Array, Mut, Tensor, f32

TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)
FLAGS = np.array([True, False, True])


@rd.launch
def add_to(source: Array[f32], target: Mut[Array[f32]]):
    if rd.ABSOLUTE_POS < len(target):
        target[rd.ABSOLUTE_POS] += source[rd.ABSOLUTE_POS]


@rd.program
def uses(ids: Tensor[int], x: Mut[Tensor[f32]], at: int):
    add_to(TABLE[1], x, elements=3)
    state = np.zeros(3, x.dtype)
    for row in range(at):
        state = state + TABLE[row]
    return TABLE[ids], rd.where(FLAGS, x, np.array([7, 8, 9], np.int8)), state, TABLE


def check_uses(run):
    for at in (0, 3):
        ids, x = np.array([3, -4]), np.ones(3, np.float32)
        found = run(ids, x, at)
        wanted = TABLE[ids], np.where(FLAGS, TABLE[1] + 1, [7, 8, 9]), TABLE[:at].sum(0), TABLE
        for result, reference in zip(found, wanted, strict=True):
            assert_array_equal(result, reference)
        # A result is the caller's own, so the next call is not affected.
        found[-1][...] = -1


def test_an_array_is_an_operand_a_table_or_a_kernels_argument(device):
    check_uses(lambda *arguments: uses(*arguments, device=device))


def test_a_saved_artifact_holds_its_arrays(tmp_path):
    artifact = rd.compile(uses, rd.Spec(["n"], rd.i64), rd.Spec([3], f32), rd.i64)
    artifact.save(tmp_path / "uses.vmfb")
    check_uses(rd.load(tmp_path / "uses.vmfb"))
    assert artifact.ir.count(TABLE.tobytes().hex()) == 1


@pytest.mark.parametrize("device", ["interpret", "cpu"])
def test_a_change_to_an_array_shows_at_the_next_call(device):
    weights = np.float32([1, 2])

    @rd.program
    def weigh(x: Tensor[f32]):
        return x * weights[::-1]

    assert weigh(np.ones(2, np.float32), device=device).tolist() == [2, 1]
    weights[0] = 5
    assert weigh(np.ones(2, np.float32), device=device).tolist() == [2, 5]


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6).reshape(2, 3).T,
        np.arange(3, dtype=">i4"),
        np.arange(3).astype(ml_dtypes.bfloat16),
        np.uint8([0, 2]).view(bool),
        np.array(2.5),
        np.zeros((0, 2)),
    ],
    ids=["transposed", "big-endian", "bf16", "odd flags", "no axes", "empty"],
)
def test_any_layout_and_type(array):
    @rd.program
    def doubled(n: int):
        return array * n

    assert_array_equal(doubled(2, device="interpret").astype(float), array.astype(float) * 2)


@rd.program
def in_place(x: Tensor[f32]):
    total = np.zeros(3, np.float32)
    total += x


@rd.program
def by_item(x: Tensor[f32]):
    TABLE[0] = x


@rd.program
def by_kernel(x: Tensor[f32]):
    add_to(x, TABLE, elements=3)


@pytest.mark.parametrize("program", [in_place, by_item, by_kernel])
def test_an_array_is_never_written(program):
    with pytest.raises(rd.CompileError, match=r"NumPy array.*read-only"):
        program(np.ones(3, np.float32), device="interpret")


@pytest.mark.parametrize("array", [np.zeros(2, complex), np.array(["a", "b"]), np.ma.array([1, 2], mask=[0, 1])])
def test_other_arrays_are_refused(array):
    @rd.program
    def add(x: Tensor[f32]):
        return x + array

    with pytest.raises(rd.CompileError, match=r"cannot hold|expected a number"):
        add(np.ones(2, np.float32), device="interpret")
