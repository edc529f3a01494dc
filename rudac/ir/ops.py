"""The table of ops. It is the one definition of each: where it may stand, what it takes, and what it does to memory.

The verifier checks programs against it, and every set of op names that a pass needs is derived from it, at the end of
this file.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Flag, auto
from typing import NamedTuple

from rudac.ir import type_rules as rules
from rudac.ir.core import FLAG, INDEX, Function, Type
from rudac.ir.dtypes import F32, I32
from rudac.ir.type_rules import WORD, WORDS, Rule, fixed, variadic

#: The most cubes in one launch: runtimes count them in 32 bits.
MAX_CUBES = 2**31 - 1

#: What one `copy_async` or `copy_out` moves, and one row of an `ldmatrix`. Their addresses are multiples of it.
COPY_BYTES = 16

#: Sets of `DType.kind`.
FLOATS, INTEGERS, NUMBERS, BITS, ANY = "f", "iu", "iuf", "biu", "biuf"


class Level(Flag):
    """Where an op may stand."""

    #: In a program, outside its launches.
    HOST = auto()
    #: In a kernel that describes the work of one cube.
    TILE = auto()
    #: In a kernel that describes the work of one unit.
    UNIT = auto()
    #: In the region of a `tensor_map`, which computes one element.
    ELEMENT = auto()
    #: Nowhere in a finished program. The front end removes it before the IR is verified.
    TRACING = auto()
    #: Nowhere either. It is in the copies of host code from which a module's functions are written.
    STAGED = auto()
    KERNEL = TILE | UNIT
    ANYWHERE = HOST | KERNEL | ELEMENT


class Effect(Flag):
    """What an op does besides giving its results. All but `READ` keep it alive when nothing uses those."""

    NONE = 0
    #: It reads the elements of a view.
    READ = auto()
    #: It writes the elements of its first operand.
    WRITE = auto()
    #: It waits for other units or for copies, or marks a point to wait for.
    SYNCHRONISE = auto()
    #: It tells the user something: a refusal, a fault or a line of text.
    REPORT = auto()
    #: It changes no value, and only tells the back end how to treat the ops that follow.
    HINT = auto()
    #: It does whatever its function or its kernel does.
    CALL = auto()
    #: It takes or gives up a place in the arena, where the order matters.
    PLAN = auto()


class Trait(Flag):
    """Families of ops that passes treat alike."""

    NONE = 0
    COMMUTATIVE = auto()
    COMPARISON = auto()
    CAST = auto()
    #: On integers, it faults if the divisor is 0.
    DIVISION = auto()
    #: No hardware rounds it correctly, so back ends approximate it or call a library.
    TRANSCENDENTAL = auto()
    #: No back end has it. The lowering opens by writing it in terms of other ops.
    DERIVED = auto()
    #: It only renumbers a tile's elements.
    REINDEXING = auto()
    #: It reaches one element of a view.
    ELEMENT_ACCESS = auto()
    #: It moves a tile to or from a view, and clips it to the view's edges.
    TILE_ACCESS = auto()
    #: All units of a cube or a plane have to reach it together.
    BARRIER = auto()
    #: It declares memory of a fixed size in a kernel.
    ARRAY = auto()
    CONTROL_FLOW = auto()
    #: It computes every element of one view from the elements of others, and leaves the schedule to the lowering.
    TENSOR_OP = auto()


class Attribute(NamedTuple):
    """A compile-time property of an op. `type` is bool, int, str, Function, or tuple for a tuple of integers."""

    name: str
    type: type
    meaning: str
    required: bool = True
    #: If there are any, these are the only values allowed.
    choices: Sequence[object] = ()


class Elementwise(NamedTuple):
    """An element-wise op takes `arity` operands. The dtype of the last is of one of `kinds`."""

    arity: int
    kinds: str


@dataclass(frozen=True)
class OpDef:
    """A row of the table. `meaning` gives the operands, and after the colon what the op does with them."""

    name: str
    level: Level
    rule: Rule
    meaning: str
    attributes: Sequence[Attribute] = ()
    effects: Effect = Effect.NONE
    traits: Trait = Trait.NONE
    regions: int = 0
    #: What the user is told when it faults, if it can. It then needs the attribute `SITE`.
    fault: str | None = None
    elementwise: Elementwise | None = None


def _optional(name: str, type: type, meaning: str, choices: Sequence[object] = ()) -> Attribute:
    return Attribute(name, type, meaning, required=False, choices=choices)


def _flag(name: str, meaning: str) -> Attribute:
    """A boolean attribute that is false when it is absent."""
    return _optional(name, bool, meaning)


def _elementwise(
    name: str,
    arity: int,
    kinds: str,
    meaning: str,
    traits: Trait = Trait.NONE,
    dtypes: Rule = rules.same_dtype,
    attributes: Sequence[Attribute] = (),
    fault: str | None = None,
) -> OpDef:
    """The row of an op that works on scalars, and on each element of tiles. `dtypes` is the rest of its type rule."""
    return OpDef(
        name,
        Level.ANYWHERE,
        lambda op: rules.elementwise(op, arity, kinds) and dtypes(op),
        meaning,
        attributes,
        traits=traits,
        fault=fault,
        elementwise=Elementwise(arity, kinds),
    )


def _comparison(name: str, meaning: str) -> OpDef:
    return _elementwise(name, 2, ANY, meaning, Trait.COMPARISON, rules.comparison, [ON_HOST])


def _division(name: str, meaning: str) -> OpDef:
    return _elementwise(name, 2, NUMBERS, meaning, Trait.DIVISION, attributes=[SITE], fault=DIVISION_BY_ZERO)


def _derived(name: str, meaning: str, arity: int = 1) -> OpDef:
    return _elementwise(name, arity, FLOATS, meaning, Trait.TRANSCENDENTAL | Trait.DERIVED)


def _tensor_op(name: str, rule: Rule, meaning: str, attributes: Sequence[Attribute] = (), regions: int = 0) -> OpDef:
    return OpDef(name, Level.HOST, rule, meaning, attributes, Effect.READ | Effect.WRITE, Trait.TENSOR_OP, regions)


DIVISION_BY_ZERO = "integer division by zero"
_INVALID_VIEW = "an index that made this view is out of range"
_OUTSIDE_TILE = "an index into a tile is out of range"

# The attributes that several ops have.
AXIS = Attribute("axis", int, "The axis of the tile that the op works along.")
SIZE = Attribute("size", int, "The number of elements.")
HALF = Attribute("dtype", str, "The type of the two floats in each word.", choices=("f16", "bf16"))
TF32 = _flag("tf32", "A device may round operands of f32 to 10 bits after the point.")
SITE = _optional("site", int, "The number by which a device reports this op's fault. Without one it reports none.")
IN_BOUNDS = _flag("in_bounds", "The element is certain to be in range, so the back end does not test its indices.")
_ALL_IN_BOUNDS = Attribute("in_bounds", bool, "The elements are certain to be in range.", choices=(True,))
ON_HOST = _flag("on_host", "Kernels take the result from the host, which has f64, and do not compute it again.")
NO_HOIST = _flag("no_hoist", "LLVM must read the position again here, and not keep what came of it in registers.")
UNIFORM = _flag("uniform", "All units of the cube take the same way, so a barrier may go inside.")
WRITE_GROUP = _optional("write_group", int, "Writes of one group are atomic or apart, and need no barrier.")
ASYNCHRONOUS = _flag("asynchronous", "The write is part of a copy, and counts as done only at the `copy_wait`.")

_ARITHMETIC = [
    _elementwise("add", 2, NUMBERS, "a + b. Integers wrap, as in all of these.", Trait.COMMUTATIVE),
    _elementwise("sub", 2, NUMBERS, "a - b"),
    _elementwise("mul", 2, NUMBERS, "a * b", Trait.COMMUTATIVE),
    _elementwise("mul_hi", 2, INTEGERS, "The upper half of a * b, computed at twice the width."),
    _elementwise("fma", 3, FLOATS, "a * b + c, rounded once."),
    _elementwise("div", 2, FLOATS, "a / b"),
    _division("floordiv", "a // b"),
    _division("mod", "a % b, with the sign of b."),
    _elementwise("neg", 1, NUMBERS, "-a"),
    _elementwise("abs", 1, NUMBERS, "abs(a)"),
    _elementwise("min", 2, ANY, "The lesser, or NaN if either is."),
    _elementwise("max", 2, ANY, "The greater, or NaN if either is."),
    _comparison("eq", "a == b"),
    _comparison("ne", "a != b"),
    _comparison("lt", "a < b"),
    _comparison("le", "a <= b"),
    _elementwise("and", 2, BITS, "a & b", Trait.COMMUTATIVE),
    _elementwise("or", 2, BITS, "a | b", Trait.COMMUTATIVE),
    _elementwise("xor", 2, BITS, "a ^ b", Trait.COMMUTATIVE),
    _elementwise("not", 1, BITS, "~a"),
    _elementwise("shl", 2, INTEGERS, "a << b, for any b, as in NumPy."),
    _elementwise("shr", 2, INTEGERS, "a >> b, for any b, as in NumPy."),
    _elementwise("count_ones", 1, INTEGERS, "The number of bits that are set."),
    _elementwise("leading_zeros", 1, INTEGERS, "The number of bits above the highest that is set."),
    _elementwise("copysign", 2, FLOATS, "abs(a), with the sign bit of b."),
    _elementwise("sqrt", 1, FLOATS, "The square root."),
    _elementwise("floor", 1, FLOATS, "Rounded down."),
    _elementwise("ceil", 1, FLOATS, "Rounded up."),
    _elementwise("pow", 2, FLOATS, "a ** b", Trait.TRANSCENDENTAL),
    _elementwise("exp", 1, FLOATS, "e ** a", Trait.TRANSCENDENTAL),
    _elementwise("exp2", 1, FLOATS, "2 ** a", Trait.TRANSCENDENTAL),
    _elementwise("log", 1, FLOATS, "The natural logarithm.", Trait.TRANSCENDENTAL),
    _elementwise("log2", 1, FLOATS, "The logarithm to base 2.", Trait.TRANSCENDENTAL),
    _elementwise("log1p", 1, FLOATS, "log(1 + a), accurate near 0.", Trait.TRANSCENDENTAL),
    _elementwise("tanh", 1, FLOATS, "The hyperbolic tangent.", Trait.TRANSCENDENTAL),
    _elementwise("erf", 1, FLOATS, "The error function.", Trait.TRANSCENDENTAL),
    _elementwise("sin", 1, FLOATS, "The sine.", Trait.TRANSCENDENTAL),
    _elementwise("cos", 1, FLOATS, "The cosine.", Trait.TRANSCENDENTAL),
    _elementwise("expm1", 1, FLOATS, "e ** a - 1, accurate near 0.", Trait.TRANSCENDENTAL),
    _elementwise("log10", 1, FLOATS, "The logarithm to base 10.", Trait.TRANSCENDENTAL),
    _elementwise("atan2", 2, FLOATS, "The angle of the point (b, a), from -pi to pi.", Trait.TRANSCENDENTAL),
    _derived("tan", "The tangent."),
    _derived("asin", "The inverse sine."),
    _derived("acos", "The inverse cosine."),
    _derived("atan", "The inverse tangent."),
    _derived("sinh", "The hyperbolic sine."),
    _derived("cosh", "The hyperbolic cosine."),
    _derived("asinh", "The inverse hyperbolic sine."),
    _derived("acosh", "The inverse hyperbolic cosine."),
    _derived("atanh", "The inverse hyperbolic tangent."),
    _derived("erfc", "1 - erf(a), accurate for large a."),
    _derived("cbrt", "The cube root."),
    _derived("hypot", "sqrt(a * a + b * b), without overflow on the way.", arity=2),
    _derived("gamma", "The gamma function."),
    _derived("lgamma", "log(abs(gamma(a)))"),
    _derived("digamma", "The derivative of `lgamma`."),
    _derived("mantissa", "a / 2 ** exponent(a). Its magnitude is at least 0.5 and below 1, if it can be."),
    _derived("exponent", "floor(log2(abs(a))) + 1, exactly. It is 0 for a zero, an infinity or a NaN."),
    _derived("ldexp", "a * 2 ** b, rounded once, for a whole number b.", arity=2),
    _derived("nextafter", "The float next to a in the direction of b, or b if they are equal.", arity=2),
    _elementwise("select", 3, ANY, "b if a else c", dtypes=rules.select),
    _elementwise("cast", 1, ANY, "The number in another dtype.", Trait.CAST, rules.any_dtype, [ON_HOST]),
    _elementwise("bitcast", 1, NUMBERS, "The same bits as another dtype.", Trait.CAST, rules.same_width, [ON_HOST]),
]

_STRUCTURE = [
    OpDef(
        "for",
        Level.ANYWHERE,
        rules.loop,
        "start, stop, step, *inits: a counted loop that carries values, and may end early. See `Loop`.",
        [_flag("no_unroll", "The GPU's compiler must not unroll it."), UNIFORM],
        traits=Trait.CONTROL_FLOW,
        regions=1,
    ),
    OpDef(
        "if",
        Level.ANYWHERE,
        rules.branch,
        "condition: runs one of its regions, and gives what that yields.",
        [UNIFORM],
        traits=Trait.CONTROL_FLOW,
        regions=2,
    ),
    OpDef("yield", Level.ANYWHERE, rules.no_results, "*values: ends a block, and hands them to the op that holds it."),
    OpDef("view", Level.ANYWHERE, rules.view, "buffer, valid, offset, *sizes, *strides: a strided window. See `View`."),
    OpDef(
        "check",
        Level.ANYWHERE,
        rules.assertion,
        "condition, *values: faults unless it holds.",
        [Attribute("problem", str, "What the user is told. The values take the place of its first `{}`s."), SITE],
        Effect.REPORT,
    ),
    OpDef("retype", Level.TRACING, rules.retype, "buffer: the same buffer, whose weak dtype has met another dtype."),
    OpDef("alias", Level.TRACING, rules.retype, "buffer: the same buffer, as an argument with a gradient of its own."),
]

_HOST = [
    OpDef(
        "require",
        Level.HOST,
        rules.assertion,
        "condition, *values: refuses the call unless it holds, before anything has been written.",
        [Attribute("message", str, "What the user is told. The values take the place of its first `{}`s."), SITE],
        Effect.REPORT,
    ),
    OpDef(
        "alloc",
        Level.HOST,
        rules.alloc,
        "count: a new buffer of that many elements, which hold anything.",
        [_flag("clear", "Elements that no kernel writes must read as 0. `clear_tensors` turns this into a `clear`.")],
    ),
    OpDef(
        "constant",
        Level.HOST,
        rules.constant,
        "A buffer that the module holds, and that nothing writes.",
        [Attribute("data", str, "The elements' little-endian bytes, in hexadecimal.")],
    ),
    OpDef("clear", Level.HOST, rules.clear, "buffer, count: sets its first elements to 0.", effects=Effect.WRITE),
    OpDef(
        "call",
        Level.HOST,
        rules.call,
        "*arguments: runs a function on them, and gives what that yields.",
        [
            Attribute("callee", Function, "The function."),
            _optional("site", int, "What is added to the numbers of the function's fault sites."),
        ],
        Effect.CALL,
    ),
    OpDef(
        "launch",
        Level.HOST,
        rules.launch,
        "x, y, z: runs its region in each cube of that grid. The region may use the host's values.",
        [
            Attribute("name", str, "The kernel's name, for messages and symbols."),
            _optional("checked", bool, "Whether accesses are checked. They are unless this is false."),
            _optional("units", int, "The units in a cube. With it the region is a unit kernel, else a tile kernel."),
            _optional("plane_dim", int, "The units in a plane. Every unit kernel has it."),
            _flag("flush_denormals", "The kernel may take denormal numbers for 0."),
            _flag("from_tiles", "The unit kernel was a tile kernel, so it clips accesses and computes on padding."),
        ],
        regions=1,
    ),
]

_COMBINERS = ("add", "mul", "min", "max")

#: Their operands are valid views of one rank. No input overlaps `out`, except that a map's may be `out` itself.
#: An axis *broadcasts* if it has the size of out's, or else size 1 and any stride. Only the run may tell which.
_TENSORS = [
    _tensor_op(
        "tensor_map",
        rules.tensor_map,
        "out, *inputs: sets each element to what the region yields. Every axis broadcasts. See `TensorMap`.",
        regions=1,
    ),
    _tensor_op(
        "tensor_reduce",
        rules.tensor_reduce,
        "out, source: combines the elements along some axes, in any order. On those, `out` has size 1.",
        [
            Attribute(
                "kind",
                str,
                "The op that combines two elements. Or, along one axis, the index of the first extreme or NaN.",
                choices=(*_COMBINERS, "argmin", "argmax"),
            ),
            Attribute("axes", tuple, "The axes that are reduced, in order."),
        ],
    ),
    _tensor_op(
        "tensor_scan",
        rules.tensor_scan,
        "out, source: combines each element with all that precede it along an axis.",
        [
            Attribute("kind", str, "The op that combines two elements.", choices=_COMBINERS),
            Attribute("axis", int, "The axis that it runs along."),
        ],
    ),
    _tensor_op(
        "tensor_matmul",
        rules.tensor_matmul,
        "out, left, right: matrix products of elements cast to the accumulator of out's dtype. Leading axes broadcast.",
        [TF32],
    ),
]

_STAGED = [
    OpDef(
        "guard",
        Level.STAGED,
        rules.no_results,
        "condition, code, *values: ends the call with that code's message, unless the condition holds.",
        effects=Effect.REPORT,
    ),
    OpDef(
        "dispatch",
        Level.STAGED,
        rules.no_results,
        "name, line, *scalars, *buffers: launches a kernel on what its interface lists. Profiles use the first two.",
        [Attribute("number", int, "Which kernel and interface.")],
        Effect.CALL,
    ),
    OpDef("temporary", Level.STAGED, rules.alloc, "bytes: a buffer in the arena.", effects=Effect.PLAN),
    OpDef("retain", Level.STAGED, rules.no_results, "buffer: adds a reference to it.", effects=Effect.PLAN),
    OpDef("release", Level.STAGED, rules.no_results, "buffer: gives up a reference to it.", effects=Effect.PLAN),
]

_KERNELS = [
    OpDef(
        "cube_pos",
        Level.KERNEL,
        fixed(results=[INDEX]),
        "This cube's place in the grid.",
        [_optional("axis", int, "The grid's axis. Without one, the cube's number in the grid.", (0, 1, 2)), NO_HOIST],
    ),
    OpDef(
        "cube_count",
        Level.KERNEL,
        fixed(results=[INDEX]),
        "The size of the grid.",
        [Attribute("axis", int, "The grid's axis.", choices=(0, 1, 2))],
    ),
    OpDef(
        "read",
        Level.KERNEL | Level.ELEMENT,
        rules.read,
        "view, *indices: one element, or 0 if it is out of range.",
        [SITE, IN_BOUNDS],
        Effect.READ,
        Trait.ELEMENT_ACCESS,
        fault="an element is read out of range",
    ),
    OpDef(
        "write",
        Level.KERNEL,
        rules.write,
        "view, *indices, value: sets one element, unless it is out of range.",
        [SITE, IN_BOUNDS, WRITE_GROUP, ASYNCHRONOUS],
        Effect.WRITE,
        Trait.ELEMENT_ACCESS,
        fault="an element is written out of range",
    ),
    OpDef(
        "atomic",
        Level.KERNEL,
        rules.atomic,
        "view, *indices, [expected,] value: updates one element, and gives what it held.",
        [
            Attribute("kind", str, "The update.", choices=("add", "min", "max", "and", "or", "xor", "exchange", "cas")),
            SITE,
            IN_BOUNDS,
            WRITE_GROUP,
        ],
        Effect.READ | Effect.WRITE,
        Trait.ELEMENT_ACCESS,
        fault="an element is updated out of range",
    ),
    OpDef("faulted", Level.KERNEL, fixed(results=[FLAG]), "Whether this thread has had a fault."),
    OpDef(
        "print",
        Level.ANYWHERE,
        rules.no_results,
        "*values: prints them, and on the host the elements of views too. Only the interpreter does so.",
        [Attribute("text", str, "A template for `str.format`.")],
        Effect.REPORT,
    ),
]

_TILES = [
    OpDef(
        "load",
        Level.TILE,
        rules.load,
        "view, *indices, fill: the tile that starts there. Its elements outside the view are `fill`.",
        [SITE, _flag("zero_copy", "On the CPU, a tile that is clear of the view's edges is read where it lies.")],
        Effect.READ,
        Trait.TILE_ACCESS,
        fault=_INVALID_VIEW,
    ),
    OpDef(
        "store",
        Level.TILE,
        rules.store,
        "view, *indices, tile, mask: writes the elements that are inside the view and that the mask picks.",
        [SITE, _flag("zero_copy", "On the CPU, a tile that is stored whole is computed in its place.")],
        Effect.WRITE,
        Trait.TILE_ACCESS,
        fault=_INVALID_VIEW,
    ),
    OpDef(
        "gather",
        Level.TILE,
        rules.gather,
        "view, rows, fill: view[rows], with `fill` for the rows that are out of range.",
        [SITE, _flag("zero_copy", "On the CPU, each row is read where it lies.")],
        Effect.READ,
        Trait.TILE_ACCESS,
        fault=_INVALID_VIEW,
    ),
    OpDef(
        "scatter",
        Level.TILE,
        rules.scatter,
        "view, rows, *offsets, tile, mask: like a `store` of each part of the tile, to its row and at those offsets.",
        [_optional("kind", str, "The atomic update that is made in place of a write.", ("add", "min", "max")), SITE],
        Effect.READ | Effect.WRITE,
        Trait.TILE_ACCESS,
        fault=_INVALID_VIEW,
    ),
    OpDef("iota", Level.TILE, rules.iota, "0, 1, 2 and so on."),
    OpDef(
        "broadcast",
        Level.TILE,
        rules.broadcast,
        "value: repeats a scalar, or a tile along its axes of size 1.",
        traits=Trait.REINDEXING,
    ),
    OpDef("reshape", Level.TILE, rules.reshape, "tile: its elements, in C order.", traits=Trait.REINDEXING),
    OpDef(
        "transpose",
        Level.TILE,
        rules.transpose,
        "tile: with its axes in another order.",
        [Attribute("order", tuple, "For each axis of the result, the operand's.")],
        traits=Trait.REINDEXING,
    ),
    OpDef(
        "slice",
        Level.TILE,
        rules.strided_slice,
        "tile: a strided part of it.",
        [
            Attribute("starts", tuple, "For each axis, the first index that is taken."),
            Attribute("steps", tuple, "For each axis, the distance between the indices that are taken."),
        ],
        traits=Trait.REINDEXING,
    ),
    OpDef(
        "extract",
        Level.TILE,
        rules.extract,
        "tile, index: the part at that index, without the axis.",
        [AXIS, SITE],
        traits=Trait.REINDEXING,
        fault=_OUTSIDE_TILE,
    ),
    OpDef(
        "insert",
        Level.TILE,
        rules.insert,
        "tile, part, index: the tile with the part at that index replaced.",
        [AXIS, SITE],
        fault=_OUTSIDE_TILE,
    ),
    OpDef(
        "take",
        Level.TILE,
        rules.take,
        "tile, indices: NumPy's `take_along_axis`. An index that is out of range counts as the nearest that is not.",
        [AXIS],
    ),
    OpDef("sort", Level.TILE, rules.sort, "tile: its integers in rising order, along an axis of 2**n.", [AXIS]),
    OpDef("concat", Level.TILE, rules.concat, "*tiles: joined end to end.", [AXIS]),
    OpDef(
        "reduce",
        Level.TILE,
        rules.reduce,
        "tile: combines the elements along an axis, in any order.",
        [Attribute("kind", str, "The op that combines two elements.", choices=_COMBINERS), AXIS],
    ),
    OpDef("cumsum", Level.TILE, rules.cumsum, "tile: the inclusive running sums.", [AXIS]),
    OpDef(
        "dot",
        Level.TILE,
        rules.dot,
        "left, right[, accumulator]: the matrix product, added to a tile or a scalar. Only the GPU's passes add one."
        " The operands have one type, except that passes may pair u8 with i8.",
        [
            TF32,
            _flag("inner_product", "On the CPU, vectors run along the depth, and each element is a sum across lanes."),
            _flag("pack_panel", "On the CPU, the operand that gives vectors is packed into a contiguous panel first."),
        ],
    ),
]

#: The CPU's passes record their decisions in these, and the front end uses the first. None changes a value.
_SCHEDULING = [
    OpDef("materialise", Level.TILE, rules.same_tile, "tile: computes it once, and keeps it."),
    OpDef("relayout", Level.TILE, rules.same_tile, "tile: a copy with another axis along the vector lanes."),
    OpDef(
        "prefetch",
        Level.TILE,
        rules.prefetch,
        "view, *indices: the next product brings the tile that starts there into the cache as it runs.",
        [Attribute("shape", tuple, "The tile's shape.")],
        Effect.HINT,
    ),
    OpDef(
        "prefetch_rows",
        Level.TILE,
        rules.prefetch_rows,
        "view, rows: like `prefetch`, for the tile that a gather of these rows of a matrix gives.",
        [
            Attribute("shape", tuple, "The tile's shape."),
            _flag("at_once", "Do not wait for a product."),
            _flag("translate", "Only bring the rows' addresses into the TLB, and do that at once."),
        ],
        Effect.HINT,
    ),
    OpDef(
        "trim",
        Level.TILE,
        variadic(INDEX),
        "*sizes: the next op may skip the elements that lie beyond these sizes.",
        effects=Effect.HINT,
    ),
]

_UNITS = [
    OpDef("unit_pos", Level.UNIT, fixed(results=[INDEX]), "This unit's number in its cube.", [NO_HOIST]),
    OpDef("local", Level.UNIT, rules.array, "A buffer for each unit.", [SIZE], traits=Trait.ARRAY),
    OpDef(
        "shared",
        Level.UNIT,
        rules.array,
        "A buffer for each cube.",
        [SIZE, _flag("uninitialised", "The kernel reads only what it has written, so nothing has to clear it.")],
        traits=Trait.ARRAY,
    ),
    OpDef("sync_cube", Level.UNIT, fixed(), "Waits for the cube.", effects=Effect.SYNCHRONISE, traits=Trait.BARRIER),
    OpDef("sync_plane", Level.UNIT, fixed(), "Waits for the plane.", effects=Effect.SYNCHRONISE, traits=Trait.BARRIER),
    OpDef(
        "shuffle",
        Level.UNIT,
        rules.shuffle,
        "value, lane: what that lane of the plane holds.",
        [SITE, _flag("xor", "The lane that is read is this unit's own, xor the operand.")],
        fault="a lane is out of range",
    ),
    OpDef(
        "read_line",
        Level.UNIT,
        rules.read_line,
        "view, *indices: two or more elements from there along the last axis, whose stride is 1.",
        [_ALL_IN_BOUNDS],
        Effect.READ,
    ),
    OpDef(
        "write_line",
        Level.UNIT,
        rules.write_line,
        "view, *indices, *values: sets such elements.",
        [_ALL_IN_BOUNDS],
        Effect.WRITE,
    ),
    OpDef(
        "prefetch_element",
        Level.UNIT,
        rules.prefetch_element,
        "view, *indices: a CPU brings the first lane's element into its cache. It may be out of range.",
        effects=Effect.HINT,
    ),
]

#: All but Vulkan's `cooperative_product` are PTX's instructions. `rudac.ir.interpret.matrices` has their layouts.
_MATRIX_UNITS = [
    OpDef("pack", Level.UNIT, fixed([Type(F32)] * 2, [WORD]), "low, high: both as 16-bit floats, in a word.", [HALF]),
    OpDef(
        "dp4a",
        Level.UNIT,
        fixed([WORD, WORD, Type(I32)], [Type(I32)]),
        "left, right, sum: the sum plus the four products of the words' bytes. It wraps.",
        [Attribute("dtype", str, "The type of the bytes.", choices=("i8", "u8"))],
    ),
    OpDef(
        "mma",
        Level.UNIT,
        rules.mma,
        "4 words of A, 2 of B, 4 sums: the plane adds to its sums a 16 by 8 product, whose depth is 8 words.",
        [
            Attribute("dtype", str, "The type of the elements.", choices=("f16", "bf16", "tf32", "i8", "u8")),
            _optional("right_dtype", str, "That of B's bytes, if it may differ.", ("i8", "u8")),
        ],
    ),
    OpDef(
        "cooperative_product",
        Level.UNIT,
        fixed([WORDS, INDEX] * 3),
        "out, index, left, index, right, index: the plane multiplies matrices in shared memory, and writes f32 sums.",
        [
            HALF,
            Attribute("shape", tuple, "The rows, columns and depth of the device's instruction."),
            Attribute("counts", tuple, "How many instructions the product has along each of those."),
            Attribute("strides", tuple, "For the three matrices, the words from one row or column to the next."),
            Attribute("inner_axes", tuple, "For the three matrices, the axis that is contiguous."),
            WRITE_GROUP,
        ],
        Effect.READ | Effect.WRITE,
    ),
    OpDef(
        "ldmatrix",
        Level.UNIT,
        fixed([WORDS, INDEX], [WORD] * 4),
        "shared, index: the plane reads four 8 by 8 matrices, and each lane points at one row.",
        [Attribute("transposed", bool, "Whether each matrix is transposed as it is read.")],
        Effect.READ,
    ),
    OpDef(
        "copy_async",
        Level.UNIT,
        rules.copy_async,
        "shared, index, source: starts to copy `COPY_BYTES` from a tensor, or zeros if the source view is invalid.",
        [ASYNCHRONOUS],
        Effect.READ | Effect.WRITE,
    ),
    OpDef("copy_commit", Level.UNIT, fixed(), "Closes a group of copies.", effects=Effect.SYNCHRONISE),
    OpDef(
        "copy_wait",
        Level.UNIT,
        rules.copy_wait,
        "*shared: waits for this unit's copies, which went to those views.",
        [Attribute("pending", int, "How many of the latest groups may still be in flight.")],
        Effect.SYNCHRONISE,
    ),
    OpDef(
        "copy_out",
        Level.UNIT,
        rules.copy_out,
        "target, shared, index: copies `COPY_BYTES` to a tensor, unless the target view is invalid.",
        [WRITE_GROUP],
        Effect.READ | Effect.WRITE,
    ),
]

OPS = {
    row.name: row
    for row in (
        *_ARITHMETIC,
        *_STRUCTURE,
        *_HOST,
        *_TENSORS,
        *_STAGED,
        *_KERNELS,
        *_TILES,
        *_SCHEDULING,
        *_UNITS,
        *_MATRIX_UNITS,
    )
}


def _with_trait(trait: Trait) -> frozenset[str]:
    return frozenset(name for name, row in OPS.items() if trait in row.traits)


def _with_effect(effects: Effect) -> frozenset[str]:
    return frozenset(name for name, row in OPS.items() if effects & row.effects)


ELEMENTWISE = {name: row.elementwise for name, row in OPS.items() if row.elementwise}
COMMUTATIVE = _with_trait(Trait.COMMUTATIVE)
COMPARISONS = _with_trait(Trait.COMPARISON)
CASTS = _with_trait(Trait.CAST)
DIVISIONS = _with_trait(Trait.DIVISION)
TRANSCENDENTALS = _with_trait(Trait.TRANSCENDENTAL)
DERIVED = _with_trait(Trait.DERIVED)
REINDEXING = _with_trait(Trait.REINDEXING)
ELEMENT_ACCESSES = _with_trait(Trait.ELEMENT_ACCESS)
TILE_ACCESSES = _with_trait(Trait.TILE_ACCESS)
BARRIERS = _with_trait(Trait.BARRIER)
ARRAYS = _with_trait(Trait.ARRAY)
CONTROL_FLOW = _with_trait(Trait.CONTROL_FLOW)
TENSOR_OPS = _with_trait(Trait.TENSOR_OP)
WRITES = _with_effect(Effect.WRITE)
#: Ops that must run even if nothing uses a result of theirs.
EFFECTS = _with_effect(~Effect.READ)
