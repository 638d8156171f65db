"""The ways in which a row can hide keys, as rules on positions: each peer gets its own form of them."""

from collections.abc import Callable

import torch
from torch import Tensor

WINDOW = 512  # keys on either side
SEQUENCES = 8  # in a packed batch, or on a mask's diagonal

Rule = Callable[[Tensor, Tensor, int], Tensor]  # from queries, keys and their count to what is visible


def _near(query: Tensor, key: Tensor, length: int) -> Tensor:
    return (query - key).abs() <= WINDOW


def _same_sequence(query: Tensor, key: Tensor, length: int) -> Tensor:
    return query // (length // SEQUENCES) == key // (length // SEQUENCES)


# anyhead gets `window` as its option and `packed` through varlen_attention; the others as dense masks.
RULES: dict[str, Rule] = {
    "padding": lambda query, key, length: key < length * 3 // 4,
    "window": _near,
    "band": _near,
    "packed": _same_sequence,
    "diagonal": _same_sequence,
}


def visible(pattern: str, length: int, device: torch.device | str) -> Tensor:
    """As (queries or 1, keys)."""
    positions = torch.arange(length, dtype=torch.int32, device=device)
    return RULES[pattern](positions[:, None], positions[None, :], length)
