"""Cuts a tensor into pieces, so that the temporaries of elementwise work stay small beside it."""

import math
from collections.abc import Sequence
from itertools import product

import torch


def pieces(shape: Sequence[int], device: torch.device, block: int = 1) -> list[tuple[slice, ...]]:
    """Indices that cover `shape`, with a slice for every axis. The last axis is cut between blocks."""
    # On a GPU each piece costs launches, so only very large tensors are cut.
    room = min(max(math.prod(shape) // 64, 2**13), 2**20) if device.type == "cpu" else 2**26
    cuts = []
    for size in reversed(shape):
        step = max(min(size, room // block * block), 1)
        cuts.append([slice(start, min(start + step, size)) for start in range(0, size, step)])
        room, block = room // step, 1
    return list(product(*reversed(cuts)))
