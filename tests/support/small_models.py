"""A small model of any architecture in transformers, with random weights, and inputs that it may take."""

import copy
import importlib
import inspect
from functools import partial

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

WIDTH, HEADS, IMAGE, LAYERS, TOKENS, WORDS = 32, 2, 32, 2, 9, 400
MOST_WEIGHTS = 20_000_000


def each(size, names):
    return dict.fromkeys(names.split(), size)


DEPTHS = each(
    LAYERS,
    """num_hidden_layers num_layers n_layer n_layers depth encoder_layers decoder_layers num_encoder_layers
    num_decoder_layers encoder_num_hidden_layers decoder_num_hidden_layers""",
)
WIDTHS = {
    **each(
        WIDTH,
        """hidden_size d_model n_embd embed_dim dim hidden_dim embedding_size embedding_dim emb_dim projection_dim
        intermediate_size ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim mlp_dim ffn_hidden_size
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        intermediate_size_mlp dense_intermediate_size out_hidden_size output_hidden_size word_embed_proj_dim
        encoder_hidden_size decoder_hidden_size decoder_intermediate_size cross_attention_hidden_size
        text_hidden_size vision_hidden_size lru_width""",
    ),
    **each(
        WIDTH // HEADS,
        """head_dim d_head d_kv kv_channels v_head_dim qk_head_dim global_head_dim swa_head_dim attention_head_dim
        kv_lora_rank q_lora_rank o_lora_rank index_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim
        mamba_d_state ssm_state_size state_size hidden_size_per_layer_input max_source_positions""",
    ),
    **each(2 * WIDTH // HEADS, "mamba_d_head mamba_head_dim"),
    **each(2 * WIDTH, "mamba_d_ssm"),
    **each(8, "qk_rope_head_dim qk_nope_head_dim rotary_dim"),
    **each(8, "mamba_chunk_size chunk_size block_size index_topk num_global_tokens"),
    **each(
        HEADS,
        """num_attention_heads num_key_value_heads num_heads n_head n_heads attention_heads encoder_attention_heads
        decoder_attention_heads encoder_num_attention_heads decoder_num_attention_heads encoder_num_key_value_heads
        decoder_num_key_value_heads num_global_key_value_heads index_n_heads linear_num_key_heads
        linear_num_value_heads linear_num_heads mamba_n_heads mamba_num_heads""",
    ),
    **each(4, "num_experts num_local_experts n_routed_experts moe_num_experts num_experts_per_tok moe_topk moe_k"),
    **each(4, "sliding_window attention_chunk_size"),
    **each(1, "n_group topk_group first_k_dense_replace mamba_n_groups n_groups"),
}
IMAGES = {"image_size": IMAGE, "patch_size": 8}
#: What a default config may leave for its user to give.
UNSET = {"vocab_size": WORDS, "n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
UNSET |= {"vocabulary_map": {"<image>": WORDS - 1}, "prediction_length": 4}
UNSET |= {"head_dim": WIDTH // HEADS, "num_key_value_heads": HEADS}


def shrunk(given, sizes):
    """A config's settings, with none above its size in `sizes`."""
    values, layers = dict(given), next((given[name] for name in DEPTHS if name in given and name in sizes), None)
    for name, value in values.items():
        if name in ("per_layer_config", "out_features", "out_indices") and layers:
            values[name] = None
        elif value is None:
            values[name] = UNSET.get(name)
        elif name == "head_dim" and name in sizes and value == given.get("qk_rope_head_dim"):
            values[name] = sizes["qk_rope_head_dim"]
        elif name in ("depths", "num_heads") and isinstance(value, list):
            values[name] = [min(count, 2) for count in value]
        elif isinstance(value, dict):
            values[name] = shrunk(value, sizes)
        elif type(value) is int and name in sizes:
            values[name] = min(value, sizes[name])
        elif type(value) is int and value >= WORDS and str(name).endswith(("token_id", "token_index")):
            values[name] = WORDS - 1 - value % (WORDS // 2)
        elif type(value) is int and "vocab_size" in str(name):
            values[name] = min(value, WORDS)
        elif isinstance(value, list) and len(value) == layers and layers > LAYERS:
            # One layer of each of the first two kinds.
            values[name] = [value[0], next((x for x in value if x != value[0]), value[0])]
    rope = values.get("rope_parameters")
    if isinstance(rope, dict) and "head_dim" in sizes and "rope_type" in rope:
        # Some models have a default in their code, for larger heads.
        pairs = int(WIDTH // HEADS * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    return values


def configs(model_type):
    """Functions that make candidates, as no one choice of sizes suits every architecture."""
    default = transformers.AutoConfig.for_model(model_type)
    for sizes in WIDTHS | DEPTHS | IMAGES, WIDTHS | IMAGES, WIDTHS | DEPTHS, DEPTHS | IMAGES, {}:
        yield partial(type(default).from_dict, shrunk(default.to_dict(), sizes))


def model_class(model_type):
    for task in "IMAGE_TEXT_TO_TEXT_", "SEQ_TO_SEQ_CAUSAL_LM_", "":
        if name := getattr(modeling_auto, f"MODEL_{'FOR_' if task else ''}{task}MAPPING_NAMES").get(model_type):
            causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type, "")
            name = causal if not task and causal.endswith("CausalLM") and is_decoder(model_type) else name
            return getattr(transformers, name if isinstance(name, str) else name[0])
    config = configuration_auto.CONFIG_MAPPING[model_type]
    module = importlib.import_module(config.__module__.replace(".configuration_", ".modeling_"))
    kinds = [x for x in vars(module).values() if getattr(x, "config_class", None) is config and "forward" in vars(x)]
    if not kinds:
        raise LookupError("it is a part of another model, with no class of its own")
    return kinds[-1]


def is_decoder(model_type):
    config = transformers.AutoConfig.for_model(model_type)
    return getattr(config, "is_decoder", True) and not config.is_encoder_decoder


def require_small(kind, config):
    with torch.device("meta"):
        weights = sum(x.numel() for x in kind._from_config(copy.deepcopy(config)).parameters())
    if weights > MOST_WEIGHTS:
        raise MemoryError(f"{weights} weights")
    return config


def build(kind, config, implementation):
    """Every weight matters, though a model may start its gates at 0 and its attention uniform."""
    torch.manual_seed(0)
    model = kind._from_config(copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32).eval()
    for weight in model.parameters():
        if weight.is_floating_point() and weight.numel() < 100_000 and (weight.ndim > 1 or weight.abs().sum() < 0.01):
            weight.detach().add_(torch.randn_like(weight), alpha=0.1)
    return model


def setting(config, names, default):
    return next((value for name in names.split() if (value := getattr(config, name, None))), default)


def media(config):
    """For each input other than text, the shapes that it may have."""
    vision = getattr(config, "vision_config", None) or config
    size = setting(vision, "image_size", IMAGE)
    size = tuple(size) if isinstance(size, list | tuple) else (size, size)
    channels, frames = setting(vision, "num_channels", 3), setting(vision, "num_frames", 2)
    bins = setting(config, "num_mel_bins feature_size feature_projection_input_dim input_feat_per_channel", 80)
    steps = 2 * setting(config, "max_source_positions", 32)
    return {
        "pixel_values": [(channels, *size), (frames, channels, *size)],
        "pixel_values_videos": [(frames, channels, *size)],
        "input_values": [(2000,), (1, 8000), (setting(config, "max_length", 1), bins)],
        "input_features": [(64, bins), (bins, steps)],
        "inputs_embeds": [(TOKENS, WIDTH)],
    }


def inputs(model):
    """Candidates for a batch of two, the fullest first."""
    names = inspect.signature(model.forward).parameters
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(3, 20, (2, TOKENS), generator=generator)
    text = {"input_ids": ids} if "input_ids" in names else {}
    decoder = {"decoder_input_ids": ids[:, :5].flip(1)} if "decoder_input_ids" in names else {}
    if grid := next((name for name in names if name.endswith("grid_thw") and not text), None):
        # The patches of two images, in one row.
        patch = setting(model.config, "patch_size", 1)
        for shape in (3 * patch * patch,), (6 * patch * patch,), (3, patch, patch):
            yield {next(iter(names)): torch.randn(32, *shape, generator=generator), grid: torch.tensor([[1, 4, 4]] * 2)}
    for name, shapes in media(model.config).items():
        for shape in shapes if name in names and not (text and name == "inputs_embeds") else ():
            yield text | decoder | {name: torch.randn(2, *shape, generator=generator)}
    if text:
        yield text | decoder


def padded(batch, side):
    main = next(iter(batch.values()))
    mask = torch.ones(main.shape[:2], dtype=torch.long)
    mask[1, : main.shape[1] // 3] = 0
    return batch | {"attention_mask": mask if side == "left" else mask.flip(1)}


def packed(batch):
    rows = batch["input_ids"].tolist()
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    flat = collate([{"input_ids": rows[0][:4]}, {"input_ids": rows[1][:5]}])
    return {name: value for name, value in flat.items() if name != "labels"} | {"use_cache": False}
