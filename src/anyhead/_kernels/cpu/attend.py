"""Attention block by block, so that memory stays linear in the lengths."""

import math
from dataclasses import replace
from itertools import pairwise, product

import torch
from torch import Tensor

from anyhead._kernels.cpu.block import (
    Queries,
    leaves_visible,
    listed_keys,
    logits,
    mask_entries,
    queries_of,
    read,
)
from anyhead._spec.call import Call

_BLOCK_Q, _BLOCK_K = 256, 512
_BLOCK_ELEMENTS = 2**22  # bounds a block's scores, and its keys


def attend(call: Call, out: Tensor, lse: Tensor | None) -> None:
    if call.packing is not None:
        _attend_packed(call, out, lse)
    elif call.max_visible:
        attend(_with_visible_keys_listed(call), out, lse)
    elif _is_plain(call):
        _attend_fused(call, out)
    else:
        batch, q_len, q_heads, head_dim = call.q.shape
        keys = min(_key_count(call), _BLOCK_K)
        per_query = keys * (call.k.heads * head_dim if call.kv_indices is not None else q_heads)
        block_q = min(max(_BLOCK_ELEMENTS // per_query, 1), _BLOCK_Q, q_len)
        block_b = max(_BLOCK_ELEMENTS // max(block_q * per_query, keys * call.k.heads * head_dim), 1)
        for first_batch, first_token in product(range(0, batch, block_b), range(0, q_len, block_q)):
            batches, tokens = (
                slice(first_batch, first_batch + block_b),
                slice(first_token, first_token + block_q),
            )
            out[batches, tokens], block_lse = _attend_block(call, queries_of(call, batches, tokens))
            if lse is not None:
                lse[batches, :, tokens] = block_lse.mT


def _attend_block(call: Call, queries: Queries) -> tuple[Tensor, Tensor]:
    """Rows are (batch, token, KV head, member of its group)."""
    q = queries.q
    peak = q.new_full(q.shape[:-1], -math.inf)
    total, sums = torch.zeros_like(peak), q.new_zeros(*peak.shape, call.v.dim)
    lowest = torch.finfo(q.dtype).min
    first, end = 0, _key_count(call)
    if call.kv_indices is None:
        first, end = int(queries.band_start.min()), int(queries.band_end.max())
    for start in range(first, end, _BLOCK_K):
        key = listed_keys(call, queries, start, min(start + _BLOCK_K, end))
        entries = mask_entries(call, queries, key)
        if entries is not None and not leaves_visible(entries).any():
            continue
        k, k_stored = read(call.k, call, queries, key)
        v, v_stored = read(call.v, call, queries, key)
        stored = k_stored & v_stored
        x = logits(torch.einsum("bqhgd,bqnhd->bqhgn", q, k), call, queries, key, stored, entries)
        new_peak = torch.maximum(peak, x.amax(-1))
        shift = new_peak.clamp(min=lowest)
        weights, decay = x.sub_(shift[..., None]).exp_(), (peak - shift).exp()
        values = v.where(stored[..., None, None], 0)
        sums = sums * decay[..., None] + torch.einsum("bqhgn,bqnhd->bqhgd", weights, values)
        peak, total = new_peak, total * decay + weights.sum(-1)

    sinks = q.new_tensor(-math.inf) if call.sinks is None else call.sinks.view(call.k.heads, -1)
    top = torch.maximum(peak, sinks).clamp(min=lowest)
    share = (peak - top).exp()
    total = total * share + (sinks - top).exp()
    out = sums * (share / total.where(total != 0, 1))[..., None]
    return out.flatten(2, 3), (top + total.log()).flatten(2, 3)


def _key_count(call: Call) -> int:
    return call.k.length if call.kv_indices is None else call.kv_indices.shape[-1]


def _with_visible_keys_listed(call: Call) -> Call:
    """The lists are as long as the mask needs, whatever `max_visible` promised."""
    assert call.mask is not None
    visible = leaves_visible(call.mask).any(1)
    listed = visible.to(torch.uint8).topk(max(int(visible.sum(-1).max()), 1))
    return replace(call, max_visible=0, kv_indices=listed.indices.where(listed.values != 0, -1))


def _is_plain(call: Call) -> bool:
    """Whether every query sees every key, in a form that PyTorch's fused CPU kernel takes."""
    q, k, v = call.q, call.k, call.v
    options = (call.mask, call.sinks, call.kv_lens, call.kv_indices, call.q_offset, k.table, v.table, v.scale)
    return (
        all(option is None for option in options)
        and not call.return_lse  # that kernel's lse has only the precision of its inputs
        and not call.biased
        and call.left >= k.length - 1
        and call.right >= q.shape[1] - 1
        and k.dim == v.dim
        and q.dtype == call.product_dtype == k.data.dtype == v.data.dtype
        and q.stride(3) == k.data.stride(3) == v.data.stride(3) == 1
        and 1 not in q.stride()[:3]  # it lays its result out like q, and takes that axis for the columns
    )


def _attend_fused(call: Call, out: Tensor) -> None:
    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    q, k, v = (tensor.transpose(1, 2) for tensor in (call.q, call.k.data, call.v.data))
    out.copy_(kernel(q, k, v, scale=call.scale)[0].transpose(1, 2))


def _attend_packed(call: Call, out: Tensor, lse: Tensor | None) -> None:
    assert call.packing is not None
    out.zero_()
    if lse is not None:
        lse[:] = -math.inf if call.sinks is None else call.sinks[:, None]
    for index, bounds in enumerate(pairwise(call.packing.q_starts.clamp(0, out.shape[1]).tolist())):
        tokens = slice(*bounds)
        sequence = _sequence(call, index, tokens)
        if sequence.q.numel() and not sequence.sees_no_key:
            attend(sequence, out[:, tokens], None if lse is None else lse[..., tokens])


def _sequence(call: Call, index: int, tokens: slice) -> Call:
    """One of the packed sequences, as a call with a batch of 1."""
    assert call.packing is not None

    def own(tensor: Tensor | None) -> Tensor | None:
        return tensor if tensor is None or len(tensor) == 1 else tensor[index : index + 1]

    if call.packing.kv_starts is not None:
        keys = slice(*call.packing.kv_starts[index : index + 2].clamp(min=0).tolist())
        k, v = (replace(source, data=source.data[:, keys]) for source in (call.k, call.v))
    else:
        k, v = (
            replace(source, data=source.data[index : index + 1])
            if source.table is None
            else replace(source, table=own(source.table))
            for source in (call.k, call.v)
        )
    q, indices = call.q[:, tokens], call.kv_indices
    if indices is not None:
        indices = indices[None, tokens] if indices.ndim == 2 else own(indices)
    if indices is not None and 1 < indices.shape[1] < q.shape[1]:  # queries past the lists select nothing
        indices = torch.nn.functional.pad(indices, (0, 0, 0, q.shape[1] - indices.shape[1]), value=-1)
    elif indices is not None:
        indices = indices[:, : q.shape[1]]
    return replace(
        call,
        q=q,
        k=k,
        v=v,
        q_offset=own(call.q_offset) if isinstance(call.q_offset, Tensor) else call.q_offset,
        slopes=own(call.slopes),
        kv_lens=own(call.kv_lens),
        kv_indices=indices,
        packing=None,
    )
