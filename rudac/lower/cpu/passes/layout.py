"""Chooses the axis of each tile that runs along the vector lanes, and inserts a `relayout` where two choices meet.

Any choice gives right results. The one that is made has the least cost over the whole kernel.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from rudac.ir.accessors import Access, carried, launches
from rudac.ir.core import Block, Op, Program, Type, Value
from rudac.ir.ops import ELEMENTWISE
from rudac.ir.rewriter import Rewriter
from rudac.ir.transforms.disjoint_sets import DisjointSets
from rudac.lower.cpu.passes.layout_costs import CostModel, candidate_axes
from rudac.lower.cpu.passes.minimise import Cost, Variable, minimise
from rudac.lower.cpu.passes.nests import interpose
from rudac.targets.cpus import Cpu

#: How often a region is guessed to run, each time that its op does.
_REGION_FREQUENCY = {"for": 16.0, "if": 0.5}


def choose_layouts(program: Program, cpu: Cpu) -> None:
    model = CostModel(cpu.lanes)
    for launch in launches(program):
        _Assignment(launch.body, model).apply()
        _Relayouts(model).insert(Rewriter(launch.body))


def _tiles(values: Iterable[Value]) -> list[Value]:
    return [value for value in values if value.type.is_tile]


def _same_layout(op: Op) -> list[list[Value]]:
    """Lists of tiles that have to share their lane axis."""
    if op.name in ELEMENTWISE or op.name in ("cumsum", "concat", "take", "sort", "materialise", "store"):
        return [_tiles([*op.results, *op.args])]
    if op.name == "scatter":
        return [[arg for arg in _tiles(op.args) if arg.shape == Access(op).tile.shape]]
    if op.name == "insert":
        return [[op.result, op.args[0]]]
    return [_tiles(item.values) for item in carried(op)]


class _Term(NamedTuple):
    """A term of the total cost. `cost` takes the lane axis of each of the tiles."""

    tiles: list[Value]
    frequency: float
    cost: Callable[..., float]


class _Assignment:
    """Sets each tile's lane axis. The variables of the problem are the groups of tiles that have to share one."""

    def __init__(self, body: Block, model: CostModel) -> None:
        self._body = body
        self._model = model
        self._groups = DisjointSets[Value]()
        for op in body.walk():
            for tiles in _same_layout(op):
                for tile in tiles:
                    self._groups.union(tiles[0], tile)
        #: How often each value is guessed to be computed.
        self._frequencies: dict[Value, float] = {}
        self._terms = list(self._terms_in(body, frequency=1))

    def apply(self) -> None:
        tiles = _tiles(self._frequencies)
        options: dict[Variable, list[int]] = {}
        for tile in tiles:
            group = self._groups.find(tile)
            options[group] = sorted({*options.get(group, ()), *candidate_axes(tile.shape)}, reverse=True)
        chosen = minimise(options, [self._tabulate(term, options) for term in self._terms])
        for tile in tiles:
            tile.type = replace(tile.type, lanes=chosen[self._groups.find(tile)])
        for op in self._body.walk():
            if op.name == "dot" and self._prefers_inner_products(op):
                op.attrs["inner_product"] = True

    def _terms_in(self, block: Block, frequency: float) -> Iterator[_Term]:
        self._frequencies.update(dict.fromkeys(block.params, frequency))
        for op in block.ops:
            self._frequencies.update(dict.fromkeys(op.results, frequency))
            for region in op.regions:
                yield from self._terms_in(region, frequency * _REGION_FREQUENCY[op.name])
            if not op.regions:
                yield from self._terms_of(op, frequency)

    def _terms_of(self, op: Op, frequency: float) -> Iterator[_Term]:
        model = self._model
        results = _tiles(op.results)
        if results:
            yield _Term(results, frequency, partial(model.result, op))
        if op.name in ("reduce", "extract", "insert"):
            part = op.args[1] if op.name == "insert" else op.result
            yield _Term(_tiles([op.args[0], part]), frequency, partial(model.along_axis, op))
        elif op.name == "dot":
            for position, arg in enumerate(op.args):
                yield _Term([arg, op.result], frequency, partial(model.dot_operand, op, position, self._share(arg, op)))
        elif op.name not in ELEMENTWISE:
            for position, arg in enumerate(op.args):
                if arg.type.is_tile:
                    # A relayout is hoisted out of the loops that the operand does not change in.
                    hoisted_frequency = min(frequency, self._frequencies[arg])
                    yield _Term([arg, *results], hoisted_frequency, partial(model.operand, op, position))

    def _share(self, operand: Value, user: Op) -> float:
        """How often an operand is relaid for each time that its user runs."""
        return min(1, self._frequencies[operand] / self._frequencies[user.result])

    def _tabulate(self, term: _Term, options: dict[Variable, list[int]]) -> Cost:
        variables = tuple(self._groups.find(tile) for tile in term.tiles)
        rows = itertools.product(*(options[variable] for variable in variables))
        return Cost(variables, {row: term.frequency * term.cost(*row) for row in rows})

    def _prefers_inner_products(self, dot: Op) -> bool:
        """Whether those are what the cost of the operand that gives vectors came from."""
        result_lanes = dot.result.type.lanes
        assert result_lanes is not None
        position = result_lanes  # The left operand has the result's axis 0, and the right one its axis 1.
        operand = dot.args[position]
        lanes = operand.type.lanes
        assert lanes is not None
        best = self._model.dot_operand(dot, position, self._share(operand, dot), lanes, result_lanes)
        return best == self._model.inner_product(dot, position, lanes, result_lanes)


class _Relayouts:
    """Inserts a `relayout` for each operand whose lane axis is not the one that its op requires."""

    def __init__(self, model: CostModel) -> None:
        self._model = model
        self._defining_block: dict[Value, Block] = {}
        self._inserted: dict[tuple[Block, Value, Type], Value] = {}

    def insert(self, rewriter: Rewriter) -> None:
        block = rewriter.block
        self._defining_block.update(dict.fromkeys(block.params, block))
        for op in rewriter:
            self._defining_block.update(dict.fromkeys(op.results, block))
            for region in op.regions:
                self.insert(Rewriter(region, parent=rewriter))
            result_lanes = op.results[0].type.lanes if op.results else None
            for position, arg in enumerate(op.args):
                required = self._model.required_lanes(op, position, result_lanes) if arg.type.is_tile else None
                if required is not None and required != arg.type.lanes:
                    op.args[position] = self._relayout(arg, required, rewriter)
            if op.name in ("load", "gather"):
                self._load_along_memory(op, rewriter)

    def _load_along_memory(self, op: Op, rewriter: Rewriter) -> None:
        """A tile is loaded with its lanes along the tensor's rows, and then relaid."""
        axis = self._model.memory_axis(op, op.result)
        if axis is not None and axis != op.result.type.lanes:
            interpose(rewriter, "relayout")
            op.result.type = replace(op.result.type, lanes=axis)

    def _relayout(self, tile: Value, lanes: int, user: Rewriter) -> Value:
        """It goes as late as possible, but outside every loop that the tile does not change in."""
        place = enclosing = user
        while enclosing.block is not self._defining_block[tile]:
            assert enclosing.parent
            enclosing = enclosing.parent
            if enclosing.op.name == "for":
                place = enclosing
        type = replace(tile.type, lanes=lanes)
        key = (place.block, tile, type)
        if key not in self._inserted:
            self._inserted[key] = place.value("relayout", [tile], type)
        return self._inserted[key]
