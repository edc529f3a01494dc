"""Writes plain Python, which CPython can run as it stands. That checks the tracer, as the interpreter cannot."""

from .plain_values import PlainValues

ROWS, RESULTS = 40, 9
STRUCTS = """@rd.struct
class Log:
    trace: int

    def note(self, value):
        self.trace = (self.trace * 31 + value) % 1000003
        return value


@rd.struct
class Box:
    low: int
    high: int = 5

    @property
    def spread(self):
        return self.high - self.low

    def __add__(self, other):
        return Box(self.low + other.high, self.high)

    def order(self):
        if self.low <= self.high:
            return False
        self.low, self.high = self.high, self.low
        return True"""
LOCALS = "c, flag, pair = {c}, {flag}, (b, 2)"
ROW = """@rd.func
def row(i, n):
    a, b, log, box = i * 7 % 23 - 11, {b}, Log(1), Box(n)"""
#: Each gives `out[i]` the values of `row(i, n)`.
ENTRIES = {
    "unit": """@rd.launch
def kernel(out: rd.Mut[rd.Tensor[int]], n: int):
    for j, value in enumerate(row(rd.ABSOLUTE_POS, n)):
        out[rd.ABSOLUTE_POS, j] = value""",
    "tile": """@rd.launch
def kernel(out: rd.Mut[rd.Tensor[int]], n: int):
    for j, value in enumerate(row(rd.CUBE_POS, n)):
        out[rd.CUBE_POS, j] = value""",
    "elementwise": """@rd.launch
def kernel(out: rd.Mut[rd.Tensor[int]], n: int):
    for j, values in enumerate(rd.elementwise(row, rd.CUBE_POS * 20 + rd.arange(20), n)):
        out[:, j].store(rd.CUBE_POS * 20, values)""",
    "program": """@rd.launch
def put(out: rd.Mut[rd.Tensor[int]], values: tuple[int, int, int, int, int, int, int, int, int]):
    for j, value in enumerate(values):
        out[j] = value


@rd.program
def kernel(out: rd.Mut[rd.Tensor[int]], n: int):
    for i in range(len(out)):
        put(out[i], row(i, n), cubes=1)""",
}
GRIDS = {"unit": "cubes=2, units=20, ", "tile": f"cubes={ROWS}, ", "elementwise": "cubes=2, ", "program": ""}
RUN = """def run(device):
    results = [np.zeros(({rows}, {results}), int) for _ in range(2)]
    for out, n in zip(results, (3, -2)):
        kernel(out, n, {grid}device=device)
    return results


def run_in_python():
    return [np.array([row(i, n) for i in range({rows})], int) for n in (3, -2)]"""
ASSIGNMENTS = (
    *("{target} = {value}", "{target} = {value}", "{target} = {second} = {value}", "{target} += {a} % 7"),
    *("{target} //= {divisor}", "{target} -= log.note({a}) % 5", "{target}, {second} = {second}, {target}"),
    *("a, b, c = b, c, {value}", "{target}, {second} = pair", "pair = {value}, {more}", "pair = pair[::-1]"),
    *("{target}, *rest = {value}, *pair\npair = rest[1], rest[0]", "{target}, (c, b) = {value}, pair"),
    *("flag = {flag}", "flag = not flag", "flag = {box}.order()", "{flag} and log.note({a}) > 0", "log.note({a})"),
    *("{box}.{field} = {value}", "{box}.{field} += {a} % 7", "{target}, {box}.{field} = {box}.low, {value}"),
)


class PlainWriter(PlainValues):
    def __init__(self, choices):
        super().__init__(choices)
        self.names, self.boxes, self.callees = ["a", "b", "c", "n"], ["box"], []
        self.room, self.in_loop, self.result = 3, False, None

    def inside(self, head, *names, **state):
        return self.nested(head, names=[*self.names, *names], boxes=self.boxes, room=self.room - 1, **state)

    def assign(self):
        self.line(self.form(*ASSIGNMENTS, value=self.bounded, more=self.bounded, **self.fields(1)))

    def name_box(self):
        """A new struct, or a second name for one."""
        name = self.fresh("box")
        self.line(f"{name} = " + self.form("{box}", "Box({a} % 9)", "Box(high={a} % 9, low={b} % 5)", **self.fields(1)))
        self.boxes = [*self.boxes, name]

    def branch(self):
        """Where there is an `else`, every arm sets a new variable."""
        count, name = self.pick(1, 2, 2, 3), self.fresh("v")
        for at in range(count):
            head = "else:" if 0 < at == count - 1 else f"{'el' * bool(at)}if {self.test(1)}:"
            with self.inside(head):
                if count > 1:
                    self.line(f"{name} = {self.bounded(1)}")
                self.block(self.pick(1, 2))
        self.names = [*self.names, *[name] * (count > 1)]

    def leave(self):
        with self.inside(f"if {self.test(1)}:"):
            if self.one_in(3):
                self.assign()
            self.line(self.pick(*("break", "continue") * 2 * self.in_loop, None) or f"return {self.result()}")

    def loop(self):
        i = self.fresh("k")
        head = self.form(
            *("for {i} in range({a} % 4):", "for {i} in range({a} % 5 - 2, {b} % 6, 2):", "for {i} in range(K):"),
            *("for {i} in range({a} % 4, -2, {b} % 2 - 3):", "for {i} in reversed(range({a} % 3, 4)):"),
            *("for {i} in rd.unroll(2):", "for {i} in pair:", "for {i}, {target} in enumerate((c, 3)):"),
            *("for {target} in range({a} % 3):\n    {i} = {target}", "{i} = 0\nwhile {i} < {a} % 4:\n    {i} += 1"),
            "{i} = 0\nwhile ({i} := {i} + 1) < 4 and {test}:",
            "{i} = 9\nwhile True:\n    {i} //= 2\n    if {i} <= {a} % 3:\n        break",
            i=i,
            **self.fields(1),
        )
        with self.inside(head, i, in_loop=True):
            self.block(self.pick(1, 2, 3))

    def define(self):
        """A function or a method, which later expressions may call."""
        name, kind = self.fresh("function"), self.pick("integer", "integer", "tuple", "struct", "method")
        result = {
            "tuple": lambda: f"{self.bounded(1)}, {self.bounded(1)}",
            "struct": lambda: f"Box({self.bounded(1)}, {self.bounded(0)})",
        }.get(kind, self.bounded)
        with self.function(f"@rd.func\ndef {name}(box, log, a, n, b=4):", **self.start(room=2, result=result)):
            self.body(2)
            self.leave()
            self.line(f"return {result()}")
        call = "({box}, log, {a} % 30, n" + self.pick(")", ", {b} % 30)", ", b=K)")
        if kind == "method":
            self.functions.append(f"Box.{name} = {name}")
            call = f"{{box}}.{name}" + call.replace("{box}, ", "")
        else:
            call = name + call + {"tuple": "[{bit}]", "struct": ".{field}"}.get(kind, "")
        self.callees += [call] * 5
        return call

    def start(self, **state):
        return {"names": ["a", "b", "c", "n"], "boxes": ["box"], "in_loop": False, **state}

    def body(self, count):
        self.line(LOCALS.format(c=self.pick(1, "n", "a"), flag=self.pick("False", "a > b")))
        self.block(count)

    def statements(self):
        forms = [self.assign] * 6 + [self.name_box] + [self.leave] * (1 + 2 * self.in_loop)
        return forms + [self.branch, self.loop] * self.room

    def source(self):
        entry = self.pick("unit", "unit", "unit", "tile", "elementwise", "program")
        self.functions += [f"K = {self.between(0, 4)}", STRUCTS]
        calls = [self.choices.together(self.define) for _ in range(self.pick(0, 1, 1, 2))]
        results = "a, b, c, int(flag), *pair, box.low, box.high, log.trace"
        with self.function(ROW.format(b=self.pick(6, "n", "i // 4 - 3", "i - 9")), result=lambda: results):
            self.body(4)
            for call in calls[-1:]:
                self.line("c += " + self.form(call, **self.fields(0)))
            self.line(f"return {results}")
        return self.module(ENTRIES[entry], RUN.format(rows=ROWS, results=RESULTS, grid=GRIDS[entry]))
