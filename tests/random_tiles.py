"""Writes random tile kernels. Their values are small whole numbers, so every type computes them exactly.

`python tests/random_tiles.py FIRST LAST [DEVICE]` compares those seeds with the interpreter. A target such as
`cuda:sm_80` stands for the interpreter running that GPU's code.
"""

import importlib.util
import random
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np

import rudac as rd
from rudac.lower.targets import TARGETS
from rudac.runtime.devices import host_target

SIZES = (1, 2, 3, 5, 8, 13, 16, 19, 32, 35)
SHAPES_OF_TARGETS = [(target.lanes, target.rows, target.columns) for target in TARGETS.values()]
EXTENT = 40


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.sizes = self.random.sample(SIZES, 3)
        self.lines, self.indent, self.tiles, self.scalars, self.count = [], "    ", {}, ["n"], 0

    def line(self, text):
        self.lines.append(self.indent + text)

    def shape(self):
        return tuple(self.random.choices(self.sizes, k=self.random.choice((1, 2, 2, 2, 3))))

    def index(self):
        return f"{self.random.choice(self.scalars)} + {self.random.randint(-4, 3)}"

    def place(self, tensor, shape):
        view = tensor + self.random.choice((["[1, 2]", "[1, :, 2]"], ["[n]", "[:, 3]", "[2].T"], [""])[len(shape) - 1])
        return view, "(" + "".join(self.random.choice(("0", "0", self.index(), "30")) + ", " for _ in shape) + ")"

    def tile(self, shape, depth=2):
        """An expression of that shape."""
        known = [name for name, held in self.tiles.items() if held == shape]
        if known and (depth <= 0 or self.random.random() < 0.4):
            return self.random.choice(known)
        forms = [self.load] if depth <= 0 else [self.load, self.combine, self.combine, self.move, self.move, self.fold]
        return f"({self.random.choice(forms + [self.product] * 2 * (depth > 0 and len(shape) == 2))(shape, depth - 1)})"

    def load(self, shape, depth):
        view, offsets = self.place(self.random.choice(("x", "x", "y", "out")), shape)
        return f"{view}.load({offsets}, {shape}, {self.random.randint(0, 3)})"

    def combine(self, shape, depth):
        other = tuple(self.random.choice((size, size, 1)) for size in shape)
        a, b = self.tile(shape, depth), self.tile(other[self.random.randrange(len(shape)) :], depth)
        counting = f"rd.arange({shape[-1]}).astype(x.dtype)"
        forms = f"{a} + {b}", f"{a} * {b}", f"rd.maximum({a}, {b})", f"rd.where({b} > 6, {a}, {counting})"
        return f"small({self.random.choice(forms)}, x)"

    def product(self, shape, depth):
        inner = self.random.choice(self.sizes)
        product = f"{self.tile((shape[0], inner), depth)} @ {self.tile((inner, shape[1]), depth)}"
        return f"small({product} + {self.random.choice(('1', self.tile(shape, 0)))}, x)"

    def move(self, shape, depth):
        axis = self.random.randrange(len(shape))
        before, size, after, skip = shape[:axis], shape[axis], shape[axis + 1 :], ":, " * axis
        kind = self.random.choice(("transpose", "transpose", "reshape", "slice", "concatenate", "gather"))
        if kind == "transpose":
            order = self.random.sample(range(len(shape)), len(shape))
            return f"{self.tile(tuple(shape[order.index(at)] for at in range(len(shape))), depth)}.transpose(*{order})"
        if kind == "reshape":
            return f"{self.tile(self.random.choice((shape[::-1], (int(np.prod(shape)),))), depth)}.reshape({shape})"
        if kind == "slice" and size < 100:
            start, step = self.random.randint(0, 3), self.random.choice((1, 1, 2))
            source = self.tile((*before, start + size * step, *after), depth)
            return f"{source}[{skip}{start}::{step}][{skip}::{self.random.choice((1, -1))}]"
        if kind == "concatenate" and size > 1:
            cut = self.random.randrange(1, size)
            parts = ", ".join(self.tile((*before, part, *after), depth) for part in (cut, size - cut))
            return f"rd.concatenate(({parts}), {axis})"
        if max(shape[1:], default=0) > EXTENT:
            return self.load(shape, depth)
        view = f"x[{', '.join([':', *(f':{size}' for size in shape[1:]), '1', '1'][:3])}]"
        rows = f"{self.tile(shape[:1], depth)}.astype(int) * 4 - 3"
        return (
            f"{view}.gather({rows}, 2)"
            if len(shape) == 1
            else f"x[:, 1, 1].gather({self.tile(shape, depth)}.astype(int))"
        )

    def fold(self, shape, depth):
        axis = self.random.randrange(len(shape))
        if len(shape) == 3 or self.random.random() < 0.2:
            return f"small(rd.cumsum({self.tile(shape, depth)}, {axis}), x)"
        axis = self.random.randint(0, len(shape))
        source = self.tile((*shape[:axis], self.random.choice(self.sizes), *shape[axis:]), depth)
        ending = self.random.choice(
            (f".sum({axis})", f".max({axis})", f".min({axis})", f"[{':, ' * axis}{self.index()}]")
        )
        return f"small({source}{ending}, x)"

    def nested(self, header, depth, *scalars):
        self.line(header)
        outer = self.indent, dict(self.tiles), self.scalars
        self.indent, self.scalars = self.indent + "    ", [*self.scalars, *scalars]
        for _ in range(self.random.randint(1, 3)):
            self.statement(depth - 1)
        self.indent, self.tiles, self.scalars = outer

    def store(self, name):
        view, offsets = self.place("out", self.tiles[name])
        mask = self.random.choice(("None", "None", f"{self.tile(self.tiles[name], 0)} > 3", "n > 0"))
        self.line(f"{view}.store({offsets}, {name}, {mask})")

    def accumulate(self):
        """A loop of products whose loads follow its index, which a GPU starts ahead of time if they are aligned."""
        choose, name, index = self.random.choice, f"t{self.count}", f"i{self.count}"
        rows, depth, columns = (choose((8, 16, 16, 24, 32, *self.sizes[:1])) for _ in range(3))

        def operand(size):
            view = choose(("x[1]", "x[n]", "x[:, 2]", "y[1]", "x[2, :, 1:]", "x[3, :37, :35]"))
            forms = f"(0, {index}), ({size}, {depth}))", f"({index}, {choose((0, 8, 16))}), ({depth}, {size})).T"
            return f"{view}.load({choose(forms)}"

        self.line(
            f"{name} = rd.zeros(({rows}, {columns}), (x.load((0, 0, 0), (1, 1, 1))[0] @ rd.zeros(1, x.dtype)).dtype)"
        )
        self.line(f"for {index} in range({choose((0, 0, -8, 3))}, n * {choose((0, 5, 16))}, {choose((8, depth))}):")
        self.line(f"    {name} += {operand(rows)} @ ({operand(columns)}).T")
        if self.random.random() < 0.2:
            self.line(f"    if {name}.max() > 900:")
            self.line("        break")
        self.line(f"{name} = ({name} % 16).astype(x.dtype)")
        self.tiles[name] = rows, columns

    def statement(self, depth):
        self.count += 1
        kinds = ["define", "update", "update", "swap", "insert", "store", "accumulate"] + ["loop", "loop", "branch"] * (
            depth > 0
        )
        kind = self.random.choice(kinds) if len(self.tiles) > 1 else "define"
        name, shape = self.random.choice([*self.tiles.items()] or [("", ())])
        if kind == "define":
            shape = self.random.choice((shape, ())) or self.shape()
            self.line(f"t{self.count} = {self.tile(shape)}")
            self.tiles[f"t{self.count}"] = shape
        elif kind == "update":
            self.line(f"{name} = small({self.random.choice(('', f'{name} + '))}{self.tile(shape)}, x)")
        elif kind == "swap":
            other = self.random.choice([other for other, held in self.tiles.items() if held == shape])
            self.line(f"{name}, {other} = {other}, {name}{'.T' * (shape == shape[::-1])}")
        elif kind == "insert":
            axis = self.random.randrange(len(shape))
            rest = shape[:axis] + shape[axis + 1 :]
            self.line(f"{name} = {name} + 0")
            self.line(f"{name}[{':, ' * axis}{self.index()}] = {self.tile(rest, 1) if rest else f'{name}.max()'}")
        elif kind == "accumulate":
            self.accumulate()
        elif kind == "store":
            self.store(name)
        elif kind == "loop":
            self.nested(f"for i{self.count} in range(n - {self.random.randint(0, 3)}):", depth, f"i{self.count}")
        else:
            self.nested(f"if {name}.astype(int).sum() % 2 == 0:", depth)
            if self.random.random() < 0.5:
                self.nested("else:", depth)

    def source(self):
        for _ in range(7):
            self.statement(2)
        for at, name in enumerate(self.tiles):
            self.line(f"kept[{at}{', 0' * (3 - len(self.tiles[name]))}].store({(0,) * len(self.tiles[name])}, {name})")
        header = [
            "import rudac as rd",
            "@rd.func",
            "def small(tile, like):",
            "    return (tile.astype(rd.i32) & 15).astype(like.dtype)",
            "@rd.launch",
            "def kernel(x: rd.Tensor, y: rd.Tensor, out: rd.Mut[rd.Tensor], kept: rd.Mut[rd.Tensor], n: int):",
        ]
        return "\n".join([*header, *self.lines, ""])


def compare(seed, folder, device="cpu"):
    """Vector widths and blocks take turns, whatever this machine's own are: the code is right at any width."""
    path = Path(folder, f"random_{seed}.py")
    path.write_text(Writer(seed).source())
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    half = ml_dtypes.bfloat16 if seed % 2 else np.float16
    dtype = (np.float32, np.int32, half, np.float64, np.uint8, np.float32, np.int64, half, half)[seed % 9]
    x, y, out = np.random.default_rng(seed).integers(0, 16, (3, EXTENT, EXTENT, EXTENT)).astype(dtype)
    y, results = (y.T, y[::-1, :, ::2])[seed % 2], []
    lanes, rows, columns = SHAPES_OF_TARGETS[seed // 2 % 3]
    reshaped = replace(TARGETS[host_target()], lanes=lanes, rows=rows, columns=columns)
    with mock.patch.dict(TARGETS, {host_target(): reshaped}):
        for place in (rd.device("interpret", strict=False), device):
            results.append((out.copy(), np.zeros((7, EXTENT, EXTENT, EXTENT), dtype)))
            module.kernel(x, y, *results[-1], 3, cubes=1, device=place)
    for wanted, found in zip(*results, strict=True):
        np.testing.assert_array_equal(found, wanted, err_msg=path.read_text())


if __name__ == "__main__":
    name = sys.argv[3] if sys.argv[3:] else "cpu"
    device = rd.device("interpret", target=name) if ":" in name else name
    with tempfile.TemporaryDirectory() as scratch:
        for number in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
            print(number, flush=True)
            compare(number, scratch, device)
