import triton
import triton.language as tl

from anyhead._kernels.parts.portable import convert
from anyhead._kernels.parts.sequences import given
from anyhead._kernels.parts.softmax import LOWEST, finish


@triton.jit
def join_splits(partials, result, q_len, q_heads, v_dim, block_s: tl.constexpr, block_v: tl.constexpr):
    """One program for `block_v` columns of one row. The splits are always added in the same order."""
    slabs = tl.cdiv(v_dim, block_v)
    row, slab = tl.program_id(0) // slabs, tl.program_id(0) % slabs
    column = slab * block_v + tl.arange(0, block_v)
    split = tl.arange(0, block_s)
    used = split < partials.splits
    place = row.to(tl.int64) * partials.splits + split
    peaks = tl.load(partials.levels + place * 2, used, other=float("-inf"))
    totals = tl.load(partials.levels + place * 2 + 1, used, other=0.0)
    pointers = partials.sums + place[:, None] * v_dim + column[None, :]
    sums = tl.load(pointers, used[:, None] & (column[None, :] < v_dim), other=0.0)
    peak = tl.max(peaks, 0)
    shares = tl.exp(peaks - tl.maximum(peak, LOWEST))
    head, token = row % q_heads, row // q_heads
    factor, lse = finish(peak, tl.sum(totals * shares, 0), result.sinks, head)
    out = convert(tl.sum(sums * shares[:, None], 0) * factor, result.out.dtype.element_ty)
    tl.store(result.out + row.to(tl.int64) * v_dim + column, out, column < v_dim)
    tl.store(result.lse + (token // q_len * q_heads + head) * q_len + token % q_len, lse, given(result.lse) & (slab == 0))
