"""What kind of attention a model's layer computes."""

from typing import Any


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
    # Some towers have a vocabulary, and some encoders read both text and patches.
    hears = hasattr(config, "num_mel_bins") or hasattr(config, "conv_dim")
    only_sees = hasattr(config, "patch_size") and getattr(config, "pad_token_id", None) is None
    return (hears or only_sees) and not is_causal(layer)


def _is_encoder_decoder(layer: Any) -> bool:
    return bool(getattr(getattr(layer, "config", None), "is_encoder_decoder", False))
