"""Checks the values of lengths and offsets, where the host can read them without waiting."""

from collections.abc import Iterable
from itertools import pairwise

from torch import Tensor

from anyhead._api.dispatch.modes import current_mode
from anyhead._api.torch_ops.library import is_traced
from anyhead._planning.planner import INTERPRETABLE
from anyhead._spec.call import Call


def is_readable(tensor: Tensor) -> bool:
    """The interpreter stands in for a GPU, whose kernels clamp what is out of range."""
    return tensor.is_cpu and not is_traced(tensor) and current_mode().family not in INTERPRETABLE


def check_lengths(call: Call) -> None:
    q_lens, rooms = [], [call.k.length] * call.batch
    if call.packing is not None:
        q_lens = _checked_lengths("cu_seqlens_q", call.packing.q_starts, "q", call.q.shape[1])
        if call.packing.kv_starts is not None:
            rooms = _checked_lengths("cu_seqlens_k", call.packing.kv_starts, "k", call.k.length)
    if call.kv_lens is not None:
        check_within("kv_lens", call.kv_lens, rooms)
    if q_lens and call.mask is not None:
        kv_lens = rooms if call.kv_lens is None else call.kv_lens.tolist()
        _check_covered("keys", call.mask.shape[3], kv_lens)
        _check_covered("queries", call.mask.shape[2], q_lens)


def _check_covered(what: str, size: int, lengths: list[int]) -> None:
    if 1 != size < max(lengths):
        raise ValueError(f"mask covers {size} {what}, but a sequence has {max(lengths)}; make it that large")


def check_within(name: str, lengths: Tensor, rooms: Iterable[int]) -> None:
    for index, (length, room) in enumerate(zip(lengths.tolist(), rooms, strict=False)):
        if not 0 <= length <= room:
            raise ValueError(f"{name} gives sequence {index} a length of {length}; use 0 to its {room} keys")


def _checked_lengths(name: str, offsets: Tensor, owner: str, tokens: int) -> list[int]:
    starts, fix = offsets.tolist(), "pass the running sum of the lengths, starting with 0"
    if any(end < start for start, end in pairwise(starts)):
        raise ValueError(f"{name}={offsets} falls; {fix}")
    if starts[0] < 0 or starts[-1] > tokens:
        raise ValueError(f"{name}={offsets} reaches outside the {tokens} tokens of {owner}; {fix}")
    return [end - start for start, end in pairwise(starts)]
