"""Checks the values of lengths and offsets, where the host can read them without waiting."""

from collections.abc import Iterable
from itertools import pairwise, repeat

from torch import Tensor

from anyhead._api.dispatch.modes import current_mode
from anyhead._api.torch_ops.library import is_traced
from anyhead._planning.planner import INTERPRETABLE
from anyhead._spec.call import Call


def is_readable(tensor: Tensor) -> bool:
    """The interpreter stands in for a GPU, whose kernels clamp what is out of range."""
    return tensor.is_cpu and not is_traced(tensor) and current_mode().family not in INTERPRETABLE


def check_lengths(call: Call) -> None:
    rooms: Iterable[int] = repeat(call.k.length)
    if call.packing is not None:
        _checked_starts("cu_seqlens_q", call.packing.q_starts, "q", call.q.shape[1])
        if call.packing.kv_starts is not None:
            starts = _checked_starts("cu_seqlens_k", call.packing.kv_starts, "k", call.k.length)
            rooms = (end - start for start, end in pairwise(starts))
    if call.kv_lens is not None:
        check_within("kv_lens", call.kv_lens, rooms)


def check_within(name: str, lengths: Tensor, rooms: Iterable[int]) -> None:
    for index, (length, room) in enumerate(zip(lengths.tolist(), rooms, strict=False)):
        if not 0 <= length <= room:
            raise ValueError(f"{name} gives sequence {index} a length of {length}; use 0 to its {room} keys")


def _checked_starts(name: str, offsets: Tensor, owner: str, tokens: int) -> list[int]:
    starts, fix = offsets.tolist(), "pass the running sum of the lengths, starting with 0"
    if any(end < start for start, end in pairwise(starts)):
        raise ValueError(f"{name}={offsets} falls; {fix}")
    if starts[0] < 0 or starts[-1] > tokens:
        raise ValueError(f"{name}={offsets} reaches outside the {tokens} tokens of {owner}; {fix}")
    return starts
