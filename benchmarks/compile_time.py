"""The first call of a large program in a new process: with nothing in the disk cache, and then from there.

`python -m benchmarks.compile_time NAME SIZE` is that process. See `prepare` for its arguments.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import numpy as np

import rudac as rd
from benchmarks.timing import Row
from rudac import Comptime, Mut, Tensor, f32

HEADS, KEY_HEADS, HEAD_SIZE = 4, 2, 32


@rd.program
def fusable(x: Tensor[f32], y: Tensor[f32], rounds: Comptime[int]) -> Tensor[f32]:
    """Five element-wise operations in each round."""
    for step in rd.unroll(rounds):
        x = rd.tanh(x * (1 + step / 1000) + y) - 0.5 * x
    return x


@rd.program
def unfusable(x: Tensor[f32], w: Tensor[f32], rounds: Comptime[int]) -> Tensor[f32]:
    """Five operations in each round, with a product, a scan or a reduction over another axis between any two maps."""
    for step in rd.unroll(rounds):
        x = rd.cumsum(x @ w, axis=0)
        x = rd.sin(x - x.max(axis=step % 2, keepdims=True))
    return x


_MAPS = (rd.tanh, rd.sin, rd.cos, abs, rd.erf, rd.floor)
#: A random sequence of operations.
_CHOICES = tuple(np.random.default_rng(0).integers(0, 14, 1000).tolist())


@rd.program
def mixed(x: Tensor[f32], w: Tensor[f32], rounds: Comptime[int]) -> Tensor[f32]:
    """Operations in no pattern, so that few of the kernels that they fuse into are alike."""
    for choice in _CHOICES[: 5 * rounds]:
        if choice < len(_MAPS):
            x = _MAPS[choice](x)
        elif choice < 8:
            x = x @ w
        elif choice < 10:
            x = x - x.max(axis=choice % 2, keepdims=True)
        elif choice < 13:
            x = x + w if choice == 10 else x * w if choice == 11 else x * 0.5
        else:
            x = rd.cumsum(x, axis=0)
    return x


@rd.struct
class Layer:
    attention_norm: Tensor[f32]
    query: Tensor[f32]
    key: Tensor[f32]
    value: Tensor[f32]
    output: Tensor[f32]
    mlp_norm: Tensor[f32]
    gate: Tensor[f32]
    up: Tensor[f32]
    down: Tensor[f32]


@rd.func
def rms_norm(x: Tensor[f32], weight: Tensor[f32]) -> Tensor[f32]:
    return x / rd.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-5) * weight


@rd.func
def rotate(x: Tensor[f32], cos: Tensor[f32], sin: Tensor[f32]) -> Tensor[f32]:
    first, second = x[..., : HEAD_SIZE // 2], x[..., HEAD_SIZE // 2 :]
    return rd.concatenate((first * cos - second * sin, second * cos + first * sin), axis=-1)


@rd.program
def llama_step(
    x: Tensor[f32],
    layers: tuple[Layer, ...],
    keys: Mut[Tensor[f32]],
    values: Mut[Tensor[f32]],
    cos: Tensor[f32],
    sin: Tensor[f32],
    at: int,
) -> Tensor[f32]:
    """Decode the token at position `at`. The caches are [layer, batch, position, head, feature]."""
    heads = (len(x), 1, -1, HEAD_SIZE)
    for number, layer in enumerate(layers):
        normed = rms_norm(x, layer.attention_norm)
        q = rotate((normed @ layer.query.T).reshape(heads), cos[at], sin[at])
        keys[number, :, at : at + 1] = rotate((normed @ layer.key.T).reshape(heads), cos[at], sin[at])
        values[number, :, at : at + 1] = (normed @ layer.value.T).reshape(heads)
        attended = rd.ops.attention(q, keys[number, :, : at + 1], values[number, :, : at + 1])
        x = x + attended.reshape(len(x), -1) @ layer.output.T
        normed = rms_norm(x, layer.mlp_norm)
        gate = normed @ layer.gate.T
        x = x + (gate / (1 + rd.exp(-gate)) * (normed @ layer.up.T)) @ layer.down.T
    return x


def _random(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32) / np.float32(shape[-1] ** 0.5)


def llama_arguments(count: int) -> tuple[np.ndarray | tuple[Layer, ...] | int, ...]:
    """Those of a small model with so many layers."""
    rng = np.random.default_rng(0)
    width, key_width, hidden, length = HEADS * HEAD_SIZE, KEY_HEADS * HEAD_SIZE, 344, 50
    attention = (width,), (width, width), (key_width, width), (key_width, width), (width, width)
    mlp = (width,), (hidden, width), (hidden, width), (width, hidden)
    layers = tuple(Layer(*(_random(rng, *shape) for shape in attention + mlp)) for _ in range(count))
    keys, values = (_random(rng, count, 1, length, KEY_HEADS, HEAD_SIZE) for _ in range(2))
    angles = rng.uniform(0, 6, (length, HEAD_SIZE // 2)).astype(np.float32)
    return _random(rng, 1, width), layers, keys, values, np.cos(angles), np.sin(angles), 7


def prepare(name: str, size: int) -> Callable[[], object]:
    """A call of one of the programs. `size` counts the layers of "llama", and the operations of the others."""
    if name == "llama":
        arguments = llama_arguments(size)
        return lambda: llama_step(*arguments)
    rng = np.random.default_rng(0)
    program = {"fusable": fusable, "unfusable": unfusable, "mixed": mixed}[name]
    x, y = _random(rng, 37, 37), _random(rng, 37, 37)
    return lambda: program(x, y, size // 5)


def main(name: str, size: str) -> None:
    call = prepare(name, int(size))
    start = time.perf_counter()
    call()
    seconds = time.perf_counter() - start
    # IREE's compiler is a child process. The two peaks need not coincide, so their sum is an upper bound.
    kib = sum(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(json.dumps({"seconds": seconds, "mib": kib / 1024}))


#: What each row is called, and the arguments of `prepare`.
_CASES = {
    "300 operations that fuse": ("fusable", "300"),
    "300 operations that do not fuse": ("unfusable", "300"),
    "300 operations in no pattern": ("mixed", "300"),
    "a Llama step of 30 layers": ("llama", "30"),
}


def _first_call(arguments: tuple[str, str], cache: str) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.compile_time", *arguments]
    environment = {**os.environ, "RUDAC_CACHE_DIR": cache}
    return json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)


def compile_time(seconds: float) -> Iterator[Row]:
    for case, arguments in _CASES.items():
        with tempfile.TemporaryDirectory() as cache:
            cold, cached = _first_call(arguments, cache), _first_call(arguments, cache)
        yield Row(f"compiling {case}", cold["seconds"], "s", ceiling=20, note="first call, in a new process")
        yield Row(f"memory to compile {case}", cold["mib"], "MiB", ceiling=953, note="the peaks of Python and IREE")
        yield Row(
            f"{case}, from the disk cache", cached["seconds"], "s", ceiling=1, note="first call, in a new process"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
