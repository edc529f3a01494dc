"""`rudac.torch.op`: any program as a custom op. Its gradient is a second op, which runs the program's `rd.vjp`."""

import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.utils import _pytree

from rudac.dsl.declare.annotations import Float
from rudac.dsl.declare.hints import Hint
from rudac.errors import ArgumentError
from rudac.ir.dtypes import BOOL, DType
from rudac.jit.gradients import vjp
from rudac.jit.kernel import Kernel
from rudac.runtime.interop.torch_threads import following_torch
from rudac.torch._arguments import Arguments, require_tensors
from rudac.torch._custom_ops.schemas import REQUIRED, Parameter
from rudac.torch._custom_ops.shapes import empty_results

_COMPTIME_TYPES: dict[object, str] = {bool: "bool", int: "int", float: "float", str: "str"}
#: How many ops have been given each name.
_names = Counter[str]()


def _schema_type(hint: Hint, alias: str) -> str | None:
    """None if the dispatcher cannot carry such an argument. `alias` names the memory of one that is written."""
    hint = hint.option(is_struct=False)
    if hint.kind == "tensor":
        return f"Tensor({alias}!)" if hint.mutable else "Tensor"
    if hint.kind == "scalar":
        if not isinstance(hint.of, DType):
            return "float" if getattr(hint.of, "__bound__", hint.of) is Float else "Scalar"
        return "bool" if hint.of is BOOL else "float" if hint.of.is_float else "SymInt"
    if hint.kind == "tuple" and not any(part.optional or part.kind == "tuple" for part in hint.parts):
        items = {_schema_type(part, alias) for part in hint.parts}
        return f"{item}[]" if len(items) == 1 and (item := items.pop()) else None
    return _COMPTIME_TYPES.get(hint.of) if hint.kind == "comptime" else None


def _tensors_in(values: Sequence[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


class _ProgramOp:
    """Every parameter of the custom ops is positional, and has no default. `function` binds a call to them."""

    def __init__(self, program: Kernel, name: str, results: int) -> None:
        self._program = program
        self._results = results
        definition = program._definition
        self._parameters: list[Parameter] = []
        #: The parameters that no schema can have, which keep their defaults.
        self._fixed: Arguments = {}
        for position, (parameter, hint) in enumerate(definition.hints.items()):
            default = definition.signature.parameters[parameter].default
            if type_name := _schema_type(hint, alias=f"a{position}"):
                self._parameters.append(Parameter(parameter, type_name + "?" * hint.optional))
            elif default is not REQUIRED:
                self._fixed[parameter] = default
            else:
                raise ArgumentError(
                    f"torch cannot pass '{parameter}' of '{definition.name}' to a custom op",
                    "it passes tensors, numbers, strings and tuples of one of those; build the rest inside the program",
                )
        self._names = [parameter.name for parameter in self._parameters]
        self._mutated = [parameter.name for parameter in self._parameters if "!" in parameter.type]
        declared = ", ".join(map(str, self._parameters))
        schema = f"({declared}) -> ({', '.join(['Tensor'] * results)})"
        self.forward = torch.library.custom_op(name, self._run, mutates_args=self._mutated, schema=schema)
        self.forward.register_fake(self._fake)
        if results and not self._mutated:
            schema = f"(Tensor?[] _grads, str _needed, {declared}) -> Tensor[]"
            self._backward = torch.library.custom_op(
                f"{name}_backward", self._run_backward, mutates_args=(), schema=schema
            )
            self._backward.register_fake(self._fake_backward)
            self.forward.register_autograd(self._gradients, setup_context=self._save)

    def _by_name(self, values: Sequence[object]) -> Arguments:
        return self._fixed | dict(zip(self._names, values, strict=True))

    def _call(self, program: Kernel, grads: Sequence[Tensor | None], values: Sequence[object]) -> list[Tensor]:
        bound = inspect.BoundArguments(self._program._definition.signature, self._by_name(values))
        with torch.no_grad(), following_torch():
            returned = program(*grads, *bound.args, **bound.kwargs)
        return [] if returned is None else list(_tensors_in([returned]))

    def _as_returned(self, results: list[Tensor]) -> Tensor | tuple[Tensor, ...] | None:
        if len(results) != self._results:
            raise ArgumentError(
                f"'{self._program._definition.name}' returns {len(results)} tensors, but its op has {self._results}",
                f"annotate its result, or give rudac.torch.op results={len(results)}",
            )
        return results[0] if len(results) == 1 else tuple(results) or None

    def _run(self, *values: object) -> Tensor | tuple[Tensor, ...] | None:
        return self._as_returned(self._call(self._program, (), values))

    def _fake(self, *values: object) -> Tensor | tuple[Tensor, ...] | None:
        device = next(_tensors_in(values)).device
        return self._as_returned(empty_results(self._program, self._by_name(values), device))

    # The gradient

    def _floats(self, names: Sequence[str], values: Sequence[object]) -> list[Tensor]:
        arguments = self._by_name(values)
        return [x for x in _tensors_in([arguments[name] for name in names]) if x.is_floating_point()]

    def _run_backward(self, grads: list[Tensor | None], needed: str, *values: object) -> list[Tensor]:
        found = self._call(vjp(self._program, needed.split(), results=self._results), grads, values)
        # That of an `Array` has one axis.
        return [grad.view(x.shape) for grad, x in zip(found, self._floats(needed.split(), values), strict=True)]

    def _fake_backward(self, grads: list[Tensor | None], needed: str, *values: object) -> list[Tensor]:
        return [x.new_empty(x.shape) for x in self._floats(needed.split(), values)]

    def _save(self, ctx: FunctionCtx, inputs: tuple[object, ...], output: object) -> None:
        leaves, ctx.structure = _pytree.tree_flatten(inputs)
        ctx.others = {at: leaf for at, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}
        ctx.save_for_backward(*(leaf if isinstance(leaf, Tensor) else None for leaf in leaves))
        ctx.set_materialize_grads(False)

    def _gradients(self, ctx: FunctionCtx, *grads: Tensor | None) -> tuple[object, ...]:
        leaves = [ctx.others.get(at, tensor) for at, tensor in enumerate(ctx.saved_tensors)]
        values = _pytree.tree_unflatten(leaves, ctx.structure)
        needs = [any(_pytree.tree_leaves(need)) for need in ctx.needs_input_grad]
        needed = " ".join(name for name, need in zip(self._names, needs, strict=True) if need)
        found = iter(self._backward(list(grads), needed, *values))

        def gradient(value: object, is_needed: bool) -> object:
            if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
                return [gradient(item, is_needed) for item in value]
            return next(found) if is_needed and isinstance(value, Tensor) and value.is_floating_point() else None

        return tuple(map(gradient, values, needs))

    def function(self) -> Callable[..., Any]:
        """It is a plain closure, which `torch.compile` can follow."""
        definition, forward, names = self._program._definition, self.forward, self._names
        title, is_mutating = definition.name, bool(self._mutated)
        parameters = [definition.signature.parameters[name] for name in names]
        declared = [
            name for name, each in definition.signature.parameters.items() if each.kind is not each.KEYWORD_ONLY
        ]
        defaults = {each.name: each.default for each in parameters if each.default is not REQUIRED}

        def call(*args: object, **kwargs: object) -> Any:
            given = {**defaults, **dict(zip(declared, args, strict=False)), **kwargs}
            is_repeated = any(name in kwargs for name in declared[: len(args)])
            if len(args) > len(declared) or is_repeated or set(given) != set(names):
                raise ArgumentError(f"the op of '{title}' takes {', '.join(names)}, each of them once")
            for name in names:
                for x in _tensors_in([given[name]]):
                    require_tensors(**{name: x})
                    if is_mutating and x.requires_grad and torch.is_grad_enabled():
                        raise ArgumentError(f"'{name}' requires a gradient, but '{title}' has a Mut parameter")
            return forward(*[given[name] for name in names])

        call.__name__ = call.__qualname__ = title
        call.__doc__ = self._program.__doc__
        return call


def op(program: Callable[..., object], *, name: str | None = None, results: int | None = None) -> Callable[..., Any]:
    """A program as a function that autograd, `torch.compile` and `torch.export` can see through.

    `name` is that of the custom op, as in "mine::cube". `results` is how many tensors the program returns, if its
    annotation and its `return` statements do not tell.
    """
    if not isinstance(program, Kernel) or program._definition.role != "program":
        remedy = "a graph has no place for a grid, so launch it from an @rd.program" if callable(program) else None
        raise ArgumentError(f"rudac.torch.op takes an @rd.program or an op, not {program!r}", remedy)
    if name is None:
        stem = re.sub(r"\W", "_", program._definition.name, flags=re.ASCII)
        _names[stem] += 1
        name = f"rudac_programs::{stem}" + (f"__{_names[stem]}" if _names[stem] > 1 else "")
    return _ProgramOp(program, name, program._definition.result_count if results is None else results).function()
