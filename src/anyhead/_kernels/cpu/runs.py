"""A batch of unlike lengths goes in runs of neighbours, so that one long sequence pads no short ones."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from anyhead._kernels.cpu.block import leaves_visible
from anyhead._spec.call import Call, Source
from anyhead._spec.score_options import PER_HEAD

WORK_OF_A_CALL = 2**22  # the multiply-adds that take as long as one more call


def work_of_a_key(call: Call, q_len: int) -> int:
    """Reading it takes as long as several queries do."""
    return (q_len * call.q.shape[2] + 8 * call.k.heads) * (call.k.dim + call.v.dim)


def with_padding_as_lengths(call: Call) -> Call:
    """If its mask has one row for each sequence, and the call is large enough to gain from a look."""
    (batch, q_len), keys, mask = call.q.shape[:2], call.k.length, call.mask
    if mask is None or call.kv_lens is not None or not (mask.shape[2] == 1 < keys == mask.shape[3]):
        return call
    if not _is_divisible(call) or batch * keys * work_of_a_key(call, q_len) < 64 * WORK_OF_A_CALL:
        return call
    lengths = (leaves_visible(mask).any(1)[:, 0] * torch.arange(1, keys + 1)).amax(1).expand(batch)
    return replace(call, kv_lens=lengths, q_offset=keys - q_len if call.q_offset is None else call.q_offset)


def _is_divisible(call: Call) -> bool:
    is_by_entry = call.mask is None or len(call.mask) in (1, len(call.q))
    return is_by_entry and call.kv_indices is None and not call.batch_invariant


def runs(call: Call) -> list[slice]:
    """A sequence joins the run before it unless their padding would cost more than a call."""
    batch, ends = len(call.q), call.kv_lens if _is_divisible(call) else None
    most_padding = WORK_OF_A_CALL // work_of_a_key(call, call.q.shape[1])
    if ends is None or batch * int(ends.max()) < 1.25 * int(ends.sum()):  # one call needs no copy
        return [slice(0, batch)]
    starts, longest, real = [0], 0, 0
    for index, end in enumerate(ends.tolist()):
        longest, real = max(longest, end), real + end
        if (index + 1 - starts[-1]) * longest > 1.25 * real + most_padding:
            starts, longest, real = [*starts, index], end, end
    return [*map(slice, starts, [*starts[1:], batch])]


def of_entries(call: Call, entries: slice | Tensor) -> Call:
    """With only these sequences' share of all that has a batch axis."""

    def own(x: Any) -> Any:
        return x[entries] if isinstance(x, Tensor) and len(x) > 1 else x

    def part_of(source: Source) -> Source:
        if source.table is not None:
            return replace(source, table=own(source.table))
        return replace(source, data=own(source.data), row_scales=own(source.row_scales))

    first, indices = entries.start if isinstance(entries, slice) else 0, call.kv_indices
    return replace(
        call,
        q=own(call.q),
        k=part_of(call.k),
        v=part_of(call.v),
        causal=own(call.causal),
        mask=own(call.mask),
        q_offset=own(call.q_offset),
        score=call.score._replace(**{name: own(getattr(call.score, name)) for name in PER_HEAD}),
        kv_lens=own(call.kv_lens),
        kv_indices=own(indices) if indices is not None and indices.ndim == 3 else indices,
        first_sequence=call.first_sequence + first,
        first_row=call.first_row + first * call.q.shape[1] * call.q.shape[2],
    )
