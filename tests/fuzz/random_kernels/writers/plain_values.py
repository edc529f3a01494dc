"""The expressions of plain Python. Integers stay far from 64 bits and floats are exact in f32, so nothing differs."""

from .writer import Writer

#: None of these is more than twenty times its operands, or divides by zero.
INTEGERS = (
    *(
        "{a} + {b}",
        "{a} - {b}",
        "{a} * ({b} % 9 - 4)",
        "-{a}",
        "~{a}",
        "abs({a})",
        "{a} {bitwise} {b}",
        "({a} % 5) ** 2",
    ),
    *("{a} // {divisor}", "{a} % {divisor}", "{a} // ({b} or 3)", "{a} % ({b} or -5)", "divmod({a}, {divisor})[{bit}]"),
    *("{a} << {b} % 4", "{a} >> {b} % 4", "min({a}, {b})", "max({a}, {b}, {c})", "{a} + {flag}", "int({flag})"),
    *("{a} if {test} else {b}", "{a} if {test} else {b}", "{a} and {b}", "{a} or {b}", "{a} and {b} or {c}"),
    *("log.note({a})", "log.note({a})", "log.note({a}) - log.note({b})", "int({real})", "({a}, {b}, {c})[{bit} - 1]"),
    *("sum([{a} * j for j in rd.unroll(K % 3 + 1)])", "sum(p * (q % 3) + {a} for p, q in zip(pair, (c, n)))"),
    *("max(pair)", "({target} := {a} % 50)", "{box}.spread", "({box} + {box}).low"),
)
FLAGS = (
    *("{a} {compares} {b}", "{a} {compares} {b}", "{a} % 3 == {bit}", "{a} {compares} {b} {again} {c}", "flag"),
    *("{a} {compares} log.note({b}) {again} log.note({c})", "not {a}", "not {flag}", "bool({a})", "K > 2"),
    *("{flag} and {other}", "{flag} or {other}", "{flag} {bitwise} {other}", "{flag} == {other}", "{real} < {a}"),
    *("{a} % 7 in (1, 4, {b})", "{a} not in pair", "{flag} if {test} else {other}"),
    *("any(log.note(p) > {a} for p in pair)", "all(log.note(p + j) % 3 for j, p in enumerate(pair))"),
)


class PlainValues(Writer):
    """`names` can be read, `boxes` are structs, and `callees` are templates of calls that give an integer."""

    def leaf(self):
        return self.form(
            *("{number}", "{name}", "{name}", "{name}", "{name}", "K", "pair[{bit}]", "{box}.{field}"),
            number=lambda: f"({self.between(-4, 9)})",
            name=lambda: self.pick(*self.names),
            bit=lambda: self.pick(0, 1),
            box=lambda: self.pick(*self.boxes),
            field=lambda: self.pick("low", "high"),
        )

    def fields(self, depth):
        return {
            **dict.fromkeys("abc", lambda: self.integer(depth)),
            **dict.fromkeys(("flag", "other"), lambda: self.flag(depth)),
            **dict.fromkeys(("compares", "again"), lambda: self.pick("<", "<=", ">", ">=", "==", "!=")),
            **dict.fromkeys(("target", "second"), lambda: self.pick(*"abc")),
            "test": lambda: self.test(depth),
            "real": lambda: self.real(depth),
            "box": lambda: self.pick(*self.boxes),
            "field": lambda: self.pick("low", "high"),
            "bit": lambda: self.pick(0, 1),
            "bitwise": lambda: self.pick("&", "|", "^"),
            "divisor": lambda: self.pick(2, 3, -2, 8, -7, -1),
        }

    def integer(self, depth=2):
        if depth <= 0 or not self.choices.below(5):
            return self.leaf()
        return f"({self.form(*INTEGERS, *self.callees, **self.fields(depth - 1))})"

    def bounded(self, depth=2):
        """What a variable may be given any number of times."""
        return self.form("{leaf}", *["{a} % 41 - 20"] * 3, leaf=self.leaf, a=lambda: self.integer(depth))

    def flag(self, depth=2):
        return f"({self.form(*FLAGS[: 3 if depth <= 0 else None], **self.fields(depth - 1))})"

    def test(self, depth=2):
        """Only its truth matters, so types may mix."""
        return self.form(*["{flag}"] * 5, "{a} % 3", "({a} % 2 and {flag})", **self.fields(depth))

    def real(self, depth):
        forms = "{a} % 64 / 4", "{a} % 9 * -0.5 + {b} % 7", "float({a} % 99) if {flag} else -2.5"
        return f"({self.form(*forms, **self.fields(depth - 1))})"
