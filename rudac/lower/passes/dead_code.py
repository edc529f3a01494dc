"""Removes what no effect and no result depends on, down to single values that a loop or a branch carries."""

from collections import defaultdict

from rudac.ir.accessors import Loop, carried
from rudac.ir.core import Op, Program, Value
from rudac.ir.effects import has_effect
from rudac.ir.rewriter import erase_carried, erase_ops

Node = Op | Value


def _dependencies(program: Program) -> dict[Node, list[Node]]:
    """For each op and value, what else has to stay if it does."""
    needs: defaultdict[Node, list[Node]] = defaultdict(list)
    for op in program.body.walk():
        # A loop's inits, and what a region yields, are needed only by the carried values that they flow into.
        if op.name == "for":
            needs[op] += [*Loop(op).bounds, Loop(op).condition]
        elif op.name != "yield":
            needs[op] += op.args
        for result in op.results:
            needs[result].append(op)
        for region in op.regions:
            for inner in region.ops:
                needs[inner].append(op)
        for item in carried(op):
            for receiver in item.receivers:
                needs[receiver] += item.values
    return needs


def _live(program: Program) -> set[Node]:
    needs = _dependencies(program)
    live: set[Node] = set()
    pending: list[Node] = [*program.body.yields, *filter(has_effect, program.body.walk())]
    while pending:
        node = pending.pop()
        if node not in live:
            live.add(node)
            pending += needs.get(node, ())
    return live


def remove_dead_code(program: Program) -> None:
    live = _live(program)
    erase_ops(program.body, lambda op: op not in live and op.name != "yield")
    for op in program.body.walk():
        for item in carried(op):
            if item.result not in live:
                erase_carried(op, item.result)
