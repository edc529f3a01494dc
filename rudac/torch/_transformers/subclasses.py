"""A module is switched by giving it a subclass of its class. Its attributes and its `state_dict` stay as they are."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

from torch.nn import Module

#: It gives a class's switched subclass, or None if there can be none. Pickles hold such a function's name.
Switch: TypeAlias = Callable[[type[Module]], type[Module] | None]


def switches_of(kind: type[Module]) -> tuple[Switch, ...]:
    return getattr(kind, "_rudac_switches", ())


def subclass(kind: type[Module], switch: Switch, members: Mapping[str, object]) -> type[Module]:
    """What `switch` gives for `kind`. It has the same name, by which device maps and sharding policies know a layer."""
    original = kind.__mro__[len(switches_of(kind))]
    switches = *switches_of(kind), switch

    def reduce(module: Module, protocol: int) -> tuple[object, ...]:
        return _blank, (original, switches), module.__getstate__()

    own = {"__reduce_ex__": reduce, "__module__": __name__, "_rudac_switches": switches}
    return type(kind.__name__, (kind,), {**members, **own})


def _blank(kind: type[Module], switches: tuple[Switch, ...]) -> Module:
    """What unpickles a switched module, whose class cannot be imported."""
    for switch in switches:
        kind = switch(kind) or kind
    return object.__new__(kind)
