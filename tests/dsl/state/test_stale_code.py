"""A call runs the code that Python would, whatever has been wrapped, edited, replaced or changed since the last."""

import collections
import dataclasses
import enum
import functools
import importlib
import sys
import types
from typing import Any

import numpy as np
import pytest

import rudac as rd
from rudac import Array, Comptime, Mut, f64, i32

# Wrappers


def halved(function):
    @rd.func
    @functools.wraps(function)
    def wrapper(x: f64):
        return function(rd.cast(x, i32)) / 2 + x

    return wrapper


def test_a_wrapper_runs_with_its_own_annotations(result):
    @halved
    @rd.func
    def square(x: i32) -> i32:
        return x * x

    @rd.launch
    def kernel(out: Mut[Array[f64]], x: f64):
        out[0] = square(x)

    assert result(kernel, 3.25) == 4.5 + 3.25 and square.__name__ == "square"


def test_wrappers_stack_and_pass_on_any_arguments(result):
    def negated(function):
        @rd.func
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return 1 - function(*args, **kwargs)

        return wrapper

    @rd.func
    def line(x, slope=2):
        return slope * x

    once, twice = negated(line), negated(negated(line))

    @rd.launch
    def kernel(out: Mut[Array[f64]], x: f64):
        out[0] = 100 * once(x) + twice(x, slope=3)

    assert result(kernel, 2) == 100 * once(2) + twice(2, slope=3) == -294


@pytest.mark.parametrize("tune", [lambda program: program, rd.autotune([{"step": 1}])], ids=["plain", "tuned"])
def test_a_program_that_wraps_another_shares_nothing_with_it(tune):
    @tune
    @rd.program
    def inner(x: rd.Tensor[f64], step: Comptime[int]):
        return x + step

    @tune
    @rd.program
    @functools.wraps(inner)
    def outer(x, step):
        return 10 * inner(x, step)

    options = {"device": "interpret"} | ({} if hasattr(inner, "best") else {"step": 1})
    assert [call(np.ones(1), **options)[0] for call in (inner, outer, inner)] == [2, 20, 2]


# Files

FACTORY = """\
import rudac as rd

{first}
def make():
    @rd.launch
    def kernel(out: rd.Mut[rd.Array[rd.f64]]):
        x: rd.f32 = 0.1
        for i in range(3):
            out[0] += x - 2 * i
            if i == 1:
                break
        out[0] = -out[0]
    return kernel
"""
DECORATED = "@rd.func\ndef other(): pass"
EDITS = [
    ("2 * i", "3 * i"),
    ("x - 2", "x + 2"),
    ("break", "continue"),
    ("-out", "+out"),
    ("        out[0] = -out[0]\n", "\n"),
    ("import rudac", "\nimport rudac"),
    ("def make():", "def make(:"),
]


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes the module `edited`."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield (tmp_path / "edited.py").write_text
    sys.modules.pop("edited", None)


@pytest.mark.parametrize("edit", [*EDITS, ("rd.f32", "rd.f16")], ids=repr)
def test_a_factory_compiles_the_text_that_was_imported(write, edit, result):
    write(text := FACTORY.format(first=DECORATED))
    module = importlib.import_module("edited")
    write(text.replace(*edit))
    assert result(module.make()) == pytest.approx(1.8, abs=1e-6)


@pytest.mark.parametrize("edit", EDITS, ids=repr)
def test_a_factory_is_refused_if_that_text_was_never_seen(write, edit, result):
    write(text := FACTORY.format(first=""))
    module = importlib.import_module("edited")
    write(text.replace(*edit))
    with pytest.raises(rd.CompileError, match=r"(?s)not the code that Python loaded.*reload"):
        result(module.make())


def test_an_edit_elsewhere_in_the_file_does_no_harm(write, result):
    write(text := FACTORY.format(first=""))
    module = importlib.import_module("edited")
    write(text + "MORE = 1\n")
    assert result(module.make()) == pytest.approx(1.8)


def test_a_reload_takes_the_edit_and_leaves_older_kernels_alone(write, result):
    write(text := FACTORY.format(first=DECORATED))
    before = (module := importlib.import_module("edited")).make()
    write(text.replace("2 * i", "20 * i"))
    after = importlib.reload(module).make()
    assert [result(before), result(after)] == pytest.approx([1.8, 19.8])


def test_an_inherited_method_is_checked_against_its_file(write, result):
    write(text := "class Base:\n    def value(self):\n        return 1\n")
    base = importlib.import_module("edited").Base
    write(text.replace("1", "22"))

    @rd.struct
    class Derived(base):
        x: int

    @rd.launch
    def kernel(out: Mut[Array[f64]]):
        out[0] = Derived(0).value()

    with pytest.raises(rd.CompileError, match="not the code that Python loaded"):
        result(kernel)


def test_a_def_that_was_compiled_on_its_own_is_accepted(tmp_path, result):
    """As a notebook does it. Python compiles a call of a module's function differently if it can see the import."""
    text = "import rudac as rd\n@rd.launch\ndef kernel(out: rd.Mut[rd.Array]):\n    out[0] = rd.maximum(2, 3)\n"
    (path := tmp_path / "cell.py").write_text(text)
    exec(compile(text.replace("import rudac as rd", ""), str(path), "exec"), namespace := {"rd": rd})
    assert result(namespace["kernel"]) == 3


# Defaults


@pytest.mark.parametrize("make", [list, np.array, lambda items: dict(enumerate(items))])
def test_a_container_that_is_a_default(make, result):
    table = make([1, 2])

    @rd.func
    def read(first=table, *, nested=(0, (table,))):
        return 10 * first[0] + nested[1][0][1]

    @rd.struct
    class Holder:
        tables: Comptime[Any] = (table,)

    @rd.launch
    def by_function(out: Mut[Array[f64]]):
        out[0] = read()

    @rd.launch
    def by_field(out: Mut[Array[f64]]):
        out[0] = Holder().tables[0][1]

    @rd.launch
    def by_parameter(out: Mut[Array[f64]], given: Comptime[Any] = table):
        out[0] = given[1]

    assert [*map(result, (by_function, by_field, by_parameter))] == [12, 2, 2]
    table[1] = 7
    assert [*map(result, (by_function, by_field, by_parameter))] == [17, 7, 7]


# Classes


def returning(value):
    def method(self, *others):
        return value

    return method


@pytest.mark.parametrize("decorate", [rd.func, lambda method: method], ids=["func", "plain"])
@pytest.mark.parametrize("owner", ["class", "base"])
@pytest.mark.parametrize("name", ["method", "size", "__add__", "__call__", "__getitem__", "static"])
def test_a_replaced_member_of_a_struct(name, owner, decorate, result):
    @rd.struct
    class Base:
        x: int
        method = __add__ = __call__ = __getitem__ = returning(1)
        size, static = property(returning(1)), staticmethod(returning(1))

    @rd.struct
    class Thing(Base):
        pass

    @rd.launch
    def kernel(out: Mut[Array[f64]], thing: Thing):
        out[0] = thing.method() + thing.size + (thing + 0) + thing() + thing[0] + thing.static(0)

    assert result(kernel, Thing(0)) == 6
    kind = {"size": property, "static": staticmethod}.get(name, lambda method: method)
    setattr(Thing if owner == "class" else Base, name, kind(decorate(returning(11))))
    assert result(kernel, Thing(0)) == 16


def test_an_inherited_method_whose_code_is_swapped(result):
    class Base:
        def value(self):
            return 1

    def reloaded(self):
        return 2

    @rd.struct
    class Thing(Base):
        x: int

    @rd.launch
    def kernel(out: Mut[Array[f64]]):
        out[0] = Thing(0).value()

    assert result(kernel) == 1
    Base.value.__code__ = reloaded.__code__
    assert result(kernel) == 2


def test_a_post_init_that_is_added_later(result):
    @rd.struct
    class Counter:
        count: int

    def start_higher(self):
        self.count += 5

    @rd.launch
    def kernel(out: Mut[Array[f64]]):
        out[0] = Counter(1).count

    assert result(kernel) == 1
    Counter.__post_init__ = start_higher
    assert result(kernel) == 6


def test_what_a_struct_would_lose_is_refused(result):
    @rd.struct
    class Scaled:
        x: int
        factor = 2

    class Doubled(Scaled):
        def __init__(self, x):
            super().__init__(2 * x)

    @rd.launch
    def reads(out: Mut[Array[f64]], given: Scaled):
        out[0] = given.x * given.factor

    @rd.launch
    def constructs(out: Mut[Array[f64]]):
        out[0] = Doubled(1).x

    (given := Scaled(3)).note = "this hides nothing"
    assert result(reads, given) == 6 and result(reads, Doubled(3)) == 12
    given.factor = 5
    with pytest.raises(rd.CompileError, match="'factor' is set on the instance"):
        result(reads, given)
    with pytest.raises(rd.CompileError, match="__init__"):
        result(constructs)


@dataclasses.dataclass(frozen=True)
class Derived:
    width: int
    factor: dataclasses.InitVar[int]

    def __post_init__(self, factor):
        object.__setattr__(self, "hidden", self.width * factor)
        object.__setattr__(self, "itself", self)


@dataclasses.dataclass(frozen=True)
class Plain:
    width: int


class Slotted(Plain):
    __slots__ = ("hidden",)

    def __init__(self, width, factor):
        super().__init__(width)
        object.__setattr__(self, "hidden", width * factor)


def subclass_of(base):
    class Extended(base):
        def __new__(cls, width, factor):
            made = super().__new__(cls, width)
            made.hidden = width * factor
            return made

    return Extended


@pytest.mark.parametrize("make", [Derived, Slotted, *map(subclass_of, (int, float, str))])
def test_an_attribute_that_equality_leaves_out(make, result):
    @rd.launch
    def by_argument(out: Mut[Array[f64]], config: Comptime[Any]):
        out[0] = config.hidden

    @rd.launch
    def by_name(out: Mut[Array[f64]]):
        out[0] = held[0].hidden

    for factor in 1, 3, 1:
        held = (make(2, factor),)
        assert result(by_argument, make(2, factor)) == result(by_name) == 2 * factor


CONFIG = Plain(1)


def test_a_frozen_global_that_is_changed_by_force(monkeypatch, result):
    @rd.launch
    def kernel(out: Mut[Array[f64]]):
        out[0] = CONFIG.width

    monkeypatch.setitem(globals(), "CONFIG", Plain(4))
    assert result(kernel) == 4
    object.__setattr__(CONFIG, "width", 5)
    assert result(kernel) == 5


@pytest.mark.unprovable
def test_is_tells_equal_dataclasses_apart(result):
    @rd.launch
    def kernel(out: Mut[Array[f64]], config: Comptime[Plain]):
        out[0] = config is CONFIG

    assert [result(kernel, config) for config in (CONFIG, Plain(1), CONFIG)] == [1, 0, 1]


@pytest.mark.unprovable
def test_python_that_runs_behind_an_operator_or_a_constructor(result):
    state = {"value": 1}

    def current(*_):
        return state["value"]

    @dataclasses.dataclass(frozen=True)
    class Frozen:
        value: int = dataclasses.field(default_factory=current)
        __getitem__ = __len__ = __mul__ = __index__ = current

        def __format__(self, _):
            return "x" * current()

    class Mode(enum.IntEnum):
        ONLY = 0
        value_now = property(current)

    class Table(dict):
        __getitem__ = current

    class Pair(collections.namedtuple("Pair", "first second")):
        def __new__(cls, first):
            return super().__new__(cls, first, current())

    frozen, mode, table, view = Frozen(0), Mode.ONLY, Table(), types.MappingProxyType(state)
    module = types.ModuleType("dynamic")
    module.__getattr__ = current

    @rd.launch
    def kernel(out: Mut[Array[f64]], case: Comptime[int]):
        if case < 4:
            out[0] = frozen[0] if case == 0 else len(frozen) if case == 1 else frozen * 2 if case == 2 else table[0]
        elif case < 7:
            out[0] = Frozen().value if case == 4 else len(f"{frozen}") if case == 5 else Pair(0).second
        else:
            out[0] = mode.value_now if case == 7 else view["value"] if case == 8 else module.anything

    for state["value"] in 1, 2:
        assert [result(kernel, case) for case in range(10)] == [state["value"]] * 10
