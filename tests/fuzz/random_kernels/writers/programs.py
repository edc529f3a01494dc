"""Random programs on whole tensors of i64, whose arithmetic is exact. NumPy runs the same function as their oracle.

The writer runs each piece in NumPy as it goes, on both of the inputs, and keeps only what NumPy accepts.
"""

import textwrap

import numpy as np

from ..program_library import IN_NUMPY, LAYOUTS, inputs
from .writer import Writer

#: The shape of `x`, and `n`. One compiled program takes the first case and one of the others.
FIRST_CASE = (2, 3, 4), 2
OTHER_CASES = ((4, 2, 6), 3), ((3, 1, 2), 1), ((2, 2, 2), 0), ((1, 4, 4), 3), ((2, 3, 20), 1)
MAX_ELEMENTS, MAX_RANK = 2000, 4
#: A slice of one element in the first case, and of all in most others. Only the run tells whether it is broadcast.
ONE_OR_ALL = ":1 + n % 2 * 99"
REJECTED = ValueError, IndexError, TypeError, ZeroDivisionError


class ProgramWriter(Writer):
    REDUCTIONS = "sum", "max", "min", "prod", "argmax", "argmin"

    def start(self):
        self.layout, self.cases = self.pick(*LAYOUTS), [FIRST_CASE, self.pick(*OTHER_CASES)]
        #: For each variable, whether it can be written.
        self.variables, self.indices = {"x": True, "y": False}, ["n"]
        self.restart()

    def source(self):
        self.start()
        self.block(12)
        names = [*self.variables, self.pick(*self.variables)][-8:]
        body = "\n".join([*self.lines, f"    return {', '.join(names)}"])
        return "\n\n\n".join(
            [
                "from tests.fuzz.random_kernels.program_library import *",
                f"@rd.program\ndef program(x: Mut[Tensor[int]], y: Tensor[int], n: int):\n{body}",
                f"def run(device):\n    return outcomes(program, {self.layout!r}, {self.cases}, device=device)",
                f"def run_in_python():\n    return outcomes(in_numpy(program), {self.layout!r}, {self.cases})\n",
            ]
        )

    # Asking NumPy

    def runs(self, text):
        try:
            with np.errstate(all="ignore"):
                for state in self.states:
                    exec(text, state)
        except REJECTED:
            return False
        return all(np.size(state[name]) <= MAX_ELEMENTS for state in self.states for name in self.variables)

    def fresh_state(self, case):
        return IN_NUMPY | inputs(self.layout, *case)[1]

    def restart(self):
        """Run all that has been written, on fresh inputs."""
        self.states = [self.fresh_state(case) for case in self.cases]
        return self.runs(textwrap.dedent("\n".join(self.lines)))

    def values(self, text):
        return [eval(text, state) for state in self.states]

    def rank(self, text):
        return np.ndim(self.values(text)[0])

    def first_valid(self, draw, fallback, wanted=lambda value: True):
        for _ in range(3):
            text = self.choices.together(draw)
            if self.runs(f"_ = {text}") and all(
                np.size(value) <= MAX_ELEMENTS and np.ndim(value) <= MAX_RANK and wanted(value)
                for value in self.values("_")
            ):
                return text
        return fallback

    # Views

    def index(self):
        return self.pick("0", "1", *self.indices, "-1", f"(-1 - {self.indices[-1]})")

    def subscript(self, base):
        def part(axis):
            return self.form(
                *(":", "{i}", "1:", ":-1", "::-1", "::2", "{i}:", ":{i}", "{i} % {size}", "-2::-2", ":, None"),
                *("{size} // 2:", "{i} - 2:{size}", ONE_OR_ALL),
                i=self.index,
                size=f"{base}.shape[{axis}]",
            )

        rank = self.rank(base)
        parts = [part(axis) for axis in range(self.between(min(rank, 1), rank))]
        return f"{base}[{', '.join(parts + ['...'] * self.one_in(4)) or self.pick('...', 'None')}]"

    def permuted(self, base):
        axes = [*range(self.rank(base))]
        order = tuple(axes.pop(self.choices.below(len(axes))) for _ in range(len(axes)))
        swaps = [f"{base}.mT", f"{base}.swapaxes(0, {order[0]})"] if len(order) > 1 else []
        return self.pick(f"{base}.T", f"{base}.transpose({order})", *swaps)

    def reshaped(self, base):
        shapes = "-1", "2, -1", "-1, 2", "len({x}), -1", "-1, {x}.shape[-1]", "1, -1, 1", "{x}.shape[::-1]", "2, -1, 2"
        if self.one_in(4):
            return self.pick(f"{base}.ravel()", f"{base}.flatten()", f"{base}[:1].squeeze(0)")
        return f"{base}.reshape({self.form(*shapes, '{x}.shape', '*{x}.shape[:-1], 2, -1', x=base)})"

    def view(self, base, is_only_read=False):
        for _ in range(self.between(0, 2)):
            step = self.pick(self.subscript, self.subscript, self.permuted, self.reshaped)
            # A write to a view of a scalar is lost in NumPy, and refused here.
            is_allowed = is_only_read or not np.isscalar(self.values(base)[0])
            # A reshape may name its operand three times.
            if is_allowed and len(base) < 60:
                base = self.first_valid(lambda base=base, step=step: step(base), base)
        return base

    def writable(self, rank=None):
        def draw():
            return self.view(self.pick(*[name for name, is_writable in self.variables.items() if is_writable]))

        if rank is None:
            return draw()
        return self.first_valid(draw, "x[0]" if rank == 2 else "x[0, 0]", lambda value: np.ndim(value) == rank)

    # New tensors

    def reduced(self, operand):
        rank = self.rank(operand)
        axes = ["", *(f"axis={axis}" for axis in range(-rank, rank)), *["axis=(0, -1)"] * (rank > 1)]
        options = filter(None, [self.pick(*axes), "keepdims=True" * self.one_in(3)])
        return f"{operand}.{self.pick(*self.REDUCTIONS)}({', '.join(options)})"

    def gathered(self, table):
        def ids(axis):
            source = self.expression(0)
            # NumPy takes a scalar for an integer, and then gives a view.
            source = source if self.rank(source) else "rd.arange(3)"
            return f"{source} % max(1, 2 * {table}.shape[{axis}]) - {table}.shape[{axis}]"

        subscripts = "{first}", "{first}", ":, {second}", "..., {last}", "{first}, {second}", "{first}, ..., {last}"
        subscript = self.form(
            *(*subscripts, "{i}, ::-1, {third}", "None, {first}, {i}", "[0, -1]"),
            first=lambda: ids(0),
            second=lambda: ids(1),
            third=lambda: ids(2),
            last=lambda: ids(-1),
            i=self.index,
        )
        return f"{table}[{subscript}]"

    def ordered(self, operand):
        return self.form(
            *("rd.take_along_axis({a}, {a} % {a}.shape[{axis}] - 1, {axis})", "rd.sort({a}, {axis})"),
            *("rd.argsort({a}.astype(np.int16), {axis})", "rd.topk({a}, {a}.shape[{axis}] // 2, {axis})[1]"),
            a=operand,
            axis=self.pick(-1, 0),
        )

    def expression(self, depth):
        plain = self.view(self.pick(*self.variables), is_only_read=True)
        if not depth:
            return plain
        first = self.expression(depth - 1) if self.one_in(2) else plain
        # On a scalar NumPy's `cumsum` takes an axis, which is refused here, and its `where` gives no scalar.
        with_axes = [
            *("rd.cumsum({a}, axis={axis})", "rd.where({a} > {number}, {b}, 1)", "TABLE[{a} % 50 - 25]"),
            *("({a} - {a}.max({axis}, keepdims=True))", "({a} * {a}[..., {one_or_all}])", "({a}[{one_or_all}] - {b})"),
            "({a} * TABLE[: {a}.shape[-1]])",
            "{ordered}",
            # Floats hold such small integers exactly.
            "(({a} % 7).astype(np.float32) @ ({b} % 5).astype(np.float16)).astype(int)",
            "(({a} % 9).astype(np.float32) * 0.5).sum({axis}).astype(int)",
        ] * bool(self.rank(first))

        def draw():
            return self.form(
                *("({a} + {number})", "({a} - {b})", "({a} * {b})", "({a} @ {b})", "({a} // 3 ^ {b})", "{reduced}"),
                *("{reduced}", "{a}.copy()", "(-{a})", "rd.maximum({a}, {b})"),
                *(*with_axes, "rd.concatenate([{a}, {b}], axis={axis})", "({a} > 0).sum()"),
                *("rd.stack([{a}, {b}], axis={axis})", "rd.zeros_like({a})", "rd.full({a}.shape, {number}, int)"),
                *("({a} + rd.arange({a}.shape[-1]))", "{gathered}", "{gathered}", "({b} + rd.ones_like({a}))"),
                "(rd.broadcast_to({a}, (2, *{a}.shape)) * {number})",
                gathered=lambda: self.gathered(first if len(first) < 40 else plain),
                ordered=lambda: self.ordered(first),
                one_or_all=ONE_OR_ALL,
                a=first,
                b=lambda: self.expression(depth - 1),
                number=self.number,
                axis=lambda: self.pick(0, -1),
                reduced=lambda: self.reduced(first),
            )

        return self.first_valid(draw, f"({first} + 1)")

    def number(self):
        return self.pick("3", "-2", *self.indices, "len(x)")

    def new(self):
        return self.in_c_order(self.expression(self.between(1, 2)))

    def in_c_order(self, text):
        """A new tensor of rudac's is in C order. NumPy's may follow its operands, and would then reshape otherwise."""
        is_in_order = self.depth == 1 and all(value.flags.c_contiguous for value in self.values(text))
        return text if is_in_order or not self.rank(text) else f"{text}.copy()"

    # Statements

    def statements(self):
        plain = [self.name_a_view, self.name_a_result, self.write, self.write, self.update, self.rebind, self.call]
        return [*plain, self.chain, self.chain] + [self.loop, self.branch] * (self.depth < 3)

    def attempt(self, draw):
        for _ in range(3):
            if self.runs(text := self.choices.together(draw)):
                return self.line(text)

    def define(self, text, is_writable):
        if self.runs(line := f"{(name := self.fresh('t'))} = {text}"):
            self.line(line)
            self.variables = self.variables | {name: is_writable}

    def name_a_view(self):
        self.define(self.view(base := self.pick(*self.variables)), self.variables[base])

    def name_a_result(self):
        self.define(self.new(), True)

    def chain(self):
        """A temporary that is not returned, so it invites fusion: with a write before its uses, or several uses."""
        outer, source = self.variables, self.own_variable()
        producer = self.form("({x} * {number})", "({x} - {x}.sum())", "({x}.T + 1)", x=source, number=self.number)
        self.define(self.in_c_order(producer) if self.one_in(2) else self.new(), True)
        temporary = [*self.variables][-1]
        if self.one_in(2):
            self.attempt(lambda: f"{self.view(self.pick(source, source, temporary))}[...] += {self.number()}")

        def use():
            view = self.view(temporary, is_only_read=True)
            forms = "({t} + 2)", "{reduced}", "({t} - {x})", "({t} @ {t}.T)"
            with_axes = ["({t} * {t}.sum(-1, keepdims=True))"] * bool(self.rank(view))
            return self.form(*forms, *with_axes, t=view, x=source, reduced=lambda: self.reduced(view))

        for _ in range(self.between(1, 2)):
            text = self.first_valid(use, f"({temporary} - 1)")
            if self.one_in(3):
                self.attempt(lambda text=text: f"{self.view(source)}[...] = {text}")
            else:
                self.define(self.in_c_order(text), True)
        self.variables = {name: mode for name, mode in self.variables.items() if name in outer or name != temporary}

    def operand(self):
        return self.pick(self.number, lambda: self.expression(0), lambda: self.expression(1))()

    def write(self):
        def draw():
            target = self.writable()
            return self.form(
                *("{t}[...] = {b}", "{s} = {b}", "{s} += {b}", "{s} *= {b}", "{t}[...] -= {t}[::-1]"),
                *("{t}[...] = {t}.T", "{t}[:-1] += {t}[1:]"),
                t=target,
                s=lambda: self.subscript(target),
                b=self.operand,
            )

        self.attempt(draw)

    def own_variable(self):
        return self.pick(*[name for name, is_writable in self.variables.items() if is_writable])

    def update(self):
        def draw():
            name, operand = self.own_variable(), self.operand()
            # A scalar would be replaced by the sum, which may have axes.
            keeps_rank = self.rank(name) or not self.rank(operand)
            return f"{name} {self.pick('+=', '-=', '^=')} {operand if keeps_rank else 1}"

        self.attempt(draw)

    def rebind(self):
        """A variable keeps its rank across branches and loops."""
        if (name := self.own_variable()) != "x":
            old, draw = self.values(name)[0], self.pick(self.writable, self.new)
            text = self.first_valid(draw, name, lambda value: (type(value), value.ndim) == (type(old), old.ndim))
            self.attempt(lambda: f"{name} = {text}")

    def call(self):
        self.attempt(
            lambda: self.form(
                "running_rows({rows}, cubes=len({rows}))",
                "add_tiles({row}, {b}.reshape(-1).copy(), cubes=(len({row}) + 3) // 4)",
                "add_positions({row}, {number}, elements=len({row}))",
                "bumped({any}, {number})",
                "rolled({any})",
                rows=lambda: self.writable(2),
                row=lambda: self.writable(1),
                any=self.writable,
                b=lambda: self.expression(0),
                number=self.number,
            )
        )

    def region(self, *arms, index=None):
        """Each arm is checked as it is written, as if it ran once. If the whole then fails, it is dropped."""
        before = len(self.lines)
        for state in self.states if index else ():
            state[index] = 0
        for head in arms:
            with self.nested(head, variables=self.variables, indices=self.indices + [index] * bool(index)):
                self.block(3)
                if index and self.one_in(5):
                    self.line(f"if {index} == 1:\n    break")
        if self.depth == 1 and not self.restart():
            del self.lines[before:]
            self.restart()

    def loop(self):
        index = self.fresh("i")
        self.region(f"for {index} in range({self.pick('n', '2', 'len(x)')}):", index=index)

    def branch(self):
        condition = self.form("{i} % 2 == 0", "{i} > 1", "len(x) == 2", i=lambda: self.pick(*self.indices))
        self.region(f"if {condition}:", *["else:"] * self.one_in(2))
