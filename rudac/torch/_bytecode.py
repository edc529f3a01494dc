"""What a Python function may read, as far as its bytecode shows."""

from types import CodeType


def names_used(code: CodeType) -> set[str]:
    """The globals and attributes that the code names, including in the functions and comprehensions within it."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= names_used(constant)
    return names
