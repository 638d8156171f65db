"""Packed sequences, one at a time."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from anyhead._spec.call import Call, Source
from anyhead._spec.score_options import PER_HEAD


def sequences(call: Call) -> Iterator[tuple[Call, slice, tuple[slice, slice]]]:
    """Each that has queries and keys; with its tokens, and its place on K's first two axes."""
    assert call.packing is not None
    for index, bounds in enumerate(pairwise(call.packing.q_starts.clamp(0, call.q.shape[1]).tolist())):
        tokens, keys = slice(*bounds), (slice(index, index + 1), slice(None))
        if call.packing.kv_starts is not None:
            keys = slice(None), slice(*call.packing.kv_starts[index : index + 2].clamp(min=0).tolist())
        sequence = _sequence(call, index, tokens, keys)
        if sequence.q.numel() and not sequence.sees_no_key:
            yield sequence, tokens, keys


def _sequence(call: Call, index: int, tokens: slice, keys: tuple[slice, slice]) -> Call:
    """One of the packed sequences, as a call with a batch of 1."""
    assert call.packing is not None

    def own(tensor: Tensor | None) -> Tensor | None:
        return tensor if tensor is None or len(tensor) == 1 else tensor[index : index + 1]

    def part_of(source: Source) -> Source:
        if source.table is not None:
            return replace(source, table=own(source.table))
        scales = None if source.row_scales is None else source.row_scales[keys]
        return replace(source, data=source.data[keys], row_scales=scales)

    q, indices, mask = call.q[:, tokens], call.kv_indices, own(call.mask)
    if mask is not None and call.mask_by_token and mask.shape[2] > 1:
        mask = mask[:, :, tokens]
    if indices is not None:
        indices = indices[None, tokens] if indices.ndim == 2 else own(indices)
    if indices is not None and 1 < indices.shape[1] < q.shape[1]:  # queries past the lists select nothing
        indices = torch.nn.functional.pad(indices, (0, 0, 0, q.shape[1] - indices.shape[1]), value=-1)
    elif indices is not None:
        indices = indices[:, : q.shape[1]]
    return replace(
        call,
        q=q,
        k=part_of(call.k),
        v=part_of(call.v),
        causal=own(call.causal),
        mask=mask,
        q_offset=own(call.q_offset) if isinstance(call.q_offset, Tensor) else call.q_offset,
        score=call.score._replace(**{name: own(getattr(call.score, name)) for name in PER_HEAD}),  # type: ignore[arg-type]
        kv_lens=own(call.kv_lens),
        kv_indices=indices,
        packing=None,
        first_sequence=index,
        first_row=tokens.start * q.shape[2],
    )
