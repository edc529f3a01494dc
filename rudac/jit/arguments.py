"""What every call does with its Python arguments: it splits them into run-time operands and the key of a variant."""

import inspect
from collections.abc import Callable
from typing import TypeAlias

from rudac.dsl.declare.definitions import Definition, StructInfo
from rudac.dsl.declare.hints import Hint
from rudac.dsl.state.fingerprints import fingerprint
from rudac.errors import ArgumentError
from rudac.ir.dtypes import DType
from rudac.runtime.interop.arrays import operand
from rudac.runtime.operands import Layout

#: Takes a call's arguments, and returns a value for each parameter in order.
Binder: TypeAlias = Callable[..., tuple[object, ...]]
#: An argument or a part of one: its value, its hint, and its name in errors. Every call makes these, so it is a tuple.
Member: TypeAlias = tuple[object, Hint, str]


def binder(definition: Definition) -> Binder:
    """A function with the same parameters, which is ten times as fast as `Signature.bind`."""
    parameters = [
        parameter.replace(annotation=parameter.empty, default=parameter.empty)
        for parameter in definition.signature.parameters.values()
    ]
    parameter_list = str(inspect.Signature(parameters)).removeprefix("(").removesuffix(")")
    names = "".join(f"{parameter.name}, " for parameter in parameters)
    bind = eval(f"lambda {parameter_list}: ({names})")
    bind.__defaults__ = definition.function.__defaults__
    bind.__kwdefaults__ = definition.function.__kwdefaults__
    bind.__qualname__ = definition.name
    return bind


def struct_info(value: object) -> StructInfo | None:
    """The fields of an instance of an `@rd.struct`."""
    return None if isinstance(value, type) else getattr(value, "__rudac_struct__", None)


def members(value: object, hint: Hint, name: str) -> list[Member] | None:
    """The parts of a tuple or a struct, which may hold run-time values. For any other argument, None."""
    if hint.kind == "tuple":
        if not isinstance(value, tuple | list) or (parts := hint.items(len(value))) is None:
            raise ArgumentError(f"'{name}' must be {hint.wanted_tuple}")
        return [(item, parts[at], f"{name}[{at}]") for at, item in enumerate(value)]
    if hint.kind == "comptime" or (info := struct_info(value)) is None:
        return None
    return [(getattr(value, field), field_hint, path) for field, field_hint, path in info.members(name)]


def shadowing_attributes(struct: object) -> tuple[str, ...]:
    """The instance's attributes that are not fields, and that hide a method or a variable of its class."""
    info = struct_info(struct)
    assert info
    return tuple(name for name in vars(struct) if name not in info.hints and hasattr(type(struct), name))


def compiled_layout(layout: Layout, hint: Hint) -> Layout:
    """The layout that the code is compiled for. What one stride cannot flatten arrives as a dense copy."""
    if not hint.flat:
        return layout
    return layout.flat or Layout.dense(layout.dtype, (layout.count,), layout.device)


def flatten(value: object, hint: Hint, name: str, key: list[object], operands: list[object]) -> None:
    """Add an argument's run-time parts to `operands`, and whatever else decides the code to `key`."""
    kind = hint.kind
    if value is None and hint.optional:
        key.append(None)
    elif kind == "tensor":
        tensor = operand(value, name)
        operands.append(tensor)
        layout = tensor.layout.flat if hint.flat else tensor.layout
        key.append((layout or compiled_layout(tensor.layout, hint)).key)
    elif kind == "scalar":
        operands.append(value)
        # A generic scalar's type depends on that of the value.
        key.append(kind if isinstance(hint.of, DType) else str(getattr(value, "dtype", type(value))))
    elif kind == "comptime" or (parts := members(value, hint, name)) is None:
        key.append(fingerprint(value))
    else:
        key.append(len(parts) if kind == "tuple" else type(value))
        if kind != "tuple" and len(value.__dict__) > len(parts):
            key.append(shadowing_attributes(value))
        for part, part_hint, path in parts:
            flatten(part, part_hint, path, key, operands)


def comptime_parts(value: object, hint: Hint, name: str) -> list[object]:
    """The parts of an argument whose fingerprints `flatten` adds to the key."""
    if hint.kind in ("tensor", "scalar") or value is None:
        return []
    parts = members(value, hint, name)
    if parts is None:
        return [value]
    return [leaf for part in parts for leaf in comptime_parts(*part)]
