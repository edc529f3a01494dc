"""llama.cpp as a peer: writing a checkpoint's tensors as a GGUF file, and running that through its C API."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

from rudac.runtime.drivers.workers import thread_count

#: GGUF's name for each tensor of a layer.
_NAMES = {
    "input_layernorm.weight": "attn_norm.weight",
    "self_attn.q_proj.weight": "attn_q.weight",
    "self_attn.k_proj.weight": "attn_k.weight",
    "self_attn.v_proj.weight": "attn_v.weight",
    "self_attn.o_proj.weight": "attn_output.weight",
    "self_attn.q_norm.weight": "attn_q_norm.weight",
    "self_attn.k_norm.weight": "attn_k_norm.weight",
    "linear_attn.in_proj_qkv.weight": "attn_qkv.weight",
    "linear_attn.in_proj_z.weight": "attn_gate.weight",
    "linear_attn.in_proj_b.weight": "ssm_beta.weight",
    "linear_attn.in_proj_a.weight": "ssm_alpha.weight",
    "linear_attn.conv1d.weight": "ssm_conv1d.weight",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm.weight": "ssm_norm.weight",
    "linear_attn.out_proj.weight": "ssm_out.weight",
    "mlp.gate_proj.weight": "ffn_gate.weight",
    "mlp.up_proj.weight": "ffn_up.weight",
    "mlp.down_proj.weight": "ffn_down.weight",
}


def _renamed(config: dict, tensors: dict[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    """The tensors as llama.cpp wants them. It takes a tied head, and a hybrid with a key head for each value head."""
    is_hybrid = config["model_type"] != "llama"
    names = _NAMES | {"post_attention_layernorm.weight": f"{'post_attention' if is_hybrid else 'ffn'}_norm.weight"}
    for name, stored in tensors.items():
        tensor = stored.astype(np.float32)
        if name.startswith("layers."):
            _, number, part = name.split(".", 2)
            name = f"blk.{number}.{names[part]}"
        else:
            name = {"embed_tokens.weight": "token_embd.weight", "norm.weight": "output_norm.weight"}[name]
        if is_hybrid and "norm" in name and "ssm" not in name:
            tensor += 1
        elif name.endswith("ssm_a"):
            tensor = -np.exp(tensor)
        elif "conv1d" in name:
            tensor = tensor[:, 0]
        elif not is_hybrid and name.endswith(("attn_q.weight", "attn_k.weight")):
            # Its Llama rotates neighbouring features, and not the two halves of a head.
            tensor = (
                tensor.reshape(-1, 2, config["head_dim"] // 2, tensor.shape[1]).swapaxes(1, 2).reshape(stored.shape)
            )
        yield name, tensor


def write_gguf(path: Path, config: dict, tensors: dict[str, np.ndarray], weights: str) -> None:
    """Every matrix has the type `weights`, the embedding too. The file has no tokenizer."""
    is_hybrid = config["model_type"] != "llama"
    writer = gguf.GGUFWriter(path, "qwen35" if is_hybrid else "llama")
    rotated = int(config["head_dim"] * config["partial_rotary_factor"])
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(8192)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(rotated)
    if is_hybrid:
        writer.add_rope_dimension_sections([*config["mrope_section"], 0])
        writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
        writer.add_ssm_inner_size(config["linear_num_value_heads"] * config["linear_value_head_dim"])
        writer.add_ssm_state_size(config["linear_key_head_dim"])
        writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
        writer.add_ssm_group_count(config["linear_num_key_heads"])
    kind = gguf.GGMLQuantizationType[weights.upper()]
    for name, tensor in _renamed(config, tensors):
        if tensor.ndim == 2 and "conv1d" not in name:
            writer.add_tensor(name, gguf.quantize(tensor, kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@llama_cpp.llama_log_callback
def _discard_log(level: int, text: bytes, data: object) -> None:
    pass


class Context:
    """One sequence. It is called as the example's `forward` is, and a call at position 0 starts anew."""

    def __init__(self, model: int, length: int, flash_attention: bool) -> None:
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = length
        options.n_threads = options.n_threads_batch = thread_count()
        options.flash_attn_type = int(flash_attention)
        options.no_perf = True
        self._context = llama_cpp.llama_init_from_model(model, options)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def __call__(self, ids: np.ndarray, start: int) -> np.ndarray:
        if start == 0:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        tokens = (llama_cpp.llama_token * len(ids))(*ids.tolist())
        if status := llama_cpp.llama_decode(self._context, llama_cpp.llama_batch_get_one(tokens, len(ids))):
            raise RuntimeError(f"llama_decode returned {status}")
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, -1), (self._vocabulary,))

    def close(self) -> None:
        llama_cpp.llama_free(self._context)


@contextmanager
def contexts(path: Path, length: int) -> Iterator[list[Context]]:
    """One with flash attention and one without. The weights are repacked, where this CPU has a faster layout."""
    llama_cpp.llama_log_set(_discard_log, None)
    llama_cpp.llama_backend_init()
    model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
    if not model:
        raise RuntimeError(f"llama.cpp cannot load {path}")
    both = [Context(model, length, flash_attention) for flash_attention in (True, False)]
    try:
        yield both
    finally:
        for context in both:
            context.close()
        llama_cpp.llama_model_free(model)
