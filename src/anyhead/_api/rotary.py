"""Rotary embeddings: their checks, and their arithmetic in PyTorch's operations."""

from typing import Any

import torch
from torch import Tensor

from anyhead._api import checks
from anyhead._api.checks.options import sum_dtype
from anyhead._spec.writes import Rotary


def checked_rotary(cos: Any, sin: Any, interleaved: Any, x: Tensor, positions: int) -> Rotary:
    """For the rows of `x`, at this many positions or more."""
    for name, table in (("rotary_cos", cos), ("rotary_sin", sin)):
        checks.tensor(name, table, dtypes=checks.FLOATS, device=x.device)
    checks.no_gradient(rotary_cos=cos, rotary_sin=sin)
    if cos.ndim != 2 or cos.shape[0] < positions or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"rotary_cos has shape {tuple(cos.shape)}; make it ({positions} positions or more, "
            f"at most half of the head size {x.shape[-1]})"
        )
    checks.shape("rotary_sin", sin, "like rotary_cos", tuple(cos.shape))
    return Rotary(cos, sin, checks.flag("rotary_interleaved", interleaved))


def rotated(x: Tensor, positions: Tensor, rotary: Rotary) -> Tensor:
    """`positions` broadcasts to the axes of `x` before (heads, dim). One outside the tables gives NaN."""
    wide, known = sum_dtype(x), positions.long().clamp(0, rotary.cos.shape[0] - 1)
    cos, sin = (table[known].to(wide)[..., None, :] for table in (rotary.cos, rotary.sin))
    cos = cos.where((known == positions)[..., None, None], torch.nan)
    return turned(x, cos, sin, rotary.interleaved).to(x.dtype)


def turned(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """The tables broadcast to the pairs among its first columns."""
    half = cos.shape[-1]
    pair_axis, pairs = (-1, (half, 2)) if interleaved else (-2, (2, half))
    first, second = x[..., : 2 * half].unflatten(-1, pairs).unbind(pair_axis)
    pairs_turned = torch.stack([first * cos - second * sin, first * sin + second * cos], pair_axis)
    return torch.cat([pairs_turned.flatten(-2), x[..., 2 * half :].to(pairs_turned.dtype)], -1)
