"""Loads of a head's chunks through TMA. Each chunk has its own descriptor and its own buffers."""

from anyhead._kernels.common.arithmetic import clamp
from anyhead._runtime.gluon import gl, jit, tma_load


@jit
def present(first, second, third):
    """The descriptors that are given. A kernel's arguments cannot hold them in a tuple."""
    if first is None:
        return ()
    elif second is None:
        return (first,)
    elif third is None:
        return (first, second)
    else:
        return (first, second, third)


@jit
def chunk_buffers(descriptors, count: gl.constexpr):
    chunks = ()
    for i in gl.static_range(len(descriptors)):
        block = descriptors[i]
        chunks += (gl.allocate_shared_memory(block.dtype, [count] + block.block_type.shape, block.layout),)
    return chunks


@jit
def swizzled_buffers(dtype: gl.constexpr, count: gl.constexpr, rows: gl.constexpr, columns: gl.constexpr):
    """Laid out as TMA would lay them out."""
    return gl.allocate_shared_memory(
        dtype, [count, rows, columns], gl.NVMMASharedLayout(min(2 * columns, 128), 16)
    )


@jit
def matrices(buffers, index):
    """A block's chunks, as (rows, columns)."""
    chunks = ()
    for i in gl.static_range(len(buffers)):
        chunk = buffers[i].index(index)
        chunks += (chunk.reshape([chunk.shape[-2], chunk.shape[-1]]),)
    return chunks


@jit
def load_chunks(descriptors, origin, head: gl.constexpr, buffers, index, full):
    for i in gl.static_range(len(descriptors)):
        tma_load(descriptors[i], origin + (head.edges[i],), full, buffers[i].index(index))


@jit
def clipped_origin(batch, head, first, count, size: gl.constexpr):
    """Where a block of `size` rows begins if only `count`, at least 1, exist. `tma.for_keys` has the axes."""
    return batch, head, first + count, size - count


@jit
def block_origin(seq, kv_head, block, first_block, block_k: gl.constexpr):
    """Of a block of a sequence's keys, in a tensor that starts at `first_block`. With none it loads key 0."""
    count = clamp(seq.kv_len - block * block_k, 1, block_k)
    first = gl.where(seq.kv_len > 0, seq.kv_start + (block - first_block) * block_k, 0)
    return clipped_origin(seq.index, kv_head, first, count, block_k)
