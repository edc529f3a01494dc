"""A small hybrid language model, trained with `rd.grad` and exported as one training step.

Its block is a gated delta rule, then attention, then an MLP. `train_step` has the forward pass, the backward pass and
the update in one module, which runs from a file with no compiler.

    python examples/training/hybrid.py
"""

import tempfile
from pathlib import Path

import numpy as np

import rudac as rd
from rudac import Mut, Tensor, f32, ops

HEAD_SIZE = 64
Weights = tuple[Mut[Tensor[f32]], ...]


@rd.struct
class Model:
    #: The table, which is the output layer too, and the last norm.
    embedding: Weights
    #: In each of these the norm comes first. A matrix is [outputs, inputs].
    delta: Weights
    attention: Weights
    mlp: Weights

    def weights(self) -> Weights:
        return self.embedding + self.delta + self.attention + self.mlp


@rd.func
def heads_of(x: Tensor[f32], w: Tensor[f32]) -> Tensor[f32]:
    return ops.linear(x, w).reshape(*x.shape[:2], -1, HEAD_SIZE)


@rd.func
def delta_layer(x: Tensor[f32], weights: Weights) -> Tensor[f32]:
    norm, wq, wk, wv, w_decay, w_beta, wo = weights
    h = ops.rms_norm(x, norm)
    g, beta = rd.log(rd.sigmoid(ops.linear(h, w_decay) + 3)), rd.sigmoid(ops.linear(h, w_beta))
    mixed, _ = ops.chunk_gated_delta_rule(heads_of(h, wq), heads_of(h, wk), heads_of(h, wv), g, beta, normalize_qk=True)
    return ops.linear(mixed.reshape(x.shape), wo)


@rd.func
def attention_layer(x: Tensor[f32], weights: Weights) -> Tensor[f32]:
    norm, wq, wk, wv, wo = weights
    h = ops.rms_norm(x, norm)
    mixed = ops.attention(ops.rope(heads_of(h, wq)), ops.rope(heads_of(h, wk)), heads_of(h, wv), causal=True)
    return ops.linear(mixed.reshape(x.shape), wo)


@rd.func
def mlp_layer(x: Tensor[f32], weights: Weights) -> Tensor[f32]:
    norm, w_gate, w_up, w_down = weights
    h = ops.rms_norm(x, norm)
    gate = ops.linear(h, w_gate)
    return ops.linear(gate * rd.sigmoid(gate) * ops.linear(h, w_up), w_down)


@rd.program
def loss(model: Model, tokens: Tensor[int]) -> Tensor[f32]:
    """The mean cross-entropy of each next token. `tokens` is [batch, length]."""
    table, norm = model.embedding
    x = table[tokens[:, :-1]]
    x = x + delta_layer(x, model.delta)
    x = x + attention_layer(x, model.attention)
    x = x + mlp_layer(x, model.mlp)
    logits = ops.linear(ops.rms_norm(x, norm), table).reshape(-1, len(table))
    top = logits.max(axis=1)
    log_sums = rd.log(rd.exp(logits - top[:, None]).sum(axis=1)) + top
    return log_sums.mean() - logits[rd.arange(len(logits)), tokens[:, 1:].ravel()].mean()


loss_and_gradients = rd.grad(loss, "model", with_value=True)


@rd.program
def train_step(model: Model, tokens: Tensor[int], rate: f32) -> Tensor[f32]:
    """One step of gradient descent, in the caller's arrays. Returns the loss before it."""
    before, gradients = loss_and_gradients(model, tokens)
    for weight, gradient in zip(model.weights(), gradients.weights(), strict=True):
        weight -= rate * gradient
    return before


def new_model(vocabulary: int, width: int, hidden: int) -> Model:
    random = np.random.default_rng(0)

    def matrices(*shapes: tuple[int, int]) -> list[np.ndarray]:
        return [random.normal(0, 0.5 / np.sqrt(shape[1]), shape).astype(np.float32) for shape in shapes]

    def norm() -> np.ndarray:
        return np.ones(width, np.float32)

    square, for_heads = (width, width), (width // HEAD_SIZE, width)
    return Model(
        embedding=(*matrices((vocabulary, width)), norm()),
        delta=(norm(), *matrices(square, square, square, for_heads, for_heads, square)),
        attention=(norm(), *matrices(square, square, square, square)),
        mlp=(norm(), *matrices((hidden, width), (hidden, width), (width, hidden))),
    )


def counting(batch: int, length: int, vocabulary: int, seed: int) -> np.ndarray:
    """Rows that count up, each from a start of its own."""
    return (np.random.default_rng(seed).integers(vocabulary, size=(batch, 1)) + np.arange(length)) % vocabulary


def export(model: Model, path: Path) -> None:
    """The weights' shapes are fixed in the file. The batch, the length and the rate are not."""
    rd.compile(train_step, model, rd.Spec(["batch", "length"], rd.i64), rate=f32).save(path)


if __name__ == "__main__":
    model = new_model(vocabulary=64, width=128, hidden=256)
    with tempfile.TemporaryDirectory() as folder:
        export(model, Path(folder, "train_step.vmfb"))
        step = rd.load(Path(folder, "train_step.vmfb"))
    losses = [float(step(model, counting(4, 33, 64, seed), 0.3)) for seed in range(40)]
    print(f"the loss fell from {losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} steps")
    assert losses[-1] < losses[0] / 10
