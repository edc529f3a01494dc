"""Which traces a new process can leave out, and that it then runs what Python would."""

import numpy as np
import pytest

import rudac as rd

PRELUDE = """\
import abc, collections, dataclasses, enum, functools, math, os, pathlib, random, types, typing
from dataclasses import dataclass, field
import numpy as np
import rudac as rd
"""
MAIN = """\
import helpers
from helpers import *

@rd.launch
def kernel(out: rd.Mut[rd.Array[rd.f64]]):
    out[0] = {expression}

def expected():
    return {expression}
"""
CONFIG = """
@dataclass(frozen={frozen})
class Config:
    width: int = {width}
    names: tuple = ("a", "b")
    def __post_init__(self):
        if self.width < 0 or self.names[0] not in {{"a", "c"}}:
            raise ValueError(f"bad width {{self.width}}")
    @property
    def half(self): return self.width / 2
    def times(self, by): return self.width * by
    @rd.func
    def plus(self, x): return rd.static(self.width) + x if x < 0 else self.width + x
    @classmethod
    def load(cls, path): return cls(int(open(path).read()))
config = Config()
"""
FROZEN, MUTABLE = (CONFIG.format(frozen=frozen, width="$") for frozen in (True, False))
FORCED = "object.__setattr__(config, 'width', 9)"
LAYER = "@rd.struct\nclass Layer:\n    x: int = 1\n"

#: The source of the helpers, with $ for what differs between processes; what the kernel computes; and a statement that
#: changes that in a running process.
PROVABLE = {
    "constant": ("A = $", "A", None),
    "constant of a module": ("A = $", "helpers.A", "A = 9"),
    "sign of zero": ("A = 0.0 * (4 - $)", "math.copysign(1, A)", None),
    "func": ("@rd.func\ndef f(): return $", "helpers.f()", "f = lambda: 9"),
    "global of a func": ("A = $\n@rd.func\ndef f(): return A", "f()", "A = 9"),
    "default": ("A = [$]\n@rd.func\ndef f(x=A): return x[0]", "f()", "A[0] = 9"),
    "builtin that is shadowed": ("if $ == 5: abs = lambda x: x\n@rd.func\ndef f(): return abs(-1)", "f()", "abs = int"),
    "closure": (
        "def make(a):\n    @rd.func\n    def f(): return a\n    return f\nf = make($)",
        "f()",
        "f.__wrapped__.__closure__[0].cell_contents = 9",
    ),
    "two of one name": (
        "@rd.func\ndef f(): return 1\nfs = {3: f}\n@rd.func\ndef f(): return 2\nfs[5] = f\nf = fs[$]",
        "f()",
        None,
    ),
    "wraps": (
        "def f(): return 1\n@rd.func\n@functools.wraps(f)\ndef g(): return $ * f()",
        "g()",
        "f.__code__ = (lambda: 9).__code__",
    ),
    "array": ("A = np.array([1.0, $])", "A[1] * A.shape[0]", "A[1] = 9"),
    "shape of an array": ("A = np.zeros(15).reshape($, -1)", "len(A)", None),
    "numpy constants": ("T = np.int8 if $ == 3 else np.int16", "np.iinfo(T).max + np.finfo(float).eps * np.pi", None),
    "dict of funcs": ("@rd.func\ndef f(x): return x + $\nTABLE = {'f': f}", "TABLE.get('f')(1)", "TABLE['f'] = abs"),
    "dict of a module": ("m = types.ModuleType('m')\nm.A, m.B = $, 1\nD = vars(m)", "m.B * D['A']", None),
    "attribute of a number": ("class N(int): pass\nn = N(1)\nn.x = $", "n.x", "n.x = 9"),
    "set": ("NAMES = {'a', 'b', 'c$'}", "int('c3' in NAMES)", "NAMES.discard('c3')"),
    "frozen field": (FROZEN, "config.width", FORCED),
    "frozen property": (FROZEN, "config.half", FORCED),
    "frozen method": (FROZEN, "config.times(2)", "Config.times = lambda *_: 9"),
    "traced method": (FROZEN, "config.plus(2)", FORCED),
    "constructor": (FROZEN, "Config().half", "Config.half = 9"),
    "replace": (FROZEN, "dataclasses.replace(config, names=('c',)).width", FORCED),
    "frozen attribute": (FROZEN + "a = types.SimpleNamespace(config=config)", "a.config.width", FORCED),
    "mutable field": (MUTABLE + "config.path = pathlib.Path()", "config.width", "config.width = 9"),
    "mutable property": (MUTABLE, "config.half", "config.width = 9"),
    "class variable": ("class A: x = $\nclass B(A): pass\nb = B()", "b.x + B.x", "B.x = 9"),
    "instance variable": ("class A: x = $\na = A()", "a.x", "a.x = 9"),
    "class of an instance": ("class A: x = $\nclass B: x = 9\na = A()", "a.x", "a.__class__ = B"),
    "parsed arguments": ("import argparse\na = argparse.Namespace(x=$, log=open)", "a.x", "a.x = 9"),
    "generic struct": (
        "T = typing.TypeVar('T')\nclass P(typing.Protocol): pass\n@rd.struct\nclass A(P, typing.Generic[T]): x: T = $",
        "A[rd.f32]().x",
        None,
    ),
    "namespace": ("a = types.SimpleNamespace(x=$)", "a.x", "a.x = 9"),
    "default of a dataclass": ("@dataclass(frozen=True)\nclass A: x: int = $", "A().x", None),
    "field that is compared": (
        "@dataclass(frozen=True)\nclass A: x: int = field(compare=$ == 3)",
        "int(A(1) == A(2))",
        None,
    ),
    "named tuple": ("class A(typing.NamedTuple): x: int = $", "A().x", None),
    "enum": ("class E(enum.Enum):\n    A = $\n    B = 7\nmode = E.A", "mode.value + int(mode is E.B)", None),
    "struct's default": ("@rd.struct\nclass A: x: int = $", "A().x", None),
    "struct's factory": ("B = $\n@rd.struct\nclass A: x: int = field(default_factory=lambda: B)", "A().x", "B = 9"),
    "struct's method": (LAYER + "    def f(self): return $", "Layer().f()", "Layer.f = rd.func(expected_nine)"),
    "struct's base": ("class B:\n    def f(self): return $\n@rd.struct\nclass A(B): pass", "A().f()", None),
    "struct's post_init": (LAYER + "    if $ == 5:\n        def __post_init__(self): self.x = 2", "Layer().x", None),
    "truth of an instance": ("class A:\n    if $ == 5: __len__ = lambda self: 0\na = A()", "1 if a else 2", None),
    "hash of a key": (
        "@dataclass(frozen=True)\nclass K:\n    x: int\n    def __eq__(self, other): return self.x % $ == other.x\n"
        "    def __hash__(self): return 0\nTABLE = {K(1): 1, K(4): 2}\nKEY = K(4)",
        "1 if KEY == K(1) else 2",
        None,
    ),
    "registered class": (
        "class B(abc.ABC): pass\nclass A: pass\na = A()\nif $ == 3: B.register(A)",
        "int(isinstance(a, B))",
        None,
    ),
    "plain function": ("def f(x): return x * $", "f(2)", "f.__code__ = (lambda x: 9).__code__"),
    "plain default": ("def f(x=$, *, y=1): return x * y", "f()", "f.__kwdefaults__['y'] = 9"),
    "plain global": ("A = $\ndef g(): return A\ndef f(): return sum([g() for _ in range(2)])", "f()", "A = 9"),
    "plain module": ("m = types.ModuleType('m')\nm.A = $\ndef f(): return math.sqrt(m.A)", "f()", "m.A = 9"),
    "plain numpy": ("A = np.ones($)\ndef f(n): return np.exp(np.arange(n) + A.sum())", "f(3)[1]", "A[0] = 9"),
    "plain func": ("@rd.func\ndef g(): return g.x\ng.x = $\ndef f(): return g()", "f()", "g.x = 9"),
    "plain attribute": ("def f(): return f.x\nf.x = $", "f()", "f.x = 9"),
    "plain search": ("S = {'a', 'b$'}\ndef f(x): return int(x in S)", "f('b3')", "S.clear()"),
    "plain override": (
        "class A:\n    def g(self): return $\nclass B(A): pass\ndef f(): return B().g()",
        "f()",
        "B.g = lambda self: 9",
    ),
    "plain format": ("class A: x = property(lambda self: $)\ndef f(): return int('{.x}'.format(A()))", "f()", None),
}
UNPROVABLE = {
    "environment": "os.environ['RUDAC_TEST_VALUE'] = '$'\ndef f(): return int(os.environ['RUDAC_TEST_VALUE'])",
    "getenv": "os.environ['RUDAC_TEST_VALUE'] = '$'\ndef f(): return int(os.getenv('RUDAC_TEST_VALUE'))",
    "file": "P = __file__ + '.txt'\npathlib.Path(P).write_text('$')\ndef f(): return float(np.loadtxt(P))",
    "state in C": "A = collections.deque([$])\ndef f(): return A[0]",
    "missing attribute": "class A:\n    def __getattr__(self, _): return $ + 0 * os.getpid()\na = A()\n"
    "@rd.func\ndef f(): return a.x",
    "generator": "R = random.Random($)\ndef f(): return R.getstate()[1][1]",
    "memo": "A = $\n@functools.cache\ndef f(): return A\nf()\nA = 0",
    "name in a string": "class A: x = $\ndef f(): return getattr(A, 'x')",
    "globals": "A = $\ndef f(): return f.__globals__['A']",
    "import": "A = $\ndef f():\n    import helpers\n    return helpers.A",
    "module as a value": "m = types.ModuleType('m')\nm.A = $\ndef g(x): return x.A\ndef f(): return g(m)",
    "metaclass": "class M(type): x = $\nclass A(metaclass=M): pass\ndef f(): return A.x",
    "layout of an array": "A = np.zeros(15)[::$][:2]\ndef f(): return A.strides[0]",
    "order of a set": "S = {'a', 'bb', 'c' * $}\n@rd.func\ndef f(): return sum(len(s) for s in S)",
    "counter": "calls = []\ndef f():\n    calls.append(0)\n    return $",
    "large table": "A = np.full(1 << 20, $)\ndef f(): return A[0]",
}


def result(main):
    main.kernel(out := np.zeros(1), cubes=1, device="cpu")
    return out[0]


def restart(start, helpers, expression, value):
    text = f"{PRELUDE}{helpers.replace('$', str(value))}\ndef expected_nine(self): return 9\n"
    return start(helpers=text, main=MAIN.format(expression=expression))


@pytest.mark.parametrize(("helpers", "expression", "change"), PROVABLE.values(), ids=PROVABLE)
def test_only_a_change_makes_a_new_process_trace(start, traces, helpers, expression, change):
    results = []
    for value, is_new in (3, True), (3, False), (5, True), (3, False):
        main = restart(start, helpers, expression, value)
        results.append(result(main))
        assert results[-1] == pytest.approx(main.expected()) and bool(traces) == is_new
    assert results[1] != results[2]
    if change:
        exec(change, vars(main.helpers))
        assert result(main) == pytest.approx(main.expected()) != results[-1]


@pytest.mark.parametrize("helpers", UNPROVABLE.values(), ids=UNPROVABLE)
def test_what_cannot_be_proved_is_traced(start, traces, helpers, monkeypatch, cache_of_ir):
    monkeypatch.setenv("RUDAC_TEST_VALUE", "")
    for value in 3, 3, 5:
        main = restart(start, helpers, "f()", value)
        assert result(main) == main.expected() and traces
    assert [path.suffix for path in cache_of_ir.iterdir()] == [".vmfb"] * 2


@pytest.mark.parametrize(
    "helpers",
    [
        "@rd.func\ndef f():\n    x: rd.f$ = 0.1\n    return x",
        "T = rd.f$\n@rd.func\ndef g(x: T): return x\n@rd.func\ndef f(): return g(0.1)",
        "T = rd.f$\n@rd.func\ndef f() -> 'T': return 0.1",
        "T = rd.f$\n@rd.struct\nclass A: x: T\n@rd.func\ndef f(): return A(0.1).x",
    ],
    ids=["variable", "parameter", "result", "field"],
)
def test_an_annotation_counts_although_no_bytecode_has_it(start, traces, helpers):
    for bits, is_new in (16, True), (32, True), (16, False):
        assert result(restart(start, helpers, "f()", bits)) == float(np.dtype(f"float{bits}").type(0.1))
        assert bool(traces) == is_new


def test_a_message_follows_the_object_that_it_shows(start):
    text = """
class Message:
    def __str__(self): return self.text
message = Message()
message.text = '$'
@rd.program
def refuse(n: int): rd.require(n > 0, message)
"""
    for value in "first", "second":
        main = restart(start, text, "0", value)
        with pytest.raises(rd.ArgumentError, match=value):
            main.refuse(0, device="cpu")


def test_python_that_changes_what_was_read_leaves_no_record(start):
    helpers = "A = [$]\ndef clear(): A[0] = 0\n@rd.func\ndef f():\n    x = A[0]\n    clear()\n    return x"
    assert [result(restart(start, helpers, "f()", value)) for value in (3, 0)] == [3, 0]


def test_python_that_prints_prints_in_every_process(start, capsys):
    for _ in range(2):
        result(restart(start, "def f():\n    print('called')\n    return 1", "f()", 0))
        assert capsys.readouterr().out == "called\n"


def test_a_warning_is_given_in_every_process(start):
    helpers = "@rd.func\ndef g(t): t += 1\n@rd.func\ndef f():\n    g(rd.zeros(2, rd.f32))\n    return 1"
    for _ in range(2):
        with pytest.warns(SyntaxWarning, match="never read"):
            result(restart(start, helpers, "f()", 0))
