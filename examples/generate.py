"""Generate text with a language model that is one rudac program: a Llama such as SmolLM2, or a Qwen3.5 hybrid.

    python examples/generate.py "What is the capital of France?" --weights q8_0
    python examples/generate.py --model FOLDER --export model.vmfb

It needs the packages `tokenizers` and, for a model that is not in a folder, `huggingface_hub`. See docs/models.md.
"""

import argparse
import importlib
import json
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import ml_dtypes
import numpy as np
from safetensors import safe_open

import rudac as rd
from rudac import Comptime, Float, Mut, Tensor, f32, i64, ops

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMATS = ("f32", "bf16", "q8_0", "q4_0")

# The model

#: [output feature, input feature]. Projections of one input are stacked, so that they take one pass.
Matrix = Tensor[Float] | ops.Quantized


@rd.struct
class Attention:
    norm: Tensor[f32]
    #: Gives the heads of the queries, the keys, the values and, in Qwen3.5, the gates.
    project: Matrix
    #: The weights of Qwen3.5's norm of each head of the queries and the keys.
    head_norms: Tensor[f32] | None
    output: Matrix
    heads: Comptime[int]
    rope_base: Comptime[float]
    rotary_dim: Comptime[int]


@rd.struct
class DeltaNet:
    norm: Tensor[f32]
    #: Gives the queries, the keys, the values and the gates, and then a strength and a time step for each head.
    project: Matrix
    filters: Tensor[f32]
    decay_rate: Tensor[f32]
    step_bias: Tensor[f32]
    output_norm: Tensor[f32]
    output: Matrix


@rd.struct
class FeedForward:
    norm: Tensor[f32]
    gate_and_up: Matrix
    down: Matrix


@rd.struct
class Layer:
    mixer: Attention | DeltaNet
    feed_forward: FeedForward


@rd.struct
class Model:
    embedding: Matrix
    layers: tuple[Layer, ...]
    norm: Tensor[f32]
    #: None if it is the embedding.
    head: Matrix | None
    eps: Comptime[float]


@rd.struct
class Cache:
    """What the layers remember of the tokens so far. The first axis counts the layers of that kind."""

    #: [layer, head, position, feature]
    keys: Mut[Tensor[f32]]
    values: Mut[Tensor[f32]]
    #: [layer, token, channel]: the latest inputs of the convolution.
    recent: Mut[Tensor[f32]] | None
    #: [layer, head, key feature, value feature]
    states: Mut[Tensor[f32]] | None


@rd.program
def attend(
    x: Tensor[f32], layer: Attention, keys: Mut[Tensor[f32]], values: Mut[Tensor[f32]], start: int, eps: Comptime[float]
) -> Tensor[f32]:
    tokens, end = len(x), start + len(x)
    key_heads, _, features = keys.shape
    heads = ops.linear(ops.rms_norm(x, layer.norm, eps=eps), layer.project).reshape(1, tokens, -1, features)
    qk, rest = heads[:, :, : layer.heads + key_heads], heads[:, :, layer.heads + key_heads :]
    v, gate = rest[:, :, :key_heads], rest[:, :, key_heads:]
    if layer.head_norms is not None:
        qk = ops.rms_norm(qk, eps=eps) * layer.head_norms
    qk = ops.rope(qk, start=start, base=layer.rope_base, rotary_dim=layer.rotary_dim)
    q, k = qk[:, :, : layer.heads], qk[:, :, layer.heads :]
    keys, values = [part.swapaxes(0, 1)[None, :end] for part in (keys, values)]
    keys[:, start:], values[:, start:] = k, v
    out = ops.attention(q, keys, values, causal=True, align="bottom_right")
    if layer.head_norms is not None:
        out = out * rd.sigmoid(gate)
    return x + ops.linear(out.reshape(tokens, -1), layer.output)


@rd.program
def recur(
    x: Tensor[f32], layer: DeltaNet, recent: Mut[Tensor[f32]], state: Mut[Tensor[f32]], eps: Comptime[float]
) -> Tensor[f32]:
    tokens, channels = len(x), len(layer.filters)
    heads, key_features, value_features = state.shape
    width = heads * value_features
    projected = ops.linear(ops.rms_norm(x, layer.norm, eps=eps), layer.project)[None]
    mixed = ops.causal_conv1d_update(projected[..., :channels], recent[None], layer.filters, activation="silu")
    qk = mixed[..., : channels - width].reshape(1, tokens, 2, -1, key_features)
    q, k, v = qk[:, :, 0], qk[:, :, 1], mixed[..., channels - width :].reshape(1, tokens, heads, value_features)
    gate = projected[..., channels : channels + width].reshape(v.shape)
    beta = rd.sigmoid(projected[..., -2 * heads : -heads])
    step = projected[..., -heads:] + layer.step_bias
    g = -layer.decay_rate * (rd.maximum(step, 0.0) + rd.log1p(rd.exp(-abs(step))))
    if tokens == 1:
        out = ops.gated_delta_rule_update(q, k, v, g, beta, state[None], normalize_qk=True)
    else:
        out, final = ops.chunk_gated_delta_rule(q, k, v, g, beta, initial_state=state[None], normalize_qk=True)
        state[...] = final[0]
    out = ops.gated_rms_norm(out, gate, layer.output_norm, eps=eps)
    return x + ops.linear(out.reshape(tokens, width), layer.output)


@rd.program
def feed_forward(x: Tensor[f32], layer: FeedForward, eps: Comptime[float]) -> Tensor[f32]:
    both = ops.linear(ops.rms_norm(x, layer.norm, eps=eps), layer.gate_and_up).reshape(len(x), 2, -1)
    gate, up = both[:, 0], both[:, 1]
    return x + ops.linear(gate / (1 + rd.exp(-gate)) * up, layer.down)


@rd.program
def forward(ids: Tensor[i64], start: int, model: Model, cache: Mut[Cache]) -> Tensor[f32]:
    """The logits of the token that follows `ids`. The cache holds the `start` tokens before them, and gains these."""
    rd.require(ids.ndim == 1 and len(ids) > 0, "'ids' must be a row of at least one token")
    rd.require(0 <= start <= cache.keys.shape[2] - len(ids), "the cache has no room for these tokens")
    if cache.states is not None and start == 0:
        cache.recent[...], cache.states[...] = 0.0, 0.0
    if isinstance(model.embedding, ops.Quantized):
        x = ops.dequantize(model.embedding, rows=ids)
    else:
        x = model.embedding[ids].astype(f32)
    for number, layer in enumerate(model.layers):
        full = sum([isinstance(earlier.mixer, Attention) for earlier in model.layers[:number]])
        if isinstance(layer.mixer, Attention):
            x = attend(x, layer.mixer, cache.keys[full], cache.values[full], start, model.eps)
        else:
            x = recur(x, layer.mixer, cache.recent[number - full], cache.states[number - full], model.eps)
        if number == len(model.layers) - 1:
            x = x[-1:]
        x = feed_forward(x, layer.feed_forward, model.eps)
    head = model.embedding if model.head is None else model.head
    return ops.linear(ops.rms_norm(x, model.norm, eps=model.eps), head)[0]


# Checkpoints


class ModelError(Exception):
    """The model cannot be loaded, or would be run wrongly."""


#: Settings that change the arithmetic, and the values that the programs above are right for.
SUPPORTED = {
    "model_type": ("llama", "qwen3_5_text"),
    "hidden_act": ("silu",),
    "rope_type": ("default",),
    "rope_interleaved": (False,),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "attn_output_gate": (True,),
    "is_causal": (True,),
    "quantization_config": (),
}
#: Tensors that text is generated without: the vision tower, the draft head, and what old checkpoints cached.
UNUSED = ("visual.", "mtp.", "rotary_emb.")


def read_config(folder: Path) -> dict:
    """The settings of the text model, in one flat dict, with transformers' defaults."""
    outer = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    config = outer | outer.get("text_config", {})
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    config |= {"rope_type": rope.get("type")} | rope
    config = {"model_type": "unknown"} | {name: value for name, value in config.items() if value is not None}
    for name, values in SUPPORTED.items():
        if name in config and config[name] not in values:
            raise ModelError(f"a model whose {name} is {config[name]!r} is not supported")
    is_hybrid, heads = config["model_type"] == "qwen3_5_text", config["num_attention_heads"]
    if not is_hybrid and config.get("partial_rotary_factor", 1) != 1:
        raise ModelError("a Llama with a partial_rotary_factor is not supported")
    period = config.get("full_attention_interval", 4) if is_hybrid else 1
    layers = range(1, config["num_hidden_layers"] + 1)
    defaults = {
        "layer_types": ["linear_attention" if number % period else "full_attention" for number in layers],
        "head_dim": 256 if is_hybrid else config["hidden_size"] // heads,
        "num_key_value_heads": 4 if is_hybrid else heads,
        "partial_rotary_factor": 0.25 if is_hybrid else 1,
        "rope_theta": 10000,
        "rms_norm_eps": 1e-6,
    }
    config = defaults | config
    if unknown := set(config["layer_types"]) - {"full_attention", "linear_attention"}:
        raise ModelError(f"a layer of type {unknown.pop()!r} is not supported")
    return config


def read_tensors(folder: Path) -> dict[str, np.ndarray]:
    """Those of the text model, from one file or from shards, without the prefixes of their names."""
    index = folder / "model.safetensors.index.json"
    files = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    tensors = {}
    for file in sorted(files):
        with safe_open(folder / file, "numpy") as shard:
            for name in shard.keys():
                if not any(part in name for part in UNUSED):
                    tensors[name.removeprefix("model.").removeprefix("language_model.")] = shard.get_tensor(name)
    return tensors


@dataclass
class Builder:
    """Makes a model of a checkpoint's tensors, and takes each out of `tensors` as it goes."""

    config: dict
    tensors: dict[str, np.ndarray]
    weights: str

    @property
    def is_hybrid(self) -> bool:
        return self.config["model_type"] == "qwen3_5_text"

    def take(self, name: str) -> np.ndarray:
        if name not in self.tensors:
            raise ModelError(f"the checkpoint has no tensor named {name}")
        return self.tensors.pop(name).astype(np.float32)

    def norm(self, name: str) -> np.ndarray:
        """Qwen3.5 stores a norm's weight less one."""
        return self.take(f"{name}.weight") + self.is_hybrid

    def pack(self, *parts: np.ndarray) -> Matrix:
        stacked = np.concatenate(parts)
        if self.weights in ("f32", "bf16"):
            return stacked if self.weights == "f32" else stacked.astype(ml_dtypes.bfloat16)
        return ops.quantize(stacked, self.weights)

    def matrix(self, prefix: str, *names: str) -> Matrix:
        return self.pack(*(self.take(f"{prefix}{name}.weight") for name in names))

    def attention(self, norm: np.ndarray, prefix: str) -> Attention:
        heads, features = self.config["num_attention_heads"], self.config["head_dim"]
        q, k, v = (self.take(f"{prefix}{name}_proj.weight") for name in "qkv")
        if (len(q), len(k)) != (heads * features * (1 + self.is_hybrid), self.config["num_key_value_heads"] * features):
            raise ModelError(f"the shapes of {prefix}* are not those of the config")
        output = self.matrix(prefix, "o_proj")
        rope = float(self.config["rope_theta"]), int(features * self.config["partial_rotary_factor"])
        if not self.is_hybrid:
            return Attention(norm, self.pack(q, k, v), None, output, heads, *rope)
        # Each head's queries are followed by its gates.
        q, gate = q.reshape(heads, 2, features, -1).swapaxes(0, 1).reshape(2, heads * features, -1)
        norms = [self.norm(f"{prefix}q_norm")] * heads + [self.norm(f"{prefix}k_norm")] * (len(k) // features)
        return Attention(norm, self.pack(q, k, v, gate), np.stack(norms), output, heads, *rope)

    def delta_net(self, norm: np.ndarray, prefix: str) -> DeltaNet:
        return DeltaNet(
            norm,
            project=self.matrix(f"{prefix}in_proj_", "qkv", "z", "b", "a"),
            filters=self.take(f"{prefix}conv1d.weight")[:, 0],
            decay_rate=np.exp(self.take(f"{prefix}A_log")),
            step_bias=self.take(f"{prefix}dt_bias"),
            output_norm=self.take(f"{prefix}norm.weight"),
            output=self.matrix(prefix, "out_proj"),
        )

    def layer(self, prefix: str, kind: str) -> Layer:
        norm = self.norm(f"{prefix}input_layernorm")
        if kind == "full_attention":
            mixer = self.attention(norm, f"{prefix}self_attn.")
        else:
            mixer = self.delta_net(norm, f"{prefix}linear_attn.")
        matrices = self.matrix(f"{prefix}mlp.", "gate_proj", "up_proj"), self.matrix(f"{prefix}mlp.", "down_proj")
        return Layer(mixer, FeedForward(self.norm(f"{prefix}post_attention_layernorm"), *matrices))

    def model(self) -> Model:
        config = self.config
        is_tied = config.get("tie_word_embeddings") and "lm_head.weight" not in self.tensors
        model = Model(
            embedding=self.matrix("", "embed_tokens"),
            layers=tuple(self.layer(f"layers.{number}.", kind) for number, kind in enumerate(config["layer_types"])),
            norm=self.norm("norm"),
            head=None if is_tied else self.matrix("", "lm_head"),
            eps=float(config["rms_norm_eps"]),
        )
        if self.tensors:
            raise ModelError(f"the checkpoint has a tensor that this model would ignore: {min(self.tensors)}")
        return model


def load(folder: Path, weights: str = "f32") -> tuple[dict, Model]:
    config = read_config(folder)
    return config, Builder(config, read_tensors(folder), weights).model()


def empty_cache(config: dict, length: int) -> Cache:
    """A cache with room for so many tokens."""
    full, linear = config["layer_types"].count("full_attention"), config["layer_types"].count("linear_attention")
    keys, values = (np.zeros((full, config["num_key_value_heads"], length, config["head_dim"]), f32) for _ in "kv")
    if not linear:
        return Cache(keys, values, None, None)
    heads, key_features = config["linear_num_value_heads"], config["linear_key_head_dim"]
    value_features = config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * key_features + heads * value_features
    recent = np.zeros((linear, config["linear_conv_kernel_dim"] - 1, channels), f32)
    return Cache(keys, values, recent, np.zeros((linear, heads, key_features, value_features), f32))


# Using it


def generate(config: dict, model: Model, prompt: Sequence[int], count: int) -> Iterator[int]:
    """The likeliest next token, so many times over."""
    step = forward.bind(model=model, cache=empty_cache(config, len(prompt) + count))
    ids, start = np.array(prompt, np.int64), 0
    for _ in range(count):
        token = int(step(ids, start).argmax())
        yield token
        ids, start = np.array([token]), start + len(ids)


def export(config: dict, model: Model, path: Path, target: str = "cpu") -> None:
    """Write the module, and its weights beside it. IREE's tools pass `forward` the ids, the start and the cache."""
    cache = empty_cache(config, 0)
    layers, heads, _, features = cache.keys.shape
    cache.keys = cache.values = rd.Spec((layers, heads, "positions", features), f32)
    artifact = rd.compile(forward, rd.Spec(("tokens",), i64), int, rd.Parameters(model), cache, target=target)
    artifact.save(path)
    artifact.save_parameters(path.with_suffix(".irpa"))


def imported(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError:
        raise ModelError(f"this needs the package {package}: pip install {package}") from None


def find_folder(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    hub = imported("huggingface_hub")
    return Path(hub.snapshot_download(name, allow_patterns=["*config.json", "tokenizer.json", "model*.safetensors*"]))


def chat(folder: Path, weights: str, text: str, count: int) -> None:
    """Print the answer as it comes. A model that does not know the ChatML markers continues the text instead."""
    tokenizers = imported("tokenizers")
    tokenizer = tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8"))
    config, model = load(folder, weights)
    end_of_turn = tokenizer.token_to_id("<|im_end|>")
    if end_of_turn is not None:
        text = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
    stops = {end_of_turn, *np.ravel(config.get("eos_token_id", []))}
    prompt = tokenizer.encode(text).ids
    stream, times = tokenizers.decoders.DecodeStream(skip_special_tokens=True), []
    for token in generate(config, model, prompt, count):
        times.append(time.perf_counter())
        if token in stops:
            break
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print()
    if len(times) > 1:
        print(f"{(len(times) - 1) / (times[-1] - times[0]):.0f} tokens a second", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument("--model", default=SMOL, help="a folder, or a name on the Hugging Face hub")
    parser.add_argument("--weights", choices=FORMATS, default="bf16", help="how the matrices are held")
    parser.add_argument("--tokens", type=int, default=200, help="the most tokens to generate")
    parser.add_argument("--export", type=Path, metavar="FILE", help="write a .vmfb and its weights instead")
    parser.add_argument("--target", default="cpu", help="what to export for")
    options = parser.parse_args(arguments)
    try:
        folder = find_folder(options.model)
        if options.export:
            export(*load(folder, options.weights), options.export, options.target)
        else:
            chat(folder, options.weights, options.prompt, options.tokens)
    except (ModelError, rd.RudacError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
