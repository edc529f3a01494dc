"""Layout propagation: products fix their results' layouts, and those flow forward, and around loops."""

import math
from collections.abc import Sequence

from rudac.ir.accessors import axis_map, carried
from rudac.ir.core import Block, Op, Value
from rudac.ir.ops import ELEMENTWISE, REINDEXING
from rudac.lower.gpu.distribute.layouts import Cube, Layout, bits_of, complete, contiguous_axis, free_layout

#: How often layouts are sent around loops before the axes that are still free get defaults.
_ROUNDS = 3


def _merge(first: Layout, second: Layout) -> Layout:
    """The first, with what it leaves free taken from the second if the two agree."""
    merged = tuple(own or other for own, other in zip(first, second, strict=True))
    has_second = all(other is None or other == axis for other, axis in zip(second, merged, strict=True))
    bits = bits_of(merged)
    return merged if has_second and len(bits) == len(set(bits)) else first


class Layouts:
    """The layout that suits each tile of a kernel."""

    def __init__(self, body: Block, cube: Cube) -> None:
        self._cube = cube
        self._layouts: dict[Value, Layout] = {}
        for _ in range(_ROUNDS):
            self._propagate(body, with_defaults=False)
        # Defaults come last, so that they do not go around a loop ahead of a product's layout.
        self._propagate(body, with_defaults=True)

    def __getitem__(self, tile: Value) -> Layout:
        """What the tile's operands impose. Its other axes are free."""
        return self._layouts.get(tile, free_layout(len(tile.shape)))

    def in_registers(self, tile: Value) -> Layout:
        """The layout in which the tile is materialised, with defaults for the free axes."""
        return complete(self[tile], tile.shape, self._cube, contiguous_axis(tile))

    def _propagate(self, block: Block, with_defaults: bool) -> None:
        def materialised(tile: Value) -> Layout:
            return self.in_registers(tile) if with_defaults else self[tile]

        for op in block.ops:
            tiles = [item for item in carried(op) if item.result.type.is_tile]
            for result, param, (init, update) in tiles:
                if param is not None:
                    self._layouts[param] = self._common([update, init])
                    self._layouts[param] = self._layouts[result] = materialised(param)
            for region in op.regions:
                self._propagate(region, with_defaults)
            if op.name == "if":
                for item in tiles:
                    self._layouts[item.result] = self._common(item.sources)
                    self._layouts[item.result] = materialised(item.result)
            elif op.name == "reduce" and op.result.type.is_tile:
                layout, axis = materialised(op.args[0]), op.attrs["axis"]
                self._layouts[op.result] = layout[:axis] + layout[axis + 1 :]
            elif not op.regions and op.results and op.result.type.is_tile:
                self._layouts[op.result] = self._of_result(op)

    def _of_result(self, op: Op) -> Layout:
        rank = len(op.result.shape)
        if op.name == "dot":
            return self._cube.product_layout
        if op.name in ELEMENTWISE or op.name == "concat":
            return self._common([arg for arg in op.args if arg.type.is_tile])
        if op.name == "insert":
            return self[op.args[0]]
        if op.name == "gather":
            rows = self[op.args[1]]
            return rows + free_layout(rank - len(rows))
        if op.name == "extract" and self[op.args[0]][op.attrs["axis"]]:
            return free_layout(rank)  # Only some units hold it, so it goes through shared memory.
        if op.name in REINDEXING and (source_axes := axis_map(op)):
            source = self[op.args[0]]
            return tuple(None if axis is None else source[axis] for axis in source_axes)
        return free_layout(rank)

    def _common(self, tiles: Sequence[Value]) -> Layout:
        """Whatever disagrees with the largest tile in registers has to move. A product's layout wins a tie."""

        def weight(tile: Value) -> tuple[int, bool]:
            fixed = [(size, axis) for size, axis in zip(tile.shape, self[tile], strict=True) if axis]
            leads_with_rows = next((axis for _, axis in fixed), None) == self._cube.rows
            return math.prod(size for size, _ in fixed), leads_with_rows

        layout, *others = (self[tile] for tile in sorted(tiles, key=weight, reverse=True))
        for other in others:
            layout = _merge(layout, other)
        return layout
