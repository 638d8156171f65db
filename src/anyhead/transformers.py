"""anyhead as an attention backend of the transformers library."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from anyhead._interface.attention import attention

__all__ = ["register"]

# They change the result, so passing over them would be silently wrong.
_NOT_BUILT = ("position_bias", "cu_seq_lens_q", "cu_seq_lens_k", "indices", "head_mask", "cache")


def register() -> None:
    """Makes `attn_implementation="anyhead"` available."""
    AttentionInterface.register("anyhead", _forward)
    AttentionMaskInterface.register("anyhead", sdpa_mask)  # or padding masks would never arrive


def _forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    for name in _NOT_BUILT:
        if extras.get(name) is not None:
            raise NotImplementedError(f"the model passed {name}, which is not built yet; load it with 'sdpa'")
    if extras.get("output_attentions"):
        raise ValueError(
            "output_attentions=True needs the weights, which are never stored; load it with 'eager'"
        )
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # A mask holds all that is hidden, a sliding window included. Without one, a prefill starts at key 0.
    causal = bool(is_causal) and attention_mask is None and query.shape[2] > 1
    out = attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        scale=scaling,
        causal=causal,
        q_offset=0 if causal else None,
        mask=attention_mask,
        softcap=extras.get("softcap"),
        sinks=extras.get("s_aux"),
        dropout=dropout,
    )
    return out, None
