"""How a call's arguments are packed into memory, for either kind of host code."""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from rudac.ir.dtypes import DType
from rudac.ir.signature import Parameter, Signature
from rudac.runtime.drivers.interface import Argument
from rudac.runtime.drivers.native import Item
from rudac.runtime.operands import Operand, data_address
from rudac.targets.cpus import CACHE_LINE

#: A kernel's cube counts follow its parameters.
GRID_AXES = 3
#: IREE takes no empty buffer, so this stands for an array without elements.
PLACEHOLDER = np.zeros(CACHE_LINE, np.uint8)

#: The dtype, shape and bytes of a result.
ResultType: TypeAlias = tuple[DType, tuple[int, ...], int]


class Packing(NamedTuple):
    """The items that one argument is in the VM, and how `struct` packs the values that stand for it."""

    items: Sequence[Item]
    format: str


_INTEGER = Packing([Item.INTEGER], "q")
_FLOAT = Packing([Item.FLOAT], "d")
#: Its address, 0 and its size.
_RESULT = Packing([Item.BUFFER], "q8xq")


def _packing(parameter: Parameter) -> Packing:
    """A tensor's values are its address and its `Layout.packed`."""
    if parameter.shape is None:
        return _FLOAT if parameter.dtype.is_float else _INTEGER
    numbers = len(parameter.types) - 1
    return Packing([Item.BUFFER, *[Item.INTEGER] * numbers], f"q{8 * (2 + numbers)}s")


class Positions:
    """An argument's position is that in the signature. Those of the cube counts, or else the results, follow."""

    def __init__(self, signature: Signature, fixed: Mapping[int, Argument]) -> None:
        self.packings = [*map(_packing, signature.parameters), *[_INTEGER] * GRID_AXES * signature.is_kernel]
        #: The number of arguments that are not results.
        self.count = len(self.packings)
        self.packings += [_RESULT] * len(signature.results)
        self.free = [at for at in range(self.count) if at not in fixed]
        self.results = range(self.count, len(self.packings))

    def packer(self, positions: Iterable[int]) -> struct.Struct:
        return struct.Struct("".join(self.packings[position].format for position in positions))


def values_of(arguments: Iterable[Argument]) -> list[object]:
    values: list[object] = []
    for argument in arguments:
        if isinstance(argument, Operand):
            values += argument.address if argument.layout.span else data_address(PLACEHOLDER), argument.layout.packed
        else:
            values.append(argument)
    return values


class Calls(Protocol):
    """The calls of a loaded module that have some arguments in common. Each is made under the module's lock."""

    @property
    def pack(self) -> Callable[..., None]:
        """Takes the values of the other arguments, and then those of the results."""

    def result_types(self, values: list[object]) -> Iterator[ResultType]:
        """For the values of the other arguments."""

    def run_alone(self) -> None:
        """Run on the calling thread, with the values that have been packed."""

    def run_with_help(self) -> bool:
        """Returns whether other threads could take part."""
