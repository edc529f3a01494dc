"""Writes unit kernels, with no races and no divergent barriers."""

from .arithmetic import FLOATS, TYPES
from .unit_values import CUBE, PLANE, SOURCES, UNIT, UnitValues

COLUMNS = 12
BITWISE = ("and", "or", "xor")
#: Cubes, by whether they have whole planes and whether their size is a power of two.
SHAPES = {
    **dict.fromkeys(("width", "(width, 2)", "4 * width"), (True, True)),
    **dict.fromkeys(("3 * width", "(2, width // 2, 3)"), (True, False)),
    **dict.fromkeys(("5", "37", "(7, 3)", "(3, 2, 5)"), (False, False)),
}
STATE = "x, y, p0, p1, p2, out, bins, sums, lines, n, m, scalar, me, mine, ours, notes, board, pair"
STRUCT = """@rd.struct
class Pair:
    count: int
    best: {0}

    def offer(self, value, limit):
        if self.count > limit:
            return False
        self.count += 1
        if value > self.best:
            self.best = value
            return True
        return value == self.best"""
HEAD = """@rd.launch
def kernel(x: rd.Array[int], y: rd.Tensor[i32], p0: rd.Tensor, p1: rd.Tensor, p2: rd.Tensor, out: rd.Mut[rd.Tensor],
           bins: rd.Mut[rd.Tensor], sums: rd.Mut[rd.Tensor], q0: rd.Mut[rd.Tensor], q1: rd.Mut[rd.Tensor],
           q2: rd.Mut[rd.Tensor], lines: rd.Mut[rd.Tensor], n: int, m: int, scalar: {0}):
    me, mine, ours = rd.ABSOLUTE_POS, rd.local(5, int), rd.shared(rd.CUBE_DIM, int)
    a, b, c, d, e = n, rd.PLANE_POS, rd.UNIT_POS, m, 2 * me
    s, u, v, w = scalar, p0[me % 64], p1[me % 61], p2[me % 59]
    pair, notes, board = Pair(0, v), rd.local(2, {2}), rd.shared(rd.CUBE_DIM, {1})
    notes[0] = notes[1] = w
    for at in range(5):
        mine[at] = at + me"""
RESULTS = """out[0, me] += a
out[1, me] += b
out[2, me] += c
out[3, me] += d
out[4, me] += e
out[5, me] += mine[0] + mine[1] * 3 + mine[2] * 5 + mine[3] * 7 - mine[4] + pair.count * 11
q0[{0}, 0, me], q1[{0}, 0, me], q2[{0}, 0, me] = u, v, w
q0[{0}, 1, me], q1[{0}, 1, me], q2[{0}, 1, me] = s, pair.best, notes[me % 2]"""
RUN = """def run(device):
    width, types, numbers, results = device.plane_dim, ({types}), np.random.default_rng({seed}), []
    units = {units}
    count, cube = 3 * int(np.prod(units)), (*np.atleast_1d(units).tolist(), 1)[:3]
    # These are views, so that a read past either end finds something other than 0.
    x, y = numbers.integers(-9, 30, 80)[20:61], numbers.integers(1, 50, (10, 60), np.int32)[2:8, 5:50]
    inputs = [extremes(numbers, 80, dtype)[8:72] for dtype in types]
    for n, m in (3, 21), (-2, 8):
        outputs = [np.zeros(({columns}, count), int), np.full((6, 7), 0x1234567, np.int32)]
        outputs.append(np.ones((3, 7), {atomic}.numpy))
        outputs += [np.zeros((2, 2, count), numpy_type(dtype)) for dtype in types]
        outputs.append(np.zeros((count, {line}), np.int32))
        kernel(x, y, *inputs, *outputs, n, m, inputs[0][m].item(), {grid}, units=units, device=device)
        results += outputs
    return results"""


class UnitWriter(UnitValues):
    def __init__(self, choices):
        super().__init__(choices)
        self.units, self.types = self.pick(*SHAPES), [self.pick(*TYPES) for _ in range(3)]
        self.has_planes, self.is_power_of_two = SHAPES[self.units]
        self.atomic_type = self.pick("u32", "f32")
        self.names = {"a": CUBE, "b": PLANE, "c": UNIT, "d": UNIT, "e": UNIT}
        self.typed_names = {"s": (CUBE, self.types[0])}
        self.typed_names |= {name: (UNIT, dtype) for name, dtype in zip("uvw", self.types, strict=True)}
        #: For each loop around, the level at which units may leave it.
        self.loops = []
        self.level, self.may_return, self.returning, self.room = CUBE, CUBE, "return", 3

    def inside(self, head, level, **state):
        return self.nested(head, level=max(self.level, level), room=self.room - 1, **state)

    def assign(self):
        name = self.pick(*(name for name in "abcde" if self.names[name] >= self.level))
        level = self.pick(CUBE, self.names[name], self.names[name])
        value = self.form("4", "{a}", "{b}", "{b}", a=lambda: self.affine(level, 1), b=lambda: self.value(level))
        self.line(f"{name} {self.pick('=', '+=')} {value}")

    def compute(self):
        name = self.pick(*(name for name, (level, _) in self.typed_names.items() if level >= self.level))
        level, dtype = self.typed_names[name]
        self.line(f"{name} = {self.number(dtype, self.pick(CUBE, level, level, level))}")
        self.line(f"rd.static_assert({name}.dtype == p{self.types.index(dtype)}.dtype)")

    def store(self):
        level, atomic = self.pick(CUBE, UNIT), self.choices.below(3)
        update = f"rd.atomic_{('add', 'min', 'max')[atomic]}"
        line = self.form(
            *(
                "c, d, e = d, e, c",
                "out[{column}, me] += {value}",
                "out[{row}, me] += {value}",
                "mine[{own}] += {value}",
            ),
            f"{update}(bins, ({atomic}, {{bin}}), i32({{value}}))",
            f"{update}(sums, ({atomic}, {{bin}}), {{summable}})",
            *(f"rd.atomic_{kind}(bins, ({3 + at}, {{bin}}), i32({{value}}))" for at, kind in enumerate(BITWISE)),
            "lines[me].store({start}, y[{row} % 6].load({value} % 50, {length}, 7) + i32({value}))",
            "lines.store((me, {start}), rd.array([[c, d, e]], i32) @ y.load((0, {value} % 9), (3, {length})))",
            "assert {flag} or n < 0",
            *("notes[{note}] = {third}", "w = notes[{note}]", "c += pair.offer({second}, {value} % 5)"),
            "if {flag} and pair.offer({second}, 3):\n    v, pair.best = pair.best, v",
            value=lambda: self.value(UNIT),
            start=lambda: self.pick(0, 0, -1, "n"),
            length=lambda: self.pick(3, 4, 2),
            column=lambda: self.between(6, COLUMNS - 1),
            row=lambda: self.index(level, COLUMNS),
            own=lambda: self.index(level, 5),
            note=lambda: self.index(level, 2),
            bin=lambda: self.form("{at}", "i8({at}) % 9", "u16({at}) % 8", at=self.index(level, 7)),
            flag=lambda: self.condition(level),
            summable=lambda: self.summable(self.atomic_type, UNIT),
            second=lambda: self.number(self.types[1], UNIT, 1),
            third=lambda: self.number(self.types[2], level, 1),
        )
        self.line(line)

    def branch(self):
        level = self.pick(CUBE, PLANE, UNIT, UNIT)
        for head in (f"if {self.condition(level)}:", "else:")[: self.pick(1, 2)]:
            with self.inside(head, level):
                self.block(self.pick(1, 2))

    def leave(self):
        if self.loops and not self.one_in(5):
            word, level = self.pick("break", "continue"), self.loops[-1]
        else:
            word, level = self.returning, min([self.may_return, *self.loops])
        if self.level > level:
            return self.store()
        self.line(f"if {self.condition(level)} and {self.condition(level)}:\n    {word}")

    def loop(self):
        level, i = max(self.level, self.pick(CUBE, CUBE, PLANE, UNIT, UNIT)), self.fresh("k")
        own, lane = level, SOURCES[level][0]
        step = self.form("3", "8", "rd.PLANE_DIM", "{name} % 3 + 4", name=lambda: self.name(level))
        bounds = dict.fromkeys(("start", "stop"), lambda: self.affine(self.pick(CUBE, level), 1))
        is_while = self.one_in(5)
        if is_while:
            self.line(f"{i} = " + self.form(lane, "{start} % 8", **bounds))
            head = f"while {i} < {self.form('m', '20', '{stop} % 20', **bounds)}:"
        elif level == CUBE and self.is_power_of_two and self.one_in(2):
            # Every unit makes as many trips, each with an index of its own.
            head, own = f"for {i} in range(rd.UNIT_POS, {self.pick(3, 'm % 4')} * rd.CUBE_DIM, rd.CUBE_DIM):", UNIT
        else:
            ranges = "{stop} % 4", "{lane}, {stop} % 30, {step}", "{start} % 16 - 3, m, {step}", "{start} % 9, -2, -3"
            ranges += "{lane}, len(x), 16", "{start}, {start} + 5, 2"
            head = f"for {i} in range({self.form(*ranges, lane=lane, step=step, **bounds)}):"
        with self.inside(head, level, names=self.names | {i: own}, loops=[*self.loops, level]):
            if is_while:
                self.line(f"{i} += {step}")
            self.block(self.pick(1, 2, 3))

    def call(self):
        """A new function, which may return early. It gives back the variables that may vary as its returns do."""
        level = self.pick(max(self.level, self.may_return), UNIT)
        levels = self.names | {name: held for name, (held, _) in self.typed_names.items()}
        results = ", ".join(name for name in "abcdesuvw" if levels[name] >= level)
        call = f"{self.fresh('function')}({STATE}, {', '.join(levels)})"
        state = {"loops": [], "may_return": level, "returning": f"return {results}"}
        with self.function(f"@rd.func\ndef {call}:", room=self.room - 1, **state):
            self.block(1)
            self.leave()
            self.block(1)
            self.line(self.returning)
        self.line(f"{results} = {call}")

    def exchange(self):
        place = self.pick("rd.UNIT_POS", "rd.CUBE_DIM - 1 - rd.UNIT_POS")
        if self.one_in(3):
            write = f"board[{place}] = {self.number(self.types[1], UNIT, 1)}"
            read = f"v = board[{self.index(UNIT, 'rd.CUBE_DIM')}]"
        else:
            write = f"ours[{place}] = {self.value(UNIT, 1)}"
            read = f"{self.pick(*'cde')} += ours[{self.index(UNIT, 'rd.CUBE_DIM')}]\n"
            read += f"a += ours[{self.index(CUBE, 'rd.CUBE_DIM')}] % 3"
        self.line(f"{write}\nrd.sync_cube()\n{read}\nrd.sync_cube()")

    def plane(self):
        name, level = self.pick(*"bcdeuvw"), self.pick(PLANE, UNIT, UNIT)
        dtype = self.typed_names[name][1] if name in self.typed_names else "i64"
        agreed = "min({a})", "max({a})", "broadcast({a}, {leader} % rd.PLANE_DIM)"
        own = "shuffle({a}, {lane} % rd.PLANE_DIM)", "shuffle_xor({a}, 1)"
        if dtype == "bool":
            agreed += "all({a})", "any({a})"
        else:
            agreed += ("sum({a})", *["prod({a})"] * (dtype not in FLOATS))
            own += "inclusive_sum({a})", "exclusive_sum({a})"
        if name in self.names:
            agreed += ("ballot({a} % 3 == 1).astype(int)",)
        operation = self.form(
            *agreed,
            *own * (name != "b"),
            a=lambda: self.value(level, 1) if name in self.names else self.number(dtype, level, 1),
            leader=lambda: self.affine(PLANE, 1),
            lane=lambda: self.affine(UNIT, 1),
        )
        self.line(f"{name} = rd.plane_{operation}")

    def statements(self):
        forms = [self.assign] * 3 + [self.compute] * 4 + [self.store] * 3 + [self.leave] * (1 + 2 * bool(self.loops))
        forms += [self.branch, self.loop] * self.room + [self.call] * (self.room > 1)
        if self.may_return == CUBE:
            forms += [self.exchange] * 2 * (self.level == CUBE)
            forms += [self.plane] * 3 * (self.level < UNIT and self.has_planes)
        return forms

    def source(self):
        self.functions.append(STRUCT.format(self.types[1]))
        with self.function(HEAD.format(*self.types)):
            for stage, (self.may_return, count) in enumerate([(CUBE, 4), (UNIT, 2)]):
                self.block(count)
                self.line(RESULTS.format(stage))
        settings = {"types": ", ".join(self.types), "units": self.units, "atomic": self.atomic_type}
        settings |= {"line": self.pick(4, 3), "grid": self.pick("cubes=3", "elements=(3 * cube[0] - 1, *cube[1:])")}
        return self.module(RUN.format(seed=self.choices.below(99), columns=COLUMNS, **settings))
