"""The definition of valid IR: one rule per op, and the scoping of values."""

import math
from collections.abc import Callable, Sequence

from rudac.errors import CompileError
from rudac.ir.core import FLAG, INDEX, Block, Op, Program, Type, Value, buffer_type, view_type
from rudac.ir.dtypes import BOOL, F32, F64, I32, I64, U32, accumulator
from rudac.ir.ops import ELEMENTWISE, carried

#: A rule takes an op's operands, and the op, and says whether they are well typed.
Rule = Callable[[list[Value], Op], bool]


def _plain(value: Value) -> Type:
    """A value's type without its layout, which never affects validity."""
    return value.type if value.type.lanes is None else Type(value.dtype, value.shape)


def _are(values: Sequence[Value], *types: Type) -> bool:
    return [_plain(value) for value in values] == list(types)


def _without(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    if axis not in range(len(shape)):
        raise IndexError(axis)
    return shape[:axis] + shape[axis + 1 :]


def _elementwise(args: list[Value], op: Op) -> bool:
    arity, kinds, compares = ELEMENTWISE[op.name]
    (result,), dtype = op.results, args[-1].dtype
    shapes = {arg.shape for arg in args} - {()}
    if len(args) != arity or dtype.kind not in kinds or shapes != {result.shape} - {()}:
        return False
    if any(value.type.memory for value in (*args, result)):
        return False
    if op.name in ("cast", "bitcast"):
        return op.name == "cast" or dtype.bits == result.dtype.bits
    expected = [BOOL, dtype, dtype] if op.name == "select" else [dtype] * arity
    return [arg.dtype for arg in args] == expected and result.dtype is (BOOL if compares else dtype)


def _from_tile(fits: Callable[[tuple[int, ...], tuple[int, ...], Op], bool], indexed: bool = False) -> Rule:
    """The rule of an op that makes one value from one tile of the same dtype, given how their shapes relate."""

    def rule(args: list[Value], op: Op) -> bool:
        source, (result,) = args[0], op.results
        typed = _are(args, Type(result.dtype, source.shape), *[INDEX] * indexed) and not result.type.memory
        return typed and fits(source.shape, result.shape, op)

    return rule


def _broadcasts(source: tuple[int, ...], shape: tuple[int, ...], op: Op) -> bool:
    return bool(shape) and (not source or all(old in (1, new) for old, new in zip(source, shape, strict=True)))


def _transposes(source: tuple[int, ...], shape: tuple[int, ...], op: Op) -> bool:
    order = op.attrs["order"]
    return sorted(order) == list(range(len(source))) and shape == tuple(source[axis] for axis in order)


def _slices(source: tuple[int, ...], shape: tuple[int, ...], op: Op) -> bool:
    axes = zip(source, shape, op.attrs["starts"], op.attrs["steps"], strict=True)
    return all(0 <= start < size and 0 <= start + (count - 1) * step < size for size, count, start, step in axes)


def _drops_axis(source: tuple[int, ...], shape: tuple[int, ...], op: Op) -> bool:
    return shape == _without(source, op.attrs["axis"])


def _reduces(source: tuple[int, ...], shape: tuple[int, ...], op: Op) -> bool:
    kind, dtype = op.attrs["kind"], op.result.dtype
    known = kind in ("min", "max") or (kind == "add" and dtype is not BOOL)
    return known and dtype is accumulator(dtype) and _drops_axis(source, shape, op)


def _scans(source: tuple[int, ...], shape: tuple[int, ...], op: Op) -> bool:
    dtype = op.result.dtype
    return source == shape and op.attrs["axis"] in range(len(shape)) and dtype is accumulator(dtype) is not BOOL


def _insert(args: list[Value], op: Op) -> bool:
    whole = Type(op.result.dtype, op.result.shape)
    return _are(op.results, whole) and _are(
        args, whole, Type(whole.dtype, _without(whole.shape, op.attrs["axis"])), INDEX
    )


def _concat(args: list[Value], op: Op) -> bool:
    axis, (result,) = op.attrs["axis"], op.results
    alike = {(value.dtype, value.type.is_tile, _without(value.shape, axis)) for value in (*args, result)}
    return alike == {(result.dtype, True, _without(result.shape, axis))} and (
        sum(arg.shape[axis] for arg in args) == result.shape[axis]
    )


def _dot(args: list[Value], op: Op) -> bool:
    dtype, (rows, depth), columns = args[0].dtype, args[0].shape, args[1].shape[1]
    totals = (F64,) if dtype is F64 else (F32,) if dtype.is_float else (I32, I64)
    operands = _are(args, Type(dtype, (rows, depth)), Type(dtype, (depth, columns)))
    return operands and any(_are(op.results, Type(total, (rows, columns))) for total in totals)


def _view(args: list[Value], op: Op) -> bool:
    dtype, rank = op.result.dtype, len(op.result.shape)
    return _are(op.results, view_type(dtype, rank)) and _are(args, buffer_type(dtype), FLAG, *[INDEX] * (1 + 2 * rank))


def _access(args: list[Value], op: Op) -> bool:
    """Memory ops take a view and one index per axis; the rest differs."""
    dtype, rank = args[0].dtype, len(args[0].shape)
    rest, scalar = args[1 + rank :], Type(dtype)
    if not _are(args[: 1 + rank], view_type(dtype, rank), *[INDEX] * rank):
        return False
    if op.name in ("read", "write"):
        return _are(op.results + rest, scalar) and bool(rest) == (op.name == "write")
    if op.name == "atomic":
        count = {"add": 1, "min": 1, "max": 1, "exchange": 1, "cas": 2}[op.attrs["kind"]]
        return _are(op.results, scalar) and _are(rest, *[scalar] * count) and dtype.bits >= 32
    if op.name == "prefetch":
        return not rest and not op.results and len(op.attrs["shape"]) == rank
    shape = (op.result if op.name == "load" else rest[0]).shape
    if not 0 < rank == len(shape):
        return False
    if op.name == "load":
        return _are(rest, scalar) and _are(op.results, Type(dtype, shape))
    return not op.results and any(_are(rest, Type(dtype, shape), mask) for mask in (FLAG, Type(BOOL, shape)))


def _gather(args: list[Value], op: Op) -> bool:
    view, rows, _ = args
    dtype, rank, shape = view.dtype, len(view.shape), op.result.shape
    operands = _are(args, view_type(dtype, rank), Type(I64, shape[: len(shape) - rank + 1]), Type(dtype))
    return operands and rank > 0 and rows.type.is_tile and _are(op.results, Type(dtype, shape))


def _control(args: list[Value], op: Op) -> bool:
    if op.name == "for":
        (body,) = op.regions
        header = _are([*args[:3], body.params[0], body.yields[0]], INDEX, INDEX, INDEX, INDEX, FLAG)
        header = header and args[2].const is not None and args[2].const > 0
    else:
        header = _are(args, FLAG) and [region.params for region in op.regions] == [[], []]
    return header and all(len(set(map(_plain, web))) == 1 and web[0].type.memory != "view" for web in carried(op))


def _launch(args: list[Value], op: Op) -> bool:
    (body,) = op.regions
    bare = not (body.params or body.yields or op.results)
    if "units" in op.attrs and min(op.attrs["units"], op.attrs["plane_dim"]) < 1:
        return False
    return bare and _are(args, INDEX, INDEX, INDEX) and isinstance(op.attrs["name"], str)


def _position(args: list[Value], op: Op) -> bool:
    return (
        not args and _are(op.results, INDEX) and op.attrs.get("axis", 0 if op.name == "cube_pos" else -1) in (0, 1, 2)
    )


def _array(args: list[Value], op: Op) -> bool:
    return not args and _are(op.results, buffer_type(op.result.dtype)) and op.attrs["size"] > 0


_WORD, _WORDS, _SUM = Type(U32), view_type(U32, 1), Type(F32)


def _of_halves(operands: list[Type], results: list[Type]) -> Rule:
    return lambda args, op: (
        _are(args, *operands) and _are(op.results, *results) and op.attrs["dtype"] in ("f16", "bf16")
    )


_MATRICES: dict[str, Rule] = {
    "pack": _of_halves([_SUM] * 2, [_WORD]),
    "mma": _of_halves([_WORD] * 6 + [_SUM] * 4, [_SUM] * 4),
    "ldmatrix": lambda args, op: _are([*args, *op.results], _WORDS, INDEX, *[_WORD] * 4) and "transposed" in op.attrs,
    "copy_async": lambda args, op: not op.results and _are(args, _WORDS, INDEX, view_type(args[2].dtype, 0)),
    "copy_out": lambda args, op: not op.results and _are(args, view_type(args[0].dtype, 0), _WORDS, INDEX),
    "copy_commit": lambda args, op: not args and not op.results,
    "copy_wait": lambda args, op: not op.results and _are(args, *[_WORDS] * len(args)) and op.attrs["pending"] >= 0,
}

_same_shape = _from_tile(lambda source, shape, op: source == shape != ())

_ANYWHERE: dict[str, Rule] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    "view": _view,
    "for": _control,
    "if": _control,
    "yield": lambda args, op: not op.results,
    "check": lambda args, op: _are(args, FLAG) and not op.results and isinstance(op.attrs["problem"], str),
}

_IN_KERNELS: dict[str, Rule] = {
    **_ANYWHERE,
    **dict.fromkeys(("cube_pos", "cube_count"), _position),
    **dict.fromkeys(("read", "write"), _access),
    "faulted": lambda args, op: not args and _are(op.results, FLAG),
    "print": lambda args, op: not op.results and isinstance(op.attrs["text"], str),
}

RULES: dict[str, dict[str, Rule]] = {
    "program": {
        **_ANYWHERE,
        "require": lambda args, op: _are(args, FLAG) and not op.results and isinstance(op.attrs["message"], str),
        "alloc": lambda args, op: _are(args, INDEX) and _are(op.results, buffer_type(op.result.dtype)),
        "clear": lambda args, op: _are(args, buffer_type(args[0].dtype), INDEX) and not op.results,
        "launch": _launch,
    },
    "unit kernel": {
        **_IN_KERNELS,
        **dict.fromkeys(("local", "shared"), _array),
        **dict.fromkeys(("sync_cube", "sync_plane"), lambda args, op: not args and not op.results),
        "unit_pos": lambda args, op: not args and _are(op.results, INDEX),
        "shuffle": lambda args, op: _are([*op.results, *args], Type(args[0].dtype), Type(args[0].dtype), INDEX),
        "atomic": _access,
        **_MATRICES,
    },
    "kernel": {
        **_IN_KERNELS,
        **dict.fromkeys(("load", "store", "prefetch"), _access),
        "gather": _gather,
        "trim": lambda args, op: not op.results and _are(args, *[INDEX] * len(args)),
        "iota": lambda args, op: not args and _are(op.results, Type(I64, (op.result.shape[0],))),
        "broadcast": _from_tile(_broadcasts),
        "reshape": _from_tile(
            lambda source, shape, op: bool(source and shape) and math.prod(source) == math.prod(shape)
        ),
        "transpose": _from_tile(_transposes),
        "slice": _from_tile(_slices),
        "extract": _from_tile(_drops_axis, indexed=True),
        "reduce": _from_tile(_reduces),
        "cumsum": _from_tile(_scans),
        "keep": _same_shape,
        "relayout": _same_shape,
        "insert": _insert,
        "concat": _concat,
        "dot": _dot,
    },
}


def _problem(op: Op, level: str, visible: set[Value]) -> str | None:
    rule = RULES[level].get(op.name)
    if rule is None:
        return f"is not an op of a {level}"
    if any(arg.const is None and arg not in visible for arg in op.args):
        return "uses a value that is not in scope"
    if level != "program" and op.regions and any(result.type.memory for result in op.results):
        return "cannot carry a buffer in a kernel"
    if op.regions and op.name not in ("for", "if", "launch"):
        return "takes no region"
    try:
        valid = rule(op.args, op) and all(
            size > 0 for value in op.results if value.type.is_tile for size in value.shape
        )
    except (IndexError, KeyError, TypeError, ValueError):
        valid = False
    if valid:
        return None
    operands, results = (", ".join(str(value.type) for value in values) for values in (op.args, op.results))
    return f"cannot take ({operands}) with {op.attrs} and give ({results})"


def _verify_block(block: Block, level: str, visible: set[Value]) -> None:
    if [op for op in block.ops if op.name == "yield"] != block.ops[-1:] or not block.ops:
        raise CompileError("invalid IR: a block must end with its only yield")
    visible.update(block.params)
    for op in block.ops:
        for region in op.regions:
            kernel = "unit kernel" if "units" in op.attrs else "kernel"
            _verify_block(region, kernel if op.name == "launch" else level, visible)
        if problem := _problem(op, level, visible):
            raise CompileError(f"invalid IR: '{op.name}' {problem}", location=op.location)
        visible.update(op.results)
    visible.difference_update(block.params, *(op.results for op in block.ops))


def verify(program: Program) -> None:
    """Raise `CompileError` unless the program is valid."""
    _verify_block(program.body, "program", set())
    if not all(param.type.is_scalar or param.type.memory == "buffer" for param in program.body.params):
        raise CompileError("invalid IR: a program takes only scalars and buffers")
    if not all(value.type.memory == "view" for value in program.body.yields):
        raise CompileError("invalid IR: a program yields only views")
