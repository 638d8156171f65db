"""Rows of Q, K and V as tuples of power-of-two chunks. Columns past the real width read as zero."""

import triton
import triton.language as tl

from anyhead._kernels.common.arguments import columns
from anyhead._kernels.common.arithmetic import convert
from anyhead._kernels.common.loaders import Units, plain


@triton.jit
def load_head(
    tensor, rows, row_ok, start, head: tl.constexpr, loader: tl.constexpr, dtype: tl.constexpr, scales=None
):
    """The chunks from column `start` on, of the rows that `rows` points to, each times its scale."""
    # In fp16 a scale times a code is rounded once, as it would be from fp32. bf16 cannot hold the scale.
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
        if scales is not None:
            chunk = chunk.to(tl.float32) * scales[:, None]
        chunks += (convert(chunk, dtype),)
    return chunks


@triton.jit
def load_tokens(tensor, batch, head, token, ok, width: tl.constexpr, dtype: tl.constexpr = tl.float32):
    """The chunks of one head of a plain tensor."""
    rows = tensor.data + batch * tensor.batch_stride + head * tensor.head_stride + token * tensor.token_stride
    return load_head(tensor, rows, ok, 0, width, plain, dtype)


@triton.jit
def zero_chunks(rows: tl.constexpr, head: tl.constexpr):
    chunks = ()
    for i in tl.static_range(len(head.edges) - 1):
        chunks += (tl.full([rows, head.edges[i + 1] - head.edges[i]], 0, tl.float32),)
    return chunks


@triton.jit
def slice_start(slice, head: tl.constexpr):
    """A slice's first column. A head whose chunks end before it does is worked through in slices."""
    return slice * head.edges[-1] if head.edges[-1] < head.dim else 0


@triton.jit
def chunk_columns(start, head: tl.constexpr):
    found = ()
    for i in tl.static_range(len(head.edges) - 1):
        found += (start + tl.arange(head.edges[i], head.edges[i + 1]),)
    return found


@triton.jit
def store_chunks(rows, row_ok, chunks, places, factor, dim: tl.constexpr, column_stride=None):
    """Each chunk goes to its columns in `places`, times its row's factor."""
    for i in tl.static_range(len(chunks)):
        chunk, column = convert(chunks[i] * factor[:, None], rows.dtype.element_ty), places[i][None, :]
        offset = column if column_stride is None else column * column_stride
        tl.store(rows[:, None] + offset, chunk, row_ok[:, None] & (column < dim))


@triton.jit
def store_head(rows, row_ok, start, chunks, factor, head: tl.constexpr):
    store_chunks(rows, row_ok, chunks, chunk_columns(start, head), factor, head.dim)
