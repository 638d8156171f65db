"""The keyword arguments that the backend understands. It refuses any other, which might change the result."""

from typing import Any

from torch import nn

_APPLIED = """
    position_bias indices s_aux softcap sliding_window output_attentions
    cu_seq_lens_q cu_seq_lens_k max_length_q max_length_k max_seqlen_q max_seqlen_k
"""
_ALWAYS_MET = "deterministic"
# transformers passes a model's arguments through every layer. These have done their work elsewhere.
_FOR_THE_CACHE = """
    use_cache cache past_key_values cache_params cache_position shared_kv_states padding_cache istft_cache
    read_index write_index use_streaming
"""
_FOR_THE_HEAD = """
    labels shift_labels num_items_in_batch ignore_index logits_to_keep logits_indices logits_processor_args
    do_pooling
"""
_FOR_THE_EMBEDDINGS = """
    position_ids position_embeddings token_type_ids mm_token_type_ids inputs_embeds per_layer_inputs
    ple_input_ids query_embeds text_embeds interpolate_pos_encoding
"""
_FOR_OTHER_LAYERS = """
    seq_idx block_sequence_ids padding_mask padding_mask_videos latents_mask cross_attention_gate
    deepstack_visual_embeds visual_pos_masks mm_encoder_outputs
"""
_FOR_THE_TOWERS = """
    grid_thw merge_sizes spatial_shapes target_sizes target_sizes_videos second_per_grid_ts downsample_mode
    patch_attention_mask feature_attention_mask use_audio_in_video
"""
_FROM_THE_PROCESSOR = """
    length seq_lengths offset_mapping special_tokens_mask assistant_masks overflow_to_sample_mapping
    aspect_ratios grids grids_videos rows cols original_sizes reshaped_input_sizes num_crops num_tiles
    num_patches num_patches_per_image num_patches_per_frame num_frames num_frames_per_video
    num_chunks_per_video num_soft_tokens_per_image
"""
_KNOWN = frozenset(
    " ".join(
        (
            _APPLIED, _ALWAYS_MET, _FOR_THE_CACHE, _FOR_THE_HEAD, _FOR_THE_EMBEDDINGS, _FOR_OTHER_LAYERS,
            _FOR_THE_TOWERS, _FROM_THE_PROCESSOR,
        )
    ).split()
)  # fmt: skip
# transformers addresses these to one part of a model, or to the collection of its outputs.
_ADDRESSED = ("input_", "pixel_", "image_", "video_", "vision_", "audio_", "encoder_", "decoder_")
_FOR_THE_OUTPUTS = ("output_", "return_")


def check(module: nn.Module, extras: dict[str, Any]) -> None:
    for name, value in extras.items():
        if value is not None and name not in _KNOWN and not name.startswith(_ADDRESSED + _FOR_THE_OUTPUTS):
            shown = (
                repr(value) if isinstance(value, bool | int | float | str) else f"<{type(value).__name__}>"
            )
            raise NotImplementedError(
                f"{type(module).__name__} passed {name}={shown}, which anyhead does not know; "
                "leave it out if it is yours, or load the model with 'eager'"
            )
