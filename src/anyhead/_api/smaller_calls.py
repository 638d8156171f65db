"""The calls that a layer makes, given its largest. They have meta tensors, laid out as the real ones are."""

from collections.abc import Iterator
from dataclasses import fields, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from anyhead._spec.call import Call, Source
from anyhead._spec.chunks import cdiv
from anyhead._spec.score_options import PER_HEAD


def on_meta(value: Any, storages: dict[int, Tensor]) -> Any:
    """Tensors that share a storage still do."""
    if isinstance(value, Tensor):
        storage = value.untyped_storage()
        whole = storages.setdefault(
            id(storage), torch.empty(storage.nbytes() + 7 & -8, dtype=torch.uint8, device="meta")
        )
        return whole.view(value.dtype).as_strided(value.shape, value.stride(), value.storage_offset())
    if isinstance(value, (Call, Source)):
        return replace(value, **{x.name: on_meta(getattr(value, x.name), storages) for x in fields(value)})
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [on_meta(member, storages) for member in value])
    return value


def smaller_calls(call: Call) -> Iterator[Call]:
    """A packed batch has sequences of one length, or one long sequence among others that decode."""
    tokens, packing = call.q.shape[1], call.packing
    longest = min((packing and packing.max_q_len) or tokens, tokens)
    for batch, q_len in product(_ladder(call.batch, 1), _ladder(longest, 1)):
        counts = [q_len] if packing is None else {batch * q_len, q_len + batch - 1}
        for count, kv_len in product(counts, _ladder(call.k.length, min(64, call.k.length), 1)):
            if count <= tokens:
                yield _narrowed(call, batch, count, q_len, kv_len)


def _ladder(top: int, bottom: int, per_doubling: int = 2) -> list[int]:
    """Rungs at each power of two and between them, and just past each, where a tile overflows."""
    rungs = [2**bit * (per_doubling + i) // per_doubling for bit in range(30) for i in range(per_doubling)]
    rungs += [2**bit + 1 for bit in range(30)] if per_doubling > 1 else []
    return sorted({top, *(rung for rung in rungs if bottom <= rung < top)} - {0})


def _narrowed(call: Call, batch: int, tokens: int, q_len: int, kv_len: int) -> Call:
    def own(x: Any) -> Any:
        return x[:batch] if isinstance(x, Tensor) else x

    def keys_of(source: Source) -> Source:
        if source.table is not None:
            return replace(source, table=source.table[:batch, : cdiv(kv_len, source.data.shape[1])])
        scales = None if source.row_scales is None else source.row_scales[:batch, :kv_len]
        return replace(source, data=source.data[:batch, :kv_len], row_scales=scales)

    packing, indices, k = call.packing, call.kv_indices, keys_of(call.k)
    if packing is not None:
        packing = packing._replace(
            q_starts=packing.q_starts[: batch + 1],
            kv_starts=None if packing.kv_starts is None else packing.kv_starts[: batch + 1],
            max_q_len=packing.max_q_len and q_len,
            max_kv_len=packing.max_kv_len and min(packing.max_kv_len, kv_len),
        )
    if indices is not None:
        indices = indices[:tokens] if indices.ndim == 2 else indices[:batch, :tokens]
    return replace(
        call,
        q=call.q[:batch, :tokens],
        k=k,
        v=keys_of(call.v),
        mask=None if call.mask is None else call.mask[:batch, :, :tokens, : k.length],
        out=None if call.out is None else call.out[:batch, :tokens],
        score=call.score._replace(**{name: own(getattr(call.score, name)) for name in PER_HEAD}),
        causal=own(call.causal),
        q_offset=own(call.q_offset),
        kv_lens=own(call.kv_lens),
        kv_indices=indices,
        packing=packing,
    )
