"""IR to text. `parser` reads it back. Source locations are left out, so the text can key a cache."""

import json
from collections.abc import Iterator

from rudac.ir.accessors import bodies
from rudac.ir.core import Block, Function, Op, Program, Value


class _Printer:
    """Prints one body. `symbols` has the name of each function."""

    def __init__(self, symbols: dict[Program, str]) -> None:
        self.symbols = symbols
        self.names: dict[Value, str] = {}

    def name(self, value: Value) -> str:
        if value.const is not None:
            return f"{value.dtype}({repr(value.const).lower()})"
        return self.names.setdefault(value, f"%{len(self.names)}")

    def attribute(self, value: object) -> str:
        return self.symbols[value] if isinstance(value, Function) else json.dumps(value)

    def opening(self, block: Block) -> str:
        params = ", ".join(f"{self.name(param)}: {param.type}" for param in block.params)
        return f" ({params}) {{" if params else " {"

    def header(self, op: Op) -> str:
        """An op without its regions."""
        text = op.name
        if op.results:
            text = ", ".join(map(self.name, op.results)) + " = " + text
        if op.args:
            text += " " + ", ".join(map(self.name, op.args))
        if op.attrs:
            text += " <" + ", ".join(f"{key} = {self.attribute(value)}" for key, value in op.attrs.items()) + ">"
        if op.results:
            text += " : " + ", ".join(str(result.type) for result in op.results)
        return text

    def lines(self, block: Block, indent: str) -> Iterator[str]:
        for op in block.ops:
            line = indent + self.header(op)
            for region in op.regions:
                yield line + self.opening(region)
                yield from self.lines(region, indent + "  ")
                line = indent + "}"
            yield line


def to_text(program: Program) -> str:
    symbols = {body: f"@{number}" for number, body in enumerate(reversed(bodies(program)))}
    lines = []
    for body, symbol in symbols.items():
        printer = _Printer(symbols)
        keyword = "program" if body is program else f"function {symbol}"
        lines += [
            f"{keyword} {json.dumps(body.name)}{printer.opening(body.body)}",
            *printer.lines(body.body, "  "),
            "}",
        ]
    return "\n".join([*lines, ""])
