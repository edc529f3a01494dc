"""A module's entry points, which IREE's virtual machine runs: a program's checks, allocations and launches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from rudac.errors import CompileError
from rudac.ir.core import Op, Program, Value
from rudac.ir.dtypes import BOOL, F32, F64, I32, I64, U64, UNSIGNED, DType
from rudac.ir.ops import ELEMENTWISE, view_of
from rudac.ir.signature import SIZES_SUFFIX, STRIDED_SUFFIX, Signature
from rudac.lower.arithmetic import compute
from rudac.lower.dispatch import CONTROL_WORDS, Interface
from rudac.lower.emitter import Emitter
from rudac.lower.hal import BUFFER, VIEW, Hal
from rudac.lower.mlir import Code, Register, names, quoted, select, type_name

_IN_F64 = ("exp", "exp2", "log", "log2", "log1p", "tanh", "erf", "sin", "cos", "pow", "fma")

#: Compiles a launch, and returns the name of its kernel.
Export = Callable[[Op, Interface], str]
#: Values, each with its MLIR type.
Typed = list[tuple[Any, str]]


class Function(NamedTuple):
    parameters: Typed
    body: Code
    results: Typed


def _refuse_what_the_machine_lacks(op: Op) -> None:
    """It has no narrow registers, no wide multiplication, and a multiply-add that rounds twice."""
    problem, remedy = None, "compute this in a kernel"
    narrow = [value.dtype for value in (*op.args, *op.results) if value.type.is_scalar and 1 < value.dtype.bits < 32]
    if narrow:
        problem, remedy = str(narrow[0]), "use a type of 32 or 64 bits"
    elif op.name == "mul_hi" or (op.name == "fma" and op.result.dtype is F64):
        problem = f"{op.name} on {op.result.dtype}"
    elif op.name in ("floordiv", "mod") and op.result.dtype.is_float:
        problem, remedy = "// or % on floats", f"use integers, or {remedy}"
    if problem:
        raise CompileError(f"a program's sizes, checks and control flow cannot use {problem}", remedy, op.location)


def _opaque(x: Register) -> Register:
    """The same value, which IREE will not simplify."""
    return x.apply("util.optimization_barrier")


def _convert(x: Register, name: str, dtype: DType) -> Register:
    """A conversion that the machine has, but that IREE makes from no `arith` op."""
    return x.code.value(f"vm.{name} {x} : {x.type} -> {type_name(dtype)}", dtype)


def _cast(x: Register, dtype: DType) -> Register:
    """To or from a float. The machine is reliable only with 64-bit integers."""
    if not x.dtype.is_float:
        wide = _opaque(x.resize(U64 if x.dtype is U64 else I64))
        return wide.convert(f"arith.{wide.dtype.kind.replace('i', 's')}itofp", dtype)
    x = _convert(x, "ext.f32.f64", F64) if x.dtype is F32 else x
    if dtype.is_float:
        return _convert(x, "trunc.f64.f32", F32) if dtype is F32 else x
    # The machine's own conversion rounds to the nearest, and stops at 2**63.
    low, high, half = float(dtype.min), float(dtype.max + 1), 2.0**63
    size = select((x > low) & (x < high), abs(x), 0).apply("math.floor")
    whole = _convert(select(size >= half, size - half, size), "cast.f64.si64", I64)
    whole = select(size >= half, whole ^ I64.min, select(x < 0, -whole, whole)).resize(dtype)
    return select(x >= high, dtype.max, select(x <= low, dtype.min, whole))


def _compute_floats(op: Op, operands: list[Register]) -> Register:
    """The kernels' maths needs tables and a true multiply-add, so the host calls the C library's."""
    # IREE simplifies the machine's floats as if they were integers: x != x to false, and x * 0 to 0.
    operands, dtype = [_opaque(x) if x.dtype.is_float else x for x in operands], op.result.dtype
    if op.name == "cast" and dtype is not BOOL:
        return _cast(operands[0], dtype)
    if op.name in _IN_F64:
        first, *others = (_cast(x, F64) for x in operands)
        return _cast(first.apply(f"vm.{op.name}.f64", *others), dtype)
    return compute(op, operands)


def _to_word(x: Register) -> Register:
    return _opaque((x.bitcast(UNSIGNED[x.dtype.bits]) if x.dtype.is_float else x).resize(I64))


def _from_word(word: Register, dtype: DType) -> Register:
    if dtype is BOOL:
        return word.differs(0)
    return word.resize(UNSIGNED[dtype.bits]).bitcast(dtype)


class _HostCode(Code):
    """Loops and branches carry only i64. IREE's jumps corrupt an f64, and values of mixed widths."""

    @contextmanager
    def _region(self, opening: str, results: Sequence[Register], yielded: Sequence[Register]) -> Iterator[None]:
        with super()._region(opening, results, yielded):
            yield
            # This does nothing, but IREE would merge blocks that look alike, and pass what differs in a jump.
            self.emit(f'"vm.trace"() {{event_name = "{len(self._lines)}"}} : () -> ()')

    @contextmanager
    def repeat(self, state: list[Register]) -> Iterator[None]:
        dtypes, words = [x.dtype for x in state], [*map(_to_word, state)]
        tested, params, results, types = *(self._like(words) for _ in range(3)), names(["i64"] * len(words))
        bindings = names([f"{param} = {first}" for param, first in zip(tested, words, strict=True)])
        self.emit(f"scf.while ({bindings}) : ({types}) -> ({types}) {{", results)
        self.emit(f"scf.condition({tested[0].differs(0)}) {names(tested)} : {types}")
        with self._region("} do", [], words):
            self.emit(f"^body({names([f'{param}: i64' for param in params])}):")
            state[:] = map(_from_word, params, dtypes)
            yield
            words[:] = map(_to_word, state)
        state[:] = map(_from_word, results, dtypes)

    def branch(self, condition: Register, then: Callable[[], Any], otherwise: Callable[[], Any]) -> list[Register]:
        yielded: list[Register] = []

        def as_words(arm: Callable[[], Any]) -> list[Register]:
            yielded[:] = arm() or []
            return [*map(_to_word, yielded)]

        words = super().branch(condition, partial(as_words, then), partial(as_words, otherwise))
        return [_from_word(word, x.dtype) for word, x in zip(words, yielded, strict=True)]


class _Host(Emitter):
    """It starts with a rehearsal, which makes the checks and nothing else, so that a refused call writes nothing."""

    def __init__(self, program: Program, export: Export) -> None:
        super().__init__(_HostCode())
        self.hal, self.export = Hal(self.code), export
        self.buffers: dict[Value, str] = {}
        self.parameters: Typed = []
        for value in program.body.params:
            self.take(value)
        self.skipped = ["launch", "alloc"]
        self.block(program.body)
        self.skipped = ["require"]

    def take(self, value: Value) -> None:
        """Make a value the function's next parameter."""
        register = self.scalars[value] = self.code.fresh(value.dtype)
        self.buffers[value] = register.name
        self.parameters.append((register, BUFFER if value.type.memory else register.type))

    def op(self, op: Op) -> None:
        _refuse_what_the_machine_lacks(op)
        if op.name in ELEMENTWISE and any(value.dtype.is_float for value in (*op.args, op.result)):
            self.scalars[op.result] = _compute_floats(op, [self.scalar(arg) for arg in op.args])
        elif op.name not in self.skipped:
            super().op(op)

    def emit_require(self, op: Op) -> None:
        self.hal.require(self.scalar(op.args[0]), op.attrs["message"])

    def emit_alloc(self, op: Op) -> None:
        if op.result not in self.buffers:
            self.buffers[op.result] = self.hal.allocate(self.scalar(op.args[0]), op.result.dtype)

    def emit_launch(self, op: Op) -> None:
        code, hal, interface = self.code, self.hal, Interface(op)
        cubes = self.scalars[interface.cubes] = self.scalar(op.args[0])
        with code.when(cubes > 0):
            words, zero, workers = interface.pack(self.scalar), code.constant(0, I32), hal.workers()
            constants, spilled = ([], words) if interface.spills else (words, [])
            control = hal.allocate(code.integer(CONTROL_WORDS + len(spilled)), I32)
            for position, word in ((0, zero), (1, zero), *enumerate(spilled, CONTROL_WORDS)):
                hal.store_word(control, position, word)
            buffers = [*(self.buffers[buffer] for buffer in interface.buffers), control]
            hal.dispatch(self.export(op, interface), select(cubes < workers, cubes, workers), constants, buffers)


def _sizes_entry(program: Program, export: Export) -> Function:
    host = _Host(program, export)
    sizes = [(host.scalar(size), "i64") for result in program.body.yields for size in view_of(result).sizes]
    return Function(host.parameters, host.code, sizes)


def _strided_entry(program: Program, export: Export) -> Function:
    host = _Host(program, export)
    for result in program.body.yields:
        host.take(view_of(result).buffer)
    host.block(program.body)
    return Function(host.parameters, host.code, [])


def _dense_strides(code: Code, sizes: list[Register]) -> list[Register]:
    """The count of elements, and then the strides."""
    strides = [code.integer(1)]
    for size in reversed(sizes):
        strides.insert(0, strides[0] * size)
    return strides


def _call(code: Code, name: str, arguments: Typed, count: int) -> list[Register]:
    results = [code.fresh(I64) for _ in range(count)]
    operands, types = (names([argument[part] for argument in arguments]) for part in (0, 1))
    code.emit(f"util.call @{quoted(name)}({operands}) : ({types}) -> ({names(['i64'] * count)})", results)
    return results


def _dense_entry(signature: Signature) -> Function:
    """For IREE's own tools: it takes dense tensors, and returns the results and then the `Mut` arguments."""
    code = Code()
    hal, parameters, arguments, mutated, results = Hal(code), Typed(), Typed(), Typed(), Typed()
    for parameter in signature.parameters:
        given = code.fresh(parameter.types[0].dtype)
        parameters.append((given, given.type if parameter.shape is None else VIEW))
        if parameter.shape is None:
            arguments.append(parameters[-1])
            continue
        buffer, sizes = hal.unwrap(given.name, len(parameter.shape), parameter.dtype, parameter.name)
        numbers = code.integer(0), *sizes, *_dense_strides(code, sizes)[1:]
        arguments += [(buffer, BUFFER), *((number, "i64") for number in numbers)]
        mutated += parameters[-1:] * parameter.mutable
    cubes = [(code.fresh(I64), "i64") for _ in range(3 * signature.is_kernel)]
    if signature.results:
        found = iter(_call(code, signature.name + SIZES_SUFFIX, arguments, sum(rank for _, rank in signature.results)))
        for dtype, rank in signature.results:
            shape = list(islice(found, rank))
            arguments.append((buffer := hal.allocate(_dense_strides(code, shape)[0], dtype), BUFFER))
            results.append((hal.wrap(buffer, shape, dtype), VIEW))
    _call(code, signature.name + STRIDED_SUFFIX, arguments + cubes, 0)
    return Function(parameters + cubes, code, results + mutated)


def entry_points(program: Program, signature: Signature, export: Export, dense: bool) -> dict[str, Function]:
    functions = {signature.name + STRIDED_SUFFIX: _strided_entry(program, export)}
    if signature.results:
        functions[signature.name + SIZES_SUFFIX] = _sizes_entry(program, export)
    return {**functions, signature.name: _dense_entry(signature)} if dense else functions
