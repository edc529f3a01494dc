"""Rewrites each tile kernel as a unit kernel, for a GPU. Start at `kernel`, which is the pass itself.

`cube` picks the number of units, and `propagation` a layout for each tile, in the terms of `layouts`. `tiles` gives any
element of any tile, as IR that `builder` and `units` write. `products`, `reductions`, `copies` and `pipelining` lower
what takes units working together, through `shared` memory. Last, `arena` packs that memory and `barriers` orders it.
"""
