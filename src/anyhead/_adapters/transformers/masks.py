"""The masks that a model makes, and what the backend adds to them."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function, eager_mask, sdpa_mask

from anyhead._spec.options import Options

# Their results may depend on a padding token that sees no key. An additive mask gives it eager's value.
_USE_THEIR_PADDING = (
    "aimv2_text_model", "clip_text_model", "clipseg_text_model", "diffusion_gemma_text",
    "metaclip_2_text_model", "voxtral_realtime_encoder",
)  # fmt: skip


def make_mask(batch_size: int, q_length: int, *args: Any, **given: Any) -> Tensor | None:
    """As for SDPA, since models work on the mask themselves. An encoder's padding is stored as one row."""
    config = given.get("config")
    if given.get("attention_mask") is not None and getattr(config, "model_type", "") in _USE_THEIR_PADDING:
        return eager_mask(batch_size, q_length, *args, **given)
    if getattr(config, "num_kv_shared_layers", 0):
        given["allow_is_causal_skip"] = False  # without a mask, Gemma 4 cuts its queries short
    if given.get("mask_function") is not bidirectional_mask_function:
        return sdpa_mask(batch_size, q_length, *args, **given)
    row = sdpa_mask(batch_size, 1, *args, **given)
    return None if row is None else row.expand(-1, -1, q_length, -1)


def with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return bias.where(mask, -math.inf) if mask.dtype == torch.bool else bias + mask


def only(mask: Tensor | None, visible: Tensor) -> Tensor:
    if mask is None:
        return visible
    return mask & visible if mask.dtype == torch.bool else mask.where(visible, -math.inf)


def by_position(query: Tensor, kv_len: int, options: Options) -> Tensor:
    """The keys that causality, a window and the bounds of packed sequences leave to each query."""
    batch, _, q_len, _ = query.shape
    device, packing = query.device, options.packing
    if packing is None:
        offset = kv_len - q_len if options.q_offset is None else options.q_offset
        queries, keys = (
            torch.arange(q_len, device=device)[:, None] + offset,
            torch.arange(kv_len, device=device),
        )
        visible = torch.ones(1, 1, dtype=torch.bool, device=device)
    else:
        assert packing.kv_starts is not None
        q_owners, queries = _places(packing.q_starts, batch, q_len)
        kv_owners, keys = _places(packing.kv_starts, batch, kv_len)
        visible, queries = q_owners.mT == kv_owners, queries.mT
    left, right = options.window or (None, None)
    right = 0 if options.causal else right
    if left is not None:
        visible = visible & (keys >= queries - left)
    return visible if right is None else visible & (keys <= queries + right)


def separates(mask: Tensor, starts: Tensor, q_len: int) -> bool:
    """Whether the mask keeps packed sequences apart, in a layer that has added keys at one end."""
    if mask.ndim != 4 or mask.shape[2] != q_len or mask.shape[3] < q_len or starts[-1] > len(mask) * q_len:
        return False
    seen = mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min / 2
    owners, _ = _places(starts, len(mask), q_len)
    foreign = (owners.mT != owners) & (owners.mT < len(starts))
    return any(
        own.diagonal(dim1=2, dim2=3).any() and not (own & foreign).any()
        for own in (seen[..., :q_len], seen[..., -q_len:])
    )


def _places(starts: Tensor, batch: int, length: int) -> tuple[Tensor, Tensor]:
    """Each token's sequence, from 1, and its position counted from that sequence's end."""
    tokens = torch.arange(batch * length, device=starts.device).view(batch, 1, 1, length)
    owners = torch.bucketize(tokens, starts.long(), right=True)
    return owners, tokens - starts[owners.clamp(max=len(starts) - 1)]
