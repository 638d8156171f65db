"""Attention block by block, so that memory stays linear in the lengths."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from anyhead._kernels.cpu import fused
from anyhead._kernels.cpu.block import (
    Queries,
    dropout_factors,
    key_ranges,
    leaves_visible,
    listed_keys,
    logits,
    mask_entries,
    query_blocks,
    read,
    trimmed,
)
from anyhead._kernels.cpu.packed import in_groups, sequences
from anyhead._kernels.cpu.runs import of_entries, runs, with_padding_as_lengths
from anyhead._spec.call import Call

_LISTING_ELEMENTS = 2**18


def attend(call: Call, out: Tensor, lse: Tensor | None) -> None:
    if (result := result_of(call, out, lse)) is not out:
        out.copy_(result)


def result_of(call: Call, out: Tensor, lse: Tensor | None) -> Tensor:
    """It fills `out`, or gives the result in other memory."""
    if call.packing is not None:
        _attend_packed(call, out, lse)
    elif call.max_visible:
        _attend_to_visible_keys(call, out, lse)
    elif len(parts := runs(call := with_padding_as_lengths(call))) > 1:
        for entries in parts:
            attend(of_entries(call, entries), out[entries], None if lse is None else lse[..., entries, :, :])
    elif fused.takes(call) and (result := fused.attend(call, out, lse)) is not None:
        return result
    else:
        _attend_in_blocks(call, out, lse)
    return out


def _attend_in_blocks(call: Call, out: Tensor, lse: Tensor | None) -> None:
    for batches, tokens, queries in query_blocks(call):
        block_out, *statistics = _attend_block(call, queries)
        out[batches, tokens] = trimmed(block_out, out[batches, tokens])
        if lse is not None:
            for to, found in zip(lse if call.return_max_logit else [lse], statistics, strict=False):
                to[batches, :, tokens] = trimmed(found.mT, to[batches, :, tokens])


def _attend_block(call: Call, queries: Queries) -> tuple[Tensor, Tensor, Tensor]:
    """The result, lse and the largest logit. Its rows are (batch, token, KV head, member of the group)."""
    q = queries.q
    row_max = q.new_full(q.shape[:-1], -math.inf)
    row_sum, acc_o = torch.zeros_like(row_max), q.new_zeros(*row_max.shape, call.v.dim)
    lowest = torch.finfo(q.dtype).min
    for start, end in key_ranges(call, queries):
        key = listed_keys(call, queries, start, end)
        entries = mask_entries(call, queries, key)
        if entries is not None and not leaves_visible(entries).any():
            continue
        k, k_stored = read(call.k, call, queries, key)
        v, v_stored = read(call.v, call, queries, key)
        stored = k_stored & v_stored
        x = logits(torch.einsum("bqhgd,bqnhd->bqhgn", q, k), call, queries, key, stored, entries)
        new_max = torch.maximum(row_max, x.amax(-1))
        shift = new_max.clamp(min=lowest)
        p, rescale = x.sub_(shift[..., None]).exp_(), (row_max - shift).exp()
        values = v.where(stored[..., None, None], 0)
        kept = p if call.dropout is None else p * dropout_factors(call, queries, key)
        acc_o = acc_o * rescale[..., None] + torch.einsum("bqhgn,bqnhd->bqhgd", kept, values)
        row_max, row_sum = new_max, row_sum * rescale + p.sum(-1)

    sinks = q.new_tensor(-math.inf) if call.sinks is None else call.sinks.view(call.k.heads, -1)
    top = torch.maximum(row_max, sinks).clamp(min=lowest)
    rescale = (row_max - top).exp()
    row_sum = row_sum * rescale + (sinks - top).exp()
    out = acc_o * (rescale / row_sum.where(row_sum != 0, 1))[..., None]
    return out.flatten(2, 3), (top + row_sum.log()).flatten(2, 3), row_max.flatten(2, 3)


def _attend_to_visible_keys(call: Call, out: Tensor, lse: Tensor | None) -> None:
    """A few queries at a time, so that neither the lists nor the keys that they gather grow with the mask."""
    assert call.mask is not None
    batch, q_len = call.q.shape[:2]
    gathered = batch * call.max_visible * call.k.heads * max(call.k.dim, call.v.dim)
    step = max(_LISTING_ELEMENTS // max(call.mask[:, :, 0].numel(), gathered), 1)
    for tokens in (slice(start, start + step) for start in range(0, q_len, step)):
        mask = call.mask[:, :, tokens]
        part = replace(call, q=call.q[:, tokens], mask=mask, max_visible=0, kv_indices=_visible_keys(mask))
        attend(part, out[:, tokens], None if lse is None else lse[..., tokens])


def _visible_keys(mask: Tensor) -> Tensor:
    """The lists are as long as the mask needs, whatever `max_visible` promised."""
    visible = leaves_visible(mask).any(1)
    longest = max(int(visible.sum(-1, dtype=torch.int32).max()), 1)
    listed = visible.view(torch.uint8).topk(longest)
    return listed.indices.masked_fill_(listed.values == 0, -1)


def _attend_packed(call: Call, out: Tensor, lse: Tensor | None) -> None:
    assert call.packing is not None
    call.fill_empty_rows(lse)
    (alone, groups), starts = in_groups(call), call.packing.q_starts.clamp(0, out.shape[1]).tolist()
    for tokens in (slice(starts[0]), slice(starts[-1], None), *(slice(*starts[i : i + 2]) for i in alone)):
        out[:, tokens] = 0
    for sequence, tokens, _ in sequences(call, alone):
        attend(sequence, out[:, tokens], None if lse is None else lse[..., tokens])
    for group in groups:
        own_lse = (
            None
            if lse is None
            else lse.new_empty(*lse.shape[:-3], len(group.tokens), lse.shape[-2], group.tokens.shape[1])
        )
        found = result_of(group.call, out.new_empty(*group.tokens.shape, *out.shape[2:]), own_lse)
        group.scatter(out[0], found)
        if lse is not None and own_lse is not None:
            group.scatter(lse.select(-3, 0).movedim(-1, 0), own_lse.movedim((-3, -1), (0, 1)))
