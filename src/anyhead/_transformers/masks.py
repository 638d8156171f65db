"""The masks that a model makes, and what the backend adds to them."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function, sdpa_mask


def make_mask(batch_size: int, q_length: int, *args: Any, **given: Any) -> Tensor | None:
    """As for SDPA, since models work on the mask themselves. An encoder's padding is stored as one row."""
    if getattr(given.get("config"), "num_kv_shared_layers", 0):
        given["allow_is_causal_skip"] = False  # without a mask, Gemma 4 cuts its queries short
    if given.get("mask_function") is not bidirectional_mask_function:
        return sdpa_mask(batch_size, q_length, *args, **given)
    row = sdpa_mask(batch_size, 1, *args, **given)
    return None if row is None else row.expand(-1, -1, q_length, -1)


def with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return bias.where(mask, -math.inf) if mask.dtype == torch.bool else bias + mask


def within_sequences(
    mask: Tensor, batch: int, q_starts: Tensor, kv_starts: Tensor, q_len: int, kv_len: int
) -> Tensor:
    """Also hides from each query the keys of the other packed sequences."""

    def owners(starts: Tensor, length: int) -> Tensor:
        tokens = torch.arange(batch * length, device=starts.device).view(batch, 1, length)
        return torch.bucketize(tokens, starts.long(), right=True)

    shared = owners(q_starts, q_len)[..., None] == owners(kv_starts, kv_len)[..., None, :]
    return mask & shared if mask.dtype == torch.bool else mask.where(shared, -math.inf)
