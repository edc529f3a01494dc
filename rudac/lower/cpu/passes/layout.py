"""Chooses the axis of each tile that runs along the vector lanes, and inserts a `relayout` where two choices meet.

Any choice gives right results. Costs count vector instructions.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial

from rudac.ir.core import Block, Op, Program, Value
from rudac.ir.ops import ELEMENTWISE, axis_map, carried, interleaves, view_of
from rudac.lower.cpu.passes.choices import Cost, cheapest
from rudac.lower.cpu.passes.nests import follow_with
from rudac.lower.passes.groups import Groups
from rudac.targets.cpus import Target

#: How often a region is guessed to run, each time that its op does.
_TRIPS = {"for": 16.0, "if": 0.5, "launch": 1.0}
_TRANSPOSE, _FOLD_LANES = 4, 6


def _options(shape: tuple[int, ...]) -> list[int]:
    return [axis for axis in reversed(range(len(shape))) if shape[axis] > 1] or [len(shape) - 1]


def _vectors(shape: tuple[int, ...], axis: int, width: int) -> int:
    return math.prod(shape) // shape[axis] * -(-shape[axis] // width)


def _memory_axis(op: Op, tile: Value, width: int) -> int | None:
    """The axis along which a memory op moves whole vectors, unless it is so short that gathering is as good."""
    unit, skipped = view_of(op.args[0]).unit_axis, len(tile.shape) - len(op.args[0].shape)
    if unit is None or (op.name == "gather" and unit == 0) or 2 * tile.shape[unit + skipped] < width:
        return None
    return unit + skipped


def _wanted(op: Op, position: int, lanes: int | None, width: int) -> int | None:
    """The lanes that an operand should have, given those of the result. None if any will do."""
    operand = op.args[position]
    if op.name == "store":
        return _memory_axis(op, operand, width)
    if op.name == "dot" and op.attrs.get("thin"):
        return 1 - position
    if op.name == "dot":
        return lanes if position == lanes and operand.shape[lanes] > 1 else None
    if op.name not in ("transpose", "broadcast", "reshape", "slice") or lanes is None:
        return None
    if interleaves(op):
        return len(operand.shape) - 2
    axes = axis_map(op)
    axis = _options(operand.shape)[0] if axes is None else axes[lanes]
    return axis if axis is not None and operand.shape[axis] > 1 else None


def _transposing(tile: Value, wanted: int | None, lanes: int, width: int) -> float:
    if wanted in (None, lanes):
        return 0
    return _TRANSPOSE * _vectors(tile.shape, lanes, width) * max(1, width / tile.shape[wanted])


def _work(op: Op, width: int, lanes: int) -> float:
    """The cost of an op whose result has these lanes."""
    shape = op.result.shape
    vectors = _vectors(shape, lanes, width)
    if op.name == "dot":
        # With one vector to a row, every multiplication needs a load of its own.
        return vectors * op.args[0].shape[1] * (1.5 if shape[lanes] <= width else 1)
    if op.name in ("load", "gather"):
        return vectors + _transposing(op.result, _memory_axis(op, op.result, width), lanes, width)
    if op.name == "reshape" and axis_map(op) is None and lanes != _options(shape)[0]:
        return vectors * width
    if op.name == "cumsum" and op.attrs["axis"] == lanes:
        return vectors * _FOLD_LANES
    return vectors if op.name in ELEMENTWISE else 0


def _dropping(op: Op, whole: Value, width: int, lanes: int, part_lanes: int | None = None) -> float:
    """The cost of an op between a tile and something without one of its axes."""
    axis = op.attrs["axis"]
    reading = _vectors(whole.shape, lanes, width) if op.name == "reduce" else 0
    matches = lanes != axis and part_lanes == lanes - (lanes > axis)
    each = 0 if matches else _FOLD_LANES if op.name == "reduce" and lanes == axis else 1
    return reading + each * math.prod(whole.shape) // whole.shape[axis]


def _use(op: Op, position: int, width: int, lanes: int, result_lanes: int | None = None) -> float:
    return _transposing(op.args[position], _wanted(op, position, result_lanes, width), lanes, width)


def _thinning(op: Op, position: int, lanes: int, result_lanes: int, width: int) -> float:
    """The cost of adding up across lanes instead, where a product's operand has vectors along the depth."""
    is_possible = position == result_lanes != lanes and min(op.args[position].shape) >= width
    return math.prod(op.result.shape) if is_possible and op.result.dtype.itemsize == 4 else math.inf


def _multiplying(op: Op, position: int, share: float, width: int, lanes: int, result_lanes: int) -> float:
    """An operand that is made outside a loop is transposed there, for a `share` of the cost."""
    transposing = share * _use(op, position, width, lanes, result_lanes)
    return min(transposing, _thinning(op, position, lanes, result_lanes, width))


def _tiles(values: list[Value]) -> list[Value]:
    return [value for value in values if value.type.is_tile]


def _terms(
    block: Block, weight: float, weights: dict[Value, float], width: int
) -> Iterator[tuple[list[Value], float, Callable[..., float]]]:
    """Each term of the total cost: the tiles whose lanes decide it, how often it is paid, and what it costs."""
    weights.update(dict.fromkeys(block.params, weight))
    for op in block.ops:
        weights.update(dict.fromkeys(op.results, weight))
        for region in op.regions:
            yield from _terms(region, weight * _TRIPS[op.name], weights, width)
        if op.regions:
            continue
        results = _tiles(op.results)
        if results:
            yield results, weight, partial(_work, op, width)
        if op.name in ("reduce", "extract", "insert"):
            part = op.args[1] if op.name == "insert" else op.result
            yield _tiles([op.args[0], part]), weight, partial(_dropping, op, op.args[0], width)
        elif op.name not in ELEMENTWISE:
            for position, arg in enumerate(op.args):
                if op.name == "dot":
                    yield (
                        [arg, *results],
                        weight,
                        partial(_multiplying, op, position, min(1, weights[arg] / weight), width),
                    )
                elif arg.type.is_tile:
                    yield [arg, *results], min(weight, weights[arg]), partial(_use, op, position, width)


def _alike(op: Op) -> list[list[Value]]:
    """Lists of tiles that have to share their lanes."""
    if op.name in ELEMENTWISE or op.name in ("cumsum", "concat", "keep", "store"):
        return [_tiles(op.results + op.args)]
    return [[op.result, op.args[0]]] if op.name == "insert" else [_tiles(web) for web in carried(op)]


def _choose(body: Block, width: int) -> None:
    groups = Groups[Value]()
    for op in body.walk():
        for tiles in _alike(op):
            for tile in tiles:
                groups.join(tiles[0], tile)
    weights: dict[Value, float] = {}
    terms, costs = list(_terms(body, 1, weights, width)), []
    options: dict[Hashable, list[int]] = {}
    for tile in _tiles(list(weights)):
        options[groups[tile]] = sorted({*options.get(groups[tile], ()), *_options(tile.shape)}, reverse=True)
    for tiles, weight, cost in terms:
        rows = itertools.product(*(options[groups[tile]] for tile in tiles))
        costs.append(Cost(tuple(groups[tile] for tile in tiles), {row: weight * cost(*row) for row in rows}))
    chosen = cheapest(options, costs)
    for tile in _tiles(list(weights)):
        tile.type = replace(tile.type, lanes=chosen[groups[tile]])
    for op in [op for op in body.walk() if op.name == "dot"]:
        side = chosen[groups[op.result]]
        lanes, share = chosen[groups[op.args[side]]], min(1, weights[op.args[side]] / weights[op.result])
        if _multiplying(op, side, share, width, lanes, side) == _thinning(op, side, lanes, side, width):
            op.attrs["thin"] = True


def _insert_relayouts(block: Block, scopes: list[tuple[Block, bool]], homes: dict[Value, int], width: int) -> None:
    """`scopes` holds the enclosing blocks, and whether each is a loop's body. `homes` is each value's depth there."""
    ops, block.ops = block.ops, []
    homes.update(dict.fromkeys(block.params, len(scopes) - 1))
    for op in ops:
        homes.update(dict.fromkeys(op.results, len(scopes) - 1))
        for region in op.regions:
            _insert_relayouts(region, [*scopes, (region, op.name == "for")], homes, width)
        for position, arg in enumerate(op.args):
            if not arg.type.is_tile:
                continue
            wanted = _wanted(op, position, op.results[0].type.lanes if op.results else None, width)
            if wanted not in (None, arg.type.lanes):
                # As late as possible, but outside every loop that the tile does not change in.
                loops = (depth for depth in range(homes[arg] + 1, len(scopes)) if scopes[depth][1])
                home, type = scopes[next(loops, len(scopes)) - 1][0], replace(arg.type, lanes=wanted)
                earlier = (old for old in home.ops if old.name == "relayout" and old.args[0] is arg)
                relayout = next((old for old in earlier if old.result.type == type), None)
                if relayout is None:
                    home.ops.append(relayout := Op("relayout", [arg], [type]))
                op.args[position] = relayout.result
        block.ops.append(op)
        if op.name in ("load", "gather") and (axis := _memory_axis(op, op.result, width)) is not None:
            if axis != op.result.type.lanes:
                block.ops.append(follow_with(op, "relayout"))
                op.result.type = replace(op.result.type, lanes=axis)


def choose_layouts(program: Program, target: Target) -> None:
    for launch in program.launches():
        (body,) = launch.regions
        _choose(body, target.lanes)
        _insert_relayouts(body, [(body, False)], {}, target.lanes)
