"""Rotary embeddings, as `flash_attn_with_kvcache` applies them."""

from typing import Any

import torch
from torch import Tensor

from anyhead._api import checks
from anyhead._api.checks.options import sum_dtype


def check_tables(cos: Any, sin: Any, q: Tensor, cache_len: int) -> None:
    for name, table in (("rotary_cos", cos), ("rotary_sin", sin)):
        checks.tensor(name, table, dtypes=checks.FLOATS, device=q.device)
    if cos.ndim != 2 or cos.shape[0] < cache_len or 2 * cos.shape[1] > q.shape[-1]:
        raise ValueError(
            f"rotary_cos has shape {tuple(cos.shape)}; make it (the cache's {cache_len} positions or more, "
            f"at most half of the head size {q.shape[-1]})"
        )
    checks.shape("rotary_sin", sin, "like rotary_cos", tuple(cos.shape))


def rotated(x: Tensor, starts: Tensor, steps: int, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turns the leading columns of (batch, seq, heads, dim) in pairs: neighbours, or one from each half."""
    half, wide = cos.shape[1], sum_dtype(x)
    positions = starts[:, None] if steps == 1 else starts[:, None] + torch.arange(steps, device=x.device)
    positions = positions.long().clamp(0, cos.shape[0] - 1)
    cos, sin = cos[positions].to(wide)[:, :, None], sin[positions].to(wide)[:, :, None]
    pair_axis, pairs = (-1, (half, 2)) if interleaved else (-2, (2, half))
    first, second = x[..., : 2 * half].unflatten(-1, pairs).unbind(pair_axis)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], pair_axis)
    return torch.cat([turned.flatten(-2), x[..., 2 * half :].to(turned.dtype)], -1).to(x.dtype)
