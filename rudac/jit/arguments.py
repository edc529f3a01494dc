"""What every call does with its Python arguments: it splits them into run-time operands and the key of a variant."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from inspect import Parameter
from typing import TypeAlias

from rudac.dsl.declare.definitions import Definition, StructInfo
from rudac.dsl.declare.hints import Hint
from rudac.dsl.state.fingerprints import fingerprint
from rudac.errors import ArgumentError
from rudac.ir.dtypes import DType
from rudac.runtime import devices
from rudac.runtime.calls.source import Source
from rudac.runtime.devices import Device
from rudac.runtime.interop.arrays import operand, readers
from rudac.runtime.operands import Layout

#: An argument or a part of one: its value, its hint, and its name in errors. Every call makes these, so it is a tuple.
Member: TypeAlias = tuple[object, Hint, str]


def struct_info(value: object) -> StructInfo | None:
    """The fields of an instance of an `@rd.struct`."""
    return None if isinstance(value, type) else getattr(value, "__rudac_struct__", None)


def settled(value: object, hint: Hint) -> Hint:
    """The hint that decides how the value is passed, which is never a union."""
    return hint.option(is_struct=struct_info(value) is not None)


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
    elif kind == "union":
        flatten(value, settled(value, hint), name, key, operands)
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
    if settled(value, hint).kind in ("tensor", "scalar") or value is None:
        return []
    parts = members(value, hint, name)
    if parts is None:
        return [value]
    return [leaf for part in parts for leaf in comptime_parts(*part)]


def element_axes(elements: object) -> int:
    return len(elements) if isinstance(elements, tuple | list) and elements else 1


def launch_key(units: object, elements: object, device: str | Device | None) -> Hashable:
    """What the launch keywords add to the key of a variant."""
    # Without `units=`, a call with `elements=` gets the device's default cube, and any other has no units.
    units_key = elements is not None and element_axes(elements) if units is None else (fingerprint(units),)
    if device is None:
        return units_key
    return units_key, device if type(device) is str else devices.device(device)


class Arguments:
    """Functions with some of a definition's parameters, which are many times as fast as `inspect` and a loop."""

    def __init__(self, definition: Definition, names: Sequence[str]) -> None:
        all_parameters = definition.signature.parameters
        parameters = [all_parameters[name] for name in names]
        source = Source()
        source.add(f"return ({''.join(f'v{at}, ' for at in range(len(names)))})")
        self._values = source.function_like(definition.name, parameters)

        source = Source(flatten=flatten, fingerprint=fingerprint, readers=readers, operand=operand)
        source.add("key = []", "operands = []")
        for at, name in enumerate(names):
            source.add(*_splitting(source, f"v{at}", definition.hints[name], all_parameters[name]))
        source.add("return key, operands")
        #: Takes a call's arguments, and returns the key and the operands that `flatten` would make of them.
        self.split: Callable[..., tuple[list[object], list[object]]] = source.function_like(definition.name, parameters)

    def values(self, args: Sequence[object], kwargs: Mapping[str, object]) -> tuple[object, ...]:
        """A value for each parameter, in order."""
        try:
            return self._values(*args, **kwargs)
        except TypeError as error:
            raise ArgumentError(str(error)) from None


def _is_literal(value: object) -> bool:
    if type(value) is tuple:
        return all(map(_is_literal, value))
    return value is None or type(value) in (bool, int, float, str)


def _splitting_default(source: Source, hint: Hint, parameter: Parameter) -> str | None:
    """A line that does what `flatten` does for the parameter's default, if that can never change."""
    if not _is_literal(parameter.default):
        return None
    key: list[object] = []
    operands: list[object] = []
    try:
        flatten(parameter.default, hint, parameter.name, key, operands)
    except ArgumentError:
        return None  # A call that relies on it gets the error.
    return f"key += {source.constant(key)}" + (f"; operands += {source.constant(operands)}" if operands else "")


def _splitting(source: Source, value: str, hint: Hint, parameter: Parameter) -> list[str]:
    """Lines that do what `flatten` does. The commonest cases need no call of it."""
    path = source.constant(parameter.name)
    general = f"flatten({value}, {source.constant(hint)}, {path}, key, operands)"
    if hint.kind == "tensor":
        lines = [
            f"tensor = readers.get(type({value}), operand)({value}, {path})",
            f"layout = tensor.layout{'.flat' if hint.flat else ''}",
            "if layout: operands.append(tensor); key.append(layout.key)",
            f"else: {general}",
        ]
    elif hint.kind == "scalar" and isinstance(hint.of, DType):
        lines = [f"operands.append({value})", "key.append('scalar')"]
    elif hint.kind == "comptime":
        lines = [f"key.append(fingerprint({value}))"]
    else:
        lines = [general]
    short_cuts = {"None": "key.append(None)"} if hint.optional else {}
    if parameter.default is not None and (line := _splitting_default(source, hint, parameter)):
        short_cuts[source.constant(parameter.default)] = line
    for known, line in short_cuts.items():
        lines = [f"if {value} is {known}: {line}", "else:", *(f"    {other}" for other in lines)]
    return lines
