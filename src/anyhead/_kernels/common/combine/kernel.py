import triton
import triton.language as tl

from anyhead._kernels.common.arithmetic import convert, flag
from anyhead._kernels.common.pdl import admit_next_kernel, await_earlier_kernels
from anyhead._kernels.common.sequences import given
from anyhead._kernels.common.softmax import LOWEST, finish
from anyhead._kernels.common.split_kv import place_of


@triton.jit
def _load_splits(partials, places, count, column, v_dim, start, block_splits: tl.constexpr):
    split = start + tl.arange(0, block_splits)[None, :]
    used, place = split < count[:, None], places[:, None] + split
    pointers = partials.sums + place[:, :, None] * v_dim + column[None, None, :]
    return (
        tl.load(pointers, used[:, :, None] & (column < v_dim)[None, None, :], other=0.0),
        tl.load(partials.levels + place * 2, used, other=float("-inf")),
        tl.load(partials.levels + place * 2 + 1, used, other=0.0),
    )


@triton.jit
def join_splits(
    partials, result, rows, q_len, q_heads, v_dim,
    block_rows: tl.constexpr, block_splits: tl.constexpr, block_columns: tl.constexpr, overlaps: tl.constexpr,
):  # fmt: skip
    """A row's splits are always added in the same order."""
    admit_next_kernel(overlaps)
    slabs = tl.cdiv(v_dim.to(tl.int32), block_columns)
    first_row, slab = tl.program_id(0) // slabs * block_rows, tl.program_id(0) % slabs
    row = first_row + tl.arange(0, block_rows)
    column = slab * block_columns + tl.arange(0, block_columns)
    batch, token, head = row // q_heads // q_len, row // q_heads % q_len, row % q_heads
    first, count, most = batch * partials.splits, tl.where(row < rows, partials.splits, 0), partials.splits
    await_earlier_kernels(overlaps)
    if given(partials.runs):
        first = tl.load(partials.runs + 2 * batch, row < rows, other=0)
        count = tl.load(partials.runs + 2 * batch + 1, row < rows, other=0)
        most = tl.max(count)
    places = place_of(first, count, q_len * q_heads, token * q_heads + head)

    peak, total = tl.full([block_rows], LOWEST, tl.float32), tl.full([block_rows], 0, tl.float32)
    out = tl.full([block_rows, block_columns], 0, tl.float32)
    # Loads that cross the loop's edge all start at once. Within it, the assembler would make some wait.
    sums, peaks, totals = _load_splits(partials, places, count, column, v_dim, 0, block_splits)
    for start in tl.range(0, most, block_splits, num_stages=1):
        top = tl.maximum(peak, tl.max(peaks, 1))
        decay, shares, peak = tl.exp(peak - top), tl.exp(peaks - top[:, None]), top
        total = total * decay + tl.sum(totals * shares, 1)
        out = out * decay[:, None] + tl.sum(sums * shares[:, :, None], 1)
        if start + block_splits < most:
            sums, peaks, totals = _load_splits(
                partials, places, count, column, v_dim, start + block_splits, block_splits
            )

    factor, lse = finish(peak, total, result.sinks, head)
    pointers = result.out + row.to(tl.int64)[:, None] * v_dim + column[None, :]
    out = convert(out * (factor * result.gain)[:, None], result.out.dtype.element_ty)
    tl.store(pointers, out, (row < rows)[:, None] & (column < v_dim)[None, :])
    lse_place = (batch * q_heads + head) * q_len + token
    tl.store(result.lse + lse_place, lse, (row < rows) & given(result.lse) & flag(slab == 0))
