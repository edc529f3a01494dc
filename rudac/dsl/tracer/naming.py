"""The names in error messages: what a tensor is called, and what a misspelt name may have meant."""

import difflib
from collections.abc import Iterable
from dataclasses import replace

from rudac.dsl.values.kinds import TensorView
from rudac.errors import Location, is_own_file

_LONGEST_EXPRESSION = 40
_ALLOCATIONS = "alloc", "local", "shared", "if", "for"

#: Names of NumPy, Triton and CUDA that are spelt quite differently here.
ELSEWHERE = {
    **{name: f"Python's own {name}(...)" for name in ("abs", "pow", "range", "print", "len")},
    **{f"{kind}{bits}": f"rd.{kind[0]}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"rd.f{bits}" for bits in (16, 32, 64)},
    **{name: f"math.{name}" for name in ("pi", "e", "inf", "nan")},
    "bfloat16": "rd.bf16",
    "matmul": "a @ b",
    "power": "a ** b",
    "cat": "rd.concatenate",
    "clamp": "rd.clip",
    "round": "rd.rint",
    "trans": "x.T",
    "jit": "@rd.launch for a kernel, or @rd.func for what it calls",
    "constexpr": "rd.Comptime[...]",
    "program_id": "rd.CUBE_POS_X, _Y or _Z",
    "num_programs": "rd.CUBE_COUNT_X, _Y or _Z",
    "static_range": "rd.unroll",
    "device_print": 'print(...), and call with device="interpret"',
    "syncthreads": "rd.sync_cube",
}


def suggestion(name: str, known: Iterable[str], prefix: str = "") -> str | None:
    """A hint with the nearest of the known names, if any is near. Case does not count."""
    by_lower_case: dict[str, list[str]] = {}
    for other in sorted(set(known) - {name}):
        if not other.startswith("__"):
            by_lower_case.setdefault(other.lower(), []).append(other)
    nearest = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.6)
    return f"did you mean {' or '.join(prefix + other for other in by_lower_case[nearest[0]])}?" if nearest else None


def after_expression(value: object, location: Location, first_buffer: int) -> object:
    """A tensor that the user's expression has just made is called by that expression's text."""
    if not isinstance(value, TensorView) or not value.mutable or (value.origin.const or 0) < first_buffer:
        return value
    if is_own_file(location.file):
        return value
    text = location.text[location.start : location.end]
    return replace(value, name=text if len(text) <= _LONGEST_EXPRESSION else f"{text[:_LONGEST_EXPRESSION]}...")


def after_variable(value: object, name: str, file: str) -> object:
    """One that the user's code has made takes its variable's name. A view of a parameter keeps the parameter's."""
    if not isinstance(value, TensorView) or not value.mutable or value.name == name or is_own_file(file):
        return value
    return replace(value, name=name) if value.buffer.defined_by(*_ALLOCATIONS) else value
