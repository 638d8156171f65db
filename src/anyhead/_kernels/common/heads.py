"""Rows of Q, K and V as tuples of power-of-two chunks. Columns past the real width read as zero."""

import triton
import triton.language as tl

from anyhead._kernels.common.arithmetic import convert
from anyhead._kernels.common.loaders import Units
from anyhead._kernels.common.score_options import columns


@triton.jit
def load_head(tensor, rows, row_ok, start, head: tl.constexpr, loader: tl.constexpr, dtype: tl.constexpr):
    """The chunks from column `start` on, of the rows that `rows` points to."""
    # fp16 rounds a block's products once, as exact arithmetic would; bf16 cannot hold its scale.
    decoded_dtype: tl.constexpr = tl.float16 if dtype == tl.float16 else tl.float32
    chunks = ()
    for i in tl.static_range(len(head.edges) - 1):
        if head.block == 1:
            column = start + tl.arange(head.edges[i], head.edges[i + 1])[None, :]
            ok = row_ok[:, None] & (column < head.dim)
            chunk = loader(rows[:, None] + columns(tensor, column), ok, decoded_dtype)
        else:
            unit = start // 32 + tl.arange(head.edges[i] // 32, head.edges[i + 1] // 32)[None, :, None]
            ok = row_ok[:, None, None] & (unit < head.dim // 32)
            block = rows[:, None, None] + unit // (head.block // 32) * head.words
            units = Units(block, unit % (head.block // 32), tl.arange(0, 8)[None, None, :], ok)
            chunk = loader(units, decoded_dtype)
            chunk = chunk.reshape(rows.shape[0], head.edges[i + 1] - head.edges[i])
        chunks += (convert(chunk, dtype),)
    return chunks


@triton.jit
def store_head(rows, row_ok, start, chunks, factor, head: tl.constexpr):
    for i in tl.static_range(len(chunks)):
        column = start + tl.arange(head.edges[i], head.edges[i + 1])[None, :]
        chunk = convert(chunks[i] * factor[:, None], rows.dtype.element_ty)
        tl.store(rows[:, None] + column, chunk, row_ok[:, None] & (column < head.dim))
