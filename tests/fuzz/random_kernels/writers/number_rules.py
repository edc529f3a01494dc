"""Writes arithmetic on literals, sizes, long integers and narrow types. Python's own numbers are the judge.

Every result is defined to the last bit. No product feeds a sum, where it might fuse. What meets an f32 or a 16-bit
float is of the kinds that the manual keeps exact even there: sizes, choices, and quotients of long elements.
"""

from .writer import Writer

ROWS = 12
ARRAYS = "long, word, byte, double, single, half, brain"
#: For each array of floats, the type in which an operation on it is carried out, and the type of the result.
FLOATS = {"double": ("f64", "f64"), "single": ("f32", "f32"), "half": ("f32", "f16"), "brain": ("f32", "bf16")}
LITERALS = "0.1", "0.7", "3", "1e-8", "1e5", "70001", "0.999", "1.5", "16777217"
TOTALS = (
    *("total += {x}[k]", "total -= {x}[k]", "total = total + {x}[k]", "total = {x}[k] + total + {x}[i]"),
    *(
        "if k % 3:\n    total += {x}[k]",
        "new = total + {x}[k]\ntotal = new",
        "total = total + {x}[k] if k % 7 else total - {x}[i]",
    ),
)
ENTRIES = {
    "unit": """@rd.launch
def kernel(out: rd.Mut[rd.Tensor], {tensors}, n: int):
    for j, value in enumerate(row(rd.ABSOLUTE_POS, n, {arrays})):
        out[rd.ABSOLUTE_POS, j] = value""",
    "tile": """@rd.launch
def kernel(out: rd.Mut[rd.Tensor], {tensors}, n: int):
    for j, value in enumerate(row(rd.CUBE_POS, n, {arrays})):
        out[rd.CUBE_POS, j] = value""",
    "elementwise": """@rd.launch
def kernel(out: rd.Mut[rd.Tensor], {tensors}, n: int):
    for j, values in enumerate(rd.elementwise(row, rd.arange({rows}), n, {arrays})):
        out[:, j].store(0, values)""",
    "program": """@rd.func
def column(i, j, n, arrays):
    return row(i, n, *arrays)[j]


@rd.program
def kernel(out: rd.Mut[rd.Tensor], {tensors}, n: int):
    for j in rd.unroll({count}):
        out[:, j] = rd.elementwise(column, rd.arange({rows}), j, n, ({arrays}))""",
}
GRIDS = {"unit": f"cubes=1, units={ROWS}, ", "tile": f"cubes={ROWS}, ", "elementwise": "cubes=1, ", "program": ""}
RUN = """def inputs():
    numbers = np.random.default_rng({seed})
    long, word = numbers.integers(2**40, 2**50, 200), numbers.integers(2**24, 2**31, 200, np.int32)
    floats = [numbers.integers(1, 256, 200) / 4 + (dtype is f64) * 0.1 for dtype in (f64, f32, f16, bf16)]
    typed = [x.astype(dtype.numpy) for x, dtype in zip(floats, (f64, f32, f16, bf16))]
    return long, word, numbers.integers(100, 256, 200, np.uint8), *typed


def run(device):
    results = [np.zeros(({rows}, {count})) for _ in range(2)]
    for out, n in zip(results, (7, 1_700_000_001)):
        kernel(out, *inputs(), n, {grid}device=device)
    return results


def run_in_python():
    lists = [(x if x.dtype.kind in "iu" else x.astype(float)).tolist() for x in inputs()]
    with np.errstate(over="ignore"):
        return [np.array([judged(i, n, *lists) for i in range({rows})], float) for n in (7, 1_700_000_001)]"""
JUDGE = """def rounded(number, dtype):
    return float(np.array(float(number)).astype(dtype.numpy))"""


class NumberWriter(Writer):
    """Each result is written twice: for the kernel, and for the judge, with the roundings that the manual allows."""

    def literal(self):
        return self.pick(*LITERALS)

    def size(self):
        return self.pick("n", "len(long)", "(n + 2)", "len(half)")

    def choice(self):
        test = self.pick("i % 2", "byte[i] > 180", "i < n / 2", "half[i] < 30.01")
        real = self.pick(*(literal for literal in LITERALS if not literal.isdigit()))
        forms = "({a} if {test} else {b})", "({b} if {test} else {a} if i > 7 else {c})"
        return self.form(*forms, a=real, b=self.literal, c=self.literal, test=test)

    def combined(self, leaf, first=None):
        """A positive number, so that anything may be divided by it."""
        forms = "{a} / {b}", "{a} / {b} + {c}", "({a} + {b}) / {c}", "abs({a} / {b} - {c}) + 0.3", "{a} / {b} * {c} / 3"
        return f"({self.form(*forms, a=first or leaf, b=leaf, c=leaf)})"

    def of_sizes(self):
        return self.combined(lambda: self.pick(self.literal, self.size)(), self.size)

    def of_choices(self):
        return self.pick(self.choice, lambda: self.combined(self.literal, self.choice))()

    def of_elements(self):
        # A quotient by a power of two may be taken in f32, and none of these is one.
        return self.combined(
            lambda: self.pick(self.literal, self.size)(), lambda: self.pick("long[i]", "(word[i] / 7)")
        )

    def of_anything(self):
        leaves = self.literal, self.size, self.choice, self.of_sizes, self.of_elements, lambda: "(i + 1)"
        return self.combined(lambda: self.pick(*leaves)(), lambda: self.pick(*leaves[1:])())

    def weak(self):
        forms = "{a}", "{a}", "min({a}, {b})", "int(min({a}, 1e15)) % 1000", "{a} < {b}"
        text = self.form(*forms, a=self.of_anything, b=self.of_sizes)
        return text, text

    def meeting(self):
        array, operator = self.pick(*FLOATS), self.pick("*", "/", "+", "-", "<")
        working, result = FLOATS[array]
        kinds = [self.literal, self.size, self.of_sizes, self.of_choices, self.of_elements]
        kind = self.pick(*kinds, *[self.of_anything] * (array == "double"))
        other, order = kind(), self.pick(1, -1)
        if array == "double" and operator in "+-":
            other = f"({other} / 7)"
        text = f" {operator} ".join([f"{array}[i]", other][::order])
        exact = f" {operator} ".join([f"{array}[i]", f"rounded({other}, {working})"][::order])
        # A quotient of 32-bit integers gives at least an f32. An i64 counts as Python's own int.
        result = working if "word[i]" in other else result
        return text, f"rounded(rounded({exact}, {working}), {result})"

    def total(self):
        """The elements are multiples of a quarter, so their sums are exact in 32 bits, and not in 8 or 16."""
        name, array = self.fresh("total"), self.pick("byte", "half", "brain")
        start = self.pick("0", "250", *["0.0", "0.5 if i else 1.5"] * (array != "byte"))
        with self.function(f"@rd.func\ndef {name}(i, {array}):"):
            self.line(f"total = {start}")
            trips = self.pick(f"range(len({array}))", "range(i, 90, 2)", "rd.unroll(24)")
            with self.nested(f"for k in {trips}:"):
                self.line(self.form(*TOTALS, x=array))
            self.line("return total")
        return (f"{name}(i, {array})",) * 2

    def source(self):
        entry = self.pick("unit", "unit", "tile", "elementwise", "program")
        kinds = self.meeting, self.meeting, self.meeting, self.weak, self.total
        results = [self.choices.together(lambda: self.pick(*kinds)()) for _ in range(3 if entry == "program" else 10)]
        ours, theirs = ("".join(f"        {text},\n" for text in texts) for texts in zip(*results, strict=True))
        tensors = ", ".join(f"{name}: rd.Tensor" for name in ARRAYS.split(", "))
        fields = {"rows": ROWS, "count": len(results), "arrays": ARRAYS, "tensors": tensors}
        return self.module(
            f"@rd.func\ndef row(i, n, {ARRAYS}):\n    return (\n{ours}    )",
            ENTRIES[entry].format(**fields),
            RUN.format(seed=self.between(0, 9), grid=GRIDS[entry], **fields),
            JUDGE,
            f"def judged(i, n, {ARRAYS}):\n    return (\n{theirs}    )",
        )
