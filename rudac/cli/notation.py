"""Types and values as words of a command line, in the notation of IREE's tools."""

import ast
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeAlias

import numpy as np

from rudac.cli import arrays
from rudac.errors import ArgumentError
from rudac.ir import dtypes
from rudac.ir.dtypes import DType
from rudac.jit.inputs import Spec
from rudac.runtime.scalars import fits

#: The types that IREE spells differently.
_IREE_NAMES = {dtypes.BOOL: "i1", dtypes.U8: "ui8", dtypes.U16: "ui16", dtypes.U32: "ui32", dtypes.U64: "ui64"}
#: Every spelling that is read: ours, IREE's, its explicitly signed integers, and Python's.
_TYPES = {
    **dtypes.ALL,
    **{name: dtype for dtype, name in _IREE_NAMES.items()},
    **{f"s{name}": dtype for name, dtype in dtypes.ALL.items() if dtype.kind == "i"},
    "int": dtypes.I64,
    "float": dtypes.F32,
}
#: A name needs its braces, as it may hold the "x" that ends a size.
_SIZE = r"(\d+|\?|\{\w+\})x"
_TRUTHS = {"true": True, "false": False}
_MOST_PRINTED = 1024

Shape: TypeAlias = Sequence[int | str | None]


class _TensorType(NamedTuple):
    #: Each is a number, "?" or a name in braces.
    sizes: list[str]
    dtype: DType


def _tensor_type(text: str) -> _TensorType | None:
    """A word such as `2x?xf32`, if it is one."""
    match = re.fullmatch(rf"(?P<sizes>(?:{_SIZE})*)(?P<dtype>\w+)", text)
    if match is None or match["dtype"] not in _TYPES:
        return None
    return _TensorType(re.findall(_SIZE, match["sizes"]), _TYPES[match["dtype"]])


def _unbracketed(text: str) -> str:
    return re.sub(r"^tensor<(.*)>$", r"\1", text)


def _spec(tensor_type: _TensorType, place: int) -> Spec:
    shape: list[int | str] = []
    for axis, size in enumerate(tensor_type.sizes):
        if size == "?":
            shape.append(f"?{place}.{axis}")
        else:
            shape.append(int(size) if size.isdecimal() else size.strip("{}"))
    return Spec(tuple(shape), tensor_type.dtype)


def _number(text: str) -> int | float:
    if text.lower() in _TRUTHS:
        return _TRUTHS[text.lower()]
    for base in 10, 0:
        with suppress(ValueError):
            return int(text, base)
    number = float(text)
    if math.isinf(number) and "inf" not in text.lower():
        raise OverflowError(f"{text} does not fit f64")
    return number


def _element(text: str, dtype: DType) -> int | float:
    number = _number(text)
    if not fits(number, dtype) or (isinstance(number, float) and not dtype.is_float):
        raise ValueError(f"{text} does not fit {dtype}")
    # As an integer, "-0" has lost its sign.
    return math.copysign(number, -1 if text.startswith("-") else 1) if dtype.is_float else number


def _literal(tensor_type: _TensorType, contents: str) -> np.ndarray:
    sizes, dtype = tensor_type
    if not all(size.isdecimal() for size in sizes):
        raise ValueError("a value needs all its sizes")
    shape = [int(size) for size in sizes]
    elements = np.array([_element(text, dtype) for text in re.findall(r"[^\s,\[\]]+", contents)], dtype.numpy)
    if len(elements) == 1:
        return np.full(shape, elements[0])
    if len(elements) != math.prod(shape):
        needed = f"it needs {math.prod(shape)} elements, or one for all, and has {len(elements)}"
        raise ValueError(needed if len(elements) else "it has no values after an '='")
    return elements.reshape(shape)


def _unreadable(text: str, problem: object, remedy: str) -> ArgumentError:
    return ArgumentError(f"cannot read the argument {text!r}: {problem}", remedy)


def value(text: str) -> np.ndarray | int | float | arrays.Source:
    """An argument of a run, or the file that holds it."""
    if arrays.looks_like_a_file(text):
        return arrays.source(text)
    head, _, contents = text.partition("=")
    tensor_type = _tensor_type(_unbracketed(head))
    try:
        return _literal(tensor_type, contents) if tensor_type else _number(text)
    except (ValueError, OverflowError, MemoryError) as error:
        if arrays.exists(text):
            return arrays.source(text)
        problem = error if tensor_type or isinstance(error, OverflowError) else "it is no number, tensor or file"
        raise _unreadable(text, problem, "give a .npy file, a number, or a tensor such as '2x2xf32=1 2 3 4'") from None


def described(text: str, place: int) -> object:
    """An argument of a compilation. Its `place` keeps each `?` apart from those of the other arguments."""
    if text in _TYPES:
        return _TYPES[text]
    if tensor_type := _tensor_type(_unbracketed(text)):
        return _spec(tensor_type, place)
    if arrays.looks_like_a_file(text) or _tensor_type(text.partition("=")[0]):
        return value(text)
    for read in _number, ast.literal_eval:
        try:
            return read(text)
        except OverflowError as error:
            raise _unreadable(text, error, "for an infinity, give inf") from None
        except (ValueError, SyntaxError, TypeError):
            continue
    if re.fullmatch(r"[^\W\d][\w-]*", text):
        return text
    if arrays.exists(text):
        return arrays.source(text)
    remedy = "give a shape such as ?x8xf32 or {rows}x8xf32, a .npy file, a type, a Python literal or a word"
    raise _unreadable(text, "it is no shape, value or file", remedy)


def _split(word: str, names: Sequence[str]) -> tuple[str | None, str]:
    """A word's parameter, if it names one, and its value. `f32=1` is a value, and `lr=0.1.npy` may be a file."""
    is_file = arrays.exists(word)
    if not is_file:
        word = word.strip()
    name, equals, text = word.partition("=")
    if not equals:
        return None, word
    if name not in names:
        if is_file or not name.isidentifier() or name in _TYPES:
            return None, word
        nor_file = f", and no file {arrays.source(word).path}" if arrays.looks_like_a_file(word) else ""
        raise ArgumentError(f"there is no parameter '{name}'{nor_file}", f"the parameters are {', '.join(names)}")
    if not (is_file and arrays.looks_like_a_file(word)):
        return name, text
    if arrays.exists(text):
        raise ArgumentError(f"{word} is a file, and so is {text}", f"give ./{word}, or {name}=@{text}")
    return None, word


class Arguments(NamedTuple):
    positional: list[object]
    named: dict[str, object]
    #: The files that were read for them.
    paths: list[str]


def arguments(words: Sequence[str], names: Sequence[str], read: Callable[[str, int], object]) -> Arguments:
    """`names` are the parameters, and `read` is given each word's text and position."""
    found = Arguments([], {}, [])
    for place, word in enumerate(words):
        name, text = _split(word, names)
        if name in found.named:
            raise ArgumentError(f"'{name}' is given twice", f"the parameters are {', '.join(names)}")
        given = read(text, place)
        if isinstance(given, arrays.Source):
            found.paths.append(given.path)
            next_in_order = names[len(found.positional)] if len(found.positional) < len(names) else None
            given = arrays.read(given, name or next_in_order)
        if name is None:
            found.positional.append(given)
        else:
            found.named[name] = given
    return found


def type_text(dtype: DType, shape: Shape | None) -> str:
    """A scalar's shape is None. A tensor with no axes is told apart from it by its brackets."""

    def size_text(size: int | str | None) -> str:
        if isinstance(size, int):
            return str(size)
        return "?" if size is None or size.startswith("?") else f"{{{size}}}"

    text = "x".join([*map(size_text, shape or ()), _IREE_NAMES.get(dtype, dtype.name)])
    return f"tensor<{text}>" if shape is not None and len(shape) == 0 else text


def value_text(array: np.ndarray) -> str:
    """What `value` reads back, unless the array is too long to print whole."""

    def nested(part: np.ndarray) -> str:
        if part.ndim > 1:
            return "".join(f"[{nested(row)}]" for row in part)
        return " ".join(str(x).removesuffix(".0") for x in part.reshape(-1))

    dtype = dtypes.from_numpy(array.dtype)
    assert dtype
    head = type_text(dtype, array.shape or None)
    numbers = array.astype(np.uint8) if dtype is dtypes.BOOL else array
    if array.size > _MOST_PRINTED:
        return f"{head}={nested(numbers.flat[:_MOST_PRINTED])} ..."
    return f"{head}={nested(numbers) if array.size else ''}"
