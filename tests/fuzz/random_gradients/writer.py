"""The writer of random programs on integers, with differentiable expressions in the place of its own."""

import math
import random
from types import SimpleNamespace

import numpy as np

from tests.fuzz.random_kernels.writers.programs import ONE_OR_ALL, ProgramWriter

from . import library

#: The writer needs only shapes and errors from these, and numbers that stay as small as the real ones.
_STAND_INS = {
    "erf": np.tanh,
    "sigmoid": np.tanh,
    "softmax": lambda x, axis: x * 0 + x.max(axis, keepdims=True),
    "elementwise": lambda function, a, b: a * b,
}
_IN_NUMPY = {
    **vars(library),
    "rd": SimpleNamespace(**vars(np) | _STAND_INS),
    "bumped": library.bumped.__wrapped__,
    "rolled": library.rolled.__wrapped__,
}
#: Beyond this, the rounding of one sine's argument would show in a gradient.
_LARGEST = 1e3


class _Choices(random.Random):
    def below(self, count):
        return self.randrange(count)

    def together(self, write):
        return write()


class GradientWriter(ProgramWriter):
    REDUCTIONS = "sum", "max", "min", "prod", "mean", "var"

    def __init__(self, seed):
        super().__init__(_Choices(seed))

    def source(self):
        self.start()
        self.block(self.between(3, 10))
        names = [*self.variables][-4:]
        body = "\n".join([*self.lines, f"    return {', '.join(names)}"])
        head = "from tests.fuzz.random_gradients.library import *\n\n\n@rd.program"
        return f"{head}\ndef program(x: Mut[Tensor[f64]], y: Tensor[f64], n: int):\n{body}\n"

    def runs(self, text):
        if not super().runs(text):
            return False
        values = [state[name] for state in self.states for name in (*self.variables, "_") if name in state]
        return all(math.isfinite(size := np.abs(value).max(initial=0)) and size < _LARGEST for value in values)

    def fresh_state(self, case):
        return _IN_NUMPY | library.inputs(self.layout, *case)[1]

    def number(self):
        return self.pick("0.75", "-2", *self.indices, "len(x)")

    def gathered(self, table):
        subscript = self.form(
            *("{first}", ":, {second}", "..., {last}", "{first}, {second}", "{first}, ..., {last}", "[0, -1, 0]"),
            first=f"(rd.arange(5) * 3 - 2) % max(1, len({table}))",
            second=f"rd.arange(5) % max(1, {table}.shape[1]) - 1",
            last=self.pick("IDS % 2", "IDS[:, :1] * 0 - 1"),
        )
        return f"{table}[{subscript}]"

    def expression(self, depth):
        plain = self.view(self.pick(*self.variables), is_only_read=True)
        if not depth:
            return plain
        first = self.expression(depth - 1) if self.one_in(2) else plain
        with_axes = [
            *("rd.cumsum({a}, axis={axis})", "rd.where({a} > 0.1, {b}, 1)", "rd.softmax({a}, {axis})", "{gathered}"),
            *("({a} - {a}.max({axis}, keepdims=True))", "({a} * {a}[..., {one_or_all}])", "({a}[{one_or_all}] - {b})"),
            *("({a} * TABLE[: {a}.shape[-1]])", "({a} @ {a}.mT)", "rd.zeros_like({a})"),
        ] * bool(self.rank(first))

        def draw():
            return self.form(
                *(
                    "({a} + {number})",
                    "({a} - {b})",
                    "({a} * {b})",
                    "({a} @ {b})",
                    "({a} / ({b} ** 2 + 1))",
                    "{reduced}",
                ),
                *(
                    "{reduced}",
                    "{a}.copy()",
                    "(-{a})",
                    "rd.maximum({a}, {b})",
                    "rd.minimum({a}, 0.25)",
                    "abs({a} - 0.1)",
                ),
                *(
                    "rd.{smooth}({a})",
                    "rd.{smooth}({a})",
                    "rd.{positive}({a} ** 2 + 1)",
                    "(({a} ** 2 + 1) ** rd.sin({b}))",
                ),
                *(*with_axes, "rd.concatenate([{a}, {b}], axis={axis})", "rd.stack([{a}, {b}], axis={axis})"),
                *("rd.elementwise(bent, {a}, {b})", "(rd.broadcast_to({a}, (2, *{a}.shape)) * {number})"),
                "(rd.broadcast_to({a}[{one_or_all}], {a}.shape) * {a})",
                smooth=lambda: self.pick("sin", "cos", "tanh", "exp", "erf", "sigmoid"),
                positive=lambda: self.pick("log", "log1p", "sqrt"),
                gathered=lambda: self.gathered(first if len(first) < 40 else plain),
                one_or_all=ONE_OR_ALL,
                a=first,
                b=lambda: self.expression(depth - 1),
                number=self.number,
                axis=lambda: self.pick(0, -1),
                reduced=lambda: self.reduced(first),
            )

        return self.first_valid(draw, f"({first} + 1)")

    def statements(self):
        return [*super().statements(), self.rebind, self.recur]

    def update(self):
        def draw():
            name, operand = self.own_variable(), self.operand()
            keeps_rank = self.rank(name) or not self.rank(operand)
            return f"{name} {self.pick('+=', '-=', '*=')} {operand if keeps_rank else 1}"

        self.attempt(draw)

    def recur(self):
        """A variable gets a new tensor that depends on its old one, as the state of a recurrence does."""
        if (name := self.own_variable()) != "x" and self.rank(name):
            factor = self.first_valid(
                lambda: self.expression(1), "0.5", lambda value: np.ndim(value) <= self.rank(name)
            )
            self.attempt(lambda: f"{name} = rd.sin({name} * {factor}).copy()")

    def call(self):
        self.attempt(lambda: self.form("bumped({x}, {number})", "rolled({x})", x=self.writable, number=self.number))
