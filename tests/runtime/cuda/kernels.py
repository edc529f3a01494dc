"""What these tests launch. They share it, so that each variant compiles once."""

import rudac as rd
from rudac import Array, Mut, Tensor, f32, i32


@rd.program
def affine(x: Tensor, y: Tensor):
    return x * 2 + y


@rd.launch
def bump(x: Mut[Array]):
    if rd.ABSOLUTE_POS < len(x):
        x[rd.ABSOLUTE_POS] += 1


@rd.program
def look_up(table: Tensor[f32], ids: Tensor[i32]):
    """It faults if an index is out of range, and the error has the index."""
    return table[ids]


@rd.launch
def mark(x: Mut[Array[f32]], where: Array[i32]):
    """So does this, but the error has no index."""
    if rd.ABSOLUTE_POS < len(where):
        x[where[rd.ABSOLUTE_POS]] = 1


@rd.program
def twice_bumped(x: Tensor[f32]):
    """It has a temporary."""
    copy = x + 1
    bump(copy, elements=len(copy))
    return copy * 2
