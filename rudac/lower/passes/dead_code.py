"""Removes what no effect and no result depends on, down to single values that a loop or a branch carries."""

from rudac.ir.core import Op, Program, Value
from rudac.ir.ops import EFFECTS, carried


def _has_effect(op: Op) -> bool:
    """A read that can fault has one."""
    return op.name in EFFECTS or (op.name == "read" and "site" in op.attrs)


def _needed(program: Program) -> set[Op | Value]:
    depends: dict[Op | Value, list[Op | Value]] = {}
    for op in program.body.walk():
        if op.name == "yield":
            continue
        depends.setdefault(op, []).extend([*op.args[:3], op.regions[0].yields[0]] if op.name == "for" else op.args)
        depends.update({result: [op] for result in op.results})
        depends.update({inner: [op] for region in op.regions for inner in region.ops})
        for web in carried(op):
            for receiver in web[::2] if op.name == "for" else web[:1]:
                depends[receiver] = [op, *web]
    needed: set[Op | Value] = set()
    pending: list[Op | Value] = [*program.body.yields, *filter(_has_effect, program.body.walk())]
    while pending:
        if (item := pending.pop()) not in needed:
            needed.add(item)
            pending += depends.get(item, ())
    return needed


def remove_dead_code(program: Program) -> None:
    needed = _needed(program)
    for block in list(program.body.blocks()):
        block.ops = [op for op in block.ops if op in needed or op.name == "yield"]
    for op in program.body.walk():
        if op.regions:
            count = len(op.results)
            lists = [op.results, *(region.yields for region in op.regions)]
            lists += [op.args, op.regions[0].params] if op.name == "for" else []
            for from_end in [count - at for at, result in enumerate(op.results) if result not in needed]:
                for values in lists:
                    del values[-from_end]
