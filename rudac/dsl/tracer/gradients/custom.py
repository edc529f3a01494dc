"""Calls, in a forward pass, of what has a backward pass from `defvjp`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from inspect import Parameter
from types import MappingProxyType

from rudac.dsl.declare.definitions import Backward, Definition
from rudac.dsl.declare.gradients import may_hold_floats
from rudac.dsl.state.log import Place
from rudac.dsl.state.trace import builder, current, in_program
from rudac.dsl.tracer.gradients.trees import floats_in, freeze, tensors_in, thaw
from rudac.dsl.tracer.language import language
from rudac.dsl.values import tensors
from rudac.dsl.values.constants import lift_array
from rudac.dsl.values.kinds import FALSE, StructValue, TensorView, as_tuple, describe
from rudac.dsl.values.operators import product
from rudac.dsl.values.sizes import same
from rudac.errors import CompileError, Location
from rudac.ir.accessors import View
from rudac.ir.core import Block, Op, Program, Value, constant, view_type
from rudac.ir.effects import written_parameters
from rudac.ir.gradients.forward import CustomPass, Replay, Term

#: `calls.call`, which lies above this module.
Caller = Callable[[object, Sequence[object], Mapping[str, object]], object]


def uses_own_backward(definition: Definition, arguments: Mapping[str, object]) -> bool:
    if not (definition.backward and current().recording and in_program()):
        return False
    return any(floats_in(freeze(value)) for value in arguments.values())


def _as_written(definition: Definition, arguments: Mapping[str, object]) -> tuple[list[object], dict[str, object]]:
    """A call that passes every parameter: by keyword if it has to be, and else by position."""
    args: list[object] = []
    kwargs: dict[str, object] = {}
    for name, parameter in definition.signature.parameters.items():
        value = arguments[name]
        if parameter.kind is Parameter.KEYWORD_ONLY:
            kwargs[name] = value
        elif isinstance(value, MappingProxyType) and parameter.kind is Parameter.VAR_KEYWORD:
            kwargs.update(value)
        else:
            args += as_tuple(value) if parameter.kind is Parameter.VAR_POSITIONAL else [value]
    return args, kwargs


def _is_whole(x: TensorView) -> bool:
    """Whether it is all of an allocation, in C order."""
    alloc = x.buffer.defined_by("alloc")
    if alloc is None or x.offset.const != 0 or not tensors.has_dense_strides(x):
        return False
    return alloc.args[0].key == product(x.sizes).key


def _replayed(replay: Replay, leaf: TensorView | Value) -> TensorView | Value:
    if isinstance(leaf, Value):
        return replay.scalar(leaf)
    view = replay.tensor(leaf.view)
    origin = replay.scalar(leaf.origin) if view.buffer is leaf.buffer else tensors.new_origin()
    return _as_tensor(leaf.name, view, origin, replay.scalar(leaf.is_scalar))


def _as_tensor(name: str, view: View, origin: Value, is_scalar: Value = FALSE) -> TensorView:
    """A backward pass may only read it."""
    sizes, strides = tuple(view.sizes), tuple(view.strides)
    return TensorView(name, view.buffer, False, view.valid, view.offset, sizes, strides, origin, is_scalar)


@dataclass
class _Call:
    """Its trees are frozen."""

    definition: Definition
    backward: Backward
    arguments: dict[str, object]
    results: list[TensorView]
    saved: object
    location: Location | None
    call: Caller

    @property
    def inputs(self) -> dict[str, list[TensorView]]:
        """The float tensors of each parameter for which the backward pass returns something."""
        found = {name: floats_in(tree) for name, tree in self.arguments.items()}
        return {name: held for name, held in found.items() if held or may_hold_floats(self.definition.hints[name])}

    def _error(self, problem: str, remedy: str | None = None) -> CompileError:
        return CompileError(f"the backward pass of '{self.definition.name}' {problem}", remedy, self.location)

    def _gradient_arguments(self, replay: Replay, gradients: list[View | None]) -> list[TensorView | None]:
        """A result that is not used gets zeros, unless the backward pass takes None for it."""
        given: list[TensorView | None] = []
        for position, (result, view) in enumerate(zip(self.results, gradients, strict=True)):
            name, sizes = f"the gradient of {result.name}", tuple(map(replay.scalar, result.sizes))
            if view is not None:
                given.append(_as_tensor(name, view._replace(sizes=list(sizes)), tensors.new_origin()))
            elif not result.dtype.is_float or self.backward.function._definition.takes_none(position):
                given.append(None)
            else:
                zeros = tensors.allocate(name, sizes, result.dtype)
                language().tensor_ops.assign(zeros, 0.0)
                given.append(replace(zeros, mutable=False))
        return given

    def _run(self, replay: Replay, gradients: list[View | None], needed: tuple[str, ...]) -> tuple[object, ...]:
        convert = partial(_replayed, replay)
        arguments = {name: thaw(tree, convert) for name, tree in self.arguments.items()}
        args, kwargs = _as_written(self.definition, arguments)
        extras = self.backward.function._definition.signature.parameters.keys() - self.arguments.keys()
        if "saved" in extras:
            kwargs["saved"] = thaw(self.saved, convert)
        if "needed" in extras:
            kwargs["needed"] = needed
        try:
            returned = self.call(self.backward.function, [*self._gradient_arguments(replay, gradients), *args], kwargs)
        except CompileError as error:
            error.location = error.location or self.location
            raise
        return as_tuple(returned)

    def _term(self, replay: Replay, name: str, x: TensorView, gradient: object) -> Term:
        gradient = lift_array(gradient)
        if not isinstance(gradient, TensorView) or not gradient.dtype.is_float or gradient.rank != x.rank:
            raise self._error(f"gives {describe(gradient)} for '{name}', which is {describe(x)}")
        problem = f"the backward pass of '{self.definition.name}' must give a gradient of the shape of '{name}'"
        for size, wanted in zip(gradient.sizes, x.sizes, strict=True):
            tensors.require(same(size, replay.scalar(wanted)), problem)
        sizes = [replay.scalar(size) for size in x.sizes]
        return Term(gradient.view._replace(sizes=sizes), tuple(range(x.rank)) if _is_whole(gradient) else None)

    def trace_backward(self, replay: Replay, gradients: list[View | None], is_needed: list[bool]) -> list[Term | None]:
        if len(gradients) > len(self.results):
            raise self._error("cannot undo a write to a Mut argument", "return a new tensor instead")
        inputs, flags = self.inputs, iter(is_needed)
        needs = {name: [next(flags) for _ in held] for name, held in inputs.items()}
        returned = self._run(replay, gradients, needed=tuple(name for name in needs if any(needs[name])))
        if len(returned) > len(inputs):
            raise self._error(f"returns {len(returned)} gradients", f"return one for each of {', '.join(inputs)}")
        by_name = dict(zip(inputs, returned, strict=False))
        terms: list[Term | None] = []
        for name, held in inputs.items():
            given = by_name.get(name)
            parts = tuple(floats_in(freeze(given))) if isinstance(given, StructValue) else as_tuple(given)
            if any(needs[name]) and given is None:
                problem = f"'{self.definition.name}' has no gradient by '{name}'"
                raise CompileError(problem, "its backward pass gives None for that", self.location)
            if any(needs[name]) and len(parts) != len(held):
                raise self._error(f"gives {len(parts)} gradients for the {len(held)} float tensors of '{name}'")
            for position, (x, need) in enumerate(zip(held, needs[name], strict=True)):
                terms.append(self._term(replay, name, x, parts[position]) if need else None)
        return terms


def _run_forward(
    definition: Definition,
    backward: Backward,
    arguments: Mapping[str, object],
    plain: Callable[[], object],
    call: Caller,
) -> tuple[object, object]:
    """The result, and what is saved."""
    if backward.forward is None:
        return plain(), None
    returned = call(backward.forward, *_as_written(definition, arguments))
    if not isinstance(returned, tuple) or len(returned) != 2:
        raise CompileError(
            f"the forward pass of '{definition.name}' must return (result, saved), not {describe(returned)}"
        )
    return returned[0], returned[1]


def _written_arguments(ops: list[Op], given: list[TensorView]) -> list[TensorView]:
    mutable = [x for x in given if x.mutable]
    if not mutable:
        return []
    written = written_parameters(Program("", Block([x.buffer for x in mutable], ops)))
    return [x for x in mutable if x.buffer in written]


def call_with_backward(
    definition: Definition, arguments: Mapping[str, object], plain: Callable[[], object], call: Caller
) -> object:
    """Trace a call, and record it as one step. `plain` traces it as if no gradient were being taken."""
    trace, backward = current(), definition.backward
    recording = trace.recording
    assert backward and recording
    trace.guards.log.add_lookup(Place.DEFINITION, definition)
    trees = {name: freeze(value) for name, value in arguments.items()}
    given = tensors_in(tuple(trees.values()))
    block, first_serial = builder().block, constant(0).serial
    start = len(block.ops)
    results: list[TensorView] = []

    def as_result(leaf: TensorView | Value) -> TensorView | Value:
        """Nothing else may be in a result's buffer, or a gradient could reach it and miss the backward pass."""
        if isinstance(leaf, Value):
            return leaf
        is_own = leaf.buffer.serial > first_serial and all(leaf.buffer is not other.buffer for other in results)
        results.append(leaf if is_own and _is_whole(leaf) else language().tensor_ops.copy(leaf))
        return results[-1]

    def as_saved(leaf: TensorView | Value) -> TensorView | Value:
        """A buffer that a branch has chosen might be an argument's, which could then be overwritten unnoticed."""
        if isinstance(leaf, Value) or leaf.buffer.serial < first_serial or leaf.buffer.defined_by("alloc"):
            return leaf
        return language().tensor_ops.copy(leaf)

    trace.recording = recording.outer
    try:
        returned, saved = _run_forward(definition, backward, arguments, plain, call)
        returned = thaw(freeze(returned), as_result)
        saved = freeze(thaw(freeze(saved), as_saved) if backward.forward else returned)
    finally:
        trace.recording = recording

    step = _Call(definition, backward, trees, results, saved, builder().location, call)
    changed = _written_arguments(block.ops[start:], given)
    inputs = [x.view for held in step.inputs.values() for x in held]
    custom = CustomPass(block.ops[start:], inputs, [x.view for x in (*results, *changed)], step.trace_backward)
    # Any op that does nothing can stand for the call.
    marker = builder().emit("view", given[0].view.operands, [view_type(given[0].dtype, given[0].rank)])
    recording.custom_passes[marker] = custom
    return returned
