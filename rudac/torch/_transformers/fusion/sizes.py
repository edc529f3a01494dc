"""The sizes of traced tensors. Batch and length stay symbols, so that one trace and one program serve them all."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias


class Untraceable(BaseException):
    """The code does something whose meaning the trace cannot keep. A model's `except Exception` does not catch it."""


def give_up_unless(condition: object) -> None:
    if not condition:
        raise Untraceable


class Extent(NamedTuple):
    """A factor times some symbols, which are numbered. A symbol is at least 2, so it never broadcasts."""

    factor: int
    symbols: tuple[int, ...] = ()

    @property
    def static(self) -> int:
        give_up_unless(not self.symbols)
        return self.factor

    def evaluated(self, sizes: Sequence[int]) -> int:
        return self.factor * math.prod(sizes[symbol] for symbol in self.symbols)

    def renamed(self, names: Mapping[int, int]) -> "Extent":
        return Extent(self.factor, tuple(sorted(names.get(symbol, symbol) for symbol in self.symbols)))

    def source(self) -> str:
        """Generated Python knows symbol 3 as n3."""
        factors = [f"n{symbol}" for symbol in self.symbols]
        return " * ".join(factors if factors and self.factor == 1 else [str(self.factor), *factors])


Shape: TypeAlias = tuple[Extent, ...]
ONE = Extent(1)


def product(extents: Iterable[Extent]) -> Extent:
    factor = 1
    symbols: list[int] = []
    for extent in extents:
        factor *= extent.factor
        symbols += extent.symbols
    return Extent(factor, tuple(sorted(symbols)))


def quotient(whole: Extent, part: Extent) -> Extent:
    """The division must be exact, whatever the symbols are."""
    give_up_unless(part.factor > 0 and whole.factor % part.factor == 0)
    symbols = list(whole.symbols)
    for symbol in part.symbols:
        give_up_unless(symbol in symbols)
        symbols.remove(symbol)
    return Extent(whole.factor // part.factor, tuple(symbols))
