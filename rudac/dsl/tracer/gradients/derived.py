"""Tracing what `rd.grad` or `rd.vjp` has made: the program's forward pass, and then the backward pass of its IR."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from rudac.dsl.declare.definitions import BACKWARD_PASSES
from rudac.dsl.declare.gradients import GradientDefinition
from rudac.dsl.state.trace import builder, current
from rudac.dsl.tracer import launching
from rudac.dsl.tracer.control import region
from rudac.dsl.tracer.gradients.trees import floats_in, freeze, leaves, tensors_in, thaw
from rudac.dsl.tracer.language import language
from rudac.dsl.values import tensors
from rudac.dsl.values.constants import lift_array
from rudac.dsl.values.conversion import as_value
from rudac.dsl.values.kinds import FALSE, StructValue, TensorView, as_condition, as_tuple, describe
from rudac.dsl.values.operators import apply, product, select
from rudac.dsl.values.sizes import same
from rudac.errors import CompileError
from rudac.ir.accessors import View
from rudac.ir.core import INDEX, Block, Op, Program, Value, constant
from rudac.ir.effects import written_parameters
from rudac.ir.gradients.forward import Extent, Forward, Recording
from rudac.ir.gradients.pruning import drop_unused_calls
from rudac.ir.gradients.reverse import emit_backward

# Arguments


def _dense_copy(x: TensorView) -> TensorView:
    copy = tensors.allocate(x.name, x.sizes, x.dtype)
    language().tensor_ops.assign(copy, x)
    return replace(copy, mutable=x.mutable, is_scalar=x.is_scalar, is_input=x.is_input)


def _in_c_order(x: TensorView) -> TensorView:
    """The tensor with the strides of C order. It is copied if the call finds that it has others."""
    is_dense, strides = as_condition(tensors.is_contiguous(x)), tensors.dense_strides(x.sizes)
    if is_dense is True:
        return replace(x, strides=strides)
    if is_dense is False:
        return _dense_copy(x)
    keeping, copying = Block(ops=[Op("yield", [x.buffer, x.offset], [])]), Block()
    with region(copying):
        builder().emit("yield", [_dense_copy(x).buffer, constant(0)])
    buffer, offset = builder().emit("if", [is_dense], [x.buffer.type, INDEX], [keeping, copying]).results
    return replace(x, buffer=buffer, offset=offset, strides=strides)


def _extent(x: TensorView) -> Extent:
    if tensors.has_dense_strides(x):
        return Extent(x.offset, product(x.sizes))
    low, high = launching.extent(x)
    return Extent(low, select(apply("eq", product(x.sizes), 0), constant(0), apply("add", apply("sub", high, low), 1)))


def _written_buffers(variables: list[TensorView], trace_primal: Callable[[], object]) -> set[Value]:
    """Those of the variables that the program writes. It takes a trace of its own to find them, if any is `Mut`."""
    block = Block([x.buffer for x in variables if x.mutable])
    if not block.params:
        return set()
    with region(block):
        trace_primal()
    return written_parameters(Program("", block))


class _Arguments:
    """Gives each tensor a buffer of its own, since one array may be passed for a variable and for a constant too."""

    def __init__(self, written: set[Value]) -> None:
        self._written = written
        self.extents: dict[Value, Extent] = {}
        self.variables: list[TensorView] = []

    def convert(self, leaf: TensorView | Value, is_variable: bool) -> TensorView | Value:
        if isinstance(leaf, Value):
            return leaf
        is_variable = is_variable and leaf.dtype.is_float
        # A tensor that is written repeats no element, and its strides decide which of its reshapes are views.
        x = _in_c_order(leaf) if is_variable and leaf.buffer not in self._written else leaf
        x = replace(x, buffer=builder().value("alias", [x.buffer], x.buffer.type))
        self.extents[x.buffer] = _extent(x)
        if is_variable:
            self.variables.append(x)
        return x


def _keys(tree: object) -> list[object]:
    return [leaf.key if isinstance(leaf, Value) else leaf for leaf in leaves(tree)]


# Results and their gradients


def _results(name: str, returned: object) -> list[TensorView]:
    if isinstance(returned, StructValue):
        return tensors_in(freeze(returned))
    results = [lift_array(result) for result in (() if returned is None else as_tuple(returned))]
    if not all(isinstance(result, TensorView) for result in results):
        raise CompileError(f"'{name}' returns {describe(returned)}, but a gradient is taken of tensors")
    return tensors_in(tuple(results))


def _unit_seed(name: str, results: list[TensorView]) -> tuple[View, View]:
    if len(results) != 1 or not results[0].dtype.is_float:
        found = describe(results[0]) if len(results) == 1 else f"{len(results)} tensors"
        raise CompileError(f"rd.grad needs one float tensor, and '{name}' returns {found}", "use rd.vjp")
    (result,) = results
    problem = f"rd.grad needs a result of one element, and that of '{name}' has {{}}: sum it, or use rd.vjp"
    for size in result.sizes:
        tensors.require(same(size, constant(1)), problem, product(result.sizes))
    one = tensors.allocate(name, result.sizes, result.dtype)
    language().tensor_ops.assign(one, 1.0)
    return result.view, one.view


def _seeds(
    definition: GradientDefinition, arguments: Mapping[str, object], results: list[TensorView]
) -> list[tuple[View, View]]:
    name = definition.primal._definition.name
    if not definition.seeds:
        return [_unit_seed(name, results)]
    if len(results) != len(definition.seeds):
        raise CompileError(
            f"'{name}' returns {len(results)} tensors, but its rd.vjp takes gradients for {len(definition.seeds)}",
            f"annotate its result, or give rd.vjp results={len(results)}",
        )
    seeds = []
    for parameter, result in zip(definition.seeds, results, strict=True):
        if not isinstance(seed := arguments[parameter], TensorView):
            continue
        if not (result.dtype.is_float and seed.dtype.is_float):
            problem = f"'{parameter}' holds {seed.dtype}, for a result of '{name}' that holds {result.dtype}"
            raise CompileError(problem, "only floats have gradients, so pass None for any other result")
        problem = f"'{parameter}' must have the shape of its result of '{name}'"
        tensors.require(seed.rank == result.rank, problem)
        for size, wanted in zip(seed.sizes, result.sizes, strict=False):
            if (is_same := as_condition(same(size, wanted))) is not True:
                # It is not noted as a fact, or the backward pass would have other sizes than the forward one, and
                # their tensors would not fuse.
                builder().emit("require", [as_value(is_same)], message=problem)
        seeds.append((result.view, replace(seed, sizes=result.sizes).view))
    return seeds


def _shaped_like(tree: object, gradients: list[TensorView]) -> object:
    """The argument, with a gradient in the place of each float tensor."""
    remaining = iter(gradients)
    return thaw(tree, lambda leaf: next(remaining) if isinstance(leaf, TensorView) and leaf.dtype.is_float else leaf)


def trace_gradient(
    definition: GradientDefinition,
    arguments: Mapping[str, object],
    primal: Callable[[Mapping[str, object]], object],
    is_outermost: bool,
) -> object:
    """A tuple or a struct has a gradient of its own form, except that Python gets only the tensors, in a row."""
    trace, name = current(), definition.primal._definition.name
    trace.guards.read_name(BACKWARD_PASSES, "version")
    launching.require_no_aliasing(definition.name, arguments)
    variables = floats_in(freeze(tuple(arguments[variable] for variable in definition.variables)))
    own = {parameter: arguments[parameter] for parameter in definition.primal._definition.hints}
    given, separate = {}, _Arguments(_written_buffers(variables, partial(primal, own)))
    for parameter, value in own.items():
        convert = partial(separate.convert, is_variable=parameter in definition.variables)
        given[parameter] = thaw(freeze(value), convert)
    trees = {parameter: freeze(value) for parameter, value in given.items()}
    for variable in definition.variables:
        if not floats_in(trees[variable]):
            raise CompileError(f"'{variable}' has no gradient, because it is {describe(arguments[variable])}")

    block = builder().block
    start = len(block.ops)
    trace.recording = recording = Recording(trace.recording)
    try:
        results = _results(name, primal(given))
    finally:
        trace.recording = recording.outer
    if any(_keys(freeze(given[parameter])) != _keys(tree) for parameter, tree in trees.items()):
        raise CompileError(f"'{name}' changes a field of a struct that it is given", "return the new value instead")
    ops, block.ops[start:] = block.ops[start:], []

    forward = Forward(
        Block(ops=[*ops, Op("yield", [], [])]),
        recording.custom_passes,
        separate.extents,
        [variable.view for variable in separate.variables],
        _seeds(definition, arguments, results),
        trace.machine,
        trace.facts.equal,
        trace.specialisation.assumed_invariant,
        region,
    )
    gradients = {
        variable: replace(
            tensors.dense(f"the gradient of {variable.name}", view.buffer, variable.sizes), is_scalar=FALSE
        )
        for variable, view in zip(separate.variables, emit_backward(forward, builder()), strict=True)
    }
    values = results if definition.with_value else []
    drop_unused_calls(forward, block.ops[start:], [value.buffer for value in values])
    block.ops[start:start] = forward.block.statements

    returned: list[object] = [*values]
    for variable in definition.variables:
        found = [gradients[tensor] for tensor in floats_in(trees[variable])]
        returned += found if is_outermost else [_shaped_like(trees[variable], found)]
    is_tensor = isinstance(arguments[definition.variables[0]], TensorView)
    return tuple(returned) if definition.returns_tuple or (is_outermost and not is_tensor) else returned[0]
