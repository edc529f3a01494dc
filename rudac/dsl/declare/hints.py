"""Hints: the parsed form of annotations, and matching element types against them."""

import re
import sys
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import FrameType, NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar

from rudac.dsl.declare.annotations import COMPTIME_MARKER, MUT_MARKER, Array, Float, Integer, Tensor, Tile
from rudac.dsl.values.kinds import Bindings as Bindings
from rudac.errors import CompileError
from rudac.ir import dtypes
from rudac.ir.dtypes import DType

#: The element types that a hint allows: one type, a type variable, `Float` or `Integer`, or None for all.
Pattern = DType | TypeVar | type | None
#: The names that an annotation may use, if it is a string.
Namespace = dict[str, object]


@dataclass(frozen=True)
class Hint:
    """What a parameter or a field takes."""

    kind: Literal["scalar", "tile", "tensor", "comptime", "tuple", "class", "union", "any"]
    #: For a scalar, a tile or a tensor, its element types. For other kinds, the class if there is one.
    of: Pattern = None
    #: The hints of a tuple's items. A union has two: a tensor's, and a struct's.
    parts: tuple["Hint", ...] = ()
    #: Whether a tuple, or a list, has any number of items, which all have its one part as their hint.
    repeats: bool = False
    #: The arguments of a generic class, as they were written.
    type_arguments: tuple[object, ...] = ()
    mutable: bool = False
    #: Whether a tensor is an `Array`.
    flat: bool = False
    optional: bool = False

    def items(self, count: int) -> tuple["Hint", ...] | None:
        """The hints of a tuple of so many items, or None if it cannot have that many."""
        if self.repeats:
            return self.parts * count
        return self.parts if len(self.parts) == count else None

    def option(self, is_struct: bool) -> "Hint":
        """The member of a union that an argument has to match. Any other hint is its own."""
        if self.kind != "union":
            return self
        tensor, struct = self.parts
        return replace(struct if is_struct else tensor, optional=self.optional)

    @property
    def wanted_tuple(self) -> str:
        """What an error says that a tuple must be."""
        return "a tuple or a list" if self.repeats else f"a tuple of {len(self.parts)}"


ANY = Hint("any")


def is_struct_class(cls: type) -> bool:
    return hasattr(cls, "__rudac_struct__")


def is_protocol(cls: type) -> bool:
    return getattr(cls, "_is_protocol", False)


# Parsing


def _is_among(annotation: object, *options: object) -> bool:
    """An annotation may be any object, and `in` would run its `==`."""
    return any(annotation is option for option in options)


def _alternatives(variable: TypeVar) -> list[Pattern]:
    """The patterns of which a type variable has to match one."""
    return [_pattern(option) for option in variable.__constraints__ or [variable.__bound__ or Any]]


def _pattern(annotation: object) -> Pattern:
    if annotation is Any:
        return None
    if isinstance(annotation, TypeVar):
        # A wrong bound is found now, while the error can point at the annotation.
        _alternatives(annotation)
        return annotation
    if isinstance(annotation, type) and _is_among(annotation, Float, Integer):
        return annotation
    dtype = dtypes.lookup(annotation)
    if dtype is None:
        raise CompileError(f"{annotation!r} is not an element type", "use a type such as rd.f32, or a TypeVar")
    return dtype


def _is_element_type(annotation: object) -> bool:
    return _is_among(annotation, Float, Integer) or dtypes.lookup(annotation) is not None


def _parse_union(members: tuple[object, ...], namespace: Namespace) -> Hint:
    options = [member for member in members if member is not NoneType]
    parsed = [parse(option, namespace) for option in options]
    tensors = [hint for hint in parsed if hint.kind == "tensor"]
    structs = [hint for hint in parsed if hint.kind == "class"]
    if len(parsed) == 2 and tensors and structs:
        hint = Hint("union", parts=(*tensors, *structs))
    else:
        hint = parsed[0] if len(parsed) == 1 else ANY
    return replace(hint, optional=len(options) < len(members))


def _parse_annotated(annotation: object, markers: list[object], namespace: Namespace) -> Hint:
    hint = parse(annotation, namespace)
    if COMPTIME_MARKER in markers:
        if hint.optional and hint.kind != "any":
            # This is `Comptime[int | None]`, or the like.
            annotation = next(iter(typing.get_args(annotation)), None)
        checked_class = next((cls for cls in (bool, int, float, str) if annotation is cls), None)
        return Hint("comptime", checked_class, optional=hint.optional)
    return _as_mutable(hint) if MUT_MARKER in markers else hint


def _as_mutable(hint: Hint) -> Hint:
    if hint.repeats:
        return replace(hint, parts=tuple(map(_as_mutable, hint.parts)))
    if hint.kind not in ("tensor", "class"):
        raise CompileError("only a Tensor, an Array or a struct can be Mut", "return a new scalar or tile instead")
    return replace(hint, mutable=True)


def _parse_repeated(origin: object, item: object, namespace: Namespace) -> Hint:
    """`tuple[T, ...]`, `list[T]` or `Sequence[T]`. One of other things than the language's is plain Python."""
    part = parse(item, namespace)
    if part.kind == "any":
        return ANY
    return Hint("tuple", list if origin is list else None, parts=(part,), repeats=True)


def _evaluate(text: str, namespace: Namespace) -> object:
    try:
        return eval(text, namespace)
    except Exception as error:
        # The text is the user's Python, and may raise anything.
        raise CompileError(f"cannot evaluate the annotation {text!r}: {error}") from None


def parse(annotation: object, namespace: Namespace) -> Hint:
    annotation = getattr(annotation, "__forward_arg__", annotation)
    if isinstance(annotation, str):
        return parse(_evaluate(annotation, namespace), namespace)
    origin: object = typing.get_origin(annotation) or annotation
    args = typing.get_args(annotation)
    if origin is Annotated:
        inner, *markers = args
        return _parse_annotated(inner, markers, namespace)
    if _is_among(origin, typing.Union, UnionType):
        return _parse_union(args, namespace)
    if _is_among(origin, Tensor, Array, Tile):
        elements = _pattern(args[0]) if args else None
        return Hint("tile" if origin is Tile else "tensor", elements, flat=origin is Array)
    is_open_tuple = origin is tuple and len(args) == 2 and args[1] is Ellipsis
    if is_open_tuple or (_is_among(origin, list, Sequence) and len(args) == 1):
        return _parse_repeated(origin, args[0], namespace)
    if origin is tuple and args and not _is_among(Ellipsis, *args):
        return Hint("tuple", parts=tuple(parse(arg, namespace) for arg in args))
    if isinstance(origin, TypeVar):
        bound = origin.__bound__
        return Hint("scalar", origin) if bound is None or _is_element_type(bound) else parse(bound, namespace)
    if _is_element_type(origin):
        return Hint("scalar", _pattern(origin))
    if isinstance(origin, type) and (is_struct_class(origin) or is_protocol(origin)):
        return Hint("class", origin, type_arguments=args)
    return ANY


def defining_scope(annotations: Mapping[str, object]) -> Namespace:
    """The local names that string annotations need, from the frame that applied a decorator."""
    text = " ".join(annotation for annotation in annotations.values() if isinstance(annotation, str))
    names = set(re.findall(r"\w+", text))
    scope: Namespace = {}
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(("rudac.dsl.", "rudac.jit.")):
        frame = frame.f_back
    # A method's annotations may name what the function around its class defines, so two frames are read.
    for _ in range(2):
        if names and frame and frame.f_locals is not frame.f_globals:
            scope = {name: value for name, value in frame.f_locals.items() if name in names} | scope
            frame = frame.f_back
    return scope


# Matching


def resolve(pattern: Pattern, bindings: Bindings) -> DType | None:
    """The one type that the pattern allows, if that is decided."""
    if isinstance(pattern, TypeVar):
        return bindings.get(pattern)
    return pattern if isinstance(pattern, DType) else None


def mismatch(pattern: Pattern, dtype: DType, bindings: Bindings) -> str | None:
    """Match a type against a pattern, binding it if it is a type variable. On failure, say what was expected."""
    if isinstance(pattern, TypeVar):
        if pattern in bindings:
            bound = bindings[pattern]
            return None if bound is dtype else f"{bound}, like the earlier arguments of type {pattern.__name__}"
        failures = [mismatch(option, dtype, bindings) for option in _alternatives(pattern)]
        if all(failures):
            return " or ".join(map(str, failures))
        bindings[pattern] = dtype
        return None
    if pattern is Float:
        return None if dtype.is_float else "a float type"
    if pattern is Integer:
        return None if dtype.is_integer else "an integer type"
    return None if pattern is None or pattern is dtype else str(pattern)


def allows(pattern: Pattern, dtype: DType, bindings: Bindings) -> bool:
    """Whether the type would match. Nothing is bound."""
    return mismatch(pattern, dtype, dict(bindings)) is None
