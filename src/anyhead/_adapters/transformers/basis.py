"""The coordinates in which a quantised cache holds one layer's keys or values.

A block's step follows its largest element. So each channel's mean is taken out, uneven channels are evened,
and a rotation spreads what is left over the whole row. Tensors are (batch, heads, seq, dim).
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

_OUTLIER = 16  # times the median token's energy
_PRIOR_TOKENS = 8  # the head's variance counts as this many tokens of each channel
_LARGEST_RMS = 256  # keeps a block's fp16 step, and values loaded as fp16, far from overflow
_F8_RMS = 4  # the middle of fp8's normal range


class Basis(NamedTuple):
    """Stores (x - mean) / scale @ rotation."""

    mean: Tensor  # (batch, heads, 1, dim)
    scale: Tensor  # likewise
    rotation: Tensor  # (dim, stored width), with orthonormal rows

    def stored(self, x: Tensor) -> Tensor:
        return _product((x - self.mean) / self.scale, self.rotation)

    def restored(self, stored: Tensor) -> Tensor:
        """Also of a weighted sum of stored rows, if the weights add up to 1."""
        x = _product(stored.float(), self.rotation.T)
        return x * _for_heads(self.scale, x) + _for_heads(self.mean, x)

    def query(self, query: Tensor) -> Tensor:
        """Its product with a stored key is that with the key, less `shift`."""
        return _product(query * _for_heads(self.scale, query), self.rotation).to(query.dtype)

    def shift(self, query: Tensor) -> Tensor:
        return (query * _for_heads(self.mean, query)).sum(-1, keepdim=True)

    def leading(self, dim: int, width: int) -> "Basis":
        return Basis(self.mean[..., :dim], self.scale[..., :dim], self.rotation[:dim, :width])


def fitted(x: Tensor, rotation: Tensor, centred: bool, is_f8: bool) -> Basis:
    """Each sequence has its own, so that it does not depend on the rest of the batch."""
    x = x.float()
    typical = _typical_tokens(x)
    count = typical.sum(2, keepdim=True).clamp(min=1)
    x = x.where(typical, 0)
    mean = x.sum(2, keepdim=True) / count * centred
    squares = (x - mean).where(typical, 0).square().sum(2, keepdim=True)
    variance = squares.mean(3, keepdim=True) / count
    relative = ((squares / variance + _PRIOR_TOKENS) / (count + _PRIOR_TOKENS)).where(variance > 0, 1)
    # What a channel is divided by multiplies its rounding error, so the best split is half and half.
    scale, rms = relative**0.25, variance.sqrt()
    if is_f8:
        gain = (rms / _F8_RMS).where(rms > 0, 1)
    else:
        gain = (rms / _LARGEST_RMS).clamp(min=1)
    return Basis(mean, scale * gain, rotation)


def rotation_for(parts: tuple[int, ...], block: int, device: torch.device) -> Tensor:
    """Turns each part of a row by itself, and widens it to whole blocks."""
    rotation = torch.zeros(0, 0, device=device)
    for dim in parts:
        part = _even_mix(whole_blocks(dim, block), device)[:dim]
        rotation = torch.cat([pad(rotation, (0, part.shape[1])), pad(part, (rotation.shape[1], 0))])
    return rotation


def whole_blocks(dim: int, block: int) -> int:
    return -(-dim // block) * block


def _even_mix(size: int, device: torch.device) -> Tensor:
    """Hadamard's matrix, times Hartley's for the odd factor of `size`: that one exists in every size."""
    odd = size // (size & -size)
    steps = torch.arange(odd, dtype=torch.float32, device=device)
    angles = (steps[:, None] * steps % odd) * (2 * math.pi / odd)
    matrix = angles.cos() + angles.sin()
    while len(matrix) < size:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix / math.sqrt(size)


def _typical_tokens(x: Tensor) -> Tensor:
    """Leaves out huge or broken tokens, and the repeats that padding makes."""
    energy = x.square().sum(3, keepdim=True)
    is_new = pad((x[:, :, 1:] != x[:, :, :-1]).any(3, keepdim=True), (0, 0, 1, 0), value=True)
    usable = is_new & energy.isfinite()
    middle = usable.sum(2, keepdim=True) // 2
    median = energy.where(usable, math.inf).sort(2).values.gather(2, middle)
    return usable & (energy <= _OUTLIER * median)


def _for_heads(of_kv_heads: Tensor, x: Tensor) -> Tensor:
    heads = of_kv_heads.shape[1]
    return of_kv_heads if heads in (1, x.shape[1]) else of_kv_heads.repeat_interleave(x.shape[1] // heads, 1)


def _product(x: Tensor, matrix: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return x.float() @ matrix
