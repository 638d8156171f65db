"""Builds any architecture of transformers small, with random weights, and finds inputs that it takes."""

import inspect
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

LENGTH = 12
MOST_WEIGHTS = 40_000_000
LAYERS = """
    num_hidden_layers num_layers n_layer n_layers depth encoder_layers decoder_layers num_decoder_layers
    num_encoder_layers encoder_num_hidden_layers decoder_num_hidden_layers speech_encoder_layers
    t2u_encoder_layers t2u_decoder_layers num_blocks num_spatial_layers num_temporal_layers
"""
# The most that each field may be. The second set is tried with the first, and then left out.
COUNTS = {
    "intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim d_ff n_inner ffn_hidden_size mlp_dim "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "dense_intermediate_size intermediate_size_mlp prefix_dense_intermediate_size": 32,
    "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num": 4,
    "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts num_frames": 2,
    "n_group topk_group first_k_dense_replace": 1,
    "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab ngram_vocab_size_base": 320,
    "sliding_window attention_chunk_size local_attention": 6,
    "num_kv_shared_layers num_nextn_predict_layers": 0,
    "index_topk": 8,
}
WIDTHS = {
    "hidden_size d_model n_embd embed_dim dim out_hidden_size projection_dim encoder_hidden_size "
    "decoder_hidden_size cross_attention_hidden_size word_embed_proj_dim embedding_size output_dim "
    "text_hidden_size audio_hidden_size vision_hidden_size adapter_in_dim adapter_out_dim "
    "hidden_size_global": 128,
    "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads "
    "attention_heads num_key_value_heads encoder_num_attention_heads decoder_num_attention_heads "
    "encoder_num_key_value_heads decoder_num_key_value_heads linear_num_key_heads linear_num_value_heads "
    "index_n_heads swa_num_attention_heads swa_num_key_value_heads": 2,
    "q_lora_rank kv_lora_rank o_lora_rank mamba_d_state mamba_chunk_size hidden_size_per_layer_input": 32,
}
# For fields whose default is None, though the model needs a value.
UNSET = {
    "head_dim": 64, "num_key_value_heads": 2, "num_experts_per_tok": 2, "n_routed_experts": 4,
    "num_experts": 4, "n_shared_experts": 1, "top_k_experts": 2, "moe_intermediate_size": 32,
    "vocab_size": 320, "prediction_length": 4, "vocabulary_map": {"<image>": 99},
}  # fmt: skip
# What single architectures need besides, by model type. Hybrids must keep a layer that attends.
PARTICULAR = {
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"], "mamba_n_heads": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "lru_width": 128},
    "bailing_hybrid": {"n_group": 1, "topk_group": 1},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "step3p5": {"sliding_window": 6},
    "glm5_next_text": {"index_topk": 32},
    "esm": {"pad_token_id": 0},
    "xmod": {"default_language": "en_XX"},
    "pix2struct_text_model": {"initializer_range": 0.02},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 1, "clip_qkv": 8.0}},
    "blt": {"num_hidden_layers": 2, "use_cache": False},
    "videoprism_vision_model": {"image_size": 72},
    "vivit": {"num_frames": 4},
    "moonshine_streaming": {"num_key_value_heads": 2},
}


def families():
    return sorted({path.parent.name for path in Path(hf.models.__path__[0]).glob("*/modeling_*.py")})


def classes_of(family):
    """One model class for each of the family's configs."""
    found = {}
    for path in sorted(Path(hf.models.__path__[0], family).glob("modeling_*.py")):
        module = import_module(f"transformers.models.{family}.{path.stem}")
        for kind in vars(module).values():
            if (
                inspect.isclass(kind)
                and issubclass(kind, hf.PreTrainedModel)
                and kind.__module__ == module.__name__
                and kind.forward is not torch.nn.Module.forward
                and inspect.isclass(kind.config_class)
            ):
                found.setdefault(kind.config_class, []).append(kind)

    def rank(kind):
        name = kind.__name__
        return name not in MODEL_MAPPING_NAMES.values(), not name.endswith("Model"), len(name)

    return [min(kinds, key=rank) for kinds in found.values()]


def shrunk(config, hidden, shallow):
    """`hidden` is the width, or None to keep the widths. `shallow` keeps a layer of each kind."""
    old = {name: x for name, x in vars(config).items() if not name.startswith("_")}
    new = {name: shrunk(x, hidden, shallow) if is_config(x) else x for name, x in old.items()}
    is_staged = isinstance(old.get("depths"), list | tuple)  # its widths follow from one another
    for names, most in (COUNTS | WIDTHS if hidden and not is_staged else COUNTS).items():
        most = hidden if most == 128 else most
        new |= {name: min(old[name], most) for name in names.split() if type(old.get(name)) is int}
    for name in LAYERS.split() if shallow and not is_staged else ():
        if type(depth := old.get(name)) is int and depth > 2:
            lists = {key: x for key, x in old.items() if isinstance(x, list | tuple) and len(x) == depth}
            kinds = lists.get("layer_types") or lists.get("layers_block_type") or [0]
            kept = sorted({0, 1, *map(kinds.index, kinds)})
            new |= {key: [x[index] for index in kept] for key, x in lists.items()} | {name: len(kept)}
    for name, x in old.items():
        if name.endswith(("token_id", "token_index")) and type(x) is int and x >= 320:
            new[name] = 100 + x % 211
        elif name.endswith("token_id") and isinstance(x, list):
            new[name] = 2
        elif name == "depths" and is_staged:
            new[name] = [min(depth, 2) for depth in x]
        elif x is None and name in UNSET and hidden:
            new[name] = hidden // 2 if name == "head_dim" else UNSET[name]
    if type(old.get("image_size")) is int and type(old.get("patch_size")) is int and hidden and not is_staged:
        new["image_size"] = min(old["image_size"], 8 * old["patch_size"])
    changed = {
        name: x.to_dict() | {"model_type": x.model_type} if is_config(x) else x
        for name, x in new.items()
        if x is not old.get(name)
    }
    return type(config)(**changed | PARTICULAR.get(config.model_type, {}))


def is_config(x):
    return isinstance(x, hf.PreTrainedConfig)


def small_models(kind):
    """Each size that builds, in turn."""
    for hidden, shallow in [(128, True), (256, True), (None, True), (128, False)]:
        with suppress(Exception):
            config = shrunk(kind.config_class(), hidden, shallow)
            config._attn_implementation = "eager"
            with torch.device("meta"):
                size = sum(weight.numel() for weight in kind(config).parameters())
            if size <= MOST_WEIGHTS:
                torch.manual_seed(0)
                yield enlivened(kind(config).float().eval())


def enlivened(model):
    """The usual start leaves attention almost even, or scales its result to nothing."""
    for weight in model.parameters():
        if weight.is_floating_point() and weight.numel():
            if weight.ndim > 1:
                weight.data.normal_(std=min(weight[0].numel() ** -0.5, 0.3))
            elif not weight.abs().max() > 0.01:
                weight.data.normal_(std=0.1)
    return model


def field(config, *names, default=None):
    """The first of these fields that the config or one of its parts has."""
    parts = [config, *(x for x in vars(config).values() if is_config(x))]
    values = (vars(part).get(name) for name in names for part in parts)
    return next((x for x in values if x is not None), default)


def possible_inputs(model):
    """Batches of two, the fullest first."""
    takes, config = inspect.signature(model.forward).parameters, model.config
    text = {}
    if "input_ids" in takes:
        text["input_ids"] = torch.randint(3, min(field(config, "vocab_size", default=20), 20), (2, LENGTH))
    answer = {"decoder_input_ids": torch.randint(3, 20, (2, 7))} if "decoder_input_ids" in takes else {}
    for media in possible_media(config, takes):
        if text and (marker := field(config, "image_token_id", "image_token_index")) is not None:
            with suppress(Exception):
                features = model.get_image_features(**media, return_dict=True).pooler_output[0]
                markers = torch.full((2, features[..., 0].numel()), marker)
                tokens = torch.cat([text["input_ids"][:, :5], markers, text["input_ids"][:, 5:]], 1)
                types = (
                    {"mm_token_type_ids": (tokens == marker).int()} if "mm_token_type_ids" in takes else {}
                )
                yield media | answer | types | {"input_ids": tokens}
        else:
            yield media | text | answer
            yield media | text | answer | masks_for(media, takes)
    if text:
        yield text | answer
        if books := field(config, "num_codebooks"):
            yield {"input_ids": torch.randint(3, 20, (2 * books, LENGTH))} | answer
    for name in ("inputs_embeds", "hidden_states", "query_embeds"):
        if name in takes and type(width := field(config, "hidden_size", "d_model")) is int:
            yield {name: torch.randn(2, LENGTH, width)} | answer


def masks_for(media, takes):
    """Some models insist on one for their frames."""
    frames, names = next(iter(media.values())), ("input_features_mask", "mask", "past_values_padding")
    ones = torch.ones(2, max(frames.shape[1:], key=lambda size: size == 64 or size > 256), dtype=torch.long)
    return {name: ones - name.endswith("padding") * 1 for name in names if name in takes}


def possible_media(config, takes):
    config = vars(config).get("vision_config") or config
    side, patch = field(config, "image_size", default=64), field(config, "patch_size", default=16)
    sides = (side, side) if isinstance(side, int) else tuple(side)
    patch = patch if isinstance(patch, int) else patch[-1]
    channels, frames = field(config, "num_channels", default=3), field(config, "num_frames", default=2)
    first = next(iter(takes), None)
    for grid in {"grid_thw", "image_grid_thw"} & set(takes):
        name, depth = first if grid == "grid_thw" else "pixel_values", field(config, "temporal_patch_size")
        for shape in [((depth or 1) * 3 * patch**2,), (3, patch, patch)]:
            yield {name: torch.randn(32, *shape), grid: torch.tensor([[1, 4, 4]] * 2)}
    for name in ("pixel_values", "pixel_values_videos"):
        if name in takes and max(sides) <= 640:
            images = torch.randn(2, channels, *sides[-2:])
            yield {name: images}
            if "image_sizes" in takes:
                yield {name: images, "image_sizes": torch.tensor([sides] * 2)}
            if "spatial_shapes" in takes:
                shapes, real = torch.tensor([[4, 4], [3, 4]]), torch.arange(16) < torch.tensor([[16], [12]])
                mask = next(name for name in takes if "attention_mask" in name and "pixel" in name)
                yield {name: torch.randn(2, 16, 3 * patch**2), "spatial_shapes": shapes, mask: real.int()}
            if "pixel_position_ids" in takes:
                places = torch.cartesian_prod(*[torch.arange(6)] * 2).repeat(2, 1, 1)
                yield {name: torch.rand(2, 36, 3 * patch**2), "pixel_position_ids": places}
            if max(sides) <= 288:
                yield {name: torch.randn(2, min(frames, 16), channels, *sides[-2:])}
    if "input_features" in takes:
        bins = field(
            config, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", default=80
        )
        for length in (64, 2 * field(config, "max_source_positions", default=32)):
            yield {"input_features": torch.randn(2, bins, length)}
        for width in (bins, 128, 320):
            yield {"input_features": torch.randn(2, 64, width)}
    if "flattened_patches" in takes:
        yield {"flattened_patches": torch.cat([torch.randint(1, 5, (2, 16, 2)), torch.randn(2, 16, 768)], 2)}
    if "input_values" in takes:
        for shape in [(4000,), (1, 8000), (field(config, "max_length", default=1), 128)]:
            yield {"input_values": torch.randn(2, *shape)}
    if "past_values" in takes:
        length = min(field(config, "context_length", default=64), 512)
        yield {"past_values": torch.randn(2, length, field(config, "num_input_channels", default=1))}
        yield {"past_values": torch.randn(2, length)}
        yield {"past_values": torch.randn(2, length), "freq": torch.zeros(2, 1, dtype=torch.long)}
