"""Expressions of mixed types, for scalars and tiles alike, whose every bit the language defines.

Each float that is not 0 is a multiple of 2**-14 or at least 1/16, so none is denormal. A product is either exact or
passes through `normal`, so fusing changes nothing. Division is by powers of two, or is floor division of small numbers.
"""

from .writer import Writer

INTEGERS = ("i64", "i32", "i16", "i8", "u64", "u32", "u16", "u8")
FLOATS = ("f32", "f64", "f16", "bf16")
TYPES = (*INTEGERS, *FLOATS, *FLOATS, "bool")


def width(dtype):
    return 1 if dtype == "bool" else int(dtype.lstrip("biuf"))


def promoted(left, right):
    """The manual's rule, stated apart from the compiler's. None where it asks for a cast."""
    if (left in FLOATS) != (right in FLOATS):
        return left if left in FLOATS else right
    if left == right or width(left) != width(right):
        return max(left, right, key=width)
    return "f32" if left in FLOATS else None


def operand_types(dtype):
    """The pairs of types that promote to this one."""
    others = [other for other in dict.fromkeys(TYPES) if promoted(dtype, other) == dtype]
    mixed = [*((dtype, other) for other in others), *((other, dtype) for other in others)]
    return [(dtype, dtype)] * 8 + mixed + [("f16", "bf16")] * (dtype == "f32")


COMMON = ("{a} + {b}", "{a} - {b}", "{same} + {literal}", "{literal} - {same}", "-{same}", "abs({same})")
CHOOSING = ("rd.where({flag}, {a}, {b})", "rd.minimum({same}, {twin})", "rd.maximum({same}, {twin})")
ON_INTEGERS = (
    *(f"{{a}} {operator} {{b}}" for operator in ("*", "//", "%", "&", "|", "^")),
    # A negative count is refused if it is known at compile time.
    *(f"{{a}} {operator} rd.where(n < 99, {{b}}, False)" for operator in ("<<", ">>")),
    *(f"{{same}} {operator} {{literal}}" for operator in ("*", "//", "%", "&")),
    *("{same} << {count}", "{same} >> {count}", "{same} >> ({twin} & 7)", "~{same}", "{same} ** 3"),
    *("{same} * 6 // 6", "{same} * 6 % 3"),
    *("rd.mul_hi({same}, {twin})", "rd.cdiv({same}, {twin})", "rd.bitcast({alike}, {dtype})"),
    *("rd.count_ones({same})", "rd.leading_zeros({same})", "rd.trailing_zeros({same})", "rd.fmod({same}, {twin})"),
)
ON_FLOATS = (
    *("normal({a} * {b})", "normal({same} * {literal})", "normal({same} / 8)", "normal({same} % {twin})"),
    *("rd.floor({same})", "rd.ceil({same})", "normal(rd.bitcast({alike}, {dtype}))"),
    *("rd.trunc({same})", "rd.sign({same})", "rd.copysign({same}, small({any}, {dtype}) - 7)"),
    "coarse(rd.{function}(small({any}, f32) / 16), {dtype})",
    "coarse(rd.{of_two}(small({any}, f32) - 7, small({twin}, f32) / 4), {dtype})",
    "small({any}, {dtype}) * small({twin}, {dtype}) + {same}",
    "rd.fma(small({any}, {dtype}), small({twin}, {dtype}), {same})",
    "(small({any}, {dtype}) - 7) // (small({twin}, {dtype}) - 5)",
)
#: These are not exact, so their results pass through `coarse`.
FUNCTIONS = ("expm1", "log10", "cbrt", "erfc", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "atanh")
ON_BOOLS = ("{same} & {twin}", "{same} | {twin}", "{same} ^ {twin}", "~{same}", "rd.where({flag}, {same}, {twin})")


class ArithmeticWriter(Writer):
    def literal(self, dtype):
        if dtype in FLOATS:
            return self.pick("1", "2.5", "-0.75", "0.1", "1000.0", "-3", "np.inf")
        highest = 2 ** (width(dtype) - (dtype[0] == "i")) - 1
        return self.pick(1, 2, 3, 7, 16, 100, highest, *(-1, -3, -highest - 1) * (dtype[0] == "i"))

    def typed(self, dtype, leaf, depth=2):
        """An expression of that type. `leaf(dtype)` gives an operand that holds nothing denormal."""
        if depth <= 0 or not self.choices.below(6):
            return leaf(dtype)

        def operand(*types):
            return lambda: self.typed(self.pick(*types), leaf, depth - 1)

        def alike():
            source = self.pick(*(other for other in TYPES if width(other) == width(dtype)))
            return f"bits({operand(source)()})" if source in FLOATS else operand(source)()

        fields = {"same": operand(dtype), "twin": operand(dtype), "any": operand(*TYPES), "flag": operand("bool")}
        casts = ["normal({any}.astype({dtype}))" if dtype in FLOATS else "rd.cast({any}, {dtype})"] * 5
        if dtype == "bool":
            left, right = self.pick(*operand_types(self.pick(*TYPES)))
            # Integers compare by value, and no type holds both a u64 and a negative number.
            right = left if "u64" in (left, right) and "i" in (left[0], right[0]) else right
            forms = [f"{{a}} {operator} {{b}}" for operator in ("<", "<=", ">", ">=", "==", "!=")] * 2
            forms += [*ON_BOOLS, "rd.isnan({real})", "rd.isfinite({real})", "{any} > 2", *casts[:2]]
            fields["real"] = operand(*FLOATS)
        else:
            left, right = self.pick(*operand_types(dtype))
            forms = [*COMMON, *CHOOSING, *casts, *(ON_FLOATS if dtype in FLOATS else ON_INTEGERS)]
            fields |= {"literal": lambda: self.literal(dtype), "count": lambda: self.between(0, width(dtype))}
            fields |= {"function": lambda: self.pick(*FUNCTIONS), "of_two": lambda: self.pick("atan2", "hypot")}
        return f"({self.form(*forms, a=operand(left), b=operand(right), alike=alike, dtype=dtype, **fields)})"

    @staticmethod
    def converted(text, source, dtype):
        if source == dtype:
            return text
        return f"normal(rd.cast({text}, {dtype}))" if dtype in FLOATS else f"rd.cast({text}, {dtype})"
