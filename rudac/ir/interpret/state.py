"""What the host and the kernels share during one run of a program."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rudac.errors import Location
from rudac.ir.arithmetic import Array
from rudac.ir.core import Value

#: What a value holds as the program runs: an array, a NumPy scalar or a view. The value's IR type says which.
Datum = Any


@dataclass
class State:
    #: Whether to raise at the first misstep, or to go on as a device does.
    strict: bool
    values: dict[Value, Datum] = field(default_factory=dict)
    #: By the `id` of each buffer that starts without values, a mask of the elements that still have none.
    unwritten: dict[int, Array] = field(default_factory=dict)
    #: Without `strict`, the first problem at each place where a device would fault.
    faults: dict[Location | None, str] = field(default_factory=dict)

    def get(self, value: Value) -> Datum:
        return self.values[value] if value.const is None else value.dtype(value.const)


class Grid(NamedTuple):
    """A launch's cubes. They are numbered along the first axis first."""

    sizes: tuple[int, ...]

    @property
    def cubes(self) -> int:
        return math.prod(self.sizes)

    def position(self, number: int, axis: int | None) -> int:
        """What `cube_pos` gives in the cube of that number. With no axis, it is the number."""
        return number if axis is None else number // math.prod(self.sizes[:axis]) % self.sizes[axis]

    def coordinates(self, number: int) -> tuple[int, ...]:
        return tuple(self.position(number, axis) for axis in range(len(self.sizes)))
