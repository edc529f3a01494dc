"""A unit's own small tiles, launches over several axes, and divisions by what the host knows."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rudac as rd
from rudac import Array, Comptime, Mut, Tensor, f32, i32
from tests.dsl.builtins.comparing import PLACES, QUICK_PLACES, assert_gives
from tests.support.devices import present
from tests.support.passes import stages_of

RANDOM = np.random.default_rng(0)


@rd.launch
def turn(points: Tensor[f32], matrix: Tensor[f32], out: Mut[Tensor[f32]], flat: Mut[Array[f32]]):
    me = rd.ABSOLUTE_POS
    if me < len(points):
        x, y, z = point = matrix.load((0, 0), (3, 3)) @ points[me].load(0, 3)
        out[me].store(0, rd.cross(point, rd.array([z, 1, x * y])))
    flat.store(4 * me - 4, flat.load(4 * me - 4, 4, fill=100)[::-1] + 1)


def test_vectors_and_matrices(unit_device):
    matrix = RANDOM.integers(-3, 4, (3, 3)).astype(np.float32)
    for count, width in (70, 3), (21, 5):
        points = RANDOM.integers(-3, 4, (count, width)).astype(np.float32)[:, :3]
        out, flat = np.zeros((count, width), np.float32), np.arange(4 * count - 5, dtype=np.float32)
        lines = np.concatenate([flat[width - 3 :], [100] * (width - 2)]).reshape(-1, 4)[:, ::-1] + 1
        turn(points, matrix, out[:, :3], flat[width - 3 :], elements=count, device=unit_device)
        x, y, z = (turned := points @ matrix.T).T
        assert_array_equal(out[:, :3], np.cross(turned, np.stack([z, np.ones(count), x * y], 1)))
        assert_array_equal(flat[width - 3 :], lines.ravel()[: 2 - width])
        assert not out[:, 3:].any()


@pytest.mark.long
def test_cuda_moves_an_aligned_line_at_once():
    rows, flat = rd.Spec(("n", 3), f32), rd.Spec(("m",), f32)
    assembly = stages_of(turn, rows, rd.Spec((3, 3), f32), rows, flat, units=64, target="cuda:sm_80").assembly
    assert "ld.global.v4" in assembly and "st.global.v4" in assembly


@rd.func
def everything(xp, t, at):
    total = t[0]
    for row in range(at[0], 3):
        total = total * 2 - t[row] if total.sum() > 0 else t[:, at[1]].max() + total
    t[at[0], 1:3] = 5
    t[:, at[1]] = xp.array([1, 2, 3])
    moved = t.T, xp.concatenate([t[::-1, 1:], t[:, :2]], 1).reshape(5, 3), xp.take_along_axis(t, at[None], 1)
    return total, *moved, xp.cumsum(t, 1), t.prod(0), t.argmax(1), xp.sort(t), t[None] @ xp.stack([t.T, -t.T])


@pytest.mark.parametrize("place", ["interpret", pytest.param("cpu", marks=pytest.mark.long)])
def test_a_unit_has_the_operations_of_tiles(place):
    @rd.func
    def function(t, at):
        return everything(rd, t, at)

    t, at = RANDOM.integers(-9, 9, (3, 4)), np.array([1, 2])
    assert_gives(function, [t, at], everything(np, t.copy(), at), present(place), units=1)
    with pytest.raises(rd.KernelFault, match="an index into a tile is out of range"):
        assert_gives(function, [t, at + 2], everything(np, t.copy(), at), present(place), units=1)


@rd.launch
def exchange(table: Tensor[i32], sums: Mut[Tensor[i32]], out: Mut[Tensor[i32]]):
    me = rd.UNIT_POS
    rows = table.gather(rd.array([me, me + 5]), fill=-1)
    sums.scatter_add(rd.array([me % 3, 9]), rows)
    out.store((me, 0), rd.plane_sum(rows[1])[None], mask=rd.array([[True, me > 0]]))


@pytest.mark.parametrize("place", [x for x in QUICK_PLACES if x != "cuda:sm_80"])
def test_a_unit_gathers_scatters_and_shuffles_its_tiles(place):
    width = present(place).plane_dim
    table, sums, out = RANDOM.integers(1, 9, (width, 2), np.int32), *np.zeros((2, width, 2), np.int32)
    exchange(table, sums[:3], out, cubes=1, units=width, device=present(place))
    assert_array_equal(sums[:3], [table[start::3].sum(0) for start in range(3)])
    total = table[5:].sum(0) - min(5, width)
    assert out.tolist() == [[total[0], 0]] + [total.tolist()] * (width - 1)


def test_a_unit_prints_its_tiles_and_refuses_large_ones(capsys):
    @rd.launch
    def kernel(size: Comptime[int]):
        print("{", rd.arange(size).reshape(2, -1) + rd.UNIT_POS, rd.UNIT_POS)

    kernel(4, cubes=1, units=1, device="interpret")
    assert capsys.readouterr().out == "{ [[0 1] [2 3]] 0\n"
    with pytest.raises(rd.CompileError, match="at most 64 elements"):
        kernel(66, cubes=1, units=1, device="interpret")


@rd.launch
def visit(x: Mut[Tensor[i32]]):
    place = rd.ABSOLUTE_POS_Z, rd.ABSOLUTE_POS_Y, rd.ABSOLUTE_POS_X
    if place[0] < len(x) and place[1] < x.shape[1] and place[2] < x.shape[2]:
        x[place] += 1


@rd.program
def visit_all(x: Mut[Tensor[i32]]):
    visit(x, elements=x.shape[::-1])


@pytest.mark.parametrize("device", ["interpret", pytest.param("cpu", marks=pytest.mark.long)])
def test_elements_cover_two_and_three_axes(device):
    x = np.zeros((3, 19, 70), np.int32)
    visit(x, elements=(70, 19, 3), device=device)
    visit(x[:1], elements=70 * 19, units=(70, 1), device=device)
    x[0, 0] -= 1
    visit(x[:1], elements=(70, 19), device=device)
    visit(x[1:], elements=[70, 19, 2], units=(5, 3), device=device)
    visit(x, elements=(70, 0, 3), device=device)
    visit_all(x, device=device)
    assert (x == 3).all()
    for elements in (), (1, -1), (1, 1, 1, 1), (1, 0.5):
        with pytest.raises(rd.ArgumentError, match="elements"):
            visit(x, elements=elements, device=device)


@rd.launch
def divide(x: Array, out: Mut[Tensor], divisor: int):
    if rd.ABSOLUTE_POS < len(x):
        out[0, rd.ABSOLUTE_POS], out[1, rd.ABSOLUTE_POS] = divmod(x[rd.ABSOLUTE_POS], rd.cast(divisor, x.dtype))


@pytest.mark.parametrize("place", PLACES[1:])
@pytest.mark.parametrize(
    "dtype", [np.int64, *(pytest.param(x, marks=pytest.mark.slow) for x in (np.int32, np.uint32, np.uint64))]
)
def test_divisions_are_exact_beside_every_multiple(dtype, place):
    for divisor in 1, 2, 3, -1, -7, 49, 641, 2**31 - 1, 2**31, 2**31 + 1, 2**49 - 1, -(2**49), 2**62 + 1:
        wrapped = np.int64(divisor).astype(dtype)
        if not wrapped:
            continue
        # Neighbours are of one size, so that whole vectors take the short way.
        limits = [sign * 2**bits for bits in (8, 31, 32, 48, 49, 53, 62) for sign in (1, -1)]
        x = np.array(
            [(limit // divisor - step // 3) * divisor + step % 3 - 1 for limit in limits for step in range(16)], object
        )
        x = (x % 2**64).astype(np.uint64).astype(dtype)
        out = np.zeros((2, len(x)), dtype)
        divide(x, out, divisor, elements=len(x), device=present(place))
        with np.errstate(over="ignore"):
            assert_array_equal(out, np.divmod(x, wrapped))
    with pytest.raises(rd.KernelFault, match="division by zero"):
        divide(x, out, 0, elements=len(x), device=present(place))
