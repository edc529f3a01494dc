"""Types and values as words of a command line, in the notation of IREE's tools, and as `.npy` files."""

import ast
import io
import math
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from rudac.errors import ArgumentError
from rudac.ir import dtypes
from rudac.ir.dtypes import DType
from rudac.jit.arguments import Spec
from rudac.runtime.artifact import read_file

_IREE_NAMES = {dtypes.BOOL: "i1"} | {dtype: f"ui{bits}" for bits, dtype in dtypes.UNSIGNED.items()}
_TYPES = dtypes.ALL | {name: dtype for dtype, name in _IREE_NAMES.items()} | {"int": dtypes.I64, "float": dtypes.F32}
_TYPES |= {f"s{name}": dtype for name, dtype in dtypes.ALL.items() if dtype.kind == "i"}
#: A name needs its braces, as it may hold the "x" that ends a size.
_SIZE = r"(\d+|\?|\{\w+\})x"
_TRUTHS = {"true": True, "false": False}
_MOST_PRINTED = 1024

Shape = Sequence[int | str | None]


def _shaped(text: str) -> tuple[list[str], DType] | None:
    match = re.fullmatch(rf"(?P<sizes>(?:{_SIZE})*)(?P<dtype>\w+)", text)
    return (re.findall(_SIZE, match["sizes"]), _TYPES[match["dtype"]]) if match and match["dtype"] in _TYPES else None


def _number(text: str) -> int | float:
    if text.lower() in _TRUTHS:
        return _TRUTHS[text.lower()]
    for base in 10, 0:
        with suppress(ValueError):
            return int(text, base)
    return float(text)


def _is_file(text: str) -> bool:
    return text.startswith("@") or text.endswith(".npy")


def read_array(word: str) -> Any:
    path = word.removeprefix("@")
    try:
        array = np.lib.format.read_array(io.BytesIO(read_file(path)), allow_pickle=False)
    except ValueError as error:
        raise ArgumentError(f"{path} is not a .npy file of numbers: {error}") from None
    # The format has no name for bf16, which np.save writes as two raw bytes.
    return array.view(dtypes.BF16.numpy) if array.dtype == np.dtype("V2") else array


def to_npy(array: Any) -> bytes:
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return file.getvalue()


def _literal(sizes: list[str], dtype: DType, contents: str) -> Any:
    if not all(size.isdecimal() for size in sizes):
        raise ValueError("a value needs all its sizes")
    shape = [*map(int, sizes)]
    numbers = [*map(_number, re.findall(r"[^\s,\[\]]+", contents))] or [0]
    if len(numbers) not in (1, math.prod(shape)):
        raise ValueError(f"it needs {math.prod(shape)} elements, or one for all, and has {len(numbers)}")
    for number in () if dtype.is_float else numbers:
        if isinstance(number, float) or not dtype.min <= number <= dtype.max:
            raise ValueError(f"{number} does not fit {dtype}")
    with np.errstate(over="ignore"):
        elements = np.array([*map(float, numbers)] if dtype.is_float else numbers, dtype.numpy)
    return np.full(shape, elements[0]) if len(numbers) == 1 else elements.reshape(shape)


def value(text: str) -> Any:
    """An argument of a run."""
    if _is_file(text):
        return read_array(text)
    head, _, contents = text.partition("=")
    try:
        return _literal(*shaped, contents) if (shaped := _shaped(head)) else _number(text)
    except (ValueError, OverflowError) as error:
        remedy = "give a .npy file, a number, or a tensor such as '2x2xf32=1 2 3 4'"
        raise ArgumentError(f"cannot read the argument {text!r}: {error}", remedy) from None


def described(text: str, place: int) -> Any:
    """An argument of a compilation. Its `place` keeps each `?` apart from those of the other arguments."""
    if text in _TYPES:
        return _TYPES[text]
    if shaped := _shaped(re.sub(r"^tensor<(.*)>$", r"\1", text)):
        sizes = [f"?{place}.{axis}" if size == "?" else size for axis, size in enumerate(shaped[0])]
        return Spec(tuple(int(size) if size.isdecimal() else size.strip("{}") for size in sizes), shaped[1])
    if _is_file(text) or _shaped(text.partition("=")[0]):
        return value(text)
    for read in _number, ast.literal_eval:
        with suppress(ValueError, SyntaxError, TypeError):
            return read(text)
    if re.fullmatch(r"[^\W\d][\w-]*", text):
        return text
    remedy = "give a shape such as ?x8xf32 or {rows}x8xf32, a .npy file, a type, a Python literal or a word"
    raise ArgumentError(f"cannot read the argument {text!r}", remedy)


def arguments(
    words: Sequence[str], names: Collection[str], read: Callable[[str, int], Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The positional and the named arguments. `f32=1` is a value, unless a parameter has that name."""
    positional: list[Any] = []
    named: dict[str, Any] = {}
    for place, word in enumerate(map(str.strip, words)):
        name, equals, text = word.partition("=")
        if not equals or not (name in names or (name.isidentifier() and name not in _TYPES)):
            positional.append(read(word, place))
        elif name in named or name not in names:
            problem = f"'{name}' is given twice" if name in named else f"there is no parameter '{name}'"
            raise ArgumentError(problem, f"the parameters are {', '.join(names)}")
        else:
            named[name] = read(text, place)
    return positional, named


def type_text(dtype: DType, shape: Shape | None) -> str:
    """A scalar has no shape."""

    def size_text(size: int | str | None) -> str:
        return str(size) if isinstance(size, int) else "?" if size is None or size.startswith("?") else f"{{{size}}}"

    text = "x".join([*map(size_text, shape or ()), _IREE_NAMES.get(dtype, dtype.name)])
    return text if shape or shape is None else f"tensor<{text}>"


def value_text(array: Any) -> str:
    """What `value` reads back, unless the array is too long to print whole."""

    def nested(part: Any) -> str:
        if part.ndim > 1:
            return "".join(f"[{nested(row)}]" for row in part)
        return " ".join(str(x).removesuffix(".0") for x in part.reshape(-1))

    dtype = dtypes.from_numpy(array.dtype)
    assert dtype
    head, numbers = type_text(dtype, array.shape or None), array.astype(np.uint8) if dtype is dtypes.BOOL else array
    if array.size > _MOST_PRINTED:
        return f"{head}={nested(numbers.flat[:_MOST_PRINTED])} ..."
    return f"{head}={nested(numbers) if array.size else ''}"
