"""Where a step's new tokens go in the caches, and which sequences have no room for theirs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from anyhead._api.checks.lengths import is_readable
from anyhead._api.checks.operands import KeysOrValues
from anyhead._api.paged import Paged
from anyhead._api.torch_ops.library import is_traced


class Places(NamedTuple):
    slots: Tensor  # (batch × new tokens,); all -1 for a sequence that is lost
    kv_lens: Tensor  # with the new tokens, and within the cache
    lost: Tensor | None  # (batch,) bool; None if the host has seen that all fit


def check_room(cache: KeysOrValues, lengths: Tensor, known: int | None, count: int) -> None:
    """Raises where the host can tell that `count` more tokens do not fit. `known` is every length."""
    room, is_read = cache.shape[1], is_readable(lengths)
    if count > room:
        raise ValueError(f"k has {count} new tokens, but the cache has room for {room}; use a longer cache")
    for length in [known] if known is not None else lengths.tolist() if is_read else []:
        if not 0 <= length <= room - count:
            raise ValueError(
                f"cache_seqlens has {length}, so {count} new tokens would lie outside the cache's {room}; "
                f"use 0 to {room - count}, or a longer cache"
            )


def places_in(cache: KeysOrValues, lengths: Tensor, known: int | None, count: int, table_name: str) -> Places:
    """After `check_room`."""
    room, is_read, starts, lost = cache.shape[1], is_readable(lengths), lengths, None
    if known is None and not is_read:
        starts = lengths.clamp(0, room - count)
        lost = starts != lengths
    slots, has_no_page = _slots(cache, starts, count)
    if has_no_page is not None and not is_read:
        lost = has_no_page if lost is None else lost | has_no_page
    elif has_no_page is not None and has_no_page.any():
        assert isinstance(cache, Paged)
        index = int(has_no_page.nonzero()[0])
        raise ValueError(
            f"{table_name} has {cache.table[index]} for sequence {index}, which puts its new tokens outside "
            f"the cache; give them an entry from 0 to {cache.pages.shape[0] - 1}"
        )
    slots = slots if lost is None else slots.masked_fill_(lost[:, None], -1)
    return Places(slots.flatten(), starts + count, lost)


def _slots(cache: KeysOrValues, starts: Tensor, count: int) -> tuple[Tensor, Tensor | None]:
    """(batch, count), and with pages, which sequences lack one. A step of one token takes fewer launches."""
    positions = starts[:, None]
    if count != 1:
        positions = positions + torch.arange(count, device=starts.device)
    if not isinstance(cache, Paged):
        entries = torch.arange(cache.shape[0], device=starts.device)
        return positions.add(entries[:, None], alpha=cache.shape[1]), None
    positions, (pages, size) = positions.long(), cache.pages.shape[:2]
    page = cache.table.gather(1, positions // size)
    outside = page.clamp(0, pages - 1) != page if pages else torch.ones_like(page, dtype=torch.bool)
    return (positions % size).add(page, alpha=size), outside[:, 0] if count == 1 else outside.any(1)


def spoilt(result: Tensor, lost: Tensor) -> Tensor:
    """With NaN for the sequences that are lost."""
    rows = lost[(..., *(None,) * (result.ndim - 1))]
    if result.requires_grad or is_traced(result):
        return result.masked_fill(rows, math.nan)
    return result.masked_fill_(rows, math.nan)
