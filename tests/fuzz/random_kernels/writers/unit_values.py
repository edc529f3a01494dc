"""The expressions of unit kernels. Each is written for a level, and varies no more than that."""

from .arithmetic import FLOATS, ArithmeticWriter

#: The group of units in which a value, or the way through the code, is the same.
CUBE, PLANE, UNIT = range(3)
SOURCES = (
    ["n", "m", "rd.CUBE_POS", "len(x)"],
    ["rd.PLANE_POS"],
    ["rd.UNIT_POS"] * 4 + ["rd.ABSOLUTE_POS", "rd.UNIT_POS_X", "rd.UNIT_POS_Y", "rd.UNIT_POS_PLANE"],
)
AFFINE = (
    *("{a} + {small}", "{a} + {b}", "{a} - {b}", "{a} * {k}", "{a} // {k}", "{a} % {k}", "{small} - {a}"),
    *("{a} {bitwise}", "{b} * {k} + {a}", "({b} * {k} + {a}) // {k}"),
)
VALUES = (
    *("x[{j}]", "{a} + {b}", "{a} ^ {b}", "{a} * {b}", "{a} // {b}", "{a} % {b}", "max({a}, {b})", "x[{at}]"),
    *("int(y[{i}, {j}])", "int(y[{i}][{j}])", "int(y[:, {i}][{j}])", "x[{j} % 9 :][{i}]", "search(x, {j} % 40, {b})"),
    *("{a} if {flag} else {b}", "x[{j}] if {j} {less} len(x) and {j} >= {low} else 1"),
    *("(x[2:] if {flag} else x[:9])[{j}]", "int(digest({typed}))", "int({typed})"),
    *("x.load({j}, 3, 5).sum()", "x.load(4 * {b}, 4)[{i}]", "int(rd.sort(y.load(({i}, {j}), (2, 3)))[1, 1])"),
)


class UnitValues(ArithmeticWriter):
    """`names` has the level of each integer variable, and `typed_names` the level and type of each other one."""

    def name(self, level):
        names = [name for name, held in self.names.items() if held <= level]
        return self.pick(*self.pick(names, names, SOURCES[level], SOURCES[self.between(0, level)]))

    def affine(self, level, depth=2):
        """What the compiler can follow as a base and an offset for each unit, or nearly."""
        if depth <= 0 or not self.choices.below(4):
            return self.name(level)
        fields = {
            "a": lambda: self.affine(level, depth - 1),
            "b": lambda: self.affine(self.pick(CUBE, level), depth - 1),
            "k": lambda: self.pick(2, 3, 4, 6, "rd.PLANE_DIM", -2, -1),
            "small": lambda: self.between(-5, 9),
            "bitwise": lambda: self.pick(">> 2", "<< 3", self.form("& 3", "& -4", "& -3", "& 12", "& -16")),
        }
        return f"({self.form(*AFFINE, **fields)})"

    def index(self, level, size):
        """Often in range, or just outside."""
        return self.form(
            *("{a}", "{a}", "{a} % {near}", "min(max({a}, {low}), {near} - 1)", "{a} & 7"),
            a=lambda: self.affine(level, 1),
            near=lambda: f"({size} + {self.pick(0, 0, -1, 1)})",
            low=lambda: self.pick(0, -1),
        )

    def value(self, level, depth=2):
        if depth <= 0 or not self.choices.below(3):
            return self.affine(level)
        fields = {
            "a": lambda: self.value(level, depth - 1),
            "b": lambda: self.affine(level, 1),
            "j": lambda: self.affine(level, 1),
            "i": lambda: self.index(level, 6),
            "at": lambda: self.index(level, "len(x)"),
            "own": lambda: self.index(self.pick(CUBE, UNIT), 5),
            "flag": lambda: self.condition(level),
            "less": lambda: self.pick("<", "<="),
            "low": lambda: self.pick(0, -1),
            "typed": lambda: self.number(self.pick(*self.types), level, 1),
        }
        own = ["mine[{own}]"] * 3 + ["out[{i}, me]", "pair.count"]
        return f"({self.form(*VALUES, *own * (level == UNIT), **fields)})"

    def condition(self, level):
        plain = "{a} {compares} {b}"
        return self.form(
            *(plain, plain, plain, "{a} % 3 != 1", "x[{a} % 40] > 0", f"({plain} {{joins}} {{more}})", "{typed}"),
            a=lambda: self.affine(level, 1),
            b=lambda: self.pick(lambda: self.between(0, 20), lambda: self.affine(self.pick(CUBE, level), 1))(),
            compares=lambda: self.pick("<", "<", "<=", ">", ">=", "==", "!="),
            joins=lambda: self.pick("and", "or", "and not"),
            more=lambda: self.condition(level),
            typed=lambda: self.number("bool", level, 1),
        )

    def number(self, dtype, level, depth=2):
        """A value of any type, often an extreme one."""

        def leaf(wanted):
            at = self.pick(*([at for at, held in enumerate(self.types) if held == wanted] or range(len(self.types))))
            source = self.types[at]
            names = [name for name, held in self.typed_names.items() if held[0] <= level and held[1] == source]
            text = self.form(
                *names * 2,
                *("p{at}[{index}]", "p{at}[{index} % 64]", "rd.cast({index} % 64, {source})"),
                *["scalar"] * (at == 0),
                *["rd.cast({literal}, {source})"] * (source != "bool"),
                at=at,
                source=source,
                index=lambda: self.affine(level, 1),
                literal=lambda: self.literal(source),
            )
            return self.converted(text, source, wanted)

        return self.typed(dtype, leaf, depth)

    def summable(self, dtype, level):
        """A value whose sum is the same in any order."""
        number = self.number(dtype, level, 1)
        return f"small({number}, {dtype})" if dtype in FLOATS else number
