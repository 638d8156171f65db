"""One block of queries against one block of keys.

`key` holds positions as (batch, tokens or 1, keys), so that contiguous and selected keys are one case.
For batch invariance a block is one sequence's, and always of one size and layout: PyTorch chooses the order
of a product's sum by those. It may then reach past the last query and the last key.
"""

import math
from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from anyhead._kernels.cpu.mods import Indices, block_kinds, left_by_blocks, modified
from anyhead._spec.call import MAX_OFFSET, Call, Source
from anyhead._spec.dropout import is_kept
from anyhead._spec.score_options import apply_score_options

_BLOCK_Q, _BLOCK_K = 256, 512
_INVARIANT_BLOCK_Q = 32
_BLOCK_ELEMENTS = 2**22  # bounds a block's scores, and its keys


class Queries(NamedTuple):
    q: Tensor  # (batch, tokens, KV heads, group, head_dim)
    batch: Tensor  # (batch, 1, 1)
    token: Tensor  # (1, tokens, 1)
    position: Tensor  # these three are (batch, tokens, 1)
    window_start: Tensor
    window_end: Tensor
    kinds: Tensor | None  # of a BlockMask: (batch, tokens, heads or 1, blocks of keys + 1)


def query_blocks(call: Call) -> Iterator[tuple[slice, slice, Queries]]:
    """With each one's batch entries and tokens."""
    batch, q_len, q_heads, head_dim = call.q.shape
    keys = _BLOCK_K if call.batch_invariant else min(_key_count(call), _BLOCK_K)
    per_query = keys * (call.k.heads * head_dim if call.kv_indices is not None else q_heads)
    block_q = max(_BLOCK_ELEMENTS // per_query, 1)
    if call.batch_invariant:
        block_q, block_b = min(block_q, _INVARIANT_BLOCK_Q), 1
    else:
        block_q = min(block_q, _BLOCK_Q, q_len)
        # Keys that the batch shares are gathered for each entry, so a block must be smaller.
        room = _BLOCK_ELEMENTS // (1 if call.k.data.stride(0) and call.v.data.stride(0) else 16)
        block_b = max(room // max(block_q * per_query, keys * call.k.heads * head_dim), 1)
    for first_batch, first_token in product(range(0, batch, block_b), range(0, q_len, block_q)):
        batches, tokens = slice(first_batch, first_batch + block_b), slice(first_token, first_token + block_q)
        yield batches, tokens, _queries_of(call, batches, tokens)


def key_ranges(call: Call, queries: Queries) -> Iterator[tuple[int, int]]:
    """Of positions, or of places in the lists of selected keys."""
    first, end = 0, _key_count(call)
    if call.kv_indices is None:
        first, end = int(queries.window_start.min()), int(queries.window_end.max())
    if call.batch_invariant:
        return ((start, start + _BLOCK_K) for start in range(first - first % _BLOCK_K, end, _BLOCK_K))
    return ((start, min(start + _BLOCK_K, end)) for start in range(first, end, _BLOCK_K))


def rows_of(x: Tensor, call: Call, batches: slice, tokens: slice) -> Tensor:
    """A block of `x`, which is (batch, tokens, ...). Rows past the last query are 0."""
    rows = x[batches, tokens]
    if not call.batch_invariant:
        return rows
    whole = rows.new_zeros(1, tokens.stop - tokens.start, *rows.shape[2:])
    whole[:, : rows.shape[1]] = rows
    return whole


def trimmed(block: Tensor, like: Tensor) -> Tensor:
    """Without what reaches past the last query or the last key."""
    return block[tuple(slice(size) for size in like.shape)]


def _key_count(call: Call) -> int:
    return call.k.length if call.kv_indices is None else call.kv_indices.shape[-1]


def _queries_of(call: Call, batches: slice, tokens: slice) -> Queries:
    batch = torch.arange(*batches.indices(call.q.shape[0])).view(-1, 1, 1)
    q = rows_of(call.q, call, batches, tokens).to(torch.promote_types(call.q.dtype, torch.float32))
    token = (
        torch.arange(tokens.start, tokens.start + q.shape[1]).clamp(max=call.q.shape[1] - 1).view(1, -1, 1)
    )
    kv_len = torch.full_like(batch, call.k.length)
    if call.kv_lens is not None:
        kv_len = call.kv_lens[batch].clamp(0, call.k.length)
    if call.q_offset is None:
        offset = kv_len - call.q.shape[1]
    else:
        offset = torch.as_tensor(call.q_offset).expand(call.batch)[batch].clamp(-MAX_OFFSET, MAX_OFFSET)
    position = offset + token
    right = call.right if call.causal is None else ~call.causal[batch] * call.right
    window = (position - call.left).clamp(min=0), torch.minimum(position + right + 1, kv_len)
    kinds = None if call.block_mask is None else block_kinds(call, batch, position)
    return Queries(q.unflatten(2, (call.k.heads, call.group)), batch, token, position, *window, kinds)


def listed_keys(call: Call, queries: Queries, start: int, end: int) -> Tensor:
    indices = call.kv_indices
    if indices is None:
        return torch.arange(start, end).expand(len(queries.batch), 1, -1)
    token = queries.token if indices.shape[1] > 1 else 0
    place, count = torch.arange(start, end), indices.shape[2]
    return indices[queries.batch % len(indices), token, place % count].long().where(place < count, -1)


def read(source: Source, call: Call, queries: Queries, key: Tensor) -> tuple[Tensor, Tensor]:
    """These keys' rows as (batch, tokens or 1, keys, heads, dim), and which of them any query may see."""
    stored = (key >= queries.window_start.amin(1, keepdim=True)) & (
        key < queries.window_end.amax(1, keepdim=True)
    )
    page, row = queries.batch, key.where(stored, 0)
    if source.table is not None:
        pages, page_size = source.data.shape[:2]
        page, row = source.table[queries.batch, row // page_size], row % page_size
        stored = stored & (page >= 0) & (page < pages)
        page = page.where(stored, 0)
    rows = source.data[page, row].contiguous()
    if source.format.block > 1:
        rows = source.format.decode(rows)
    rows = rows.to(queries.q.dtype)
    if source.row_scales is not None:
        rows = rows * source.row_scales[page, row][..., None]
    return rows if source.scale is None else rows * source.scale[:, None], stored


def logits(
    scores: Tensor, call: Call, queries: Queries, key: Tensor, stored: Tensor, entries: Tensor | None
) -> Tensor:
    """Applies the score options to (batch, tokens, KV heads, group, keys), in place."""
    x = scores.flatten(2, 3).mul_(call.scale)
    visible = _in_window(queries, key) & stored[:, :, None]
    if entries is not None:
        visible = visible & leaves_visible(entries)
    if call.biased:
        mod = partial(modified, call, indices_of(call, queries, key), visible)
        x = apply_score_options(x, call.score, mod, queries.batch[:, 0], queries.position - key)
    if entries is not None and entries.dtype != torch.bool:
        x += entries if call.mask_gains is None else entries * call.mask_gains[:, None]
    return x.masked_fill_(~visible, -math.inf).unflatten(2, scores.shape[2:4])


def _in_window(queries: Queries, key: Tensor) -> Tensor:
    return ((key >= queries.window_start) & (key < queries.window_end))[:, :, None]


def indices_of(call: Call, queries: Queries, key: Tensor) -> Indices:
    head = torch.arange(call.q.shape[2])[:, None]
    return (
        (queries.batch + call.first_sequence)[..., None],
        head,
        queries.position[..., None],
        key[:, :, None],
    )


def dropout_factors(call: Call, queries: Queries, key: Tensor) -> Tensor | float:
    """Dropout's factor for each of (batch, tokens, KV heads, group, keys)."""
    if call.dropout is None:
        return 1.0
    _, q_len, heads, _ = call.q.shape
    row = call.first_row + (queries.batch * q_len + queries.token) * heads + torch.arange(heads)
    kept = is_kept(call.dropout, row[..., None], key[:, :, None])
    return (kept.to(queries.q.dtype) * call.dropout.gain).unflatten(2, (call.k.heads, -1))


def mask_entries(call: Call, queries: Queries, key: Tensor) -> Tensor | None:
    """Broadcasts to (batch, tokens, heads, keys)."""
    if queries.kinds is not None:
        return left_by_blocks(call, queries.kinds, indices_of(call, queries, key), _in_window(queries, key))
    if call.mask is None:
        return None
    batches, heads, tokens, keys = call.mask.shape
    head = (torch.arange(call.q.shape[2] if heads > 1 else 1) % heads)[:, None]
    batch, token = (queries.batch % batches)[..., None], (queries.token % tokens)[..., None]
    return call.mask[batch, head, token if tokens > 1 else 0, (key % keys)[:, :, None]]


def leaves_visible(entries: Tensor) -> Tensor:
    return entries if entries.dtype == torch.bool else entries != -math.inf
