"""What kind of attention a model's layer computes."""

from typing import Any

_MEDIA_FIELDS = ("patch_size", "image_size", "num_mel_bins", "conv_dim")


def is_cross_attention(layer: Any) -> bool:
    if "Cross" in type(layer).__name__ or getattr(layer, "is_cross_attention", False):
        return True
    # Many decoders use one class for both kinds.
    in_decoder = getattr(layer, "is_decoder", _is_encoder_decoder(layer))
    return bool(in_decoder) and not getattr(layer, "is_causal", True)


def is_causal(layer: Any) -> bool:
    return bool(layer.is_causal) if hasattr(layer, "is_causal") else not is_cross_attention(layer)


def is_in_a_tower(layer: Any) -> bool:
    """Whether its tokens are patches or frames, and not the batch's text."""
    config = getattr(layer, "config", None)
    if config is None or _is_encoder_decoder(layer):
        return False
    if not hasattr(config, "vocab_size"):
        return True
    reads_text = is_causal(layer) or hasattr(config, "type_vocab_size")
    return not reads_text and any(hasattr(config, field) for field in _MEDIA_FIELDS)


def _is_encoder_decoder(layer: Any) -> bool:
    return bool(getattr(getattr(layer, "config", None), "is_encoder_decoder", False))
