"""Attention block by block, so that memory stays linear in the lengths."""

import math
from dataclasses import replace

import torch
from torch import Tensor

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
from anyhead._kernels.cpu.packed import sequences
from anyhead._spec.call import Call

_LISTING_ELEMENTS = 2**18


def attend(call: Call, out: Tensor, lse: Tensor | None) -> None:
    if call.packing is not None:
        _attend_packed(call, out, lse)
    elif call.max_visible:
        _attend_to_visible_keys(call, out, lse)
    elif _is_plain(call) and (fused := _attend_fused(call)) is not None:
        out.copy_(fused)
    else:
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


def _is_plain(call: Call) -> bool:
    """Whether every query sees every key, in a form that PyTorch's fused CPU kernel takes."""
    q, k, v = call.q, call.k, call.v
    options = (call.mask, call.sinks, call.kv_lens, call.kv_indices, call.q_offset, k.table, v.table, v.scale)
    return (
        all(option is None for option in (*options, k.scale, call.causal, call.mods))
        and not call.return_lse  # that kernel's lse has only the precision of its inputs
        and not (call.biased or call.batch_invariant or call.return_max_logit)
        and call.dropout is None
        and call.left >= k.length - 1
        and call.right >= q.shape[1] - 1
        and k.dim == v.dim
        and q.dtype == call.product_dtype == k.data.dtype == v.data.dtype
        and q.stride(3) == k.data.stride(3) == v.data.stride(3) == 1
        and 1 not in q.stride()[:3]  # it lays its result out like q, and takes that axis for the columns
    )


def _attend_fused(call: Call) -> Tensor | None:
    """None if a score may not be finite: the kernel can then give a row of zeros, with such an lse."""
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    q, k, v = (tensor.transpose(1, 2) for tensor in (call.q, call.k.data, call.v.data))
    out, lse = kernel(q, k, v, scale=call.scale)
    return out.transpose(1, 2) if lse.all() and lse.isfinite().all() else None


def _attend_packed(call: Call, out: Tensor, lse: Tensor | None) -> None:
    out.zero_()
    call.fill_empty_rows(lse)
    for sequence, tokens, _ in sequences(call):
        attend(sequence, out[:, tokens], None if lse is None else lse[..., tokens])
