"""Replacing calls by their functions' code, and giving a function what all of its calls agree on."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from rudac.errors import called_from
from rudac.ir.accessors import Call, bodies, calls, host_ops
from rudac.ir.core import Block, Function, Op, Program, Value
from rudac.ir.ops import TENSOR_OPS
from rudac.ir.rewriter import rewrite_host
from rudac.ir.transforms.folding import fold_constants

#: A function with no more ops on whole tensors is worth inlining.
_FEW_TENSOR_OPS = 16


def copy_program(program: Program) -> Program:
    """A copy that shares nothing with the program, not even the functions that it calls."""
    copies: dict[Program, Program] = {}
    for body in reversed(bodies(program)):
        block = Block([Value(param.type) for param in body.body.params])
        replacements = dict(zip(body.body.params, block.params, strict=True))
        block.ops = [op.clone(replacements) for op in body.body.ops]
        copies[body] = type(body)(body.name, block)
        for call in calls(copies[body]):
            call.op.attrs["callee"] = copies[call.callee]
    return copies[program]


def copy_of_callee(call: Call, replacements: dict[Value, Value]) -> Iterator[Op]:
    """The function's statements, as they would stand in the call's place. Their results join `replacements`."""
    replacements.update(call.bindings)
    for statement in call.callee.body.statements:
        copy = statement.clone(replacements)
        for op in copy.walk():
            op.location = called_from(op.location, call.op.location)
            if "site" in op.attrs:
                op.attrs["site"] += call.first_site
        yield copy


def _inline_in(body: Program, should_inline: Callable[[Call], bool]) -> None:
    results: dict[Value, Value] = {}
    has_changed = False
    for op, rewriter in rewrite_host(body):
        op.args = [results.get(arg, arg) for arg in op.args]
        if op.name == "call" and should_inline(Call(op)):
            copies: dict[Value, Value] = {}
            for copy in copy_of_callee(Call(op), copies):
                rewriter.insert(copy)
            yielded = [copies.get(value, value) for value in Call(op).callee.body.yields]
            results.update(zip(op.results, yielded, strict=True))
            rewriter.erase()
            has_changed = True
    if has_changed:
        body.body.replace(results)
        fold_constants(body.body, {})


def inline_calls(program: Program, should_inline: Callable[[Call], bool] = lambda call: True) -> None:
    """Callees come first, so `should_inline` sees a function as it is once its own calls have been dealt with."""
    for body in reversed(bodies(program)):
        _inline_in(body, should_inline)


def calls_by_callee(program: Program) -> dict[Function, list[Call]]:
    """All the calls of each function. A function comes before those that it calls."""
    found: defaultdict[Program, list[Call]] = defaultdict(list)
    ordered = bodies(program)
    for body in ordered:
        for call in calls(body):
            found[call.callee].append(call)
    return {function: found[function] for function in ordered if isinstance(function, Function)}


def _keep_parameters(function: Function, callers: list[Call], is_kept: Callable[[Value], bool]) -> None:
    """Drop the other parameters, and the arguments for them."""
    positions = [position for position, param in enumerate(function.body.params) if is_kept(param)]
    function.body.params = [function.body.params[position] for position in positions]
    for call in callers:
        call.op.args = [call.op.args[position] for position in positions]


def _substitute_constants(function: Function, callers: list[Call]) -> None:
    constants = {}
    for position, param in enumerate(function.body.params):
        first = callers[0].op.args[position]
        if first.const is not None and all(call.op.args[position].key == first.key for call in callers):
            constants[param] = first
    if constants:
        _keep_parameters(function, callers, lambda param: param not in constants)
        fold_constants(function.body, constants)


def simplify_calls(program: Program) -> None:
    """Inline each function that has one call. In the others, a constant that all calls pass replaces its parameter."""
    callers = calls_by_callee(program)
    inline_calls(program, lambda call: len(callers[call.callee]) == 1)
    for function, its_calls in calls_by_callee(program).items():
        _substitute_constants(function, its_calls)


def _is_few_tensor_ops(function: Function) -> bool:
    names = [op.name for op in host_ops(function.body)]
    return {"launch", "call"}.isdisjoint(names) and sum(name in TENSOR_OPS for name in names) <= _FEW_TENSOR_OPS


def inline_for_fusion(program: Program) -> None:
    """Simplify the calls, and inline each function that is only a few ops on whole tensors, so that those can fuse."""
    simplify_calls(program)
    inline_calls(program, lambda call: _is_few_tensor_ops(call.callee))
