"""Arguments as trees, whose leaves are tensors and scalars."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import MappingProxyType

from rudac.dsl.declare.definitions import struct_info
from rudac.dsl.state.trace import current
from rudac.dsl.values.comptime import is_run_time
from rudac.dsl.values.kinds import StructValue, TensorView, rebuild
from rudac.ir.core import Value


@dataclass(frozen=True)
class _Fields:
    """A struct with what its fields held when it was frozen."""

    struct: StructValue
    fields: dict[str, object]


def freeze(value: object) -> object:
    """A tree that no later assignment changes, and that outlives the region which made its structs."""
    if isinstance(value, StructValue):
        return _Fields(value, {name: freeze(current().cells[value, name]) for name in struct_info(value.cls).hints})
    if isinstance(value, tuple) and is_run_time(value):
        return rebuild(value, map(freeze, value))
    return value


def thaw(tree: object, convert: Callable[[TensorView | Value], object]) -> object:
    """A copy of what was frozen, with each leaf converted."""
    if isinstance(tree, TensorView | Value):
        return convert(tree)
    if isinstance(tree, _Fields):
        copy = StructValue(tree.struct.cls, dict(tree.struct.bindings))
        current().cells.update({(copy, name): thaw(field, convert) for name, field in tree.fields.items()})
        return copy
    if isinstance(tree, tuple) and any(True for _ in leaves(tree)):
        return rebuild(tree, [thaw(item, convert) for item in tree])
    if isinstance(tree, MappingProxyType) and is_run_time(tree):
        return MappingProxyType({key: thaw(item, convert) for key, item in tree.items()})
    return tree


def leaves(tree: object) -> Iterator[TensorView | Value]:
    if isinstance(tree, TensorView | Value):
        yield tree
    elif isinstance(tree, tuple | _Fields | MappingProxyType):
        held = tree.fields if isinstance(tree, _Fields) else tree
        for item in held if isinstance(held, tuple) else held.values():
            yield from leaves(item)


def tensors_in(tree: object) -> list[TensorView]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, TensorView)]


def floats_in(tree: object) -> list[TensorView]:
    return [tensor for tensor in tensors_in(tree) if tensor.dtype.is_float]
