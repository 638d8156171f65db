"""Dropout keeps a probability by a hash of the call's seed, the row and the key, so no mask is stored."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

MULTIPLIERS = (0x1E3779B1, 0x21F0AAAD, 0x735A2D97)  # odd, and within 31 bits
_WORD = 2**32 - 1


class Dropout(NamedTuple):
    seed: Tensor  # four int32, on the device, where a CUDA graph can draw them anew
    threshold: int  # a hash of 31 bits below this drops the probability
    gain: float


def draw_seed(device: torch.device, size: Sequence[int] = (4,)) -> Tensor:
    return torch.randint(2**31 - 1, size, dtype=torch.int32, device=device)


def at_rate(rate: float, seed: Tensor) -> Dropout:
    return Dropout(seed, min(round(rate * 2**31), 2**31 - 1), 1 / (1 - rate) if rate < 1 else 0.0)


def is_kept(dropout: Dropout, row: Tensor, key: Tensor) -> Tensor:
    """`row` counts the result's (batch, query, head). It broadcasts against `key`, and both are int64."""
    words = dropout.seed.long()
    return (
        _mixed(key, _mixed(row, words[0], words[1]), _mixed(row, words[2], words[3])) >> 1
        >= dropout.threshold
    )


def _mixed(number: Tensor, before: Tensor, between: Tensor) -> Tensor:
    step, first, second = MULTIPLIERS
    x = (number * step + before) & _WORD
    x = ((x ^ x >> 16) * first ^ between) & _WORD
    return (x ^ x >> 15) * second & _WORD
