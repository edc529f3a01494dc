"""The module of an export: a function of the program's name, the checks that it calls first, and its executables."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from rudac.errors import CompileError
from rudac.ir.accessors import host_ops, launches, view_of
from rudac.ir.core import Block, Program, Value
from rudac.ir.dtypes import F64, DType
from rudac.ir.faults import Site, Sites
from rudac.ir.functions import inline_calls
from rudac.ir.host_limits import unsupported_on_host
from rudac.ir.ops import ELEMENTWISE, TENSOR_OPS
from rudac.ir.rewriter import Rewriter, erase_ops
from rudac.ir.signature import Signature
from rudac.ir.transforms.slicing import backward_slice
from rudac.lower import budget
from rudac.lower.backends import executable_target
from rudac.lower.derived_maths.expansion import expand_derived_maths
from rudac.lower.dispatch import KernelSymbol
from rudac.lower.executables import Executables
from rudac.lower.host.hal import is_device_of
from rudac.lower.mlir.code import Code, Register, types_of
from rudac.lower.mlir.syntax import braces, commas, quoted, type_name
from rudac.lower.passes.bounds import prove_bounds
from rudac.lower.passes.checks import insert_checks, number_sites
from rudac.lower.passes.dead_code import remove_dead_code
from rudac.lower.tensor.linalg.analyses.buffers import Buffers
from rudac.lower.tensor.linalg.analyses.facts import Facts
from rudac.lower.tensor.linalg.analyses.polynomials import Polynomial, Shape
from rudac.lower.tensor.linalg.barriers import Barriers
from rudac.lower.tensor.linalg.body import Body, Checks
from rudac.lower.tensor.linalg.dispatches import Target, workgroup_count
from rudac.lower.tensor.linalg.launches import lower_launches
from rudac.lower.tensor.linalg.scalars import Scalars
from rudac.lower.tensor.linalg.simplify import Argument, for_dense_arguments
from rudac.lower.tensor.linalg.tensors import Tensor, TensorCode, Tensors, type_of
from rudac.lower.tensor.linalg.views import Views
from rudac.targets.machine import Machine

#: Runs the pipeline on a program, in place.
Transform = Callable[[Program, Machine], None]


class _Function(NamedTuple):
    name: str
    parameters: list[Register]
    code: Code
    results: list[Register]

    def call(self, code: Code, arguments: Sequence[Register]) -> list[Register]:
        results = [code.fresh(result.dtype) for result in self.results]
        type = f"({types_of(arguments)}) -> ({types_of(results)})"
        code.emit(f"func.call @{quoted(self.name)}({commas(arguments)}) : {type}", results)
        return results

    def definition(self, visibility: str, parameters: Sequence[str], results: Sequence[str]) -> str:
        """`parameters` and `results` have the types, with their attributes."""
        declared = commas(f"{name}: {type}" for name, type in zip(self.parameters, parameters, strict=True))
        ending = f"return {commas(self.results)} : {types_of(self.results)}" if self.results else "return"
        header = f"func.func {visibility} @{quoted(self.name)}({declared}) -> ({commas(results)})"
        return braces(header, str(self.code), ending)

    def private(self) -> str:
        return self.definition("private", [x.type for x in self.parameters], [x.type for x in self.results])


def _shape(argument: Argument) -> Shape:
    return tuple(map(Polynomial.of, argument.sizes))


def _begin(program: Program, arguments: list[Argument]) -> tuple[Tensors, list[Register]]:
    """Start a function that takes the arguments. Returns its writer and its parameters."""
    code = TensorCode()
    tensors = Tensors(code, Scalars(code), Facts())
    parameters = []
    for argument in arguments:
        value = argument.value
        parameter = code.fresh(type_of(_shape(argument), value.dtype) if value.type.is_buffer else value.dtype)
        parameters.append(parameter)
        tensors.scalars.bind(value, parameter)
        tensors.facts.assume_not_negative(_shape(argument))
        for axis, size in enumerate(argument.sizes):
            tensors.scalars.bind_dimension(size, parameter, axis)
    for op in host_ops(program.body):
        tensors.facts.define(op)
    return tensors, parameters


def _checks(program: Program, arguments: list[Argument], sites: list[Site], name: str) -> _Function | None:
    """All that the host checks, wherever in the program it stands. So a refused call has done nothing."""
    copies: dict[Value, Value] = {}
    checks = Program(name, Block(program.body.params, [op.clone(copies) for op in program.body.ops]))
    erase_ops(checks.body, lambda op: op.name in TENSOR_OPS or op.name == "launch")
    checks.body.terminator.args = []
    for step in (prove_bounds, insert_checks, remove_dead_code):
        step(checks)
    if not checks.body.statements:
        return None
    tensors, parameters = _begin(checks, arguments)
    Checks(tensors, sites).visit_block(checks.body)
    return _Function(name, parameters, tensors.code, [])


def _sink_narrow_scalars(program: Program) -> None:
    """Copy into each map the arithmetic that the host cannot do."""
    not_on_host: set[Value] = set()
    for op in host_ops(program.body):
        if op.name in ELEMENTWISE and (unsupported_on_host(op) or not not_on_host.isdisjoint(op.args)):
            not_on_host.add(op.result)
        elif op.name == "tensor_map":
            (region,) = op.regions
            copies: dict[Value, Value] = {}
            prologue = Rewriter(region)
            for needed in backward_slice(region.captures(), lambda op: op.result not in not_on_host).ops:
                prologue.clone(needed, copies)
            region.replace(copies)


def _is_dynamic(program: Program, arguments: list[Argument]) -> bool:
    sizes = [size for argument in arguments for size in argument.sizes]
    for op in host_ops(program.body):
        if op.name in ("view", "alloc"):
            sizes += view_of(op.result).sizes if op.name == "view" else op.args
    return any(size.const is None for size in sizes)


def _refuse_spirv_atomics(program: Program, machine: Machine) -> None:
    """They need a cast that IREE does not take in its input."""
    for launch in launches(program) if machine.driver in ("vulkan", "metal") else ():
        if any(op.name == "atomic" for op in launch.body.walk()):
            problem = f"'{launch.name}' has atomics, and for {machine.driver} those cannot be exported as linalg"
            raise CompileError(problem, "save the artifact instead, or export for another target", launch.op.location)


def _functions(
    traced: Program, signature: Signature, name: str, target: Target, transform: Transform
) -> list[_Function]:
    """One target's function, and then its checks if it has any."""
    program, arguments = for_dense_arguments(traced, signature)
    sites = Sites(program).table
    number_sites(program)
    checks = _checks(program, arguments, sites, f"{name}$checks")
    _sink_narrow_scalars(program)
    kernel_sites = lower_launches(program, lambda alone: transform(alone, target.machine))
    _refuse_spirv_atomics(program, target.machine)

    tensors, parameters = _begin(program, arguments)
    inputs = {
        argument.value: Tensor(parameter, argument.value.dtype, _shape(argument))
        for argument, parameter in zip(arguments, parameters, strict=True)
        if argument.value.type.is_buffer
    }
    mutable = [argument.value for argument in arguments if argument.parameter and argument.parameter.mutable]
    buffers = Buffers(program, {buffer: x.shape for buffer, x in inputs.items()}, mutable, tensors.facts)
    barriers = Barriers(tensors, _is_dynamic(program, arguments))
    views = Views(tensors, barriers)
    body = Body(views, sites, buffers, target, kernel_sites)
    for buffer, x in inputs.items():
        body.define(buffer, x)
    if checks:
        checks.call(tensors.code, parameters)
    body.visit_block(program.body)

    results = []
    for view in map(view_of, program.body.yields):
        shape = views.shape(view)
        results.append(views.read(view, shape, range(len(shape))))
    results += [views.held(buffer) for buffer in mutable]
    returned = [barriers.detached(x) if mutable else x.register for x in results]
    if mutable or views.may_change_argument:
        barriers.keep_unchanged(list(inputs.values()))
    return [_Function(name, parameters, tensors.code, returned), *([checks] if checks else [])]


def _choosing(name: str, functions: dict[Machine, _Function]) -> _Function:
    """A function that calls the one for the device that the module is loaded on."""
    code = Code()
    first, *_ = functions.values()
    parameters = code.fresh_like(first.parameters)
    device = f"{code.handle(f'hal.devices.get {code.to_index(0)} : !hal.device')} : !hal.device"

    def choose(machine: Machine, *others: Machine) -> list[Register]:
        call = partial(functions[machine].call, code, parameters)
        return code.if_else(is_device_of(code, device, machine), call, partial(choose, *others)) if others else call()

    return _Function(name, parameters, code, choose(*functions))


def _naming(name: str, kernels: list[KernelSymbol]) -> str:
    """A function that nothing calls. IREE drops a variant that nothing uses, and then cannot load its executable."""
    word = "tensor<1xi32>"
    dispatches = [
        f"%x{at + 1} = flow.dispatch {kernel}[%one](%x{at}) : ({word}) -> %x{at}" for at, kernel in enumerate(kernels)
    ]
    header = f"util.func public @{quoted(name)}(%x0: {word}) -> {word}"
    return braces(header, "%one = arith.constant 1 : index", *dispatches, f"util.return %x{len(kernels)} : {word}")


def _boundary_type(register: Register, dtype: DType, *attributes: str) -> str:
    """MLIR's integers have no sign, so an attribute tells the caller of one that is unsigned."""
    if dtype.kind == "u" and register.type.startswith("tensor"):
        unsigned = f"{register.type.removesuffix(f'{type_name(dtype)}>')}u{type_name(dtype)}>"
        attributes = (f"iree.abi.encoding = {unsigned}", *attributes)
    return f"{register.type} {{{commas(attributes)}}}" if attributes else register.type


def _public(function: _Function, signature: Signature) -> str:
    """Each `Mut` argument is also a result, which IREE is told to store in that argument's buffer."""
    dtypes = [dtype for dtype, _ in signature.results]
    parameters = [x.type for x in function.parameters]
    for position, parameter in enumerate(signature.parameters):
        storage = [f"iree.abi.output = {len(dtypes)} : index"] if parameter.mutable else []
        parameters[position] = _boundary_type(function.parameters[position], parameter.dtype, *storage)
        if parameter.mutable:
            dtypes.append(parameter.dtype)
    results = [_boundary_type(x, dtype) for x, dtype in zip(function.results, dtypes, strict=True)]
    return function.definition("public", parameters, results)


def export(programs: dict[Machine, Program], signature: Signature, transform: Transform) -> str:
    """The text for `iree-compile`. The programs are as they were traced, and their calls are inlined."""
    for program in programs.values():
        inline_calls(program)
        expand_derived_maths(program)
    has_launches = any(map(launches, programs.values()))
    machines = list(programs) if has_launches else list(programs)[:1]
    executables = Executables(machines, f"kernel{signature.name}", workgroup_count)
    entries = {}
    helpers: list[_Function] = []
    for machine in machines:
        name = signature.name if len(machines) == 1 else f"{signature.name}${machine.driver}"
        target = Target(machine, partial(executables.add, machine))
        with budget.refusing(f"the program '{signature.name}'"):
            entries[machine], *checks = _functions(programs[machine], signature, name, target, transform)
        helpers += checks
    if len(machines) == 1:
        (public,) = entries.values()
    else:
        public = _choosing(signature.name, entries)
        helpers += entries.values()

    flags = []
    if has_launches or any(F64 in function.code.dtypes for function in [public, *helpers]):
        flags.append("--iree-input-demote-f64-to-f32=false")
    if has_launches:
        flags.append("--iree-hal-link-executables=false")
    lines = [f"// iree-compile needs {' '.join(flags)}"] if flags else []
    lines += [f"#{machine.driver} = {executable_target(machine)}" for machine in machines if has_launches]
    parts = [_public(public, signature), *(helper.private() for helper in helpers), str(executables)]
    if empty_kernels := executables.empty_kernels():
        parts.append(_naming(f"{signature.name}$empty_kernels", empty_kernels))
    return "\n".join([*lines, braces("module", *filter(None, parts)), ""])
