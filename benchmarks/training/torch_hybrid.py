"""The model of `examples/training/hybrid.py` in torch. Its delta rule is the chunked one that transformers uses."""

import torch
import torch.nn.functional as F
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

HEAD_SIZE = 64


def parameters(model):
    groups = model.embedding, model.delta, model.attention, model.mlp
    return [[torch.tensor(weight, requires_grad=True) for weight in group] for group in groups]


def _norm(x, weight):
    return F.rms_norm(x, x.shape[-1:], weight, 1e-6)


def _heads(x, w):
    return F.linear(x, w).unflatten(2, (-1, HEAD_SIZE))


def _rope(x):
    angles = torch.arange(x.shape[1])[:, None, None] * 10000 ** (-torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
    cos, sin, (a, b) = angles.cos(), angles.sin(), x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def _delta_layer(x, norm, wq, wk, wv, w_decay, w_beta, wo):
    h = _norm(x, norm)
    g, beta = F.logsigmoid(F.linear(h, w_decay) + 3), F.linear(h, w_beta).sigmoid()
    q, k, v = (_heads(h, w) for w in (wq, wk, wv))
    mixed, _ = torch_chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel=True)
    return F.linear(mixed.flatten(2), wo)


def _attention_layer(x, norm, wq, wk, wv, wo):
    h = _norm(x, norm)
    q, k, v = (y.transpose(1, 2) for y in (_rope(_heads(h, wq)), _rope(_heads(h, wk)), _heads(h, wv)))
    return F.linear(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2), wo)


def _mlp_layer(x, norm, w_gate, w_up, w_down):
    h = _norm(x, norm)
    return F.linear(F.silu(F.linear(h, w_gate)) * F.linear(h, w_up), w_down)


def train_step(groups, tokens, rate):
    (table, norm), *layers = groups
    x = F.embedding(tokens[:, :-1], table)
    for layer, weights in zip((_delta_layer, _attention_layer, _mlp_layer), layers, strict=True):
        x = x + layer(x, *weights)
    loss = F.cross_entropy(F.linear(_norm(x, norm), table).flatten(0, 1), tokens[:, 1:].flatten())
    weights = [weight for group in groups for weight in group]
    gradients = torch.autograd.grad(loss, weights)
    with torch.no_grad():
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.sub_(gradient, alpha=rate)
    return loss.detach()
