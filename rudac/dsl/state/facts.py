"""What a program's checks have established so far. `rudac.dsl.values.sizes` draws on it."""

from collections import ChainMap
from collections.abc import Hashable
from dataclasses import dataclass, field

from rudac.ir.core import Value

#: A set of sizes, with a bit for each, so that a long chain of unions stays small.
SizeSet = int


@dataclass
class Facts:
    """What is learnt in a branch or a loop holds only there. Sizes are looked up by their keys."""

    #: The conditions that have been required.
    required: ChainMap[Value, None] = field(default_factory=ChainMap)
    #: For a size, an older one or a constant that it equals.
    equal: ChainMap[Hashable, Value] = field(default_factory=ChainMap)
    #: For a size that broadcasting made, the sizes that went into it.
    parts: ChainMap[Hashable, SizeSet] = field(default_factory=ChainMap)
    #: The reverse of `parts`.
    broadcasts: ChainMap[SizeSet, Value] = field(default_factory=ChainMap)
    #: For a size, those that are either equal to it or 1.
    covered: ChainMap[Hashable, SizeSet] = field(default_factory=ChainMap)
    #: The shapes that are small enough to allocate.
    allocatable: ChainMap[Hashable, None] = field(default_factory=ChainMap)
    #: The position of each size's bit in a `SizeSet`. All scopes share it.
    bits: dict[Hashable, int] = field(default_factory=dict)

    def nested(self) -> "Facts":
        return Facts(
            self.required.new_child(),
            self.equal.new_child(),
            self.parts.new_child(),
            self.broadcasts.new_child(),
            self.covered.new_child(),
            self.allocatable.new_child(),
            self.bits,
        )
