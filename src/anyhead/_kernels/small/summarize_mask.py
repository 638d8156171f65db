"""Passes over a dense mask that tell the attention kernels what to skip."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyhead._kernels.common.arguments import Mask, Strided, columns, mask_rows, null, sequences, strided
from anyhead._kernels.common.block_summary import EMPTY, PARTIAL, kinds_of
from anyhead._kernels.common.pdl import pdl_launch_dependents, pdl_wait
from anyhead._kernels.common.scheduler.tiles import find_query_tile, query_grid
from anyhead._kernels.common.sequences import Sequence
from anyhead._runtime.compiler import Launch, Stride, pdl_options
from anyhead._spec.call import Call, used_strides
from anyhead._spec.chunks import cdiv


@triton.jit
def summarize_blocks(
    mask, seqs, tokens, runs, blocks, block_q: tl.constexpr, block_k: tl.constexpr, pdl: tl.constexpr
):
    """A program for each block, in the order in which the summary is stored. Packed rows are in `seqs`."""
    pdl_launch_dependents(pdl)
    pdl_wait(pdl)
    entries, keys, index = mask.entries, mask.keys.to(tl.int32), tl.program_id(0)
    block, run, batch_head = index % blocks, index // blocks % runs, index // blocks // runs
    key = block * block_k + tl.arange(0, block_k)[None, :]
    if mask.last_row is None:
        seq, start = Sequence(batch_head // mask.heads, 0, tokens, 0, keys, 0), run * mask.tokens_per_block
    else:
        seq, start = find_query_tile(seqs, run * 0, run, 1, mask.tokens_per_block)
        tokens = tl.where(block * block_k < seq.kv_len, seq.q_len, 0)
    end = tl.minimum(start + mask.tokens_per_block, tokens)
    least, most = tl.full([block_q, block_k], PARTIAL, tl.int32), tl.full([block_q, block_k], EMPTY, tl.int32)
    for first in range(start, end, block_q):
        rows = mask_rows(mask, seq, tl.minimum(first + tl.arange(0, block_q), end - 1), batch_head)
        summary = kinds_of(tl.load(rows[:, None] + columns(entries, key), key < keys))
        least = tl.where(key < keys, tl.minimum(least, summary), least)
        most = tl.where(key < keys, tl.maximum(most, summary), most)
    kind = tl.max(most)
    tl.store(mask.summary.data + index, tl.where(tl.min(least) == kind, kind, PARTIAL))


@triton.jit
def list_visible_keys(entries, heads, tokens, keys, indices, counts, capacity, block_k: tl.constexpr):
    """A program lists the keys that any head of one query sees. It counts on past the list's capacity."""
    row = tl.program_id(0).to(tl.int64)
    base = entries.data + row // tokens * entries.batch_stride + row % tokens * entries.token_stride
    count = 0
    for start in range(0, keys, block_k):
        key = start + tl.arange(0, block_k)
        visible = tl.zeros([block_k], tl.int32)
        for head in range(heads):
            summary = kinds_of(tl.load(base + head * entries.head_stride + columns(entries, key), key < keys))
            visible |= ((summary != EMPTY) & (key < keys)).to(tl.int32)
        place = count + tl.cumsum(visible, 0) - 1
        tl.store(indices + row * capacity + place, key, (visible != 0) & (place < capacity))
        count += tl.sum(visible, 0)
    tl.store(counts + row, count)


def has_many_rows(call: Call) -> bool:
    """A single row, as for padding, is too little to read for its alignment to be worth a variant."""
    return call.mask is not None and call.mask.shape[2] > 1


def without_summary(call: Call, use_alignment: bool = False) -> Mask:
    mask, keys = call.mask, call.mask_keys
    assert mask is not None
    entries = strided(mask.transpose(1, 2), use_alignment and keys * mask.itemsize % 16 == 0)
    if keys == 1:  # needs no variant of its own
        entries = entries._replace(column_stride=None)
    nothing = Strided(null(torch.uint8, mask.device), Stride(0), Stride(0), Stride(0), Stride(0))
    packed = (None, None) if call.packing is None else (mask.shape[2] - 1, int(call.mask_by_token))
    return Mask(entries, mask.shape[0], mask.shape[1], type(entries.token_stride)(keys), nothing, 1, *packed)


def with_summary(
    call: Call, tokens_per_block: int, block_k: int, use_alignment: bool, pdl: bool
) -> tuple[Mask, Launch]:
    """The mask with room for its summary, and the launch that fills that in."""
    mask = call.mask
    assert mask is not None
    batches, heads, tokens, keys = mask.shape
    runs, blocks = cdiv(tokens, tokens_per_block), cdiv(keys, block_k)
    if call.packing is not None:
        batches, runs = 1, query_grid(call, heads, 1, tokens_per_block).tiles
    summary = torch.empty(batches, heads, runs, blocks, dtype=torch.uint8, device=mask.device)
    batch, head, run, block = map(Stride, used_strides(summary))
    described = without_summary(call, use_alignment)._replace(
        summary=Strided(summary, batch, run, head, block), tokens_per_block=tokens_per_block
    )
    seqs = None if call.packing is None else sequences(call)
    arguments = (described, seqs, tokens, runs, blocks, 16, block_k, pdl)
    return described, Launch(summarize_blocks, summary.numel(), arguments, pdl_options(pdl), (summary,))


def visible_key_lists(mask: Tensor, max_visible: int) -> tuple[Tensor, Tensor, Launch]:
    """For each (batch, query) of the mask, its visible keys and their count; and the launch to find them."""
    batches, heads, tokens, keys = mask.shape
    capacity = min(max_visible * heads, keys)
    indices = torch.empty(batches, tokens, capacity, dtype=torch.int32, device=mask.device)
    counts = torch.empty(batches, tokens, dtype=torch.int32, device=mask.device)
    arguments = (strided(mask.transpose(1, 2), False), heads, tokens, keys, indices, counts, capacity, 4096)
    options = (("num_warps", 8),)
    return (
        indices,
        counts,
        Launch(list_visible_keys, counts.numel(), arguments, options, (indices, counts)),
    )
