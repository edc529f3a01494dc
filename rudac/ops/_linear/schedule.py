"""Which kernel multiplies by quantised weights, for a device and a number of rows."""

import rudac.language as rd
from rudac.language import Float, Mut, Tensor
from rudac.ops._linear.cpu_thin import multiply
from rudac.ops._linear.format import PANEL, Quantized
from rudac.ops._linear.gpu_thin import multiply_row
from rudac.ops._linear.tiled import multiply_tiles


@rd.func
def multiply_quantized(x: Tensor[Float], w: Quantized, bias: Tensor[Float] | None, out: Mut[Tensor[Float]]) -> None:
    rows, panels = len(x), len(w.words)
    if rd.ON_GPU:
        if rows <= 8:
            multiply_row(x, w, bias, out, cubes=(rows, panels), units=(PANEL, 8))
        else:
            multiply_tiles(x, w, bias, out, 128, 1, cubes=(panels, rd.cdiv(rows, 128)))
    elif rows == 1:
        multiply(x, w, bias, out, 1, cubes=(1, panels), units=rd.PLANE_DIM)
    else:
        multiply_tiles(x, w, bias, out, 132, 6, cubes=(panels, rd.cdiv(rows, 132)))
