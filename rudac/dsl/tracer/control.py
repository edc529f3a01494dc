"""Run-time branches and loops: tracing their bodies as regions, and carrying the cells that change through them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from rudac.dsl.state.trace import Cell, Cells, builder, current
from rudac.dsl.tracer import merging
from rudac.dsl.tracer.frames import RESULT
from rudac.dsl.tracer.merging import DEAD, Join, Slot, Template
from rudac.dsl.values.conversion import cast, convert
from rudac.dsl.values.kinds import UNSET, Condition, Unusable, is_literal, is_number, is_tile, unwrap_constant
from rudac.dsl.values.specialise import confirm_invariants
from rudac.errors import CompileError
from rudac.ir.accessors import Loop
from rudac.ir.core import INDEX, Block, Type, Value
from rudac.ir.dtypes import BOOL, F16, WEAK32
from rudac.ir.transforms.constants import overflows

Templates = dict[Cell, Template]
#: Traces a loop's body for an index, and returns whether the loop goes on.
LoopBody = Callable[[Value], Condition]


@contextmanager
def region(block: Block) -> Iterator[Cells]:
    """Trace into `block`, on a copy of the cells, which the caller gets to inspect."""
    trace = current()
    outer, facts = trace.cells, trace.facts
    trace.cells, trace.facts = dict(outer), facts.nested()
    trace.region_depth += 1
    try:
        with trace.builder.inside(block):
            yield trace.cells
    finally:
        trace.cells, trace.facts = outer, facts
        trace.region_depth -= 1


def _changed_cells(join: Join, *ends: Cells) -> list[Cell]:
    """The cells, of owners that outlive the region, that any path has left different from what they are now."""
    before = current().cells
    changed = [cell for end in ends for cell, value in end.items() if before.get(cell, UNSET) is not value]
    return [(owner, name) for owner, name in dict.fromkeys(changed) if join.is_outer(owner)]


def _operands(templates: Templates, cells: Cells) -> list[Value]:
    operands = []
    for cell, template in templates.items():
        operands += merging.slot_operands(template, cells.get(cell, DEAD), cells)
    return operands


def _assign(templates: Templates, values: Iterable[Value]) -> None:
    """Set the cells from the results of a branch or a loop, or from a loop's parameters."""
    remaining = iter(values)
    for cell, template in templates.items():
        _, name = cell
        current().cells[cell] = merging.instantiate(template, remaining, holder=cell if name == RESULT else None)


# Branches


def branch(
    condition: Value,
    then: Callable[[], None],
    otherwise: Callable[[], None],
    is_dead: Callable[[Cells, Cell], bool] = lambda cells, cell: False,
) -> None:
    """Trace both arms. `is_dead` says whether a cell, as an arm left it, can no longer be read."""
    join = Join()
    blocks = [Block(), Block()]
    ends = []
    for block, arm in zip(blocks, (then, otherwise), strict=True):
        with region(block) as cells:
            arm()
        ends.append(cells)

    templates: Templates = dict.fromkeys(_changed_cells(join, *ends), DEAD)
    for end in ends:
        end.update({cell: DEAD for cell in templates if is_dead(end, cell)})
        templates = {cell: join.widen(template, end.get(cell, UNSET), end) for cell, template in templates.items()}
    for block, end in zip(blocks, ends, strict=True):
        with builder().inside(block):
            builder().emit("yield", _operands(templates, end))
    _assign(templates, _emit_branch(condition, *blocks))


def _emit_branch(condition: Value, then: Block, otherwise: Block) -> list[Value]:
    """A branch that only chooses between numbers becomes a `select` for each."""
    types = [value.type for value in then.yields]
    if then.statements or otherwise.statements or any(type.memory for type in types):
        return builder().emit("if", [condition], types, [then, otherwise]).results
    return [
        builder().apply("select", condition, yes, no) for yes, no in zip(then.yields, otherwise.yields, strict=True)
    ]


# Loops


class _Attempt(NamedTuple):
    """One trace of a loop's body."""

    block: Block
    end: Cells
    #: Whether the loop goes on, or the error that ended the trace.
    outcome: Value | CompileError


def _initial_values(templates: Templates, params: list[Value]) -> dict[Value, Value]:
    """What the scalars that a loop carries start as, where that takes no op to say."""
    cells = current().cells
    contents = []
    for cell, template in templates.items():
        value = cells.get(cell, UNSET)
        contents += merging.slot_contents(template, DEAD if isinstance(value, Unusable) else value, cells)
    initial = {}
    for param, content in zip(params, contents, strict=True):
        if param.type.is_scalar and is_number(content):
            value = content if isinstance(content, Value) else cast(content, param.dtype)
            if value.type == param.type:
                initial[param] = value
    return initial


def _attempt(body: LoopBody, templates: Templates) -> _Attempt:
    trace = current()
    before = trace.cells
    index = Value(INDEX)
    params = [Value(type) for template in templates.values() for type in merging.slot_types(template)]
    block = Block([index, *params])
    initial = _initial_values(templates, params)
    trace.specialisation.initial_values.update(initial)
    outcome: Value | CompileError
    with region(block) as cells:
        _assign(templates, params)
        cells.update({cell: UNSET for cell in templates if cell not in before})
        try:
            outcome = convert(body(index), BOOL)
        except CompileError as error:
            outcome = error
    for param in initial:
        del trace.specialisation.initial_values[param]
    return _Attempt(block, cells, outcome)


def _entry_template(join: Join, value: object) -> Template:
    """The template of what a loop starts from. A maximum that starts at -1e30 is kept in 32 bits, where that fits."""
    if isinstance(value, float) and overflows(value, F16):
        return Slot(Type(WEAK32), from_literals=True)
    return join.widen(DEAD, value, current().cells)


def loop(bounds: list[Value], body: LoopBody, assigned: list[Cell], outputs: Callable[[], set[Cell]]) -> None:
    """Trace `body` again and again, until the set of carried values reaches a fixed point.

    `assigned` has the variables that the body's text assigns to. `outputs` gives the cells that are first set in the
    body, and are certain to be set when the loop ends.
    """
    join = Join()
    before = current().cells
    # Each round traces the inner loops again too. To save one, tiles that are assigned to are carried from the start.
    templates: Templates = {cell: merging.slot_for(before[cell]) for cell in assigned if is_tile(before.get(cell))}
    while True:
        block, end, outcome = _attempt(body, templates)
        changed = _changed_cells(join, end)
        set_inside = outputs()
        widened = dict(templates)
        for cell in changed:
            if cell in set_inside:
                widened[cell] = join.widen(templates.get(cell, DEAD), end[cell], end)
            elif not isinstance(before.get(cell, UNSET), Unusable):
                on_entry = _entry_template(join, before[cell])
                widened[cell] = join.widen(templates.get(cell, on_entry), end[cell], end)
        if isinstance(outcome, Value) and widened == templates:
            break
        # A first round sees counters as constants, and may fail on one. An error counts once no more are carried.
        carries_more = any(cell not in templates and is_number(before.get(cell)) for cell in widened)
        if isinstance(outcome, CompileError) and not carries_more:
            literals = [cell for cell in assigned if is_literal(unwrap_constant(before.get(cell)))]
            unreached = [cell for cell in literals if cell not in templates]
            if not unreached:
                raise outcome
            widened.update({cell: merging.slot_for(before[cell]) for cell in unreached})
        templates = widened

    # These equal the last round's templates, and also have its values among their sources.
    templates = widened
    with builder().inside(block):
        builder().emit("yield", [outcome, *_operands(templates, end)])
    inits = _operands(templates, {cell: value for cell, value in before.items() if cell not in set_inside})
    before.update(dict.fromkeys(changed, UNSET))
    op = builder().emit("for", [*bounds, *inits], [init.type for init in inits], [block])
    confirm_invariants(Loop(op))
    _assign(templates, op.results)
