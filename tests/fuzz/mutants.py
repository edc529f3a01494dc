"""Mutants of valid source and IR text, and the check that each gives success or one of rudac's own errors.

`python -m tests.fuzz.mutants source|iree|ir FIRST LAST` tries those seeds, and prints a mutant of each kind of fault.
"""

import ast
import collections
import contextlib
import copy
import io
import itertools
import linecache
import random
import re
import signal
import sys
import traceback
import types
import warnings
from functools import cache
from unittest import mock

import rudac as rd
from rudac.ir.interpret import interpreter, sequential, unit_interpreter
from rudac.ir.ops import OPS
from rudac.ir.text.parser import parse
from rudac.ir.text.printer import to_text
from rudac.jit import building
from rudac.lower import iree
from tests.fuzz.mutant_corpus import CORPUS, HEADER, PROGRAM, TILE, UNIT, arguments, subject_of

GPUS = ["cuda:sm_80", "vulkan:plane32"]

# Source

_CONSTANTS = r"""
    0 "\ud800" 1 -1 2 3 7 64 -5 2**31 2**63 -2**63 2**63-1 2**64 10**30 10**400 1<<4000 0.0 -0.5 1e308 1e999 math.nan
    1j None True False ... "" "a" "{" b"a" () (1,) (0,0) (1,2,3) (1,)*70 (None,)*70 ((1,2),3) (None,1) [] [1,2] {}
    {1} {"a":1} range(3) range(10**30) slice(1) np.float32(1) np.ones(2) np.float16 np math rd
""".split()
_VALUES = """
    x out ids n x[0] x[0,0] x.shape x.dtype x.load x.T (n,n) (x,n) [n] n>1 f"{n}" range(n) u8(n) u64(n) f16(n) bf16(n)
    f64(n) rd.zeros(4) rd.zeros((2,2),bool) rd.arange(4) rd.zeros(4).sum i32(2) f32(2) subject F SIZES TABLE
""".split()
_TYPES = """
    int float bool str tuple list Any None f16 bf16 f64 i8 u8 u64 F Tensor Array Tile Comptime Mut Tensor[f32]
    Tile[f32] Mut[Array[F]] Comptime[int] Comptime[str] tuple[int,int] tuple[()] tuple[int,...] int|None int|float
    rd.Float Tensor[f32,f32] Tensor["f32"] Tensor[()] "int" "1/0" "x[" "subject" Protocol TypeVar("G",int,str)
    TypeVar("G",bound="f32")
""".split()
_BUILTINS = """
    range len abs pow divmod min max sum any all bool int float tuple list reversed enumerate zip isinstance print
    round sorted str dict set type getattr hasattr map iter slice math.prod math.floor
""".split()
_OF_RD = [name for name in rd.__all__[rd.__all__.index("Array") :] if not name.endswith("Error")]
_ATTRIBUTES = """
    shape dtype ndim size T mT transpose load store gather reshape astype sum max min any all mean copy real count
    index start keys name __class__ __len__ _memory
""".split()
_KEYWORDS = "axis keepdims dtype fill mask cubes units elements device shape start key strict self value".split()
_BINARY = [*ast.operator.__subclasses__()]
_OPERATORS = [_BINARY, ast.cmpop.__subclasses__(), ast.unaryop.__subclasses__(), ast.boolop.__subclasses__()]
_WRAPPERS = """
    -$ ~$ +$ $[0] $[n] $[None] $[1:] $[::-1] $[...] $[()] ($,) [$] [*$] $() $($) $+$ $*2 $@$ $==$ $<1 f"{$}" {$} {1:$}
    f"{$:>{n}}" (y:=$) not$ $if(n)else(0) $and(n) (n)in$ $is(n) [(k)for(k)in$]
""".split()
_BLOCKS = ["if n > 1:", "if rd.CUBE_POS:", "for k in range(n):", "for k in (0, 1):", "while n > 4:", "while True:"]
_JUMPS = ["return", "return n", "return x", "break", "continue", "pass", "n = None", "x = out", "n += 1", "assert n"]
_NUMBERS = "0 1 -1 2 0.5 True n n x[0] x[0,0] x out ids (0,0) (2,2) f16 u8 bool rd.zeros(4) rd.arange(4)".split()
_DTYPES = "bool i8 rd.i16 i32 i64 u8 rd.u16 u32 u64 f16 bf16 f32 f64".split()
_TYPED = [f"rd.cast({value}, {dtype})" for value in ("n", "x[0,0]", "x", "rd.arange(8)") for dtype in _DTYPES]
_USES = ["pass", "out[0, 0] = y", "out[0].store(0, y)", "out.store((0, 0), y)", "ids[y] = 1", "if y: ids[0] = 1"]
_SOURCES = [source for source, _ in CORPUS.values()]
_TREES = [*map(ast.parse, _SOURCES)]


def _expression(text):
    return ast.parse(text, mode="eval").body


def _places(tree, kinds):
    """Each node of these kinds, with the node and the field that hold it."""
    for parent in ast.walk(tree):
        for field, held in ast.iter_fields(parent):
            for node in held if isinstance(held, list) else [held]:
                if isinstance(node, kinds) and field != "decorator_list":
                    yield parent, field, node


def _put(parent, field, old, *new):
    held = getattr(parent, field)
    if isinstance(held, list):
        held[held.index(old) : held.index(old) + 1] = new
    else:
        setattr(parent, field, *new)


def _callee(rng):
    return f"rd.{rng.choice(_OF_RD)}" if rng.random() < 0.6 else rng.choice(_BUILTINS)


def _operand(tree, rng):
    """An expression from the lists above, from this source, or from another."""
    source = rng.choice([_CONSTANTS, _CONSTANTS, _VALUES, _VALUES, _TYPES, tree, tree, rng.choice(_TREES)])
    if isinstance(source, list):
        return _expression(rng.choice(source))
    return copy.deepcopy(rng.choice([*_places(source, ast.expr)])[2])


def _replace(tree, rng):
    _put(*rng.choice([*_places(tree, ast.expr)]), _operand(tree, rng))


def _replace_constant(tree, rng):
    _put(*rng.choice([*_places(tree, ast.Constant)]), _expression(rng.choice(_CONSTANTS)))


def _wrap(tree, rng):
    parent, field, node = rng.choice([*_places(tree, ast.expr)])
    wrapper = rng.choice([rng.choice(_WRAPPERS), f"{_callee(rng)}($)", f"$.{rng.choice(_ATTRIBUTES)}"])
    _put(parent, field, node, _expression(wrapper.replace("$", f"({ast.unparse(node)})")))


def _cast(tree, rng):
    """Most such mutants are valid, and so reach the back ends."""
    parent, field, node = rng.choice([*_places(tree, (ast.Call, ast.BinOp, ast.Subscript))])
    _put(parent, field, node, _expression(f"rd.cast({ast.unparse(node)}, {rng.choice(_DTYPES)})"))


def _swap_operator(tree, rng):
    parent, field, node = rng.choice([*_places(tree, (ast.operator, ast.cmpop, ast.unaryop, ast.boolop))])
    _put(parent, field, node, rng.choice(next(family for family in _OPERATORS if type(node) in family))())


def _rename(tree, rng):
    node = rng.choice([*_places(tree, (ast.Name, ast.Attribute))])[2]
    if isinstance(node, ast.Name):
        node.id = rng.choice([*_places(tree, ast.Name)])[2].id
    else:
        node.attr = rng.choice(_OF_RD if ast.unparse(node.value) == "rd" else _ATTRIBUTES)


def _change_call(tree, rng):
    call, change = rng.choice([*_places(tree, ast.Call)])[2], rng.randrange(5)
    if change == 0:
        call.func = _expression(_callee(rng))
    elif change == 1:
        call.keywords.append(ast.keyword(rng.choice([*_KEYWORDS, None]), _operand(tree, rng)))
    else:
        at = rng.randint(0, len(call.args))
        call.args[at : at + (change > 2)] = [_operand(tree, rng)] * (change < 4)


def _add_call(tree, rng):
    parent, field, node = rng.choice([*_places(tree, ast.stmt)])
    callee = rng.choice([_callee(rng), f"{rng.choice(['x', 'out', 'rd.zeros((2, 2))'])}.{rng.choice(_ATTRIBUTES)}"])
    call = ast.Call(_expression(callee), [_operand(tree, rng) for _ in range(rng.randint(1, 3))], [])
    _put(parent, field, node, ast.Expr(call), node)


def _annotate(tree, rng):
    node = rng.choice([*_places(tree, (ast.arg, ast.AnnAssign, ast.FunctionDef))])[2]
    hint = rng.choice(["{}", "{}", "Mut[{}]", "Comptime[{}]", "Tensor[{}]", "{} | None", "tuple[{}]"])
    annotation = _expression(hint.format(rng.choice(rng.choice([_TYPES, _TYPES, _CONSTANTS]))))
    setattr(node, "returns" if isinstance(node, ast.FunctionDef) else "annotation", annotation)


def _change_statement(tree, rng):
    """Delete, repeat, move, nest or add one."""
    places = [place for place in _places(tree, ast.stmt) if not isinstance(place[0], ast.Module | ast.ClassDef)]
    (parent, field, node), other = rng.choice(places), rng.choice(places)
    block = ast.parse(f"{rng.choice(_BLOCKS)} pass").body[0]
    block.body, jump = [node], ast.parse(rng.choice(_JUMPS)).body[0]
    if rng.random() < 0.2:
        _put(*other, copy.deepcopy(node), other[2])
    _put(parent, field, node, *rng.choice([[ast.Pass()], [node, copy.deepcopy(node)], [block], [block], [node, jump]]))


_MUTATIONS = [_replace, _replace_constant, _wrap, _swap_operator, _rename, _change_call, _add_call, _change_statement]


def _one_liner(rng):
    """One call, operator or assignment on any operands. A change to a longer source seldom gets such a pair."""
    pools = [_NUMBERS, _NUMBERS, _TYPED, _TYPED, _VALUES, _CONSTANTS]
    a, b, c = (f"({rng.choice(rng.choice(pools))})" for _ in range(3))
    operands = ", ".join([a, b, rng.choice([c, c, f"{rng.choice(_KEYWORDS)}={c}"])][: rng.choice([1, 1, 2, 2, 3])])
    owner, operator = rng.choice(["x", "out", "ids", "rd.zeros((2, 2))"]), rng.choice([*"+-*/%@&|", "**", "//", "<<"])
    lines = [f"y = {_callee(rng)}({operands})"] * 4 + [f"y = {owner}.{rng.choice(_ATTRIBUTES[5:-8])}({operands})"] * 2
    lines += [f"y = {a} {rng.choice([operator, '==', '<', 'in', 'is', 'or'])} {b}", f"y = {a}; y {operator}= {b}"]
    lines += [f"y = {owner}[{rng.choice([a, f'{a}, {b}', f'{a}:{b}', f'::{a}'])}]", f"y = {owner}; y[{a}] = {b}"]
    lines += [f"y = {a} if n else {b}", f"for y in {a}: ids[0] = {b}", f"y = {a}\n    for k in range(n): y = {b}"]
    role, grid = rng.choice([("launch", TILE), ("launch", UNIT), ("program", PROGRAM)])
    use = "return y" if role == "program" else rng.choice(_USES)
    return subject_of(role, f"\n    {rng.choice(lines)}\n    {use}"), grid


def source_mutant(rng):
    """Source, and the keywords of its launch."""
    source, grid = CORPUS[rng.choice([*CORPUS])] if rng.random() < 0.5 else _one_liner(rng)
    for _ in range(rng.choice([1, 1, 1, 2, 3] if source in _SOURCES else [0, 0, 1])):
        tree = ast.parse(source)
        # A mutation may find nothing to change, or leave what is not Python.
        with contextlib.suppress(IndexError, SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            rng.choice([*_MUTATIONS, _annotate, _cast, _cast])(tree, rng)
            compile(text := ast.unparse(ast.fix_missing_locations(tree)), "<mutant>", "exec")
            source = text
    return source, grid


class _Enough(BaseException):
    """Ends a step that has shown all that it can."""


class Hang(BaseException):
    """No handler in the compiler catches this."""


@contextlib.contextmanager
def watchdog(seconds=20):
    """It counts this process's own time, so a busy machine does not set it off."""

    def bark(*_):
        raise Hang

    if not hasattr(signal, "setitimer"):
        yield
        return
    handler = signal.signal(signal.SIGPROF, bark)
    # It repeats, since Python drops an exception that is raised in one of the garbage collector's callbacks.
    signal.setitimer(signal.ITIMER_PROF, seconds, 1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)


def _stopping(owner, name, is_enough):
    method = getattr(owner, name)

    def stopping(*args):
        if is_enough(*args):
            raise _Enough
        return method(*args)

    return mock.patch.object(owner, name, stopping)


def _interpret(subject, grid):
    """A valid mutant may loop for ever, or allocate gigabytes."""
    blocks = itertools.count()
    with (
        _stopping(sequential.SequentialInterpreter, "block", lambda *_: next(blocks) > 200),
        _stopping(unit_interpreter.UnitLaunch, "block", lambda *_: next(blocks) > 200),
        _stopping(interpreter.HostInterpreter, "run_alloc", lambda run, op, count: count > 1 << 20),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.suppress(_Enough),
    ):
        subject(*arguments(), device="interpret", **grid)


def compile_for(subject, grid, target, through_iree=False):
    """As a launch would, with sizes and strides left to run time."""
    values, machine = subject._bind(arguments(), {}), rd.runtime.devices.named_machine(target)
    traced = subject._trace(values, machine, grid.get("units"), ahead_of_time=False)
    with contextlib.suppress(_Enough), _stopping(iree, "compile_module", lambda *_: not through_iree):
        building.build([traced])


def define(source):
    """The mutant's `subject`. Its source is kept as a notebook's is."""
    text, module = HEADER + source + "\n", types.ModuleType("mutant")
    linecache.cache["<mutant>"], sys.modules["mutant"] = (len(text), None, text.splitlines(True), "<mutant>"), module
    exec(compile(text, "<mutant>", "exec"), vars(module))
    return module.subject


#: Signs that the tracer let through what a later stage refused, or that it speaks of its own objects.
_INTERNAL = re.compile(
    r"invalid IR|IREE's compiler failed|<rudac\.|<run-time|_Conflict|<lambda>"
    r"|'(Value|TensorView|StructValue|RunTimeRange|RunTimeText|Shape|ProgramTensor|Unusable|BuiltinVariable)'"
)


def _outcome(step, *args):
    try:
        step(*args)
    except rd.RudacError as error:
        if _INTERNAL.search(error.message) or (type(error) is rd.CompileError and not error.location):
            raise
        return "CompileError" if isinstance(error, rd.CompileError) else type(error).__name__
    return "success"


def check_source(source, grid, gpu, through_iree=False):
    """Returns how the mutant ended in the interpreter, on the CPU and on the GPU. Raises what it should not have."""
    with watchdog(), warnings.catch_warnings(action="ignore"):
        try:
            subject = define(source)
        except Exception:
            return ["not defined"]
        outcomes = [_outcome(_interpret, subject, grid)]
        if outcomes != ["CompileError"]:
            outcomes += [_outcome(compile_for, subject, grid, target, through_iree) for target in ("cpu", gpu)]
    return outcomes


# IR text

_TOKEN = re.compile(r'"(?:\\.|[^"\\\n])*"|%\w+|\[[^\]\n]*\]|-?\d[\w.+-]*|\w+|\s+|.')
_WORDS = [
    sorted(OPS),
    "bool i8 i32 i64 u32 u64 f16 bf16 f32 f64 tile view buffer lanes".split(),
    "axis kind order starts steps size units plane_dim name checked message text shape".split(),
    [*"0 1 -1 2 007 1e999 -inf nan 0.5 true 0x4 4x4 [] [0] [-1] [1,0] [01] ٣".split(), "9" * 12, "9" * 30, "9" * 5000],
    ['""', '"add"', '"\\x"', '"\\ud800"', '"{"', *"{}<>(),:=%\n\t\0é"],
]


@cache
def ir_corpus():
    """The corpus as it is traced, and as the passes leave its tiles on a CPU and on a GPU."""
    texts = []
    for name, (source, grid) in CORPUS.items():
        subject = define(source)
        for target in [None, "cpu", "cuda:sm_80"] if name in ("tiles", "reshapes") else [None]:
            machine = rd.runtime.devices.named_machine(target) if target else rd.device("interpret").machine
            traced = subject._trace(subject._bind(arguments(), {}), machine, grid.get("units"), ahead_of_time=False)
            if target:
                building._transform(traced)
            texts.append(to_text(traced.program))
    return texts


def ir_mutant(rng):
    lines = rng.choice(ir_corpus()).splitlines(True)
    for _ in range(rng.choice([1, 1, 2])):
        at, other, change = rng.randrange(len(lines)), rng.choice(lines), rng.randrange(8)
        tokens = _TOKEN.findall(lines[at]) or [""]
        spot = rng.choice([spot for spot, token in enumerate(tokens) if token.strip(" ,:=<>()\n")] or [0])
        if change == 0:
            lines[at] = rng.choice(["", other, other + lines[at], lines[at][: rng.randint(0, len(lines[at]))]])
        elif change == 1:
            # The operands, the attributes or the types of another op.
            part = re.compile(rng.choice([r"(?<=[a-z]) [%a-z][^<:\n{=]*(?![^<]*=)", r" <\w+ = [^>]*>", r" : [^({\n]*"]))
            donor = part.search(rng.choice([line for line in lines if part.search(line)] or [""]))
            lines[at] = part.sub(lambda _, donor=donor: donor[0] if donor and rng.random() < 0.8 else "", lines[at], 1)
        else:
            old = tokens[spot]
            alike = [token for token in _TOKEN.findall("".join(lines[: at + 1])) if token[:1] == old[:1]]
            family = _WORDS[3] if re.match(r'[-\d["]|true|false', old) else [w for w in _WORDS if old in w] or [alike]
            pool = rng.choice(_WORDS) if change == 2 else family if family is _WORDS[3] else family[0]
            tokens[spot] = rng.choice(pool or [""])
            lines[at] = "".join(tokens)
    return "".join(lines)


def check_ir(text):
    with watchdog():
        try:
            printed = to_text(parse(text))
        except rd.CompileError as error:
            assert re.match(r"invalid IR( text)?: (line \d+: )?\S+ \S+", error.message), error.message
            assert "sys.set_int" not in error.message
            return ["CompileError"]
        assert to_text(parse(printed)) == printed
    return ["success"]


def main(mode, first, last):
    counts, faults = collections.Counter(), collections.Counter()
    for seed in range(int(first), int(last)):
        rng = random.Random(seed)
        text, grid = (ir_mutant(rng), None) if mode == "ir" else source_mutant(rng)
        try:
            outcomes = check_ir(text) if mode == "ir" else check_source(text, grid, GPUS[seed % 2], mode == "iree")
        except (Exception, Hang) as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "rudac" in frame.filename]
            where = " < ".join(f"{frame.name}:{frame.lineno}" for frame in frames[:-4:-1])
            kind = type(error).__name__, where.partition(" ")[0], re.sub(r"\W.*", "", str(error)[:30], flags=re.S)
            outcomes, faults[kind] = ["fault"], faults[kind] + 1
            if faults[kind] == 1:
                known = ir_corpus() if mode == "ir" else map(ast.unparse, _TREES)
                old = {line.strip() for original in known for line in original.splitlines()}
                new = [line.strip()[:200] for line in text.splitlines() if line.strip() not in old]
                print(f"seed {seed}: {kind[0]} in {where}: {str(error)[:400]}", *new[:4], sep="\n    ", flush=True)
        counts[", ".join(outcomes)] += 1
    print(*(f"{count:6} {outcome}" for outcome, count in counts.most_common()), sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
