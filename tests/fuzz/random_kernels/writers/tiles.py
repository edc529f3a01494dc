"""Writes tile kernels. Each cube has a part of `out` to itself, leaves its tiles in `kept`, and updates `tally`."""

from .arithmetic import FLOATS, TYPES
from .tile_values import EXTENT, TileValues

SIZES = (1, 2, 3, 5, 8, 13, 16, 19, 32, 35)
STATE = "x, y, z, out, kept, tally, n"
HEAD = """@rd.launch
def kernel(x: rd.Tensor, y: rd.Tensor, z: rd.Tensor, outs: rd.Mut[rd.Tensor], kept: rd.Mut[rd.Tensor],
           tally: rd.Mut[rd.Tensor], n: int):
    out, count = outs[rd.CUBE_POS], rd.CUBE_POS_Y"""
RUN = """def run(device):
    cubes, numbers, results = {cubes}, np.random.default_rng({seed}), []
    count = int(np.prod(cubes))
    for n, shape, short in (3, ({extent}, {extent}, {extent}), 0), {ragged}:
        x, y, z = smalls(numbers, shape, {x}), smalls(numbers, shape, {y}){layout}, extremes(numbers, shape, {z})
        outs = smalls(numbers, (count, *shape), {out})
        kept = np.zeros(({slots}, *np.maximum(np.array({largest}) * (count, 1, 1) - short, 1)), numpy_type({x}))
        tally = smalls(numbers, (3 + count, *shape), {tally})
        kernel(x, y, z, outs, kept, tally, n, cubes=cubes, device=device)
        results += [outs, kept, tally]
    return results"""


class TileWriter(TileValues):
    def __init__(self, choices):
        super().__init__(choices)
        self.sizes, first = [self.pick(*SIZES) for _ in range(3)], self.pick(*TYPES, *FLOATS)
        self.tensors = {"x": first} | {name: self.pick(*[first] * 8, *TYPES) for name in ("y", "out")}
        self.extreme_type = self.pick(*TYPES)
        self.tiles, self.scalars, self.kept = {}, ["n", "rd.CUBE_POS", "count"], []
        self.room, self.in_loop, self.returning = 2, False, "return"

    def inside(self, head, *scalars, **state):
        return self.nested(head, tiles=dict(self.tiles), scalars=[*self.scalars, *scalars], room=self.room - 1, **state)

    def variable(self):
        name = self.pick(*self.tiles)
        return name, *self.tiles[name]

    def condition(self):
        return self.form(
            *("{index} > 2", "{tile}.astype(int).sum() % 2 == 0", "{tile}.astype(int).sum() % 3 == 0"),
            *("({tile} > 13).any() and {index} != 1", "x[1, {index}, 2] > 7", "x.shape[1] < 35"),
            tile=lambda: self.pick(*self.tiles),
            index=self.index,
        )

    def define(self):
        shape = self.variable()[1] if self.tiles and self.one_in(2) else self.shape()
        name, dtype = self.fresh("t"), self.any_type()
        self.line(f"{name} = {self.tile(shape, dtype)}")
        self.tiles[name] = shape, dtype

    def update(self):
        name, shape, dtype = self.variable()
        self.line(f"{name} = small({self.pick('', f'{name} + ')}{self.tile(shape, dtype)}, {dtype})")

    def swap(self):
        name, shape, dtype = self.variable()
        other = self.pick(*(other for other, held in self.tiles.items() if held == (shape, dtype)))
        self.line(f"{name}, {other} = {other}, {name}{'.T' * (shape == shape[::-1])}")

    def insert(self):
        name, shape, dtype = self.variable()
        axis = self.choices.below(len(shape))
        rest = shape[:axis] + shape[axis + 1 :]
        self.line(f"{name} = rd.maximum({name}, {name})")
        self.line(f"{name}[{':, ' * axis}{self.index()}] = {self.tile(rest, dtype, 1) if rest else f'{name}.max()'}")

    def store(self):
        name, shape, dtype = self.variable()
        view, offsets = self.place("out", shape)
        mask = self.form("None", "None", "{tile} > 3", "n > 0", tile=lambda: self.tile(shape, self.any_type(), 0))
        wanted = self.tensors["out"]
        is_implicit = wanted in FLOATS or (dtype not in FLOATS and wanted != "bool")
        self.line(f"{view}.store({offsets}, {name}{'' if is_implicit else f'.astype({wanted})'}, {mask})")

    def scatter(self):
        name, shape, _ = self.variable()
        view, _ = self.place("out", shape)
        rows = f"rd.arange({shape[0]}) * {self.pick(1, 3, -2)} + {self.index()}"
        self.line(f"{view}.scatter({rows}, {name}.astype(out.dtype), {self.pick('None', f'{name} > 3')})")

    def update_atomically(self):
        """Each of the first three parts of `tally` has one kind of update, so their order does not matter."""
        name, shape, _ = self.variable()
        part = self.choices.below(3)
        view, offsets = self.place(f"tally[{part}]", shape)
        line = self.form(
            "{view}.atomic_{kind}({offsets}, {tile}, {mask})",
            "{sums}.scatter_add({rows}.astype(int) * 3 - 2, {tile}, {mask})",
            "tally[0, 1].scatter_add(({name}.astype(int), {name}.astype(int) // 2), 1)",
            "rd.atomic_{kind}(tally, ({part}, 1, {index}, 2), {tile}.max())",
            "count = int(rd.atomic_add(tally, (3 + rd.CUBE_POS, 0, 0, 0), {tile}.max())) % 5",
            *("assert {index} < 5", "assert {name}.astype(int).sum() % 7 != 3"),
            **{"view": view, "offsets": offsets, "name": name, "part": part, "kind": ("add", "min", "max")[part]},
            sums=lambda: self.place("tally[0]", shape)[0],
            rows=lambda: self.tile(shape[:1], self.any_type(), 0),
            tile=f"{name}.astype(tally.dtype)",
            mask=lambda: self.pick("None", f"{name} < 12", "n > 0"),
            index=self.index,
        )
        self.line(line)

    def count(self):
        name, shape, _ = self.variable()
        self.line(
            f"count = (count + int({name}{self.pick('.max()', '.astype(int).sum()', str([0] * len(shape)))})) % 5"
        )

    def accumulate(self):
        """A loop of products whose loads follow its index, which a GPU starts ahead of time if they are aligned."""
        name, index, dtype = self.fresh("t"), self.fresh("k"), self.tensors["x"]
        rows, depth, columns = (self.pick(8, 16, 16, 24, 32, self.sizes[0]) for _ in range(3))

        def operand(size):
            view = self.pick("x[1]", "x[n]", "x[:, 2]", "y[1]", "x[2, :, 1:]", "x[3, :37, :35]")
            forms = f"(0, {index}), ({size}, {depth}))", f"({index}, {self.pick(0, 8, 16)}), ({depth}, {size})).T"
            return f"{view}.load({self.pick(*forms)}.astype({dtype})"

        self.line(f"{name} = rd.zeros(({rows}, {columns}), (rd.zeros((1, 1), {dtype}) @ rd.zeros(1, {dtype})).dtype)")
        self.line(f"for {index} in range({self.pick(0, 0, -8, 3)}, n * {self.pick(0, 5, 16)}, {self.pick(8, depth)}):")
        self.line(f"    {name} += {operand(rows)} @ ({operand(columns)}).T")
        if self.one_in(5):
            self.line(f"    if {name}.max() > 900:\n        break")
        self.line(f"{name} = ({name} % 16).astype({dtype})")
        self.tiles[name] = (rows, columns), dtype

    def multiply_rows(self):
        """A loop of products with gathered rows, which a CPU may read in place, prefetch, and store in place."""
        index, picked, rows = self.fresh("k"), self.fresh("picked"), self.fresh("rows")
        height, depth = self.pick(1, 3, 4, 8), self.pick(3, 4, 8, 8, 13, 16)
        view, offsets = self.place("out", (height, EXTENT))
        with self.inside(f"for {index} in range({self.pick('n', '2', 'count')}):", index):
            source = self.pick(f"x[{index}]", f"x[:, {index}]", "y[1]", "x")
            chosen = self.pick(f"rd.arange({depth})", f"{self.tile((depth,), self.any_type(), 0)}.astype(int)")
            self.line(f"{picked} = {chosen} * {self.pick(1, 3)} + {self.pick('-2', 'n', index)}")
            key = f"({picked}, {picked} // 2)" if source == "x" else picked
            if self.one_in(2):
                self.line(f"rd.prefetch({source}, {key})")
            self.line(f"{rows} = {source}.gather({key}, {self.between(0, 1)}).astype(f32)")
            product = f"{self.tile((height, depth), self.any_type(), 0)}.astype(f32) @ {rows}"
            earlier = f"{view}.load({self.pick(offsets, offsets, '(1, 0)')}, ({height}, {rows}.shape[1])).astype(f32)"
            self.line(f"{view}.store({offsets}, (({earlier} + {product}).astype(i32) & 15).astype(out.dtype))")

    def loop(self):
        index = self.fresh("k")
        if is_while := self.one_in(3):
            self.line(f"{index} = {self.pick('0', 'rd.CUBE_POS')}")
            head = self.form("while {i} < n:", "while {i} < 3 and not ({flag}):", i=index, flag=self.condition)
        else:
            span = self.pick(f"n - {self.between(0, 3)}", "rd.CUBE_POS, 3", "count, -1, -2", "0, len(x), 16")
            head = f"for {index} in range({span}):"
        with self.inside(head, index, in_loop=True):
            if is_while:
                self.line(f"{index} += 1")
            self.block(self.pick(1, 2, 3))

    def branch(self):
        for head in (f"if {self.condition()}:", "else:")[: self.pick(1, 2)]:
            with self.inside(head):
                self.block(self.pick(1, 2))

    def leave(self):
        with self.inside(f"if {self.condition()}:"):
            word = self.pick(self.returning, *("break", "continue") * 2 * self.in_loop)
            if word == "return":
                self.keep(self.pick(*self.tiles))
            self.line(word)

    def call(self):
        """A new function of all the variables, which may return early."""
        names = ", ".join([*self.tiles, "count"])
        call = f"{self.fresh('function')}({', '.join([STATE, names, *self.scalars[3:]])})"
        state = {"tiles": dict(self.tiles), "in_loop": False, "returning": f"return {names}"}
        with self.function(f"@rd.func\ndef {call}:", room=self.room - 1, **state):
            self.leave()
            self.block(2)
            self.line(self.returning)
        self.line(f"{names} = {call}")

    def keep(self, name):
        shape = self.tiles[name][0]
        view = f"kept[{len(self.kept)}, :{', :' * (len(shape) - 1)}{', 0' * (3 - len(shape))}]"
        self.line(f"{view}.store((rd.CUBE_POS * {shape[0]}, {'0, ' * (len(shape) - 1)}), {name}.astype(kept.dtype))")
        self.kept.append((*shape, 1, 1)[:3])

    def statements(self):
        forms = [self.count, self.define, self.update, self.update, self.swap, self.insert, self.store, self.accumulate]
        forms += [self.scatter, self.update_atomically, self.update_atomically, self.multiply_rows]
        forms += [self.leave] * (1 + 2 * self.in_loop)
        return forms + [self.loop, self.loop, self.loop, self.branch, self.call] * (self.room > 0)

    def source(self):
        with self.function(HEAD):
            self.choices.together(self.define)
            self.choices.together(lambda: self.pick(lambda: None, *[self.define] * 4)())
            self.block(4)
            for name in self.tiles:
                self.keep(name)
        ragged = self.pick(2, 5, 0), tuple(self.pick(37, 4, 17, 33, 9, 48) for _ in range(3)), self.between(0, 3)
        settings = {"cubes": self.pick(1, 2, 3, (2, 2)), "layout": self.pick("", ".T", "[::-1, :, ::2]")}
        settings |= {"slots": len(self.kept), "largest": tuple(map(max, zip(*self.kept, strict=True)))}
        settings |= {"seed": self.choices.below(99), "ragged": ragged, "z": self.extreme_type, "extent": EXTENT}
        settings["tally"] = self.pick("i32", "f32", "u32")
        return self.module(RUN.format(**settings, **self.tensors))
