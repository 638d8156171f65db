"""A pass over a dense mask that tells the attention kernels which blocks to skip."""

import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Mask, columns, mask_rows, sequences, strided
from anyhead._kernels.common.arithmetic import divided
from anyhead._kernels.common.block_summary import EMPTY, PARTIAL, kinds_of, no_summary, summary_for
from anyhead._kernels.common.pdl import pdl_launch_dependents, pdl_wait
from anyhead._kernels.common.scheduler.tiles import find_query_tile
from anyhead._kernels.common.sequences import Sequence
from anyhead._kernels.small.summarize_block_mask import with_kinds, with_summary_of_kinds
from anyhead._runtime.compiler import Launch, pdl_options
from anyhead._spec.call import Call
from anyhead._spec.chunks import cdiv

_KEYS_OF_A_PROGRAM = 64  # at least


@triton.jit
def summarize_blocks(
    mask, seqs, tokens, runs, blocks,
    block_q: tl.constexpr, block_k: tl.constexpr, together: tl.constexpr, pdl: tl.constexpr,
):  # fmt: skip
    """A program has some neighbouring blocks, in the summary's order. Packed rows are in `seqs`."""
    pdl_launch_dependents(pdl)
    pdl_wait(pdl)
    entries, keys = mask.entries, mask.keys.to(tl.int32)
    row, part = divided(tl.program_id(0), tl.cdiv(blocks, together))
    batch_head, run = divided(row, runs)
    block, first_key = part * together + tl.arange(0, together), part * together * block_k
    key = first_key + tl.arange(0, together * block_k)[None, :]
    if mask.last_row is None:
        seq, start = Sequence(batch_head // mask.heads, 0, tokens, 0, keys, 0), run * mask.tokens_per_block
    else:
        seq, start = find_query_tile(seqs, run * 0, run, 1, mask.tokens_per_block)
        tokens = tl.where(first_key < seq.kv_len, seq.q_len, 0)
    end = tl.minimum(start + mask.tokens_per_block, tokens)
    least, most = (
        tl.full([block_q, key.shape[1]], PARTIAL, tl.int32),
        tl.full([block_q, key.shape[1]], EMPTY, tl.int32),
    )
    for first in range(start, end, block_q):
        rows = mask_rows(mask, seq, tl.minimum(first + tl.arange(0, block_q), end - 1), batch_head)
        summary = kinds_of(tl.load(rows[:, None] + columns(entries, key), key < keys))
        least = tl.where(key < keys, tl.minimum(least, summary), least)
        most = tl.where(key < keys, tl.maximum(most, summary), most)
    least = tl.min(tl.min(least.reshape(block_q, together, block_k), 2), 0)
    most = tl.max(tl.max(most.reshape(block_q, together, block_k), 2), 0)
    tl.store(mask.summary.data + row * blocks + block, tl.where(least == most, most, PARTIAL), block < blocks)


def has_many_rows(call: Call) -> bool:
    """A single row, as for padding, is too little to read for its alignment to be worth a variant."""
    return call.block_mask is not None if call.mask is None else call.mask.shape[2] > 1


def without_summary(call: Call, use_alignment: bool = False) -> Mask:
    mask, keys = call.mask, call.mask_keys
    assert mask is not None
    entries = strided(mask.transpose(1, 2), use_alignment and keys * mask.itemsize % 16 == 0)
    if keys == 1:  # needs no variant of its own
        entries = entries._replace(column_stride=None)
    last_row, by_token = (
        (None, None) if call.packing is None else (mask.shape[2] - 1, int(call.mask_by_token))
    )
    sizes = (mask.shape[0], mask.shape[1], type(entries.token_stride)(keys))
    return Mask(entries, *sizes, no_summary(mask.device), 1, last_row, by_token, None, None)


def with_entries(
    call: Call, block_k: int, use_alignment: bool, pdl: bool
) -> tuple[Mask | None, list[Launch]]:
    """The mask, if there is one, without a summary; and the launches that a BlockMask's entries need."""
    if call.block_mask is not None:
        return with_kinds(call, block_k, pdl)
    return None if call.mask is None else without_summary(call, use_alignment), []


def with_summary(
    call: Call, tokens_per_block: int, block_k: int, use_alignment: bool, pdl: bool
) -> tuple[Mask | None, list[Launch]]:
    """The mask, if there is one, with room for its summary; and the launches that fill that in."""
    if call.block_mask is not None:
        return with_summary_of_kinds(call, tokens_per_block, block_k, block_k, pdl)
    if call.mask is None:
        return None, []
    mask = summary_for(without_summary(call, use_alignment), call, call.mask.shape, tokens_per_block, block_k)
    batches, heads, runs, blocks = mask.summary.data.shape
    seqs = None if call.packing is None else sequences(call)
    together = cdiv(_KEYS_OF_A_PROGRAM, block_k)
    programs = batches * heads * runs * cdiv(blocks, together)
    arguments = (mask, seqs, call.mask.shape[2], runs, blocks, 16, block_k, together, pdl)
    return mask, [Launch(summarize_blocks, programs, arguments, pdl_options(pdl), (mask.summary.data,))]
