"""Decides which calls share a function, and traces it.

The first call with some kind of arguments is traced in place, where it sees all that its caller knows. The second is
traced as a function. If that fails for any reason, it too is traced in place, which reports an error if there is one.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple

from rudac.dsl.state.facts import Facts
from rudac.dsl.state.trace import MAX_CALL_DEPTH, builder, current, operation_builder
from rudac.dsl.tracer.sharing.arguments import Arguments, Inside, Role
from rudac.dsl.tracer.sharing.constants import is_indifferent_to
from rudac.dsl.tracer.sharing.redirecting import Redirection, redirect
from rudac.dsl.tracer.sharing.results import Results, buffers_in
from rudac.dsl.values.specialise import Unshareable, static_key
from rudac.errors import Location, RudacError
from rudac.ir.accessors import calls
from rudac.ir.builder import Builder
from rudac.ir.core import Block, Function, Op, Program, Value
from rudac.ir.functions.inlining import calls_by_callee
from rudac.ir.host_limits import HostValues

#: Traces the callee on its arguments and, for a kernel, its counts of cubes. Returns the result.
Body = Callable[[Mapping[str, object], list[Value]], object]

#: A call of a function counts as a statement for so many of its ops, since its fault sites are numbered anew.
_OPS_PER_STATEMENT = 64


class _Cost(NamedTuple):
    """What a call counts towards the tracer's limits."""

    statements: int
    depth: int


@dataclass
class _Shared:
    """A function, and the calls that it serves. Positions are those in `Arguments.values`."""

    function: Function
    #: The parameter for each position that has one.
    params: dict[int, Value]
    #: The key of each constant that is compiled in.
    constants: dict[int, Hashable]
    #: What `rd.static` has found at some positions.
    statics: dict[int, Hashable]
    #: The positions at which a constant might have meant something else.
    run_time_only: set[int]
    results: Results

    def serves(self, values: list[Value]) -> bool:
        if any(values[position].key != key for position, key in self.constants.items()):
            return False
        if any(values[position].const is not None for position in self.run_time_only):
            return False
        try:
            return all(static_key(values[position]) == key for position, key in self.statics.items())
        except Unshareable:
            return False

    def call(self, values: list[Value], new_buffers: list[Value], location: Location | None) -> Op:
        args = [*(values[position] for position in self.params), *new_buffers]
        return Op("call", args, [], {"callee": self.function}, location=location)


class _InPlace(NamedTuple):
    """A call that was traced where it stands."""

    values: list[Value]
    block: Block
    ops: list[Op]
    location: Location | None
    returned: object


@dataclass
class _Group:
    """The calls of one callee whose arguments differ only in their values."""

    functions: list[_Shared] = field(default_factory=list)
    #: By their constants, the calls that were traced in place and that no function serves.
    in_place: dict[tuple[Hashable, ...], _InPlace] = field(default_factory=dict)
    #: The constants of the first call, and the positions at which a later one has had something else.
    first: tuple[Hashable, ...] = ()
    varying: set[int] = field(default_factory=set)
    #: Each becomes false once a trace has failed that way.
    may_pass_constants: bool = True
    may_share: bool = True


def _constants(values: list[Value]) -> tuple[Hashable, ...]:
    return tuple(None if value.const is None else value.key for value in values)


@contextmanager
def _own_scope(body: Block) -> Iterator[None]:
    """Trace into a block that can see nothing of its caller. Its locations then have no callers either."""
    trace = current()
    outer = trace.builder, trace.cells, trace.facts
    trace.builder, trace.cells, trace.facts = Builder(body), {}, Facts()
    try:
        yield
    finally:
        trace.builder, trace.cells, trace.facts = outer


class _Call(NamedTuple):
    name: str
    arguments: Arguments
    #: The positions of the counts of cubes.
    cubes: list[int]
    body: Body

    def trace_function(self, passed: set[int]) -> _Shared:
        """The constants at the `passed` positions become parameters, and the others are compiled in."""
        trace, arguments = current(), self.arguments
        values, state = arguments.values, trace.specialisation
        params = {at: Value(value.type) for at, value in enumerate(values) if value.const is None or at in passed}
        state.arguments.update({param: values[at] for at, param in params.items()})
        inside = Inside([params.get(at, value) for at, value in enumerate(values)])
        block = Block(list(params.values()))
        with _own_scope(block):
            given = {name: part.rebuild(inside, name) for name, part in arguments.parts.items()}
            fields = dict(trace.cells)
            frozen = [struct.is_frozen for struct in inside.structs.values()]
            returned = self.body(given, [inside.values[at] for at in self.cubes])
            builder().emit("yield", [])
            has_changed_structs = any(trace.cells[cell] is not held for cell, held in fields.items())
        if has_changed_structs or (
            not self.cubes and frozen != [struct.is_frozen for struct in inside.structs.values()]
        ):
            raise Unshareable

        scalars = {at: param for at, param in params.items() if arguments.roles[at] is Role.SCALAR}
        if not is_indifferent_to(block, [scalars[at] for at in passed & scalars.keys()]):
            raise Unshareable
        return _Shared(
            Function(self.name, block),
            params,
            constants={at: value.key for at, value in enumerate(values) if at not in params},
            statics={at: state.static_keys[param] for at, param in params.items() if param in state.static_keys},
            run_time_only=scalars.keys() - passed,
            results=Results(block, returned),
        )


class SharedFunctions:
    """Those of one trace."""

    def __init__(self) -> None:
        self._groups: dict[Hashable, _Group] = {}
        self._costs: dict[Program, _Cost] = {}
        self._redirections: list[Redirection] = []
        self._on_host = HostValues()

    def call(self, name: str, key: Hashable, given: Mapping[str, object], cubes: list[Value], body: Body) -> object:
        """`key` stands for the callee, and for all else but its arguments that its trace depends on."""
        try:
            arguments = Arguments(given)
        except Unshareable:
            return body(given, cubes)
        positions = [arguments.add_place(count, owner=axis).position for axis, count in enumerate(cubes)]
        # A kernel's arguments have been checked for overlaps already.
        if not all(value in self._on_host for value in arguments.values) or (not cubes and arguments.may_alias):
            return body(given, cubes)
        group = self._groups.setdefault((key, *arguments.parts.items()), _Group())
        shared = next((shared for shared in group.functions if shared.serves(arguments.values)), None)
        shared = shared or self._new_function(group, _Call(name, arguments, positions, body))
        if shared and current().call_depth + self._costs[shared.function].depth <= MAX_CALL_DEPTH:
            return self._emit_call(shared, arguments)

        block, location = builder().block, builder().location
        start = len(block.ops)
        returned = body(given, cubes)
        constants = _constants(arguments.values)
        group.first = group.first or constants
        group.in_place.setdefault(constants, _InPlace(arguments.values, block, block.ops[start:], location, returned))
        return returned

    def _new_function(self, group: _Group, call: _Call) -> _Shared | None:
        if not group.in_place and not group.functions:
            return None
        constants, roles = _constants(call.arguments.values), call.arguments.roles
        group.varying.update(at for at, key in enumerate(constants) if key != group.first[at])
        places = {at for at in group.varying if roles[at] is not Role.SCALAR}
        shared = None
        if group.may_share and group.may_pass_constants and places != group.varying:
            shared = self._try_function(group, call, group.varying)
            group.may_pass_constants = shared is not None
        if shared is None and group.may_share and self._has_come_before(group, constants, places):
            shared = self._try_function(group, call, places)
            group.may_share = shared is not None
        return shared

    def _has_come_before(self, group: _Group, constants: tuple[Hashable, ...], ignored: set[int]) -> bool:
        compared = [at for at in range(len(constants)) if at not in ignored]
        seen = [group.first, *group.in_place]
        return any(all(earlier[at] == constants[at] for at in compared) for earlier in seen)

    def _try_function(self, group: _Group, call: _Call, passed: set[int]) -> _Shared | None:
        trace = current()
        counts = trace.statement_count, trace.item_count, trace.operation_count
        # A recursive call is traced in place.
        group.may_share = False
        try:
            shared = call.trace_function(passed)
        except (Unshareable, RudacError):
            trace.statement_count, trace.item_count, trace.operation_count = counts
            return None
        finally:
            group.may_share = True
        inner = [self._costs[inner_call.callee] for inner_call in calls(shared.function)]
        size = sum(1 for _ in shared.function.body.walk()) // _OPS_PER_STATEMENT
        depth = max((cost.depth for cost in inner), default=0)
        self._costs[shared.function] = _Cost(1 + size + sum(cost.statements for cost in inner), 1 + depth)
        group.functions.append(shared)
        for constants, earlier in list(group.in_place.items()):
            if shared.serves(earlier.values):
                del group.in_place[constants]
                self._redirect(earlier, shared)
        return shared

    def _redirect(self, earlier: _InPlace, shared: _Shared) -> None:
        theirs, ours = buffers_in(shared.results.returned), buffers_in(earlier.returned)
        matches = dict(zip(theirs, ours, strict=False))
        new_buffers = [matches.get(buffer) for buffer in shared.results.allocs]
        made = {op.result for op in earlier.ops if op.name == "alloc"}
        if len(theirs) == len(ours) and made.issuperset(new_buffers) and len(set(new_buffers)) == len(new_buffers):
            call = shared.call(earlier.values, [matches[buffer] for buffer in shared.results.allocs], earlier.location)
            self._redirections.append(Redirection(earlier.block, earlier.ops, call))

    def _emit_call(self, shared: _Shared, arguments: Arguments) -> object:
        current().statement_count += self._costs[shared.function].statements
        copies = {param: arguments.values[position] for position, param in shared.params.items()}
        shared.results.prepare(copies)
        new_buffers = [copies[buffer] for buffer in shared.results.allocs]
        operation_builder().insert(shared.call(arguments.values, new_buffers, builder().location))
        return shared.results.in_caller(copies, arguments.tensors)

    def finish(self, program: Program) -> None:
        """Call this once the program is complete."""
        if not self._costs:
            return
        redirect(self._redirections, [program.body, *(function.body for function in self._costs)])
        # Functions have used the program's constant buffers, which now become their last parameters.
        for function, its_calls in reversed(calls_by_callee(program).items()):
            params = {buffer: Value(buffer.type) for buffer in function.body.captures()}
            function.body.replace(params)
            function.body.params += params.values()
            for call in its_calls:
                call.op.args += params


active_functions: ContextVar[SharedFunctions] = ContextVar("functions")
