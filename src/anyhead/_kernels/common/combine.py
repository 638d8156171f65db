"""Adds up the partial results of split-KV."""

import torch
import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Result, columns, gain_at, null, result_rows, store_statistics
from anyhead._kernels.common.arithmetic import convert, divided, flag, given, unravelled
from anyhead._kernels.common.pdl import pdl_launch_dependents, pdl_wait
from anyhead._kernels.common.portable_options import fusion_options
from anyhead._kernels.common.scheduler.split_kv import Partials, place_of
from anyhead._kernels.common.scheduler.work_list import (
    GROUP_ROWS,
    WorkList,
    listed_place,
    row_group,
    row_group_count,
)
from anyhead._kernels.common.softmax import LOWEST, finalize, merged
from anyhead._runtime.compiler import Launch, Stride, pdl_options, stride_type
from anyhead._spec.call import Call
from anyhead._spec.chunks import cdiv
from anyhead._spec.plan import Plan

SCALED_STATS = tl.constexpr(4)  # beside an `acc_o` in fp16, `stats` also has a scale for each half of a row


@triton.jit
def _load_splits(partials, places, count, column, half, v_dim, start, block_splits: tl.constexpr):
    is_scaled: tl.constexpr = partials.acc_o.dtype.element_ty == tl.float16
    width: tl.constexpr = SCALED_STATS if is_scaled else 2
    split = start + tl.arange(0, block_splits)[None, :]
    used, stats = split < count[:, None], (partials.stats + places * width)[:, None] + split * width
    # Offsets from a row's first split fit 32 bits. Wider ones take several instructions for each load.
    offsets = split[:, :, None] * v_dim.to(tl.int32) + column[None, None, :]
    pointers = (partials.acc_o + places * v_dim)[:, None, None] + offsets
    return (
        tl.load(pointers, used[:, :, None] & (column < v_dim)[None, None, :], other=0.0),
        tl.load(stats, used, other=float("-inf")),
        tl.load(stats + 1, used, other=0.0),
        tl.load(stats + 2 + half, used, other=0.0) if is_scaled else tl.full(used.shape, 1, tl.float32),
    )


@triton.jit
def _store_rows(out, max_score, row_sum, result, row, ok, column, slab, q_len, q_heads, v_dim):
    factor = 1 / tl.where(row_sum == 0, 1.0, row_sum)
    if given(result.sinks) | given(result.lse):
        batch, token, head = unravelled(row, q_len, q_heads)
        factor, lse = finalize(max_score, row_sum, result.sinks, head)
        lse_place = (batch * q_heads + head) * q_len + token
        store_statistics(result, result.lse + lse_place, lse, max_score, row_sum, ok & flag(slab == 0))
    batch, token, head = unravelled(row, q_len, q_heads)
    starts = result_rows(result.out, row, batch, token, head, v_dim)
    out = convert(out * (factor * gain_at(result, head, ok))[:, None], starts.dtype.element_ty)
    pointers = starts[:, None] + columns(result.out, column)[None, :]
    tl.store(pointers, out, ok[:, None] & (column < v_dim)[None, :])


@triton.jit
def combine_splits(
    partials, result, rows, q_len, q_heads, v_dim,
    block_rows: tl.constexpr, block_splits: tl.constexpr, block_columns: tl.constexpr, pdl: tl.constexpr,
):  # fmt: skip
    """A row's splits are always added in the same order. A program is one warp, which needs no barrier."""
    pdl_launch_dependents(pdl)
    row_block, slab = divided(tl.program_id(0), tl.cdiv(v_dim.to(tl.int32), block_columns))
    row = row_block * block_rows + tl.arange(0, block_rows)
    column = slab * block_columns + tl.arange(0, block_columns)
    count, most = tl.where(row < rows, partials.splits, 0), partials.splits
    places = row.to(tl.int64) * partials.splits
    pdl_wait(pdl)
    if given(partials.runs):
        sequence, own_row = divided(row, q_len * q_heads)
        first = tl.load(partials.runs + 2 * sequence, row < rows, other=0)
        count = tl.load(partials.runs + 2 * sequence + 1, row < rows, other=0)
        places, most = place_of(first, count, q_len * q_heads, own_row), tl.max(count)

    max_score, row_sum = tl.full([block_rows], LOWEST, tl.float32), tl.full([block_rows], 0, tl.float32)
    out = tl.full([block_rows, block_columns], 0, tl.float32)
    # Loads that cross the loop's edge all start at once. Within the loop, the assembler makes some wait.
    half = (2 * slab * block_columns >= v_dim).to(tl.int32)
    loaded = _load_splits(partials, places, count, column, half, v_dim, 0, block_splits)
    for start in tl.range(0, most, block_splits, num_stages=1):
        acc_o, max_scores, row_sums, scales = loaded
        top = tl.maximum(max_score, tl.max(max_scores, 1))
        rescale, factors, max_score = tl.exp(max_score - top), tl.exp(max_scores - top[:, None]), top
        row_sum = row_sum * rescale + tl.sum(row_sums * factors, 1)
        out = out * rescale[:, None] + tl.sum(acc_o.to(tl.float32) * (factors * scales)[:, :, None], 1)
        if start + block_splits < most:
            loaded = _load_splits(
                partials, places, count, column, half, v_dim, start + block_splits, block_splits
            )

    _store_rows(out, max_score, row_sum, result, row, row < rows, column, slab, q_len, q_heads, v_dim)


@triton.jit
def combine_listed(
    partials, result, work, batches, q_len, q_heads,
    v_dim: tl.constexpr, block_splits: tl.constexpr, block_columns: tl.constexpr, pdl: tl.constexpr,
):  # fmt: skip
    """For the sequences that a work list splits. It merges in order, as `fwd_sm90` does segments.

    The kernel before it lets it start only once the list is there, so it reads that without waiting.
    """
    pdl_launch_dependents(pdl)
    slabs: tl.constexpr = (v_dim + block_columns - 1) // block_columns
    for index in tl.range(tl.program_id(0), row_group_count(work) * slabs, tl.num_programs(0), num_stages=1):
        group, slab = index // slabs, index % slabs
        entry, own_row = row_group(work, group, q_heads)
        ok, column = own_row < entry.seq.q_len * q_heads, slab * block_columns + tl.arange(0, block_columns)
        places = listed_place(entry.first_place, entry.splits, own_row)[:, None]
        max_score = tl.full(places.shape, LOWEST, tl.float32)
        row_sum, out = tl.zeros_like(max_score), tl.zeros([ok.shape[0], block_columns], tl.float32)
        pdl_wait(pdl)
        for start in tl.range(0, entry.splits, block_splits, num_stages=1):
            rows, stats = (
                partials.acc_o + (places + start) * v_dim + column[None, :],
                partials.stats + 2 * (places + start),
            )
            left, parts = tl.where(ok[:, None], entry.splits - start, 0), ()
            for i in tl.static_range(block_splits):
                acc_o = tl.load(rows + i * v_dim, (i < left) & (column < v_dim)[None, :], 0.0)
                parts += (
                    (
                        acc_o,
                        tl.load(stats + 2 * i, i < left, float("-inf")),
                        tl.load(stats + 2 * i + 1, i < left, 0.0),
                    ),
                )
            for i in tl.static_range(block_splits):
                max_score, row_sum, rescale, factor = merged(max_score, row_sum, parts[i][1], parts[i][2])
                out = tl.fma(out, rescale, parts[i][0] * factor)
        row = (entry.seq.index % batches * q_len + entry.seq.q_start) * q_heads + own_row
        max_score, row_sum = max_score.reshape(ok.shape), row_sum.reshape(ok.shape)
        _store_rows(out, max_score, row_sum, result, row, ok, column, slab, q_len, q_heads, v_dim)
    pdl_wait(pdl)  # whoever waits for this kernel relies on the one before it too


# A program's rows, splits and columns, for ever more splits.
_TILES = ((2, 4, 128), (1, 16, 128), (1, 64, 32), (1, 128, 16))


def with_combine(call: Call, plan: Plan, result: Result, rows: int) -> tuple[Partials, Launch]:
    """Room for the partial results of the first rows, and the launch that combines them."""
    (batch, q_len, q_heads, v_dim), device = result.out.data.shape, call.q.device
    runs = (
        torch.empty(batch, 2, dtype=torch.int32, device=device)
        if plan.balances
        else null(torch.int32, device)
    )
    is_scaled = plan.scales_partials and result.out.data.dtype == torch.bfloat16  # fp16 has three more bits
    partials = Partials(
        torch.empty(
            1, rows, plan.splits, v_dim, dtype=torch.float16 if is_scaled else torch.float32, device=device
        ),
        torch.empty(
            rows, plan.splits, SCALED_STATS.value if is_scaled else 2, dtype=torch.float32, device=device
        ),
        plan.splits,
        plan.whole_tiles,
        runs,
        min(call.k.length, call.left + call.right + q_len),
        plan.wave,
    )
    tile = next((tile for tile in _TILES if plan.splits + 2 * plan.balances <= tile[1]), _TILES[-1])
    if is_scaled:  # as many bytes, but within one half of a row
        tile = (*tile[:2], min(2 * tile[2], v_dim // 2))
    block_rows, _, block_columns = tile
    per_line = 16 // partials.acc_o.itemsize
    width = (stride_type(per_line) if v_dim % per_line == 0 else Stride)(v_dim)
    combine = Launch(
        combine_splits,
        cdiv(rows, block_rows) * cdiv(v_dim, block_columns),
        (partials, result, rows, q_len, q_heads, width, *tile, plan.pdl),
        (("num_warps", 1), *pdl_options(plan.pdl)),
        scratch=tuple(x for x in (partials.acc_o, partials.stats, runs) if x.numel()),
    )
    return partials, combine


def with_listed_combine(call: Call, plan: Plan, result: Result, work: WorkList) -> tuple[Partials, Launch]:
    """Likewise for a work list."""
    assert plan.listing is not None
    (batch, q_len, q_heads, v_dim), places = result.out.data.shape, plan.listing.places
    acc_o, stats = (call.q.new_empty(1, 1, places, width, dtype=torch.float32) for width in (v_dim, 2))
    partials = Partials(acc_o, stats, 1, 0, null(torch.int32, call.q.device), 0, 0)
    most = (cdiv(batch * q_len * q_heads, GROUP_ROWS.value) + call.batch) * cdiv(v_dim, 128)
    combine = Launch(
        combine_listed,
        min(most, 3 * plan.listing.programs),
        (partials, result, work, batch, q_len, q_heads, v_dim, 16, 128, plan.pdl),
        (*fusion_options(call), *pdl_options(plan.pdl)),
        scratch=(acc_o, stats),
    )
    return partials, combine
