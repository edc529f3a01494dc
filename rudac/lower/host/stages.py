"""A call goes through a program's host code three times, and each stage keeps only the ops that it needs.

The first makes the checks, and the second plans the temporaries. Only the third launches. So a call that is refused, or
that runs out of memory, has written nothing.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from rudac.errors import CompileError
from rudac.ir.accessors import Call, Launch, bodies, view_of
from rudac.ir.builder import Builder
from rudac.ir.core import INDEX, Block, Function, Op, Program, Value, constant
from rudac.ir.effects import has_effect
from rudac.ir.faults import Site, SiteKind, message, user_line
from rudac.ir.host_limits import unsupported_on_host
from rudac.ir.rewriter import erase_ops
from rudac.ir.signature import UNNUMBERED
from rudac.lower.dispatch import Dispatch, Hosts, Interface, KernelSymbol
from rudac.lower.host.failures import Failure
from rudac.lower.host.hal import Status
from rudac.lower.host.lifetimes import count_references
from rudac.lower.host.splitting import split_long_blocks
from rudac.lower.locations import reached_from
from rudac.lower.passes.dead_code import remove_dead_code
from rudac.targets.machine import Machine

#: Adds a launch's kernel to the module.
AddKernel = Callable[[Launch, Interface], KernelSymbol]

#: The ops that belong to one stage or to two. The others are kept wherever their results are used.
_CHECKING = frozenset({"guard"})
_PLANNING = frozenset({"temporary", "retain", "release"})
_RUNNING = frozenset({"temporary", "clear", "dispatch"})
_STAGED = _CHECKING | _PLANNING | _RUNNING


class Tables(NamedTuple):
    """What host code reports by number."""

    sites: Sequence[Site]
    kernel_names: Sequence[str]
    #: The messages of the module's checks.
    refusals: Sequence[str]


class Stage(NamedTuple):
    """`positions` has the place of each of the function's parameters among those of the entry point."""

    function: Function
    positions: list[int]


class Stages(NamedTuple):
    """A stage that has nothing to do is None. `check` yields the sizes of all results in a row."""

    check: Stage | None
    plan: Stage | None
    run: Stage | None
    #: The types of the entry point's parameters: the program's, and then a buffer for each result.
    parameters: list[Value]
    dispatches: list[Dispatch]
    #: What each code means. It is the number of a site, or for a refusal that a pass has added, -1 less its number.
    failures: dict[int, Failure]


class _HostOnly:
    """A copy of a program in which its kernels are only numbers, and each site's number is a value.

    A function takes two more parameters: the number of its first site, and that of the user's line that led to it.
    """

    def __init__(self, program: Program, machine: Machine, add_kernel: AddKernel, tables: Tables, hosts: Hosts) -> None:
        self._kernel_numbers = {name: number for number, name in enumerate(tables.kernel_names)}
        self._lines = {site.location: number for number, site in enumerate(tables.sites) if site.kind is SiteKind.LINE}
        self._refusal_numbers = {text: number for number, text in enumerate(tables.refusals)}
        self._machine = machine
        self._hosts = hosts
        self._add_kernel = add_kernel
        self.dispatches: list[Dispatch] = []
        self._dispatch_numbers: dict[Hashable, int] = {}
        self.refusals: dict[str, int] = {}
        #: For each body, the sites at which it can fail.
        self.sites: dict[Program, set[int]] = {}
        self.functions: dict[Program, Function] = {}
        for body in reversed(bodies(program)):
            with reached_from(program, body):
                self.functions[body] = self._convert_body(body, is_entry=body is program)

    def _convert_body(self, source: Program, is_entry: bool) -> Function:
        parameters, yields = source.body.params, source.body.yields
        if is_entry:
            parameters = parameters + [view_of(result).buffer for result in yields]
            yields = [size for result in yields for size in view_of(result).sizes]
        self._copies = {param: Value(param.type) for param in parameters}
        self._sites = self.sites[source] = set()
        self._first_site = constant(0) if is_entry else Value(INDEX)
        self._calling_line = constant(UNNUMBERED) if is_entry else Value(INDEX)
        body = Block([*self._copies.values(), *([] if is_entry else [self._first_site, self._calling_line])])
        self._convert_block(source.body, Builder(body), yields)
        count_references(body)
        return Function(source.name, body)

    def _copied(self, values: Sequence[Value]) -> list[Value]:
        return [self._copies.get(value, value) for value in values]

    def _line(self, op: Op) -> Value:
        number = self._lines.get(user_line(op.location))
        return self._calling_line if number is None else constant(number)

    def _convert_block(self, block: Block, builder: Builder, yields: list[Value]) -> None:
        for op in block.statements:
            builder.location = op.location
            self._convert(op, builder)
        builder.emit("yield", self._copied(yields))

    def _convert(self, op: Op, builder: Builder) -> None:
        if unsupported := unsupported_on_host(op):
            problem = f"a program's sizes, checks and control flow cannot use {unsupported.what}"
            raise CompileError(problem, unsupported.remedy, op.location)
        args = self._copied(op.args)
        if op.name == "launch":
            self._convert_launch(Launch(op), builder)
        elif op.name == "require" and "site" not in op.attrs:
            code = self.refusals[op.attrs["message"]] = -1 - self._refusal_numbers[op.attrs["message"]]
            builder.emit("guard", [args[0], constant(code)])
        elif op.name in ("check", "require"):
            self._sites.add(op.attrs["site"])
            condition, *values = args
            site = builder.apply("add", self._first_site, constant(op.attrs["site"]))
            builder.emit("guard", [condition, site, *values])
        elif op.name == "alloc":
            if op.result not in self._copies:  # Otherwise it is a result, which the caller allocates.
                size = builder.apply("mul", args[0], constant(op.result.dtype.itemsize))
                self._copies[op.result] = builder.value("temporary", [size], op.result.type)
        elif op.name == "call":
            self._convert_call(Call(op), builder)
        elif op.regions:
            self._convert_control_flow(op, builder)
        elif op.name != "view":
            builder.clone(op, self._copies)

    def _convert_control_flow(self, op: Op, builder: Builder) -> None:
        regions = [Block([Value(param.type) for param in region.params]) for region in op.regions]
        for region, source in zip(regions, op.regions, strict=True):
            self._copies.update(zip(source.params, region.params, strict=True))
            self._convert_block(source, builder.nested(region), source.yields)
        copy = builder.emit(op.name, self._copied(op.args), [result.type for result in op.results], regions)
        self._copies.update(zip(op.results, copy.results, strict=True))

    def _convert_call(self, call: Call, builder: Builder) -> None:
        self._sites.update(call.first_site + site for site in self.sites[call.callee])
        first_site = builder.apply("add", self._first_site, constant(call.first_site))
        args = [*self._copied(call.op.args), first_site, self._line(call.op)]
        copy = builder.emit(
            "call", args, [result.type for result in call.op.results], callee=self.functions[call.callee]
        )
        self._copies.update(zip(call.op.results, copy.results, strict=True))

    def _convert_launch(self, launch: Launch, builder: Builder) -> None:
        interface = Interface(launch, self._machine, self._first_site.const is None, self._hosts)
        if not interface.buffers and not interface.can_fault:
            return  # Nothing could show that it ran, and IREE has no dispatch without a buffer.
        self._sites.update(op.attrs["site"] for op in launch.body.walk() if "site" in op.attrs)
        kernel = self._add_kernel(launch, interface)
        operands = [*interface.scalars, *interface.buffers]
        key = kernel, interface.can_fault, *(value.type for value in operands)
        if key not in self._dispatch_numbers:
            self._dispatch_numbers[key] = len(self.dispatches)
            self.dispatches.append(Dispatch(kernel, interface))
        # The grid has been flattened to one axis.
        (self._copies[interface.cubes],) = self._copied(launch.cubes[:1])
        self._copies[interface.first_site] = self._first_site
        label = [constant(self._kernel_numbers[launch.name]), self._line(launch.op)]
        builder.emit("dispatch", label + self._copied(operands), number=self._dispatch_numbers[key])


def _is_idle(function: Function) -> bool:
    return not function.body.yields and not any(map(has_effect, function.body.walk()))


def _stage(entry: Function, kept: frozenset[str]) -> Stage | None:
    copies: dict[Program, Function] = {}
    # The positions of the parameters that each copy uses.
    used: dict[Program, list[int]] = {}
    for source in reversed(bodies(entry)):
        values = {param: Value(param.type) for param in source.body.params}
        body = Block(list(values.values()))
        body.ops = [op.clone(values) for op in source.body.ops]
        erase_ops(body, lambda op: op.name in _STAGED - kept or (op.name == "call" and Call(op).callee not in copies))
        for op in body.walk():
            if op.name == "call":
                op.args = [op.args[position] for position in used[Call(op).callee]]
                op.attrs["callee"] = copies[Call(op).callee]
            elif op.name == "temporary" and kept is _RUNNING:
                op.args = []
        if source is entry and kept is not _CHECKING:
            body.terminator.args = []
        function = Function(source.name, body)
        remove_dead_code(function)
        operands = {arg for op in body.walk() for arg in op.args}
        used[source] = [position for position, param in enumerate(body.params) if param in operands]
        body.params = [body.params[position] for position in used[source]]
        if not _is_idle(function):
            split_long_blocks(function)
            copies[source] = function
    return Stage(copies[entry], used[entry]) if entry in copies else None


def stages(
    program: Program, machine: Machine, add_kernel: AddKernel, tables: Tables, hosts: Hosts, standalone: bool
) -> Stages:
    """Only a `standalone` module has a message for each site. One in the disk cache serves equal code at any line."""
    host = _HostOnly(program, machine, add_kernel, tables, hosts)
    entry = host.functions[program]
    failures = {code: Failure(Status.INVALID_ARGUMENT, text) for text, code in host.refusals.items()}
    for number in sorted(host.sites[program]) if standalone else ():
        site = tables.sites[number]
        status = Status.INVALID_ARGUMENT if site.kind is SiteKind.REFUSAL else Status.OUT_OF_RANGE
        failures[number] = Failure(status, message(number, site))
    has_temporaries = any(op.name == "temporary" for body in bodies(entry) for op in body.body.walk())
    plan = _stage(entry, _PLANNING) if has_temporaries else None
    return Stages(_stage(entry, _CHECKING), plan, _stage(entry, _RUNNING), entry.body.params, host.dispatches, failures)
