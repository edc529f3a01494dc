"""Attributes, subscripts, operators and iteration, for every kind of traced value."""

import math
import operator
from collections.abc import Callable
from functools import cache, partial, reduce
from importlib import import_module
from types import FunctionType, MappingProxyType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from rudac.dsl.declare import binding
from rudac.dsl.declare.definitions import Func, func
from rudac.dsl.state.context import current, in_program
from rudac.dsl.state.fingerprints import fingerprint, is_frozen, own_attributes
from rudac.dsl.state.guards import MISSING
from rudac.dsl.tracer import calls
from rudac.dsl.tracer.frames import read_member, read_module
from rudac.dsl.values import operators, tensors, tiles
from rudac.dsl.values import typing_rules as rules
from rudac.dsl.values.comptime import admit, collect, consult, is_run_time, limit_items, run, to_python
from rudac.dsl.values.merging import Struct, usable
from rudac.dsl.values.tensors import Memory, Shape, Tensor
from rudac.dsl.values.tiles import Tile
from rudac.dsl.values.typing_rules import List, describe, is_number, is_tile, known
from rudac.errors import CompileError
from rudac.ir import dtypes
from rudac.ir.core import Value
from rudac.ir.dtypes import DType

_SPECIAL_METHODS = {"div": "truediv", "shl": "lshift", "shr": "rshift", "not": "invert"}
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}


def whole_methods() -> Any:
    """Operations on whole tensors are written in the language, which needs this module first."""
    return import_module("rudac.dsl.builtins.tensor_ops.whole_methods")


def has_tensors(*operands: Any) -> bool:
    """Whether this is a program's operation on whole tensors."""
    return any(isinstance(operand, Memory) for operand in operands) and in_program()


def each(rule: Callable[..., Any], *operands: Any) -> Any:
    """Apply a rule for numbers: to each element, if there are whole tensors among the operands."""
    return whole_methods().whole.each(rule, operands) if has_tensors(*operands) else rule(*operands)


def cast(value: Any, dtype: DType) -> Any:
    return each(partial(rules.cast, dtype=dtype), value)


def _find_method(owner: Any, name: str) -> Any:
    """A struct's method, or None. One that comes from a plain base class or a protocol is traced like the rest."""
    member: Any = read_member(owner.cls, name) if isinstance(owner, Struct) else None
    return MethodType(func(member), owner) if isinstance(member, Func | FunctionType) else None


def _struct_member(owner: Struct, name: str) -> Any:
    if (owner, name) in current().cells:
        return usable(current().cells[owner, name], f"the field '{name}'")
    member = read_member(owner.cls, name)
    if member is MISSING:
        raise CompileError(f"{owner} has no field or method '{name}'")
    if isinstance(member, property):
        return calls.call(member.fget and func(member.fget), [owner])
    return _find_method(owner, name) or get_attribute(owner.cls, name)


@cache
def _public(cls: type) -> tuple[str, ...]:
    return tuple(name for name in dir(cls) if not name.startswith("_"))


def get_attribute(owner: Any, name: str) -> Any:
    if isinstance(owner, ModuleType):
        return read_module(owner, name)
    if isinstance(owner, Struct):
        return _struct_member(owner, name)
    if isinstance(owner, Memory | Value):
        kind: Any = whole_methods().Whole if has_tensors(owner) else Tensor if isinstance(owner, Memory) else Tile
        offered = ("astype", "dtype", "shape") if is_number(owner) and not is_tile(owner) else _public(kind)
        if name not in offered:
            raise CompileError(f"{describe(owner)} has no attribute '{name}'", f"it has {', '.join(offered)}")
        return getattr(kind(owner), name)
    if isinstance(owner, tuple) and name in getattr(owner, "_fields", ()):
        return admit(getattr(owner, name))
    owner = to_python(owner, f"the owner of '.{name}'")
    if type(owner) in (DType, str, int, bool, float):
        return run(lambda: getattr(owner, name))
    if _is_field(owner, name):
        return run(lambda: current().guards.read_field(owner, name))
    return run(lambda: current().guards.observe(getattr, owner, name))


def _is_field(owner: Any, name: str) -> bool:
    """Whether a frozen dataclass holds this itself, so that its fingerprint covers it."""
    if not is_frozen(owner) or name not in own_attributes(owner):
        return False
    member = getattr(type(owner), name, None)
    return isinstance(member, MemberDescriptorType) or not hasattr(member, "__set__")


def set_attribute(owner: Any, name: str, value: Any) -> None:
    if not isinstance(owner, Struct):
        raise CompileError(f"cannot change an attribute of {describe(owner)}", "only the fields of a struct can change")
    info = owner.cls.__rudac_struct__
    if isinstance(member := read_member(owner.cls, name), property) and member.fset:
        calls.call(func(member.fset), [owner, value])
        return
    if name not in info.hints:
        raise CompileError(f"{owner} has no field '{name}'")
    if owner.sealed:
        raise CompileError(
            f"cannot change {owner} that was chosen or replaced by a run-time branch or loop",
            "keep one struct, and assign to its fields in the branch or loop",
        )
    current().cells[owner, name] = binding.conform(value, info.hints[name], owner.bindings, name)


def _method(owner: Struct, name: str, *args: Any) -> Any:
    if not (method := _find_method(owner, name)):
        raise CompileError(f"{owner} has no method {name}")
    return calls.call(method, args)


def _overloaded(name: str, *operands: Any) -> Any:
    """An operator on a struct: the left operand's method, or else the right one's reflected method."""
    left, right, special = operands[0], operands[-1], _SPECIAL_METHODS.get(name, name)
    if method := _find_method(left, f"__{special}__"):
        return calls.call(method, operands[1:])
    reflected = f"__{_MIRRORED.get(name, 'r' + special)}__"
    if len(operands) == 2 and (method := _find_method(right, reflected)):
        return calls.call(method, [left])
    if name == "ne":
        return negate(truth(_overloaded("eq", left, right)))
    owner, wanted = (left, f"__{special}__") if isinstance(left, Struct) else (right, reflected)
    raise CompileError(f"{owner} has no method {wanted}")


def get_item(owner: Any, key: Any) -> Any:
    if has_tensors(owner) and tensors.element_indices(owner, key) is not None:
        # As in NumPy, an element does not follow later changes to its tensor.
        return whole_methods().whole.copy(tensors.view_item(owner, key))
    if isinstance(owner, Memory):
        return tensors.get_item(owner, key)
    if is_tile(owner):
        return tiles.get_item(owner, key)
    if isinstance(owner, Struct):
        return _method(owner, "__getitem__", key)
    if is_number(owner):
        raise CompileError(f"{describe(owner)} cannot be indexed")
    key = to_python(key, f"an index into {describe(owner)}", "loop with rd.unroll, or pass the data as a tensor")
    if isinstance(owner, Shape) and isinstance(key, int) and not -len(owner) <= key < len(owner):
        raise tensors.rank_error(owner.memory, f"axis {key}")
    if isinstance(owner, List) and isinstance(key, slice):
        return run(lambda: List(owner[key]))
    if isinstance(owner, tuple | MappingProxyType):
        return run(lambda: owner[key])
    return consult(operator.getitem, to_python(owner, "what is indexed"), key)


def set_item(owner: Any, key: Any, value: Any) -> None:
    if has_tensors(owner):
        tensors.element_indices(owner, key)
        whole_methods().whole.assign(tensors.view_item(owner, key), value)
    elif isinstance(owner, Memory):
        tensors.set_item(owner, key, value)
    elif isinstance(owner, Struct):
        _method(owner, "__setitem__", key, value)
    else:
        raise CompileError(
            f"cannot assign to an item of {describe(owner)}", "tuples and lists do not change; use a tile or a struct"
        )


def length(owner: Any) -> Any:
    if isinstance(owner, Memory):
        if not owner.sizes:
            raise tensors.rank_error(owner, "len()")
        return owner.sizes[0]
    if isinstance(owner, Struct):
        return _method(owner, "__len__")
    if is_tile(owner):
        return owner.shape[0]
    return len(owner) if isinstance(owner, tuple) else consult(len, to_python(owner, "the argument of len"))


def items(owner: Any) -> tuple[Any, ...]:
    """The elements of something whose length is known now."""
    if isinstance(owner, tuple):
        return tuple(map(admit, owner))
    if is_tile(owner):
        return collect(tiles.get_item(owner, row) for row in range(owner.shape[0]))
    return consult(collect, to_python(owner, "what is unpacked or unrolled", "a run-time loop is 'for i in range(n)'"))


def truth(value: Any) -> bool | Value:
    if isinstance(value, Value):
        return operators.truth(value)
    if isinstance(value, Memory | Struct):
        remedy = "a program cannot branch on elements, so choose with rd.where; " * has_tensors(value)
        raise CompileError(f"{value} has no truth value", f"{remedy}test an optional argument with 'is None'")
    return bool(value) if isinstance(value, tuple) else consult(bool, to_python(value, "this condition"))


def negate(flag: bool | Value) -> Any:
    return not flag if isinstance(flag, bool) else operators.apply("not", flag)


def _equal(left: Any, right: Any) -> Any:
    if not (isinstance(left, tuple) and isinstance(right, tuple)):
        return truth(operate("eq", left, right))
    if len(left) != len(right):
        return False
    return reduce(lambda same, pair: operators.apply("and", same, _equal(*pair)), zip(left, right, strict=True), True)


def contains(container: Any, item: Any) -> Any:
    # `==` knows that `float` and `f32` name one type, and Python's `in` does not.
    if not is_run_time((container, item)) and not isinstance(item, DType):
        return consult(operator.contains, to_python(container, "the container"), to_python(item, "the item"))
    return reduce(lambda found, other: operators.apply("or", found, _equal(item, other)), items(container), False)


def identical(left: Any, right: Any) -> bool:
    if isinstance(left, DType) or isinstance(right, DType):
        first, second = dtypes.lookup(left), dtypes.lookup(right)
        return first is not None and second is not None and first.alone is second.alone
    if left is not None and right is not None and is_run_time((left, right)):
        raise CompileError("'is' compares a run-time value only with None", "use == for values")
    if is_frozen(left) and type(left) is type(right) and fingerprint(left) == fingerprint(right):
        # Equal ones share a variant, so nothing would notice if the next call passed a copy.
        current().guards.expire()
    return known(left) is known(right)


def _length_after(name: str, left: Any, right: Any) -> int:
    """How long the sequence is that `+` or `*` makes, or 0 if it makes none."""
    lengths = [len(operand) for operand in (left, right) if isinstance(operand, tuple | str | bytes)]
    counts = [operand for operand in (left, right) if isinstance(operand, int) and name == "mul"]
    return sum(lengths) * math.prod(counts)


def operate(name: str, *operands: Any) -> Any:
    """Apply an operator, named as in `operators.PYTHON`."""
    left, right = operands[0], operands[-1]
    if isinstance(left, Struct) or isinstance(right, Struct):
        return _overloaded(name, *operands)
    if name == "matmul":
        return whole_methods().whole.matmul(left, right) if has_tensors(left, right) else tiles.matmul(left, right)
    if has_tensors(*operands) and left is not None and right is not None:
        return each(partial(operators.apply, name), *operands)
    if all(map(is_number, operands)):
        return operators.apply(name, *operands)
    if name in ("eq", "ne") and (left is None or right is None):
        return (left is right) == (name == "eq")
    if isinstance(left, tuple) and isinstance(right, tuple) and name in ("eq", "ne"):
        return _equal(left, right) if name == "eq" else negate(_equal(left, right))
    if name in ("add", "mul"):
        limit_items(_length_after(name, known(left), known(right)))
    kind = List if isinstance(left, List) or isinstance(right, List) else tuple
    if isinstance(left, tuple) and isinstance(right, tuple) and name == "add":
        return kind(left + right)
    if name == "mul" and (isinstance(left, tuple) or isinstance(right, tuple)):
        sequence, count = (left, right) if isinstance(left, tuple) else (right, left)
        return kind(item for _ in items(range(rules.comptime_int(count, "a repeat count"))) for item in sequence)
    if is_run_time(operands):
        rules.common_dtype(*operands)
    if name in ("eq", "ne") and (isinstance(left, DType) or isinstance(right, DType)):
        return identical(left, right) == (name == "eq")
    return consult(operators.PYTHON[name], *to_python(operands, "an operand"))


def update(name: str, left: Any, right: Any) -> Any:
    """The value that an augmented assignment stores."""
    if isinstance(left, List):
        raise CompileError("a list cannot be changed in place", "make a new one, as in items = items + [item]")
    if method := _find_method(left, f"__i{_SPECIAL_METHODS.get(name, name)}__"):
        return calls.call(method, [right])
    if has_tensors(left) and (left.sizes or left.mutable):
        rule, operands = partial(operators.apply, name), [left, right]
        if name == "matmul":
            rule, operands = partial(operators.apply, "pos"), [operate(name, left, right)]
        whole_methods().whole.store(left, rule, operands)
        return left
    return operate(name, left, right)
