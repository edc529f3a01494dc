"""Run-time branches and loops: tracing their bodies as regions, and threading changed cells through them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rudac.dsl.state.context import Cell, current
from rudac.dsl.values import merging, specialise
from rudac.dsl.values.merging import DEAD, Cells, Join, Unusable
from rudac.dsl.values.typing_rules import cast, convert, is_literal, is_number, is_tile, known, overflows
from rudac.errors import CompileError
from rudac.ir.core import INDEX, Block, Type, Value
from rudac.ir.dtypes import BOOL, F16, WEAK32

UNSET = Unusable("is not assigned on every path that leads here", "give it a value before the branch or loop")


@contextmanager
def region(block: Block, cells: Cells) -> Iterator[Cells]:
    """Trace into `block`, on a copy of `cells` that the caller gets to inspect."""
    trace = current()
    outer, trace.cells = trace.cells, dict(cells)
    trace.regions += 1
    try:
        with trace.builder.inside(block):
            yield trace.cells
    finally:
        trace.cells = outer
        trace.regions -= 1


def _changed(join: Join, before: Cells, *ends: Cells) -> list[Cell]:
    touched = (cell for end in ends for cell, value in end.items() if before.get(cell, UNSET) is not value)
    return [cell for cell in dict.fromkeys(touched) if join.is_outer(cell[0])]


def _operands(templates: Cells, cells: Cells) -> list[Value]:
    return [value for cell in templates for value in merging.operands(templates[cell], cells.get(cell, DEAD), cells)]


def _assign(templates: Cells, values: Iterable[Value]) -> None:
    remaining = iter(values)
    for cell, template in templates.items():
        current().cells[cell] = merging.fill(template, remaining, cell if cell[1] == "$return" else None)


def branch(
    condition: Value, yes: Callable[[], None], no: Callable[[], None], dead: Callable[[Cells, Cell], bool]
) -> None:
    """Trace both arms. `dead` says whether a cell, as an arm left it, can no longer be read."""
    trace, join = current(), Join()
    blocks, ends = [Block(), Block()], []
    for block, arm in zip(blocks, (yes, no), strict=True):
        with region(block, trace.cells) as cells:
            arm()
        ends.append(cells)
    templates = dict.fromkeys(_changed(join, trace.cells, *ends), DEAD)
    for end in ends:
        end.update({cell: DEAD for cell in templates if dead(end, cell)})
        templates = {cell: join.widen(template, end.get(cell, UNSET), end) for cell, template in templates.items()}
    for block, end in zip(blocks, ends, strict=True):
        with trace.builder.inside(block):
            trace.builder.emit("yield", _operands(templates, end))
    pairs = list(zip(*(block.yields for block in blocks), strict=True))
    if all(len(block.ops) == 1 for block in blocks) and not any(pair[0].type.memory for pair in pairs):
        _assign(templates, [trace.builder.apply("select", condition, *pair) for pair in pairs])
    else:
        _assign(templates, trace.builder.emit("if", [condition], [pair[0].type for pair in pairs], blocks).results)


def _on_entry(join: Join, value: Any, cells: Cells) -> Any:
    """The template of what a loop starts from. A maximum that starts at -1e30 is kept in 32 bits, where that fits."""
    if isinstance(value, float) and overflows(value, F16):
        return merging.Slot(Type(WEAK32), loose=True)
    return join.widen(DEAD, value, cells)


def _firsts(templates: Cells, cells: Cells, params: list[Value]) -> dict[Value, Value]:
    """What the scalars that a loop carries start as."""
    held = {cell: DEAD if isinstance(cells.get(cell, UNSET), Unusable) else cells[cell] for cell in templates}
    leaves = [leaf for cell, template in templates.items() for leaf in merging.leaves(template, held[cell], cells)]
    pairs = [(param, leaf) for param, leaf in zip(params, leaves, strict=True) if param.type.is_scalar]
    starts = {param: cast(leaf, param.dtype) if is_literal(leaf) else leaf for param, leaf in pairs if is_number(leaf)}
    return {param: start for param, start in starts.items() if start.type == param.type}


def loop(
    bounds: list[Value], body: Callable[[Value], Any], assigned: list[Cell], outputs: Callable[[], Iterable[Cell]]
) -> None:
    """Trace `body`, which takes the index and returns whether to go on, until the set of carried values settles.

    `assigned` names the variables that the body's text assigns to. `outputs` names the cells first set in the body
    that are certain to be set when the loop ends.
    """
    trace, join = current(), Join()
    # Each round traces the body again, with the loops in it. So tiles that are assigned to are carried from the start.
    before = trace.cells
    templates: Cells = {cell: merging.slot(before[cell]) for cell in assigned if is_tile(before.get(cell))}
    while True:
        types = [type for template in templates.values() for type in merging.slots(template)]
        block = Block([Value(type) for type in (INDEX, *types)])
        failure, firsts = None, _firsts(templates, before, block.params[1:])
        trace.firsts.update(firsts)
        with region(block, before) as end:
            _assign(templates, block.params[1:])
            end.update({cell: UNSET for cell in templates if cell not in before})
            try:
                more = convert(body(block.params[0]), BOOL)
            except CompileError as error:
                failure = error
        for param in firsts:
            del trace.firsts[param]
        changed, late = _changed(join, before, end), set(outputs())
        widened = dict(templates)
        for cell in changed:
            if cell in late or not isinstance(before.get(cell, UNSET), Unusable):
                first = DEAD if cell in late else _on_entry(join, before[cell], before)
                widened[cell] = join.widen(templates.get(cell, first), end[cell], end)
        # A first trip sees counters as constants, and may trip over one. It counts only if nothing more is carried.
        if failure and all(cell in templates or not is_number(before.get(cell)) for cell in widened):
            unreached = [cell for cell in assigned if cell not in templates and is_literal(known(before.get(cell)))]
            if not unreached:
                raise failure
            widened.update({cell: merging.slot(before[cell]) for cell in unreached})
        settled, templates = widened == templates, widened
        if settled:
            break
    with trace.builder.inside(block):
        trace.builder.emit("yield", [more, *_operands(templates, end)])
    inits = _operands(templates, {cell: value for cell, value in before.items() if cell not in late})
    before.update(dict.fromkeys(changed, UNSET))
    op = trace.builder.emit("for", [*bounds, *inits], types, [block])
    specialise.confirm_steady(op)
    _assign(templates, op.results)
