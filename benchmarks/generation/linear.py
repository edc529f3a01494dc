"""`ops.linear` beside the faster of torch and ggml's `mul_mat`, on more weights than the caches hold.

ggml quantises the activations, or rounds them to the type of 16-bit weights. torch has no Q8_0 or Q4_0.
"""

from collections.abc import Iterator
from functools import partial

import gguf
import torch

import rudac as rd
from benchmarks.limits import with_fma_share, with_memory_share
from benchmarks.peers import ggml
from benchmarks.timing import Row, contest
from rudac import Float, Mut, Tensor, ops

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


def _ggml_layers(x: torch.Tensor, w: torch.Tensor, kind: str, layers: int) -> ggml.Graph:
    """One graph with every layer's product."""
    element = gguf.GGMLQuantizationType[kind.upper()]
    stored = torch.from_numpy(gguf.quants.quantize(w.numpy(), element))
    graph = ggml.Graph()
    inputs = graph.input(x)
    products = [graph.apply("mul_mat", graph.encoded_input(stored, element, w.shape), inputs) for _ in range(layers)]
    graph.prepare(*products)
    graph()
    found, wanted = graph.read(products[-1]).view(len(x), len(w)), x.double() @ w.double().T
    # Q4_0's rounding of the weights is an error of about a tenth.
    assert (found - wanted).norm() < 0.15 * wanted.norm(), "ggml does not compute the same product"
    return graph


def _torch_layers(x: torch.Tensor, w: torch.Tensor) -> None:
    for matrix in w:
        torch.nn.functional.linear(x, matrix)


def linear_row(kind: str, tokens: int, shape: tuple[int, int], seconds: float) -> Row:
    x, w, out = torch.randn(tokens, shape[1]), torch.randn(shape), torch.empty(tokens, shape[0])
    bits = 8 * FLOATS[kind].itemsize if kind in FLOATS else {"q8_0": 8.5, "q4_0": 4.5}[kind]
    matrix_bytes = int(bits * w.numel() / 8)
    layers = max(min(_BYTES // matrix_bytes, _MULTIPLICATIONS // (tokens * w.numel()), ggml.MAX_NODES - 1), 1)
    peers = {"ggml": _ggml_layers(x, w, kind, layers)}
    if kind in FLOATS:
        stack = w.to(FLOATS[kind]).repeat(layers, 1, 1)
        ours, weights = partial(_float_layers, x, stack, out), stack[0].double()
        peers["torch"] = partial(_torch_layers, x.to(stack.dtype), stack)
        peers["torch"]()
    else:
        one = ops.quantize(w, kind)
        words, scales = one.words.repeat(layers, 1, 1), one.scales.repeat(layers, 1, 1)
        ours = partial(_quantized_layers, x, ops.Quantized(words, scales, (layers * shape[0], shape[1]), kind), out)
        weights = ops.dequantize(one).double()
    ours()
    torch.testing.assert_close(out.double(), x.double() @ weights.T, atol=2e-3, rtol=0)

    flops = 2 * tokens * w.numel() * layers
    outcome = contest(ours, peers, seconds / 4)
    row = outcome.row(f"linear, {kind}, {tokens} by {shape[1]} to {shape[0]}", 1, flops)
    # The limit that it comes closer to is the one that binds.
    shares = (
        with_fma_share(row, flops / outcome.our_time),
        with_memory_share(row, layers * matrix_bytes / outcome.our_time),
    )
    return max(shares, key=lambda row: row.share)


def linear(seconds: float) -> Iterator[Row]:
    for kind in *FLOATS, "q8_0", "q4_0":
        for shape in SHAPES:
            yield linear_row(kind, 1, shape, seconds)
        for tokens in 4, 512:
            yield linear_row(kind, tokens, (1536, 576), seconds)
