"""Products. This chooses for each between CUDA's `mma`, Vulkan's `cooperative` matrices, and work `in_units`."""

from rudac.ir.accessors import Dot
from rudac.ir.core import Block, Value, constant
from rudac.lower.gpu.distribute.copies import Copies
from rudac.lower.gpu.distribute.cube import is_of_bytes, uses_mma
from rudac.lower.gpu.distribute.products import cooperative, in_units
from rudac.lower.gpu.distribute.products.mma import MmaProduct
from rudac.lower.gpu.distribute.products.operands import narrow_sources, untransposed
from rudac.lower.gpu.distribute.tiles import Tiles
from rudac.targets.capabilities import Capability


def reused_operands(body: Block) -> set[Value]:
    """The loaded tiles that a product reads, and something else too. All can read the one copy in shared memory."""
    multiplied: set[Value] = set()
    otherwise_used: set[Value] = set()
    for op in body.walk():
        if op.name != "transpose":
            # Only the first two operands count, which leaves out a product's accumulator and the tile of a store.
            tiles = {untransposed(arg).tile for arg in op.args[:2]}
            (multiplied if op.name == "dot" else otherwise_used).update(tiles)
    return {tile for tile in multiplied & otherwise_used if tile.defined_by("load")}


def lower_dot(tiles: Tiles, copies: Copies, dot: Dot, stage_operands: bool) -> None:
    """Unless it may stage them in shared memory, multiply-adds read loaded operands from their tensors."""
    result, layout = dot.op.result, tiles.builder.cube.product_layout
    accumulator = dot.accumulator or constant(0, result.dtype)
    if stage_operands and uses_mma(dot, tiles.machine):
        sums = MmaProduct(tiles, copies, dot).multiply(accumulator)
    elif stage_operands and (shape := cooperative.shape_for(dot, tiles.machine)):
        sums = cooperative.multiply(tiles, copies, dot, shape)
    else:
        sums = [tiles.element(accumulator, indices) for indices in tiles.builder.held_elements(layout, result.shape)]
        if stage_operands and tiles.machine.has(Capability.DP4A) and is_of_bytes(dot):
            in_units.add_byte_products(tiles, dot, sums)
        else:
            for operand in (dot.left, dot.right):
                for source in narrow_sources(operand):
                    if stage_operands or any(tiles.layouts[source]):
                        copies.stage(source)
            in_units.add_products(tiles, dot, sums)
    tiles.define_in_registers(result, layout, sums)
