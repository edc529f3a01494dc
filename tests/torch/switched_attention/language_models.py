"""Tiny causal language models with random weights, with rudac and without."""

import torch
import transformers

from rudac.torch import accelerate

SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "initializer_range": 0.3}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
SIZES |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}


def build(name, implementation, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES | settings)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation).eval()


def pair(name, implementation, **settings):
    ours = build(name, implementation, **settings)
    assert accelerate(ours)["attention"]
    return ours, build(name, implementation, **settings)
