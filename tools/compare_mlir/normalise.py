"""Takes out of a module's MLIR what a refactor may change: names, and places in the source."""

import re

#: The description holds the IR's text, with the compiler's own names for things.
_DESCRIPTION = re.compile(r'iree\.reflection = \{rudac = "(?:[^"\\]|\\.)*"\}')
_SOURCE_LINE = re.compile(r"at line \d+ of [^\"]+")
_KERNEL_NAME = re.compile(r"(kernel\d+)_\w+")
_KERNEL_IN_MESSAGE = re.compile(r"(cubes|elements) of '\w+'")
_VALUE = re.compile(r"%\w+")
_FUNCTION = re.compile(r"(?=(?:util\.func|func\.func|util\.initializer) )")


def _renumbered(function: str) -> str:
    numbers: dict[str, int] = {}
    return _VALUE.sub(lambda value: f"%{numbers.setdefault(value[0], len(numbers))}", function)


def normalised(mlir: str) -> str:
    mlir = _DESCRIPTION.sub("iree.reflection", mlir)
    mlir = _SOURCE_LINE.sub("at a line", mlir)
    mlir = _KERNEL_NAME.sub(r"\1", mlir)
    mlir = _KERNEL_IN_MESSAGE.sub(r"\1 of a kernel", mlir)
    functions = "".join(_renumbered(function) for function in _FUNCTION.split(mlir))
    return "".join(f"{line.strip()}\n" for line in functions.splitlines())
