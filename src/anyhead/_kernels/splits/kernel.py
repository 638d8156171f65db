import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from anyhead._kernels.parts.arithmetic import convert, flag
from anyhead._kernels.parts.sequences import given
from anyhead._kernels.parts.softmax import LOWEST, finish


@triton.jit
def join_splits(
    partials, result, rows, q_len, q_heads, v_dim,
    block_rows: tl.constexpr, block_splits: tl.constexpr, block_columns: tl.constexpr, early: tl.constexpr,
):  # fmt: skip
    """A program reads all its rows' splits at once, and always adds them in the same order."""
    slabs = tl.cdiv(v_dim.to(tl.int32), block_columns)
    first_row, slab = tl.program_id(0) // slabs * block_rows, tl.program_id(0) % slabs
    row = first_row + tl.arange(0, block_rows)
    split = tl.arange(0, block_splits)[None, :]
    column = slab * block_columns + tl.arange(0, block_columns)
    used = (row < rows)[:, None] & (split < partials.splits)
    place = row.to(tl.int64)[:, None] * partials.splits + split
    if early:
        gdc_wait()
    peaks = tl.load(partials.levels + place * 2, used, other=float("-inf"))
    totals = tl.load(partials.levels + place * 2 + 1, used, other=0.0)
    pointers = partials.sums + place[:, :, None] * v_dim + column[None, None, :]
    sums = tl.load(pointers, used[:, :, None] & (column < v_dim)[None, None, :], other=0.0)

    peak = tl.max(peaks, 1)
    shares = tl.exp(peaks - tl.maximum(peak, LOWEST)[:, None])
    head, token = row % q_heads, row // q_heads
    factor, lse = finish(peak, tl.sum(totals * shares, 1), result.sinks, head)
    out = convert(tl.sum(sums * shares[:, :, None], 1) * factor[:, None], result.out.dtype.element_ty)
    pointers = result.out + row.to(tl.int64)[:, None] * v_dim + column[None, :]
    tl.store(pointers, out, (row < rows)[:, None] & (column < v_dim)[None, :])
    lse_place = (token // q_len * q_heads + head) * q_len + token % q_len
    tl.store(result.lse + lse_place, lse, (row < rows) & given(result.lse) & flag(slab == 0))
