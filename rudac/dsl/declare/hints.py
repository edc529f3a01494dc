"""Annotations: the markers that users write, and their parsed form."""

import re
import sys
import types
import typing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from rudac.dsl.values.tensors import Array, Tensor
from rudac.dsl.values.tiles import Tile
from rudac.errors import CompileError
from rudac.ir import dtypes
from rudac.ir.dtypes import DType

T = TypeVar("T")

Mut = Annotated[T, "rudac.Mut"]
Comptime = Annotated[T, "rudac.Comptime"]

if TYPE_CHECKING:
    Float = float
    Integer = int
else:

    class Float:
        """The bound of a `TypeVar` that stands for any float type."""

    class Integer:
        """The bound of a `TypeVar` that stands for any integer type."""


@dataclass(frozen=True)
class Hint:
    """What a parameter or a field takes.

    `kind` is "scalar", "tile", "tensor", "comptime", "tuple", "class" or "any". For the first three, `of` is a dtype, a
    `TypeVar`, a bound or None; for "comptime" and "class" it is a class or None. `parts` are a tuple's hints, or a
    generic class's type arguments.
    """

    kind: str
    of: Any = None
    parts: tuple[Any, ...] = ()
    mutable: bool = False
    flat: bool = False
    optional: bool = False


ANY = Hint("any")
Bindings = dict[TypeVar, DType]


def _is_among(annotation: Any, *options: Any) -> bool:
    """An annotation may be any object, and `in` would run its `==`."""
    return any(annotation is option for option in options)


def _options(variable: TypeVar) -> list[Any]:
    return [_element(option) for option in variable.__constraints__ or [variable.__bound__ or Any]]


def _element(annotation: Any) -> Any:
    if annotation is Any:
        return None
    if isinstance(annotation, TypeVar):
        # A wrong bound is found now, while the error can point at the annotation.
        _options(annotation)
        return annotation
    if _is_among(annotation, Float, Integer):
        return annotation
    dtype = dtypes.lookup(annotation)
    if dtype is None:
        raise CompileError(f"{annotation!r} is not an element type", "use a type such as rd.f32, or a TypeVar")
    return dtype


def _union(members: tuple[Any, ...], namespace: dict[str, Any]) -> Hint:
    options = [member for member in members if member is not type(None)]
    hint = parse(options[0], namespace) if len(options) == 1 else ANY
    return replace(hint, optional=len(options) < len(members))


def _marked(hint: Hint, markers: tuple[Any, ...], annotation: Any) -> Hint:
    if "rudac.Comptime" in markers:
        base = next(iter(typing.get_args(annotation)), None) if hint.optional and hint.kind != "any" else annotation
        return Hint("comptime", base if _is_among(base, bool, int, float, str) else None, optional=hint.optional)
    if "rudac.Mut" in markers and hint.kind not in ("tensor", "class"):
        raise CompileError("only a Tensor, an Array or a struct can be Mut", "return a new scalar or tile instead")
    return replace(hint, mutable=True) if "rudac.Mut" in markers else hint


def parse(annotation: Any, namespace: dict[str, Any]) -> Hint:
    annotation = getattr(annotation, "__forward_arg__", annotation)
    if isinstance(annotation, str):
        try:
            meaning = eval(annotation, namespace)
        except Exception as error:
            # The text is the user's Python, and may raise anything.
            raise CompileError(f"cannot evaluate the annotation {annotation!r}: {error}") from None
        return parse(meaning, namespace)
    origin, args = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is Annotated:
        return _marked(parse(args[0], namespace), args[1:], args[0])
    if _is_among(origin, typing.Union, types.UnionType):
        return _union(args, namespace)
    if _is_among(origin, Tensor, Array, Tile):
        return Hint("tile" if origin is Tile else "tensor", _element(args[0] if args else Any), flat=origin is Array)
    if origin is tuple and args and not _is_among(Ellipsis, *args):
        return Hint("tuple", parts=tuple(parse(arg, namespace) for arg in args))
    if isinstance(origin, TypeVar):
        bound = origin.__bound__
        is_dtype = _is_among(bound, None, Float, Integer) or dtypes.lookup(bound) is not None
        return Hint("scalar", origin) if is_dtype else parse(bound, namespace)
    if _is_among(origin, Float, Integer) or dtypes.lookup(origin):
        return Hint("scalar", _element(origin))
    if isinstance(origin, type) and (hasattr(origin, "__rudac_struct__") or getattr(origin, "_is_protocol", False)):
        return Hint("class", origin, args)
    return ANY


def defining_scope(annotations: dict[str, Any]) -> dict[str, Any]:
    """The local names that string annotations need, from the frame that applied a decorator."""
    text = " ".join(annotation for annotation in annotations.values() if isinstance(annotation, str))
    names = set(re.findall(r"\w+", text))
    scope: dict[str, Any] = {}
    frame: Any = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").startswith(("rudac.dsl.", "rudac.jit.")):
        frame = frame.f_back
    # A method's annotations may name what the function around its class defines.
    for _ in range(2):
        if names and frame and frame.f_locals is not frame.f_globals:
            scope = {name: value for name, value in frame.f_locals.items() if name in names} | scope
            frame = frame.f_back
    return scope


def mismatch(pattern: Any, dtype: DType, bindings: Bindings) -> str | None:
    """Match a dtype against a hint's `of`, binding a `TypeVar`. On failure, say what was expected."""
    if isinstance(pattern, TypeVar):
        if pattern in bindings:
            bound = bindings[pattern]
            return None if bound is dtype else f"{bound}, like the earlier arguments of type {pattern.__name__}"
        failures = [mismatch(option, dtype, bindings) for option in _options(pattern)]
        if all(failures):
            return " or ".join(map(str, failures))
        bindings[pattern] = dtype
    elif pattern is Float:
        return None if dtype.is_float else "a float type"
    elif pattern is Integer:
        return None if dtype.is_integer else "an integer type"
    elif pattern is not None and pattern is not dtype:
        return str(pattern)
    return None
