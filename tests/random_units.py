"""Writes random unit kernels of integers, with no races and no divergent barriers.

`python tests/random_units.py DEVICE FIRST LAST` compares those seeds with the interpreter.
"""

import random
import runpy
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import rudac as rd

#: The group of units in which a value, or the way through the code, is the same.
CUBE, PLANE, UNIT = range(3)
SOURCES = (
    ["n", "m", "rd.CUBE_POS", "len(x)"],
    ["rd.PLANE_POS"],
    ["rd.UNIT_POS"] * 4 + ["rd.ABSOLUTE_POS", "rd.UNIT_POS_X", "rd.UNIT_POS_Y", "rd.UNIT_POS_PLANE"],
)
COLUMNS = 12
HEAD = """import rudac as rd
@rd.func
def search(x, start, wanted):
    for i in range(start, len(x), 3):
        if x[i] % 4 == wanted % 4:
            return i
    return start
@rd.launch
def kernel(x: rd.Array[int], y: rd.Tensor[rd.i32], out: rd.Mut[rd.Tensor[int]], bins: rd.Mut[rd.Tensor[rd.i32]],
           n: int, m: int):
    me, mine, ours = rd.ABSOLUTE_POS, rd.local(5, int), rd.shared(rd.CUBE_DIM, int)
    a, b, c, d, e = n, rd.PLANE_POS, rd.UNIT_POS, m, 2 * me
    for at in range(5):
        mine[at] = at + me
"""


class Writer:
    def __init__(self, seed, width):
        self.random, self.width = random.Random(seed), width
        self.units = self.pick(width, 3 * width, (width, 2), (2, width // 2, 3), 4 * width, 5, 37, (7, 3), (3, 2, 5))
        self.count = int(np.prod(self.units))
        self.lines, self.depth, self.level = [], 1, CUBE
        self.names = {"a": CUBE, "b": PLANE, "c": UNIT, "d": UNIT, "e": UNIT}
        #: For each loop around, the level at which units may leave it.
        self.loops, self.may_return = [], CUBE

    def pick(self, *choices):
        return self.random.choice(choices)

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    def name(self, level):
        names = [name for name, held in self.names.items() if held <= level]
        return self.pick(*self.pick(names, names, SOURCES[level], SOURCES[self.random.randint(0, level)]))

    def affine(self, level, depth=2):
        if depth <= 0 or self.random.random() < 0.25:
            return self.name(level)
        a, b = self.affine(level, depth - 1), self.affine(self.pick(CUBE, level), depth - 1)
        k, small = self.pick(2, 3, 4, 6, self.width, -2, -1), self.random.randint(-5, 9)
        forms = f"{a} + {b}", f"{a} - {b}", f"{a} * {k}", f"{a} // {k}", f"{a} % {k}", f"{a} + {small}"
        forms += self.pick(f"{a} >> 2", f"{a} << 3", f"{a} & {self.pick(3, -4, -3, 12, -16)}"), f"{small} - {a}"
        return "(" + self.pick(*forms, f"{b} * {k} + {a}", f"({b} * {k} + {a}) // {k}") + ")"

    def index(self, level, size):
        """Often in range, or just outside."""
        a, near = self.affine(level, 1), f"({size} + {self.pick(-1, 0, 0, 1)})"
        return self.pick(a, a, f"{a} % {near}", f"min(max({a}, {self.pick(0, -1)}), {near} - 1)", f"{a} & 7")

    def value(self, level, depth=2):
        if depth <= 0 or self.random.random() < 0.35:
            return self.affine(level)
        a, b, i, j = self.value(level, depth - 1), self.affine(level, 1), self.index(level, 6), self.affine(level, 1)
        forms = [f"{a} + {b}", f"{a} ^ {b}", f"{a} * {b}", f"{a} // {b}", f"{a} % {b}", f"max({a}, {b})"]
        forms += [f"{a} if {self.condition(level)} else {b}", f"x[{self.index(level, 'len(x)')}]", f"x[{j}]"]
        forms += [f"int(y[{i}, {j}])", f"int(y[{i}][{j}])", f"int(y[:, {i}][{j}])", f"x[{j} % 9 :][{i}]"]
        forms += [f"x[{j}] if {j} {self.pick('<', '<=')} len(x) and {j} >= {self.pick(0, -1)} else 1"]
        forms += [f"search(x, {j} % 40, {b})", f"(x[2:] if {self.condition(level)} else x[:9])[{j}]"]
        own = [f"mine[{self.index(self.pick(CUBE, UNIT), 5)}]"] * 3 + [f"out[{i}, me]"]
        return "(" + self.pick(*forms, *own * (level == UNIT)) + ")"

    def condition(self, level):
        a, b = self.affine(level, 1), self.pick(self.affine(CUBE, 1), self.affine(level, 1), self.random.randint(0, 20))
        plain = f"{a} {self.pick('<', '<', '<=', '>', '>=', '==', '!=')} {b}"
        if self.random.random() < 0.2:
            return f"({plain} {self.pick('and', 'or', 'and not')} {self.condition(level)})"
        return self.pick(plain, plain, f"{a} % 3 != 1", f"x[{a} % 40] > 0")

    @contextmanager
    def nested(self, head, level):
        self.line(head)
        outer, names = self.level, dict(self.names)
        self.depth, self.level = self.depth + 1, max(outer, level)
        yield
        self.depth, self.level, self.names = self.depth - 1, outer, names

    def assign(self):
        name = self.pick(*(name for name in "abcde" if self.names[name] >= self.level))
        level = self.pick(CUBE, self.names[name], self.names[name])
        self.line(self.pick(f"{name} = ", f"{name} += ") + self.pick(self.value(level), self.affine(level, 1), "4"))

    def store(self):
        level, value = self.pick(CUBE, UNIT), self.value(UNIT)
        column, atomic = self.random.randrange(6, COLUMNS), self.random.randrange(3)
        place = f"({atomic}, {self.index(level, 7)})"
        update = f"rd.atomic_{('add', 'min', 'max')[atomic]}(bins, {place}, rd.i32({value}))"
        cells = f"out[{column}, me]", f"out[{self.index(level, COLUMNS)}, me]", f"mine[{self.index(level, 5)}]"
        self.line(self.pick(update, *(f"{cell} += {value}" for cell in cells), "c, d, e = d, e, c"))

    def branch(self):
        level = self.pick(CUBE, PLANE, UNIT, UNIT)
        for head in (f"if {self.condition(level)}:", "else:")[: self.pick(1, 2)]:
            with self.nested(head, level):
                self.block(self.pick(1, 2))

    def leave(self):
        word, level = self.pick(*[(word, at) for at in self.loops[-1:] for word in ("break", "continue")] or [("", 0)])
        if not word or self.random.random() < 0.2:
            word, level = "return", min([self.may_return, *self.loops])
        if self.level > level:
            return self.store()
        with self.nested(f"if {self.condition(level)} and {self.condition(level)}:", level):
            self.line(word)

    def loop(self):
        level, i = max(self.level, self.pick(CUBE, CUBE, PLANE, UNIT, UNIT)), f"i{len(self.lines)}"
        start, stop = (self.affine(self.pick(CUBE, level), 1) for _ in range(2))
        own, is_while = level, False
        lane, step = SOURCES[level][0], self.pick(3, 8, self.width, f"{self.name(level)} % 3 + 4")
        ranges = f"{stop} % 4", f"{lane}, {stop} % 30, {step}", f"{start} % 16 - 3, m, {step}", f"{start} % 9, -2, -3"
        head = f"for {i} in range({self.pick(*ranges, f'{lane}, len(x), 16', f'{start}, {start} + 5, 2')}):"
        if level == self.level == CUBE and self.count.bit_count() == 1 and self.random.random() < 0.5:
            # Every unit makes as many trips, each with an index of its own.
            stop = self.pick(3, "m % 4")
            head, own = f"for {i} in range(rd.UNIT_POS, {stop} * rd.CUBE_DIM, rd.CUBE_DIM):", UNIT
        elif is_while := self.random.random() < 0.25:
            self.line(f"{i} = {self.pick(lane, f'{start} % 8')}")
            head = f"while {i} < {self.pick('m', 20, f'{stop} % 20')}:"
        with self.nested(head, level):
            self.names[i] = own
            if is_while:
                self.line(f"{i} += {step}")
            self.loops.append(level)
            self.block(self.pick(1, 2, 3))
            self.loops.pop()

    def exchange(self):
        self.line(f"ours[{self.pick('rd.UNIT_POS', 'rd.CUBE_DIM - 1 - rd.UNIT_POS')}] = {self.value(UNIT, 1)}")
        self.line("rd.sync_cube()")
        self.line(f"{self.pick(*'cde')} += ours[{self.index(UNIT, 'rd.CUBE_DIM')}]")
        self.line(f"a += ours[{self.index(CUBE, 'rd.CUBE_DIM')}] % 3")
        self.line("rd.sync_cube()")

    def plane(self):
        a, lane = self.value(self.pick(PLANE, UNIT, UNIT), 1), f"{self.affine(UNIT, 1)} % {self.width}"
        agreed = f"sum({a})", f"min({a})", f"max({a})", f"broadcast({a}, {self.affine(PLANE, 1)} % {self.width})"
        own = f"shuffle({a}, {lane})", f"shuffle_xor({a}, 1)", f"inclusive_sum({a})", f"exclusive_sum({a})"
        name = self.pick(*"bcde")
        self.line(f"{name} = rd.plane_{self.pick(*agreed, *own * (name != 'b'))}")

    def block(self, count):
        for _ in range(count):
            forms = [self.assign] * 3 + [self.store] * 2 + [self.leave] * (1 + bool(self.loops))
            forms += [self.branch, self.loop] * (4 - self.depth)
            if self.may_return == CUBE:
                forms += [self.exchange] * 2 * (self.level == CUBE)
                forms += [self.plane] * 2 * (self.level < UNIT and self.count % self.width == 0)
            self.pick(*forms)()

    def source(self):
        for self.may_return in (CUBE, CUBE, UNIT):
            self.block(2)
            for column, value in enumerate([*"abcde", "mine[0] + mine[1] * 3 + mine[2] * 5 + mine[3] * 7 - mine[4]"]):
                self.line(f"out[{column}, me] += {value}")
        return HEAD + "\n".join(self.lines) + "\n"


def compare(seed, device, folder):
    writer, path = Writer(seed, device.plane_dim), folder / f"units_{seed}.py"
    path.write_text(source := writer.source())
    kernel, numbers = runpy.run_path(str(path))["kernel"], np.random.default_rng(seed)
    # These are views, so that a read past either end finds something other than 0.
    x, y = numbers.integers(-9, 30, 80)[20:61], numbers.integers(1, 50, (10, 60), np.int32)[2:8, 5:50]
    for n, m in ((3, 21), (-2, 8)):
        results = []
        for on in (device, rd.device("interpret", plane_dim=device.plane_dim, strict=False)):
            out, bins = np.zeros((COLUMNS, 3 * writer.count), int), np.ones((3, 7), np.int32)
            kernel(x, y, out, bins, n, m, cubes=3, units=writer.units, device=on)
            results.append(np.append(out, bins))
        np.testing.assert_array_equal(*results, err_msg=f"units={writer.units}, n={n}, m={m}\n{source}")


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[2:])):
        with tempfile.TemporaryDirectory() as folder:
            try:
                compare(seed, rd.device(sys.argv[1]), Path(folder))
            except Exception as error:
                print(f"seed {seed}: {type(error).__name__}: {str(error).strip()[:300]}", flush=True)
