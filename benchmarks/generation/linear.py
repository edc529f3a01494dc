"""`ops.linear` beside the faster of torch and ggml's `mul_mat`, on more weights than the caches hold.

ggml quantises the activations, or rounds them to the type of 16-bit weights. torch has no Q8_0 or Q4_0.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch

import rudac as rd
from benchmarks.timing import Row, race
from rudac import Float, Mut, Tensor, ops
from rudac.runtime.drivers.workers import thread_count

#: The rows and columns of SmolLM2-135M's matrices, and of a larger model's.
SHAPES = (192, 576), (576, 576), (1536, 576), (576, 1536), (49152, 576), (4096, 4096)
FLOATS = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
#: A call multiplies by so many copies of a matrix that it reads this many bytes, or does this many multiplications.
_BYTES, _MULTIPLICATIONS = 128 << 20, 1 << 32


@rd.program
def _float_layers(x: Tensor[Float], w: Tensor[Float], out: Mut[Tensor[Float]]) -> None:
    for layer in range(len(w)):
        out[...] = ops.linear(x, w[layer])


@rd.program
def _quantized_layers(x: Tensor[Float], w: ops.Quantized, out: Mut[Tensor[Float]]) -> None:
    """`w` holds the layers' matrices, one below the other."""
    rows, panels = out.shape[1], out.shape[1] // w.words.shape[2]
    for layer in range(w.shape[0] // rows):
        first = layer * panels
        words, scales = w.words[first : first + panels], w.scales[first : first + panels]
        out[...] = ops.linear(x, ops.Quantized(words, scales, (rows, w.shape[1]), w.format))


class _Memory(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


def _ggml(name: str, *argument_types: type) -> Callable[..., int]:
    library = ctypes.CDLL(str(next((Path(llama_cpp.__file__).parent / "lib").glob("libggml-cpu.*"))))
    return ctypes.CFUNCTYPE(ctypes.c_void_p, *argument_types)((f"ggml_{name}", library))


@contextmanager
def _ggml_layers(x: np.ndarray, w: np.ndarray, kind: str, layers: int) -> Iterator[Callable[[], object]]:
    """One graph with every layer's product."""
    pointer, integer, size = ctypes.c_void_p, ctypes.c_int, ctypes.c_int64
    ggml_type = gguf.GGMLQuantizationType[kind.upper()]
    stored = gguf.quants.quantize(w, ggml_type)
    room = layers * (stored.nbytes + 4 * len(x) * len(w) + 4096) + x.nbytes + (1 << 20)
    start, free = _ggml("init", _Memory), _ggml("free", pointer)
    context = start(_Memory(room, None, False))

    def tensor(array: np.ndarray, element: int) -> int:
        made = _ggml("new_tensor_2d", pointer, integer, size, size)(context, element, w.shape[1], len(array))
        ctypes.memmove(_ggml("get_data", pointer)(made), array.ctypes.data, array.nbytes)
        return made

    graph, inputs = _ggml("new_graph", pointer)(context), tensor(x, gguf.GGMLQuantizationType.F32)
    for _ in range(layers):
        product = _ggml("mul_mat", pointer, pointer, pointer)(context, tensor(stored, ggml_type), inputs)
        _ggml("build_forward_expand", pointer, pointer)(graph, product)
    compute, work = _ggml("graph_compute_with_ctx", pointer, pointer, integer), np.empty(x.nbytes + (8 << 20), np.uint8)

    def run() -> None:
        scratch = start(_Memory(work.nbytes, work.ctypes.data, False))
        compute(scratch, graph, thread_count())
        free(scratch)

    try:
        yield run
    finally:
        free(context)


def _torch_layers(x: torch.Tensor, w: torch.Tensor) -> None:
    for matrix in w:
        torch.nn.functional.linear(x, matrix)


def _row(kind: str, tokens: int, shape: tuple[int, int], seconds: float) -> Row:
    x, w, out = torch.randn(tokens, shape[1]), torch.randn(shape), torch.empty(tokens, shape[0])
    bits = 8 * FLOATS[kind].itemsize if kind in FLOATS else {"q8_0": 8.5, "q4_0": 4.5}[kind]
    # ggml's default graph has room for 2,048 nodes.
    layers = max(min(int(8 * _BYTES / bits) // w.numel(), _MULTIPLICATIONS // (tokens * w.numel()), 2000), 1)
    peers = {}
    if kind in FLOATS:
        stack = w.to(FLOATS[kind]).repeat(layers, 1, 1)
        ours, weights = partial(_float_layers, x, stack, out), stack[0].double()
        peers["torch"] = partial(_torch_layers, x.to(stack.dtype), stack)
    else:
        one = ops.quantize(w, kind)
        words, scales = one.words.repeat(layers, 1, 1), one.scales.repeat(layers, 1, 1)
        ours = partial(_quantized_layers, x, ops.Quantized(words, scales, (layers * shape[0], shape[1]), kind), out)
        weights = ops.dequantize(one).double()
    ours()
    torch.testing.assert_close(out.double(), x.double() @ weights.T, atol=2e-3, rtol=0)

    flops = 2 * tokens * w.numel() * layers
    with _ggml_layers(x.numpy(), w.numpy(), kind, layers) as peers["ggml"]:
        case = f"linear, {kind}, {tokens} by {shape[1]} to {shape[0]}"
        rows = [race(f"{case}, against {name}", ours, peer, seconds / 8, 1, flops) for name, peer in peers.items()]
    return min(rows, key=lambda row: row.figure)


def linear(seconds: float) -> Iterator[Row]:
    for kind in *FLOATS, "q8_0", "q4_0":
        for shape in SHAPES:
            yield _row(kind, 1, shape, seconds)
        for tokens in 4, 512:
            yield _row(kind, tokens, (1536, 576), seconds)
