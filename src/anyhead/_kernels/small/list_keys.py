"""Lists the keys that a sparse mask leaves to each query.

A program has a part of one query's keys. A first launch counts what each part leaves, which tells the second
where in the list its keys begin.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyhead._kernels.common.arguments import columns, strided
from anyhead._kernels.common.arithmetic import divided, flag
from anyhead._kernels.common.block_summary import EMPTY, kinds_of
from anyhead._kernels.common.pdl import pdl_launch_dependents, pdl_wait
from anyhead._runtime.compiler import Launch, pdl_options
from anyhead._spec.chunks import cdiv

_KEYS_OF_A_PART = 2048


@triton.jit
def list_visible_keys(
    entries, heads, tokens, keys, indices, counts, capacity, part_counts, only_counts,
    block_k: tl.constexpr, pdl: tl.constexpr,
):  # fmt: skip
    """Those that any head of the query sees. It counts on past the list's capacity."""
    pdl_launch_dependents(pdl)
    pdl_wait(pdl)
    parts = tl.cdiv(keys, block_k)
    row, part = divided(tl.program_id(0), parts)
    batch, token = divided(row, tokens)
    base = entries.data + batch * entries.batch_stride + token * entries.token_stride
    key, is_visible = part * block_k + tl.arange(0, block_k), tl.zeros([block_k], tl.int32)
    for head in range(heads):
        summary = kinds_of(tl.load(base + head * entries.head_stride + columns(entries, key), key < keys))
        is_visible |= ((summary != EMPTY) & (key < keys)).to(tl.int32)
    count = tl.sum(is_visible, 0)
    if only_counts != 0:
        tl.store(part_counts + tl.program_id(0), count)
    else:
        before = 0
        for start in range(0, part, 256):
            earlier = start + tl.arange(0, 256)
            before += tl.sum(tl.load(part_counts + row * parts + earlier, earlier < part, other=0), 0)
        place = before + tl.cumsum(is_visible, 0) - 1
        tl.store(indices + row.to(tl.int64) * capacity + place, key, (is_visible != 0) & (place < capacity))
        tl.store(counts + row, before + count, flag(part == parts - 1))


def visible_key_lists(mask: Tensor, max_visible: int, pdl: bool) -> tuple[Tensor, Tensor, list[Launch]]:
    """For each (batch, query) of the mask, its visible keys and their count; and their launches."""
    batches, heads, tokens, keys = mask.shape
    capacity, parts = min(max_visible * heads, keys), cdiv(keys, _KEYS_OF_A_PART)
    indices, counts, part_counts = (
        mask.new_empty(batches, tokens, *last, dtype=torch.int32) for last in ((capacity,), (), (parts,))
    )
    arguments = (
        strided(mask.transpose(1, 2), False),
        heads,
        tokens,
        keys,
        indices,
        counts,
        capacity,
        part_counts,
    )
    passes = (1, 0) if parts > 1 else (0,)
    launches = [
        Launch(
            list_visible_keys,
            part_counts.numel(),
            (*arguments, only_counts, _KEYS_OF_A_PART, pdl),
            (("num_warps", 16), *pdl_options(pdl)),
            (indices, counts, part_counts) if only_counts == passes[0] else (),
        )
        for only_counts in passes
    ]
    return indices, counts, launches
