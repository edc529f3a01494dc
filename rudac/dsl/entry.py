"""Tracing a kernel or a program from the top, into IR and a signature."""

import math
from dataclasses import dataclass, replace
from typing import Any

from rudac.dsl.builtins import python_builtins  # noqa: F401
from rudac.dsl.declare import binding
from rudac.dsl.declare.definitions import Definition
from rudac.dsl.declare.hints import Bindings
from rudac.dsl.state.context import Trace, active
from rudac.dsl.state.guards import Guards
from rudac.dsl.tracer import calls, launching, objects
from rudac.dsl.tracer.expressions import too_deep
from rudac.dsl.values import tensors
from rudac.dsl.values import typing_rules as rules
from rudac.dsl.values.comptime import admit
from rudac.dsl.values.merging import Struct, Unusable
from rudac.dsl.values.operators import apply, product
from rudac.dsl.values.tensors import Memory
from rudac.dsl.widths import settle_widths
from rudac.errors import ArgumentError, CompileError
from rudac.ir.builder import Builder
from rudac.ir.core import INDEX, Block, Program, Value, constant
from rudac.ir.ops import view_of
from rudac.ir.signature import Parameter, Signature
from rudac.ir.verify import verify
from rudac.targets.machine import Machine


@dataclass(frozen=True)
class Input:
    """A run-time argument. `example` is its shape or its number in the call being compiled, if there is one."""

    parameter: Parameter
    example: Any = None


@dataclass(frozen=True)
class Record:
    """A struct that is passed from Python."""

    cls: type
    fields: dict[str, Any]
    #: The members of the class that attributes of the instance hide.
    hidden: tuple[str, ...] = ()


@dataclass(frozen=True)
class Traced:
    """The code holds while `guards` do, and while each pin has its value.

    A pin is a parameter's position, and the axis of a size or None for a scalar.
    """

    program: Program
    signature: Signature
    machine: Machine
    guards: Guards
    pins: dict[tuple[int, int | None], Any]


class _Entry:
    def __init__(self, machine: Machine) -> None:
        self.block = Block()
        self.trace = Trace(Builder(self.block), machine)
        self.parameters: list[Parameter] = []
        self.origins: dict[Value, tuple[int, int | None]] = {}
        self.named: dict[str, tuple[Value, str]] = {}

    def argument(self, given: Any) -> Any:
        if isinstance(given, Record):
            return self.struct(given)
        if type(given) is tuple:
            return tuple(map(self.argument, given))
        if not isinstance(given, Input):
            return admit(given)
        parameter = given.parameter
        params = [Value(type) for type in parameter.types]
        self.block.params += params
        self.parameters.append(parameter)
        if parameter.shape is None:
            self.pinnable(params[0], None, given.example)
            return rules.convert(params[0], parameter.dtype)
        buffer, offset, *layout = params
        rank = len(parameter.shape)
        sizes = tuple(self.size(given, axis, layout[axis]) for axis in range(rank))
        strides = tuple(constant(1) if axis == parameter.unit_axis else layout[rank + axis] for axis in range(rank))
        origin = tensors.new_origin()
        memory = Memory(parameter.name, buffer, parameter.mutable, tensors.TRUE, offset, sizes, strides, origin)
        return memory if parameter.mutable else replace(tensors.as_result(memory), is_input=True)

    def struct(self, given: Record) -> Struct:
        struct = calls.make_struct(given.cls, {name: self.argument(held) for name, held in given.fields.items()}, {})
        for name in given.hidden:
            problem = "is set on the instance, but is not declared in its class"
            self.trace.cells[struct, name] = Unusable(problem, "only annotated fields reach a kernel, so declare it")
        return struct

    def pinnable(self, param: Value, axis: int | None, example: Any) -> None:
        if example is not None:
            self.trace.examples[param] = example
            self.origins[param] = len(self.parameters) - 1, axis

    def size(self, given: Input, axis: int, param: Value) -> Value:
        assert given.parameter.shape
        wanted, where = given.parameter.shape[axis], f"axis {axis} of '{given.parameter.name}'"
        if isinstance(wanted, int):
            tensors.require(apply("eq", param, wanted), f"{where} must have size {wanted}")
            return constant(wanted)
        if wanted is None:
            self.pinnable(param, axis, given.example and given.example[axis])
            return param
        first, source = self.named.setdefault(wanted, (param, where))
        if first is not param:
            tensors.require(apply("eq", param, first), f"{where} must have size '{wanted}', like {source}")
        return first

    def results(self, name: str, returned: Any) -> list[Value]:
        views: list[Value] = []
        for memory in () if returned is None else rules.as_tuple(returned):
            if not isinstance(memory, Memory):
                raise CompileError(f"'{name}' returns {rules.describe(memory)}, but a program returns only tensors")
            source, dense = memory.buffer.op, tensors.dense_strides(memory.sizes)
            is_dense = [stride.key for stride in memory.strides] == [stride.key for stride in dense]
            is_new = source and source.name == "alloc" and all(view_of(view).buffer.op is not source for view in views)
            is_whole = is_new and source and source.args[0].key == product(memory.sizes).key and memory.valid.const
            # The caller allocates each result, so one that is only part of a buffer, or shares it, is copied.
            if not (is_whole and is_dense and memory.offset.const == 0):
                memory = objects.whole_methods().whole.copy(memory)
            views.append(memory.view())
        return views

    def run(self, definition: Definition, given: dict[str, Any], units: Any) -> Traced:
        bindings: Bindings = {}
        try:
            values = {name: self.argument(value) for name, value in given.items()}
            arguments = binding.conform_all(values, definition.hints, bindings)
            cube = launching.cube_of(admit(units), definition.name)
        except CompileError as error:
            raise error if error.location else ArgumentError(error.message, error.remedy) from None

        def body() -> Any:
            return calls.inline(definition, arguments, bindings)

        is_kernel, returned = definition.role == "launch", None
        try:
            if is_kernel:
                cubes = [Value(INDEX) for _ in range(3)]
                self.block.params += cubes
                launching.launch_kernel(definition, launching.Grid(cubes, cube), arguments, body)
                # No call makes this launch, so what the back end refuses of it is laid at its def.
                self.block.ops[-1].location = definition.location
            else:
                returned = body()
            results = self.results(definition.name, returned)
        except CompileError as error:
            error.location = error.location or definition.location
            raise
        self.trace.builder.emit("yield", results)

        examples = {param: example for param, example in self.trace.examples.items() if param in self.trace.pinned}
        self.block.replace({param: constant(example, param.dtype) for param, example in examples.items()})
        program = Program(definition.name, self.block)
        settle_widths(program, has_f64="shaderFloat64" not in self.trace.machine.lacks)
        kinds = tuple((result.dtype, len(result.shape)) for result in results)
        count = math.prod(cube) if cube else None
        return Traced(
            program,
            Signature(definition.name, tuple(self.parameters), kinds, isinstance(returned, tuple), is_kernel, count),
            self.trace.machine,
            self.trace.guards,
            {self.origins[param]: example for param, example in examples.items()},
        )


def trace(definition: Definition, arguments: dict[str, Any], machine: Machine, units: Any = None) -> Traced:
    """Trace a call. Each argument is an `Input`, a `Record`, a tuple of arguments or a comptime value."""
    entry = _Entry(machine)
    token = active.set(entry.trace)
    try:
        traced = entry.run(definition, arguments, units)
        verify(traced.program)
    except RecursionError:
        raise too_deep(None) from None
    except CompileError as error:
        # The error shows the user's own calls. The tracer's frames would bury them.
        raise error.with_traceback(None) from error.__cause__
    finally:
        active.reset(token)
    return traced
