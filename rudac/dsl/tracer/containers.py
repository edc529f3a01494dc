"""Subscripts, lengths and iteration, for every kind of traced value."""

import operator
from types import MappingProxyType

from rudac.dsl.state.trace import current
from rudac.dsl.tracer.calls import call, find_method
from rudac.dsl.tracer.language import language
from rudac.dsl.tracer.tensor_dispatch import is_program_tensor
from rudac.dsl.values import accesses, tensors, tiles
from rudac.dsl.values.comptime import collect, evaluate, evaluate_operator, from_python, is_run_time, to_python
from rudac.dsl.values.constants import is_constant_array, lift_array
from rudac.dsl.values.kinds import List, Shape, StructValue, TensorView, describe, is_number, is_tile, rank_error
from rudac.dsl.values.shapes import subscript_items
from rudac.errors import CompileError


def _call_method(struct: StructValue, name: str, *args: object) -> object:
    method = find_method(struct, name)
    if method is None:
        raise CompileError(f"{struct} has no method {name}")
    return call(method, args)


def _has_index_arrays(key: object) -> bool:
    return any(isinstance(item, TensorView | tuple) or is_constant_array(item) for item in subscript_items(key))


def _item_of_tensor(tensor: TensorView, key: object) -> object:
    if is_program_tensor(tensor) and _has_index_arrays(key):
        return language().tensor_ops.gather(tensor, key)
    indices = tensors.element_indices(tensor, key)
    if indices is None:
        return tensors.subview(tensor, key)
    if is_program_tensor(tensor):
        # As in NumPy, an element does not follow later changes to its tensor.
        return language().tensor_ops.copy(tensors.subview(tensor, key))
    return accesses.read(tensor, indices)


def get_item(owner: object, key: object) -> object:
    if is_constant_array(owner) and is_run_time(key):
        owner = lift_array(owner)
    if isinstance(owner, TensorView):
        return _item_of_tensor(owner, key)
    if is_tile(owner):
        return tiles.get_item(owner, key)
    if isinstance(owner, StructValue):
        return _call_method(owner, "__getitem__", key)
    if is_number(owner):
        raise CompileError(f"{describe(owner)} cannot be indexed")
    key = to_python(key, f"an index into {describe(owner)}", "loop with rd.unroll, or pass the data as a tensor")
    if isinstance(owner, Shape) and isinstance(key, int) and not -len(owner) <= key < len(owner):
        raise rank_error(owner.tensor, f"axis {key}")
    if isinstance(owner, List) and isinstance(key, slice):
        return evaluate(lambda: List(owner[key]))
    if isinstance(owner, tuple | MappingProxyType):
        return evaluate(operator.getitem, owner, key)
    return evaluate_operator(operator.getitem, to_python(owner, "what is indexed"), key)


def set_item(owner: object, key: object, value: object) -> None:
    """Assign to an item of something that changes in place, which a tile does not."""
    owner = lift_array(owner)
    if is_program_tensor(owner):
        if _has_index_arrays(key):
            raise CompileError(
                "cannot assign through a tensor of indices or a mask",
                "for a mask write x[...] = rd.where(mask, y, x); for indices, write the elements in a unit kernel",
            )
        tensors.element_indices(owner, key)  # This refuses too many indices as an error of rank.
        language().tensor_ops.assign(tensors.subview(owner, key), value)
    elif isinstance(owner, TensorView):
        accesses.write(owner, key, value)
    elif isinstance(owner, StructValue):
        _call_method(owner, "__setitem__", key, value)
    else:
        raise CompileError(
            f"cannot assign to an item of {describe(owner)}", "tuples and lists do not change; use a tile or a struct"
        )


def length(owner: object) -> object:
    if isinstance(owner, TensorView):
        if not owner.sizes:
            raise rank_error(owner, "len()")
        return owner.sizes[0]
    if isinstance(owner, StructValue):
        return _call_method(owner, "__len__")
    if is_tile(owner):
        return owner.shape[0]
    if isinstance(owner, tuple):
        return len(owner)
    return evaluate_operator(len, to_python(owner, "the argument of len"))


def items(owner: object) -> tuple[object, ...]:
    """The elements of something whose length is known now."""
    if is_tile(owner):
        tile = owner
        return collect(tiles.get_item(tile, row) for row in range(tile.shape[0]))
    if isinstance(owner, tuple):
        return tuple(map(from_python, owner))
    iterable = to_python(owner, "what is unpacked or unrolled", "a run-time loop is 'for i in range(n)'")
    if isinstance(iterable, frozenset):
        # Each process has its own order for a set.
        current().guards.log.is_repeatable = False
    elements = evaluate_operator(collect, iterable)
    assert isinstance(elements, tuple)
    return elements
