"""Packed sequences: short ones gathered into batches, and the others one at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from anyhead._kernels.cpu.runs import WORK_OF_A_CALL, of_entries, work_of_a_key
from anyhead._spec.call import Call, Source
from anyhead._spec.chunks import padded

_GATHERED_ELEMENTS = 2**19  # of a group's Q or K, which then stay in the cache


class Group(NamedTuple):
    """Sequences of about one size. Each is padded with its last token."""

    call: Call
    tokens: Tensor  # (sequences, queries): their places among the packed ones
    keys: Tensor  # likewise
    is_real: Tensor | None  # like `tokens`, if any is padding

    def scatter(self, packed: Tensor, rows: Tensor) -> None:
        if self.is_real is None:
            packed.index_copy_(0, self.tokens.flatten(), rows.flatten(0, 1))
        else:
            packed.index_copy_(0, self.tokens[self.is_real], rows[self.is_real])

    def gathered(self, packed: Tensor) -> Tensor:
        """With zeros for the padding."""
        rows = packed.index_select(0, self.tokens.flatten()).unflatten(0, self.tokens.shape)
        return rows if self.is_real is None else rows.index_put_((~self.is_real,), rows.new_zeros(()))


def in_groups(call: Call) -> tuple[Iterable[int], Iterator[Group]]:
    """The sequences that go alone, and the groups of the others. Each group overwrites the one before."""
    assert call.packing is not None
    q_starts, kv_starts = call.packing[:2]
    by_sequence = (call.mask, call.kv_indices, call.mods, call.dropout, call.k.row_scales, call.v.row_scales)
    if kv_starts is None or call.batch_invariant or any(x is not None for x in by_sequence):
        return range(call.batch), iter(())
    q_lens, kv_lens = q_starts.diff(), kv_starts.diff() if call.kv_lens is None else call.kv_lens
    sizes = [*zip(q_lens.tolist(), kv_lens.tolist(), strict=True)]
    size_of = {size: size for size in sizes}
    if 8 * len(size_of) > len(sizes):  # too few would be alike
        size_of = {size: (_rounded(size[0]), _rounded(size[1])) for size in size_of}
    members = defaultdict(list)
    for index, size in enumerate(sizes):
        members[size_of[size]].append(index)
    alone, batches = [], []
    for (q_len, kv_len), indices in members.items():
        if len(indices) == 1 or not 0 < kv_len * work_of_a_key(call, q_len) < 4 * WORK_OF_A_CALL or not q_len:
            alone += indices
        else:
            width = max(q_len * call.q.shape[2], kv_len * call.k.heads) * call.k.dim
            batches += torch.tensor(indices).split(max(_GATHERED_ELEMENTS // width, 2))
    # The groups share these, since fresh pages cost more than the copy.
    buffers = [x.new_empty(0) for x in (call.q, call.k.data, call.v.data)]
    return alone, (_group(call, indices, q_lens[indices], kv_lens[indices], buffers) for indices in batches)


def _rounded(length: int) -> int:
    """Up, to three significant bits."""
    return padded(length, 1 << max(length.bit_length() - 3, 0))


def _rows(packed: Tensor, places: Tensor, buffer: Tensor) -> Tensor:
    return torch.index_select(packed, 0, places.flatten(), out=buffer.resize_(0)).unflatten(0, places.shape)


def _group(call: Call, indices: Tensor, q_lens: Tensor, kv_lens: Tensor, buffers: list[Tensor]) -> Group:
    assert call.packing is not None and call.packing.kv_starts is not None
    tokens, keys = (
        starts[indices, None] + torch.arange(int(lengths.max())).minimum(lengths[:, None] - 1)
        for starts, lengths in ((call.packing.q_starts, q_lens), (call.packing.kv_starts, kv_lens))
    )
    is_real = torch.arange(tokens.shape[1]) < q_lens[:, None]
    q = _rows(call.q[0], tokens, buffers[0])
    k, v = (replace(x, data=_rows(x.data[0], keys, buffers[i])) for i, x in ((1, call.k), (2, call.v)))
    batch = replace(of_entries(call, indices), q=q, k=k, v=v, kv_lens=kv_lens, packing=None)
    batch = replace(batch, q_offset=kv_lens - q_lens) if call.q_offset is None else batch
    return Group(batch, tokens, keys, None if is_real.all() else is_real)


def sequences(call: Call, indices: Iterable[int]) -> Iterator[tuple[Call, slice, tuple[slice, slice]]]:
    """Each that has queries and keys; with its tokens, and its place on K's first two axes."""
    assert call.packing is not None
    q_starts = call.packing.q_starts.clamp(0, call.q.shape[1]).tolist()
    kv_starts = None if call.packing.kv_starts is None else call.packing.kv_starts.clamp(min=0).tolist()
    for index in indices:
        tokens, keys = slice(*q_starts[index : index + 2]), (slice(index, index + 1), slice(None))
        if kv_starts is not None:
            keys = slice(None), slice(*kv_starts[index : index + 2])
        sequence = _sequence(call, index, tokens, keys)
        if sequence.q.numel() and not sequence.sees_no_key:
            yield sequence, tokens, keys


def _sequence(call: Call, index: int, tokens: slice, keys: tuple[slice, slice]) -> Call:
    """One of the packed sequences, as a call with a batch of 1."""
    own = of_entries(call, slice(index, index + 1))
    q, indices, mask = call.q[:, tokens], own.kv_indices, own.mask
    if mask is not None and call.mask_by_token and mask.shape[2] > 1:
        mask = mask[:, :, tokens]
    if indices is not None and indices.ndim == 2:
        indices = indices[None, tokens]
    if indices is not None and 1 < indices.shape[1] < q.shape[1]:  # queries past the lists select nothing
        indices = torch.nn.functional.pad(indices, (0, 0, 0, q.shape[1] - indices.shape[1]), value=-1)
    elif indices is not None:
        indices = indices[:, : q.shape[1]]
    k, v = (_with_keys(x, keys[1]) for x in (own.k, own.v))
    first_row = tokens.start * q.shape[2]
    return replace(own, q=q, k=k, v=v, mask=mask, kv_indices=indices, packing=None, first_row=first_row)


def _with_keys(source: Source, keys: slice) -> Source:
    scales = None if source.row_scales is None else source.row_scales[:, keys]
    return replace(source, data=source.data[:, keys], row_scales=scales)
