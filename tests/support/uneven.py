"""A program whose number of kernels depends on the target."""

import rudac as rd
from rudac import Array, Mut, f32


@rd.launch
def add(x: Mut[Array[f32]], step: rd.Comptime[int]):
    x[0] += step


@rd.program
def uneven(x: Mut[Array[f32]], on_cpu: rd.Comptime[int], on_gpu: rd.Comptime[int]):
    for step in rd.unroll(on_gpu if rd.ON_GPU else on_cpu):
        add(x, 1 << step, cubes=1)
