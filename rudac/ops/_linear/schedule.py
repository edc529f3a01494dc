"""Which kernel multiplies by quantised weights, for a device and a number of rows."""

import rudac.language as rd
from rudac.language import Float, Mut, Tensor
from rudac.ops._common.numerics import compute_type
from rudac.ops._linear.cpu_thin import multiply_rows
from rudac.ops._linear.cpu_wide import HEIGHT, ROWS, multiply_panels
from rudac.ops._linear.format import PANEL, Quantized
from rudac.ops._linear.gpu_thin import multiply_row
from rudac.ops._linear.gpu_wide import TILE_PANELS, TILE_ROWS, multiply_tiles

#: Up to so many rows, decoding the weights again in registers costs less than storing them.
MAX_CPU_THIN_ROWS, MAX_GPU_THIN_ROWS = 4, 8
#: So many units of a GPU share the blocks of a row of weights.
GPU_PARTS = 8


@rd.func
def multiply_on_cpu(x: Tensor[Float], w: Quantized, bias: Tensor[Float] | None, out: Mut[Tensor[Float]]) -> None:
    rows, panels = len(x), len(w.words)
    if rows == 1:
        multiply_rows(x, w, bias, out, 1, cubes=(1, panels), units=rd.PLANE_DIM)
    elif rows <= MAX_CPU_THIN_ROWS:
        multiply_rows(x, w, bias, out, 2, cubes=(rd.cdiv(rows, 2), panels), units=rd.PLANE_DIM)
    else:
        compute = compute_type(x.dtype)
        widened = x if x.dtype == compute else x.astype(compute)
        height = rd.cdiv(rows, rd.cdiv(rows, HEIGHT) * ROWS) * ROWS
        multiply_panels(widened, w, bias, out, height, cubes=(panels, rd.cdiv(rows, height)), units=rd.PLANE_DIM)


@rd.func
def multiply_on_gpu(x: Tensor[Float], w: Quantized, bias: Tensor[Float] | None, out: Mut[Tensor[Float]]) -> None:
    rows, panels = len(x), len(w.words)
    if rows <= MAX_GPU_THIN_ROWS:
        multiply_row(x, w, bias, out, cubes=(rows, panels), units=(PANEL, GPU_PARTS))
    else:
        multiply_tiles(x, w, bias, out, cubes=(rd.cdiv(panels, TILE_PANELS), rd.cdiv(rows, TILE_ROWS)))
