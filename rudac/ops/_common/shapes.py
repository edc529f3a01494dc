"""Sizes and views that do not depend on a tensor's rank."""

import rudac.language as rd
from rudac.ops._common.types import View


@rd.func
def product(sizes: tuple[int, ...] | list[int]) -> int:
    total = 1
    for size in sizes:
        total *= size
    return total


@rd.func
def as_rows(x: View) -> View:
    """`x` with its leading axes merged into one. It is a view if one stride walks them all, as in any new tensor."""
    return x.reshape(product(x.shape[:-1]), x.shape[-1])
