"""The expressions of tile kernels. A tile holds whole numbers under 16, so its sums are the same in any order."""

import itertools
import math

from .arithmetic import TYPES, ArithmeticWriter, operand_types

EXTENT = 40
VIEWS = (["[1, 2]", "[1, :, 2]"], ["[n]", "[:, 3]", "[2].T"], [""])
#: Functions for `rd.elementwise`, which diverge from one element to the next.
ELEMENT_STEPS = (
    "total += b",
    "if {test}:\n    return small(total, i32)",
    "total = total * 3 if {test} else x[1, b, total % 50].astype(i32)",
    "while total > b + 2:\n    total = total // 2\n    if {test}:\n        {jump}\n    total -= 1",
    "for k in range({span}):\n    if {test} or k == b:\n        {jump}\n    total += i32(k)",
    "if b != 0 and {test}:\n    total += 40 // b",
)


class TileValues(ArithmeticWriter):
    """`tiles` has the shape and type of each variable, and `tensors` the type of each tensor."""

    def shape(self):
        shape = ()
        for _ in range(self.pick(1, 2, 2, 2, 3)):
            shape = self.with_axis(shape, self.between(0, len(shape)))
        return shape

    def with_axis(self, shape, axis):
        """Large tiles are rare, since a Vulkan driver takes many seconds over them."""
        size = self.pick(*self.sizes)
        if size * math.prod(shape) > 1500 and not self.one_in(12):
            size = self.pick(2, 3)
        return *shape[:axis], size, *shape[axis:]

    def index(self):
        return f"{self.pick(*self.scalars)} + {self.between(-4, 3)}"

    def place(self, tensor, shape):
        offsets = "".join(self.form("0", "0", "{index}", "30", index=self.index) + ", " for _ in shape)
        return tensor + self.pick(*VIEWS[len(shape) - 1]), f"({offsets})"

    def any_type(self):
        return self.pick(*self.tensors.values())

    def tile(self, shape, dtype, depth=2):
        known = [name for name, (held, _) in self.tiles.items() if held == shape]
        if known and (depth <= 0 or self.choices.below(5) < 2):
            name = self.pick(*known)
            return name if self.tiles[name][1] == dtype else f"{name}.astype({dtype})"
        forms = [self.load]
        if depth > 0:
            forms += [self.combine, self.combine, self.move, self.move, self.fold, self.extreme, self.elementwise]
            forms += [self.product] * (0, 3, 1)[len(shape) - 1] + [self.ordered] * (math.prod(shape) < 2000)
        return f"({self.choices.together(lambda: self.pick(*forms)(shape, dtype, depth - 1))})"

    def load(self, shape, dtype, depth):
        tensor = self.pick(*[name for name, held in self.tensors.items() if held == dtype] * 2, *self.tensors)
        view, offsets = self.place(tensor, shape)
        tile = f"{view}.load({offsets}, {shape}, {self.between(0, 1 if self.tensors[tensor] == 'bool' else 3)})"
        return tile if self.tensors[tensor] == dtype else f"{tile}.astype({dtype})"

    def narrower(self, shape):
        """A shape that broadcasts to this one."""
        return tuple(self.pick(size, size, 1) for size in shape)[self.choices.below(len(shape)) :]

    def combine(self, shape, dtype, depth):
        left, right = self.pick(*operand_types(dtype))
        combined = self.form(
            *("{a} + {b}", "{a} * {b}", "rd.maximum({a}, {same})", "rd.where({b} > 6, {a}, {counting})"),
            a=lambda: self.tile(shape, left, depth),
            b=lambda: self.tile(self.narrower(shape), right, depth),
            same=lambda: self.tile(self.narrower(shape), left, depth),
            counting=f"rd.arange({shape[-1]}).astype({left})",
        )
        return f"small({combined}, {dtype})"

    def extreme(self, shape, dtype, depth):
        """Arithmetic on any values, brought back to small ones."""
        if math.prod(shape) > 2000:
            return self.load(shape, dtype, depth)

        def leaf(wanted):
            if self.one_in(4):
                return self.tile(shape, wanted, 0)
            view, offsets = self.place("z", shape)
            return self.converted(f"{view}.load({offsets}, {shape})", self.extreme_type, wanted)

        value = self.typed(self.pick(*[self.extreme_type] * 12, *TYPES), leaf)
        axis = self.choices.below(len(shape))
        folded = self.pick("", "", f".max({axis}, keepdims=True)", f".min({axis}, keepdims=True)")
        return f"rd.full({shape}, digest({value}{folded})).astype({dtype})"

    def elementwise(self, shape, dtype, depth):
        name = self.fresh("element")
        with self.function(f"@rd.func\ndef {name}(a, b, x, n):\n    total, b = i32(a), i32(b)"):
            for _ in range(self.pick(1, 2)):
                step = self.form(
                    *ELEMENT_STEPS,
                    test=lambda: self.pick("total % 3 == 1", "i32(a) > b", "n > 2", "b < total < 12"),
                    jump=lambda: self.pick("break", "continue", "return b"),
                    span=lambda: self.pick("n", "b % 4", "b, total % 9, 2", "total % 5, -1, -2"),
                )
                self.line(step)
            self.line("return small(total, i32)")
        a, b = self.tile(shape, self.any_type(), depth), self.tile(self.narrower(shape), self.any_type(), 0)
        return f"rd.elementwise({name}, {a}, {b}, x, n).astype({dtype})"

    def product(self, shape, dtype, depth):
        inner, (left, right) = self.pick(*self.sizes), self.pick(*operand_types(dtype))
        *batch, rows, columns = shape
        lefts, rights = self.pick((batch, batch), (batch, ()), ((), batch))
        first, second = (
            self.tile((*lefts, rows, inner), left, depth),
            self.tile((*rights, inner, columns), right, depth),
        )
        product = f"{first} @ {second}"
        # A product of unsigned tiles is signed.
        added = self.form("1", "{tile}", tile=lambda: self.tile(shape, "i32" if dtype[0] == "u" else dtype, 0))
        return f"small({product} + {added}, {dtype})"

    def move(self, shape, dtype, depth):
        axis = self.choices.below(len(shape))
        before, size, after, skip = shape[:axis], shape[axis], shape[axis + 1 :], ":, " * axis
        kind = self.pick("transpose", "transpose", "reshape", "interleave", "slice", "concatenate", "gather")
        if kind == "transpose":
            order = self.pick(*itertools.permutations(range(len(shape))))
            source = tuple(shape[order.index(at)] for at in range(len(shape)))
            return f"{self.tile(source, dtype, depth)}.transpose{order}"
        if kind == "reshape":
            return f"{self.tile(self.pick(shape[::-1], (math.prod(shape),)), dtype, depth)}.reshape({shape})"
        if kind == "interleave" and shape[-1] % (ways := self.pick(2, 2, 4)) == 0:
            parts = ", ".join(self.tile((*shape[:-1], shape[-1] // ways), dtype, 0) for _ in range(ways))
            return f"rd.stack(({parts}), -1).reshape({shape})"
        if kind == "slice" and size < 100:
            start, step = self.between(0, 3), self.pick(1, 1, 2, 3)
            source = self.tile((*before, start + size * step, *after), dtype, depth)
            return f"{source}[{skip}{start}::{step}][{skip}::{self.pick(1, -1)}]"
        if kind == "concatenate" and size > 1:
            cut = self.between(1, min(size - 1, 90))
            parts = ", ".join(self.tile((*before, part, *after), dtype, depth) for part in (cut, size - cut))
            return f"rd.concatenate(({parts}), {axis})"
        if max(shape[1:], default=0) > EXTENT:
            return self.load(shape, dtype, depth)
        rows = f"{self.tile(shape, self.any_type(), depth)}.astype(int)"
        return f"x[:, 1, 1].gather({rows}{self.pick('', ' * 4 - 3, 1')}).astype({dtype})"

    def ordered(self, shape, dtype, depth):
        """What depends on the order of the elements along an axis."""
        axis = self.choices.below(len(shape))
        longer = *shape[:axis], shape[axis] + self.pick(0, 3, 30), *shape[axis + 1 :]
        view, offsets = self.place("z", shape)
        result = self.form(
            *("rd.sort({tile}, {axis}, descending={flag})", "rd.argsort({extreme}, {axis}, descending={flag})"),
            "rd.topk({longer}, {size}, {axis}, largest={flag})[{part}]",
            "rd.take_along_axis({longer}, {tile}.astype(int) - 2, {axis})",
            "digest(rd.scan(compose, steps({tile}), {axis})[{part}])",
            tile=lambda: self.tile(shape, dtype, depth),
            longer=lambda: self.tile(longer, self.any_type(), depth),
            extreme=f"{view}.load({offsets}, {shape})",
            flag=lambda: self.pick(False, True),
            part=lambda: self.pick(1, 0),
            axis=axis,
            size=shape[axis],
        )
        return f"small({result}, {dtype})"

    def fold(self, shape, dtype, depth):
        if len(shape) == 3 or self.one_in(5):
            return f"small(rd.cumsum({self.tile(shape, dtype, depth)}, {self.choices.below(len(shape))}), {dtype})"
        axis = self.between(0, len(shape))
        source = self.tile(self.with_axis(shape, axis), self.any_type(), depth)
        if self.one_in(5):
            return f"digest(rd.reduce(compose, steps({source}), {axis})[1]).astype({dtype})"
        endings = (
            ".sum({axis})",
            ".astype(int).prod({axis})",
            ".max({axis})",
            ".min({axis})",
            ".argmax({axis})",
            "[{skip}{index}]",
            ".{truth}({axis})",
        )
        ending = self.form(*endings, axis=axis, skip=":, " * axis, index=self.index, truth=self.pick("any", "all"))
        return f"small({source}{ending}, {dtype})"
