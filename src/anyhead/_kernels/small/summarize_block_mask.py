"""From a BlockMask's lists to the kind of each of its blocks, and from those to a summary for our blocks."""

import torch
import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Mask, Strided, rows_in, sequences
from anyhead._kernels.common.arithmetic import divided, flag
from anyhead._kernels.common.block_summary import EMPTY, FULL, PARTIAL, no_summary, summary_for
from anyhead._kernels.common.mods.inlining import MaskBlocks
from anyhead._kernels.common.mods.operations import for_dividing_by
from anyhead._kernels.common.mods.source import Inliner
from anyhead._kernels.common.pdl import pdl_launch_dependents, pdl_wait
from anyhead._kernels.common.scheduler.tiles import find_query_tile
from anyhead._kernels.common.sequences import sequence_of
from anyhead._runtime.compiler import Launch, Stride, pdl_options
from anyhead._spec.call import Call, used_strides
from anyhead._spec.chunks import cdiv

_AT_ONCE = tl.constexpr(128)


@triton.jit
def _mark(row, columns, listed, kind: tl.constexpr):
    counts, indices, capacity = listed
    count, lane = tl.minimum(tl.load(counts + tl.program_id(0)), capacity), tl.arange(0, _AT_ONCE)
    tl.debug_barrier()  # it overwrites what other threads have stored
    for start in range(0, count, _AT_ONCE):
        places = indices + tl.program_id(0).to(tl.int64) * capacity + start + lane
        column = tl.load(places, start + lane < count, other=-1)
        tl.store(row + column, kind, (column >= 0) & (column < columns))


@triton.jit
def expand_block_lists(kinds, columns, lists, pdl: tl.constexpr):
    """A program has one row of blocks."""
    pdl_launch_dependents(pdl)
    pdl_wait(pdl)
    row, lane = kinds + tl.program_id(0).to(tl.int64) * columns, tl.arange(0, _AT_ONCE)
    for start in range(0, columns, _AT_ONCE):
        tl.store(row + start + lane, EMPTY, start + lane < columns)
    _mark(row, columns, lists[0], PARTIAL)
    if len(lists) > 1:
        _mark(row, columns, lists[1], FULL)


@triton.jit
def summarize_kinds(mask, seqs, sizes, runs, blocks, block_k, pdl: tl.constexpr):
    """A program has some neighbouring blocks, in the summary's order. `sizes` are the BlockMask's."""
    pdl_launch_dependents(pdl)
    pdl_wait(pdl)
    positions, rows_of_a_block, keys_of_a_block = sizes
    row, part = divided(tl.program_id(0), tl.cdiv(blocks, _AT_ONCE))
    batch_head, run = divided(row, runs)
    if mask.last_row is None:
        seq, start = sequence_of(seqs, batch_head // mask.heads), run * mask.tokens_per_block
    else:
        seq, start = find_query_tile(seqs, run * 0, run, 1, mask.tokens_per_block)
    first, last = seq.offset + start, seq.offset + tl.minimum(start + mask.tokens_per_block, seq.q_len) - 1
    block = part * _AT_ONCE + tl.arange(0, _AT_ONCE)
    last_key = tl.minimum((block + 1) * block_k, seq.kv_len) - 1
    exists = (block * block_k <= last_key) & flag(first <= last)
    is_inside = exists & (last_key < mask.keys) & flag((first >= 0) & (last < positions))
    first_column, last_column = block * block_k // keys_of_a_block, last_key // keys_of_a_block
    least, most = block * 0 + PARTIAL, block * 0 + EMPTY
    for own_row in range(first // rows_of_a_block, last // rows_of_a_block + 1):
        kinds = rows_in(mask.entries, mask, seq, tl.cast(own_row, tl.int32), batch_head)
        for later in range((block_k - 1) // keys_of_a_block + 2):
            kind = tl.load(kinds + tl.minimum(first_column + later, last_column), is_inside).to(tl.int32)
            least, most = tl.minimum(least, kind), tl.maximum(most, kind)
    summary = tl.where(is_inside & (least == most), most, tl.where(exists, PARTIAL, EMPTY))
    tl.store(mask.summary.data + row.to(tl.int64) * blocks + block, summary, block < blocks)


def with_kinds(call: Call, block_k: int, pdl: bool) -> tuple[Mask, list[Launch]]:
    """The mask, for kernels whose steps have at most `block_k` keys; and the launch that fills it in."""
    given, mod, device = call.block_mask, call.mask_mod, call.q.device
    assert given is not None and mod is not None
    shape, columns = given.partial_counts.shape, cdiv(given.keys, given.block_k)
    kinds = torch.empty(*shape, max(columns, 1), dtype=torch.uint8, device=device)
    lists = tuple((x.contiguous(), y.contiguous().flatten(), y.shape[3]) for _, x, y in given.lists)
    expanding = Launch(
        expand_block_lists, shape.numel(), (kinds, columns, lists, pdl), pdl_options(pdl), (kinds,)
    )
    inliner = Inliner(call, mod)
    function, is_packed = inliner.result(), call.packing is not None
    blocks = MaskBlocks(
        inliner.arguments, given.positions, for_dividing_by(given.block_q), for_dividing_by(given.block_k),
        straddles=1 if call.gathered or given.block_k % block_k else None,
        may_end=1 if is_packed or call.kv_lens is not None else None,
    )  # fmt: skip
    batch, head, row, _ = map(Stride, used_strides(kinds))
    # Where the sequences' positions or lengths differ, each has a summary of its own.
    is_own = call.kv_lens is not None or isinstance(call.q_offset, torch.Tensor)
    batches, packed = call.batch if is_own else shape[0], 0 if is_packed else None
    mask = Mask(
        Strided(kinds, batch, row, head, None), batches, shape[1], Stride(given.keys), no_summary(device), 1,
        packed, packed, function, blocks,
    )  # fmt: skip
    return mask, [expanding] if shape.numel() else []


def with_summary_of_kinds(
    call: Call, tokens_per_block: int, block_k: int, widest: int, pdl: bool
) -> tuple[Mask, list[Launch]]:
    """Likewise with a summary, for kernels whose steps have at most `widest` keys."""
    (mask, before), given = with_kinds(call, widest, pdl), call.block_mask
    assert given is not None
    shape = (mask.batches, mask.heads, call.q.shape[1], call.k.length)
    mask = summary_for(mask, call, shape, tokens_per_block, block_k)
    *rows, runs, blocks = mask.summary.data.shape
    # Without its function, one kernel serves every mask.
    plain, sizes = mask._replace(mod=None, blocks=None), (given.positions, given.block_q, given.block_k)
    arguments = (plain, sequences(call), sizes, runs, blocks, block_k, pdl)
    programs = rows[0] * rows[1] * runs * cdiv(blocks, _AT_ONCE.value)
    return mask, [
        *before,
        Launch(summarize_kinds, programs, arguments, pdl_options(pdl), (mask.summary.data,)),
    ]
