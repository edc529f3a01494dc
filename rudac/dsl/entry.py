"""Tracing a kernel or a program from the top, into IR and a signature."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from rudac.dsl.builtins.table import LANGUAGE
from rudac.dsl.declare import binding
from rudac.dsl.declare.definitions import Definition, struct_info
from rudac.dsl.state.guards import Guards
from rudac.dsl.state.log import Log
from rudac.dsl.state.trace import Trace, active_trace
from rudac.dsl.tracer import calls, launching
from rudac.dsl.tracer.expressions import Thunk, too_deep
from rudac.dsl.tracer.language import active_language
from rudac.dsl.tracer.sharing.functions import SharedFunctions, active_functions
from rudac.dsl.values import accesses, tensors
from rudac.dsl.values.comptime import from_python
from rudac.dsl.values.constants import lift_array
from rudac.dsl.values.conversion import convert
from rudac.dsl.values.kinds import TRUE, Bindings, StructValue, TensorView, Unusable, as_tuple, describe
from rudac.dsl.values.operators import apply, product
from rudac.errors import ArgumentError, CompileError
from rudac.ir.accessors import view_of
from rudac.ir.builder import Builder
from rudac.ir.core import INDEX, Block, Program, Value, constant
from rudac.ir.gradients.forward import erase_aliases
from rudac.ir.signature import Parameter, Signature
from rudac.ir.transforms.widths import settle_widths
from rudac.ir.verify import verify
from rudac.targets.capabilities import Capability
from rudac.targets.machine import Machine


@dataclass(frozen=True)
class Input:
    """A run-time argument. `example` is its shape or its number in the call being compiled, if there is one."""

    parameter: Parameter
    example: tuple[int, ...] | float | None = None


@dataclass(frozen=True)
class Record:
    """A struct that is passed from Python."""

    cls: type
    fields: Mapping[str, object]
    #: The members of the class that attributes of the instance hide.
    hidden: tuple[str, ...] = ()
    #: What errors put before the name of a field, such as "layers[3].".
    prefix: str = ""


class Pin(NamedTuple):
    """A part of the arguments that code can be specialised on: a scalar parameter, or one size of a tensor."""

    position: int
    axis: int | None


@dataclass(frozen=True)
class Traced:
    """The result of a trace. It serves any call in which the guards hold, and each pin has its value."""

    program: Program
    signature: Signature
    machine: Machine
    guards: Guards
    pins: dict[Pin, float]
    log: Log = field(default_factory=Log)


class _NamedSize(NamedTuple):
    """The first size that had a name, and where it is."""

    value: Value
    place: str


class _ProgramTracer:
    def __init__(self, definition: Definition, machine: Machine) -> None:
        self.definition = definition
        self.block = Block()
        self.trace = Trace(Builder(self.block), machine)
        self.parameters: list[Parameter] = []
        self.pins: dict[Value, Pin] = {}
        self.named_sizes: dict[str, _NamedSize] = {}

    # Arguments

    def _argument(self, given: object) -> object:
        if isinstance(given, Input):
            return self._input(given)
        if isinstance(given, Record):
            return self._struct(given)
        if type(given) is tuple:
            return tuple(map(self._argument, given))
        return from_python(given)

    def _struct(self, given: Record) -> StructValue:
        fields = {name: self._argument(value) for name, value in given.fields.items()}
        struct = calls.make_struct(given.cls, fields, {}, given.prefix)
        for name in given.hidden:
            problem = "is set on the instance, but is not declared in its class"
            self.trace.cells[struct, name] = Unusable(problem, "only annotated fields reach a kernel, so declare it")
        return struct

    def _input(self, given: Input) -> Value | TensorView:
        parameter = given.parameter
        params = [Value(type) for type in parameter.types]
        self.block.params += params
        self.parameters.append(parameter)
        if parameter.shape is None:
            (param,) = params
            self._allow_pinning(param, given, axis=None)
            return convert(param, parameter.dtype)
        buffer, offset, *layout = params
        rank = len(parameter.shape)
        sizes = [self._size(layout[axis], given, axis, wanted) for axis, wanted in enumerate(parameter.shape)]
        strides = layout[rank:]
        if parameter.unit_axis is not None:
            strides[parameter.unit_axis] = constant(1)
        origin = tensors.new_origin()
        tensor = TensorView(
            parameter.name, buffer, parameter.mutable, TRUE, offset, tuple(sizes), tuple(strides), origin
        )
        return tensor if parameter.mutable else replace(tensors.as_result(tensor), is_input=True)

    def _size(self, param: Value, given: Input, axis: int, wanted: int | str | None) -> Value:
        if wanted is None:
            self._allow_pinning(param, given, axis)
            return param
        place = f"axis {axis} of '{given.parameter.name}'"
        if isinstance(wanted, int):
            tensors.require(apply("eq", param, wanted), f"{place} must have size {wanted}")
            return constant(wanted)
        first = self.named_sizes.setdefault(wanted, _NamedSize(param, place))
        if first.value is not param:
            tensors.require(apply("eq", param, first.value), f"{place} must have size '{wanted}', like {first.place}")
        return first.value

    def _allow_pinning(self, param: Value, given: Input, axis: int | None) -> None:
        example = given.example
        if isinstance(example, tuple):
            assert axis is not None
            example = example[axis]
        if example is not None:
            self.trace.specialisation.examples[param] = example
            self.pins[param] = Pin(len(self.parameters) - 1, axis)

    # Results

    def _tensors_of(self, struct: StructValue) -> tuple[TensorView, ...]:
        """All of a struct that can leave a module."""
        fields = [self.trace.cells[struct, name] for name in struct_info(struct.cls).hints]
        return tuple(value for value in fields if isinstance(value, TensorView))

    def _results(self, returned: object) -> list[Value]:
        views: list[Value] = []
        for tensor in () if returned is None else map(lift_array, as_tuple(returned)):
            if not isinstance(tensor, TensorView):
                name = self.definition.name
                raise CompileError(f"'{name}' returns {describe(tensor)}, but a program returns only tensors")
            # The caller allocates each result, so one that is only part of a buffer, or shares it, is copied.
            if not _is_own_allocation(tensor, others=views):
                tensor = LANGUAGE.tensor_ops.copy(tensor)
            views.append(accesses.readable(tensor))
        return views

    # The program

    def _launch_kernel(self, arguments: Mapping[str, object], units: tuple[int, ...] | None, body: Thunk) -> None:
        """A kernel that is called from Python becomes a program of one launch, whose last parameters are the grid."""
        cubes = [Value(INDEX) for _ in range(3)]
        self.block.params += cubes
        launching.launch_kernel(self.definition, launching.Grid(cubes, units), arguments, body)
        # No call in the source makes this launch, so what the back end refuses of it is reported at its def.
        self.block.ops[-1].location = self.definition.location

    def _substitute_pins(self) -> dict[Pin, float]:
        """Make a constant of each parameter that the code is specialised on."""
        state = self.trace.specialisation
        pinned = {param: example for param, example in state.examples.items() if param in state.pinned}
        self.block.replace({param: constant(example, param.dtype) for param, example in pinned.items()})
        return {self.pins[param]: example for param, example in pinned.items()}

    def run(self, given: Mapping[str, object], units: object) -> Traced:
        definition = self.definition
        machine = self.trace.machine
        bindings: Bindings = {}
        try:
            values = {name: self._argument(value) for name, value in given.items()}
            arguments = binding.conform_all(values, definition.hints, bindings)
            cube = launching.cube_shape(from_python(units), definition.name)
        except CompileError as error:
            # An error with no place in the source is the fault of the call.
            raise error if error.location else ArgumentError(error.message, error.remedy) from None

        body = partial(calls.inline, definition, arguments, bindings)
        is_kernel = definition.role == "launch"
        returned = None
        try:
            if is_kernel:
                self._launch_kernel(arguments, cube, body)
            else:
                returned = body()
            if isinstance(returned, StructValue):
                returned = self._tensors_of(returned)
            results = self._results(returned)
        except CompileError as error:
            error.location = error.location or definition.location
            raise
        self.trace.builder.emit("yield", results)
        self.block.ops[:0] = self.trace.constants.values()

        program = Program(definition.name, self.block)
        active_functions.get().finish(program)
        erase_aliases(program)
        pins = self._substitute_pins()
        settle_widths(program, has_f64=machine.has(Capability.FLOAT64))
        verify(program)
        signature = Signature(
            definition.name,
            tuple(self.parameters),
            results=tuple((result.dtype, len(result.shape)) for result in results),
            returns_tuple=isinstance(returned, tuple),
            is_kernel=is_kernel,
            units=math.prod(cube) if cube else None,
            cube=cube or (),
        )
        guards = self.trace.guards
        return Traced(program, signature, machine, guards, pins, guards.take_log())


def _is_own_allocation(tensor: TensorView, others: list[Value]) -> bool:
    """Whether the tensor is all of a new buffer, in C order, which none of the other views is in."""
    is_dense = tensors.has_dense_strides(tensor)
    alloc = tensor.buffer.defined_by("alloc")
    if alloc is None or any(view_of(other).buffer is tensor.buffer for other in others):
        return False
    (count,) = alloc.args
    covers_buffer = count.key == product(tensor.sizes).key and tensor.offset.const == 0
    return covers_buffer and is_dense


def trace(definition: Definition, arguments: Mapping[str, object], machine: Machine, units: object = None) -> Traced:
    """Trace a call. Each argument is an `Input`, a `Record`, a tuple of arguments or a comptime value."""
    tracer = _ProgramTracer(definition, machine)
    trace_token = active_trace.set(tracer.trace)
    language_token = active_language.set(LANGUAGE)
    functions_token = active_functions.set(SharedFunctions())
    try:
        return tracer.run(arguments, units)
    except RecursionError:
        raise too_deep(None) from None
    except CompileError as error:
        # The error shows the user's own calls. The tracer's frames would bury them.
        raise error.with_traceback(None) from error.__cause__
    finally:
        active_functions.reset(functions_token)
        active_language.reset(language_token)
        active_trace.reset(trace_token)
