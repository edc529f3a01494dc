"""Reading and writing the attributes of every kind of traced value."""

import sys
from functools import cache
from types import MemberDescriptorType, ModuleType

from rudac.dsl.declare import binding
from rudac.dsl.declare.annotations import Tensor, Tile
from rudac.dsl.declare.definitions import as_func, struct_info
from rudac.dsl.state.fingerprints import is_frozen_dataclass, own_attributes
from rudac.dsl.state.guards import MISSING
from rudac.dsl.state.namespaces import read_global, read_member
from rudac.dsl.state.trace import current, in_program
from rudac.dsl.tracer import naming
from rudac.dsl.tracer.calls import call, find_method
from rudac.dsl.tracer.language import language
from rudac.dsl.values import totals
from rudac.dsl.values.comptime import evaluate, evaluate_guarded, from_python, to_python
from rudac.dsl.values.kinds import Receiver, StructValue, TensorView, describe, is_tile, usable
from rudac.errors import CompileError
from rudac.ir.core import Value
from rudac.ir.dtypes import DType

#: How the manual writes the names of rudac's own modules.
_PREFIXES = {"rudac": "rd.", "rudac.language": "rd.", "rudac.ops": "ops."}


def _remedy_for_unknown(module: ModuleType, prefix: str, name: str) -> str | None:
    if prefix == "rd.":
        if name in naming.ELSEWHERE:
            return f"write {naming.ELSEWHERE[name]}"
        if any(callable(getattr(cls, name, None)) for cls in (Tile, Tensor, language().program_tensor_methods)):
            return f"it is a method of a tile or a tensor, as in t.{name}()"
        if name in getattr(sys.modules.get("rudac.ops"), "__all__", ()):
            return f"did you mean rd.ops.{name}?"
    return naming.suggestion(name, module.__all__, prefix) or "docs/language.md lists the builtins"


def _of_module(module: ModuleType, name: str) -> object:
    value = read_global(vars(module), name)
    if value is not MISSING:
        return from_python(value)
    if prefix := _PREFIXES.get(module.__name__):
        raise CompileError(f"{module.__name__} has no attribute '{name}'", _remedy_for_unknown(module, prefix, name))
    return evaluate_guarded(getattr, module, name)


def _of_struct(struct: StructValue, name: str) -> object:
    if (struct, name) in current().cells:
        return usable(current().cells[struct, name], f"the field '{name}'")
    member = read_member(struct.cls, name)
    if member is MISSING:
        known = [*struct_info(struct.cls).hints, *dir(struct.cls)]
        raise CompileError(f"{struct} has no field or method '{name}'", naming.suggestion(name, known, prefix="."))
    if isinstance(member, property):
        return call(as_func(member.fget) if member.fget else None, [struct])
    return find_method(struct, name) or get_attribute(struct.cls, name)


@cache
def _public_members(cls: type) -> tuple[str, ...]:
    return tuple(name for name in dir(cls) if not name.startswith("_"))


def _receiver(owner: Value | TensorView) -> Receiver:
    table = language()
    if isinstance(owner, TensorView):
        return table.program_tensor_methods(owner) if in_program() else table.kernel_tensor_methods(owner)
    return table.tile_methods(owner) if is_tile(owner) else table.scalar_methods(owner)


def _of_array(owner: Value | TensorView, name: str) -> object:
    """An attribute of a scalar, a tile or a tensor."""
    receiver = _receiver(owner)
    cls: type = type(receiver)
    members = _public_members(cls)
    if name not in members:
        raise CompileError(f"{describe(owner)} has no attribute '{name}'", f"it has {', '.join(members)}")
    return getattr(receiver, name)


def _is_frozen_field(owner: object, name: str) -> bool:
    """Whether a frozen dataclass holds this itself, so that its fingerprint covers it."""
    if not is_frozen_dataclass(owner) or name not in own_attributes(owner):
        return False
    member = getattr(type(owner), name, None)
    return isinstance(member, MemberDescriptorType) or not hasattr(member, "__set__")


def _of_python_object(owner: object, name: str) -> object:
    if type(owner) in (DType, str, int, bool, float):
        return evaluate(getattr, owner, name)
    if _is_frozen_field(owner, name):
        return evaluate(current().guards.read_field, owner, name)
    return evaluate_guarded(getattr, owner, name)


def get_attribute(owner: object, name: str) -> object:
    if isinstance(owner, ModuleType):
        return _of_module(owner, name)
    if isinstance(owner, StructValue):
        return _of_struct(owner, name)
    if isinstance(owner, Value | TensorView):
        return _of_array(owner, name)
    if isinstance(owner, tuple) and name in getattr(owner, "_fields", ()):
        return from_python(getattr(owner, name))
    return _of_python_object(to_python(totals.unmark(owner), f"the owner of '.{name}'"), name)


def set_attribute(owner: object, name: str, value: object) -> None:
    if not isinstance(owner, StructValue):
        raise CompileError(f"cannot change an attribute of {describe(owner)}", "only the fields of a struct can change")
    member = read_member(owner.cls, name)
    if isinstance(member, property) and member.fset:
        call(as_func(member.fset), [owner, value])
        return
    hints = struct_info(owner.cls).hints
    if name not in hints:
        raise CompileError(f"{owner} has no field '{name}'")
    if owner.is_frozen:
        raise CompileError(
            f"cannot change {owner} that was chosen or replaced by a run-time branch or loop",
            "keep one struct, and assign to its fields in the branch or loop",
        )
    current().cells[owner, name] = binding.conform(value, hints[name], owner.bindings, name)
