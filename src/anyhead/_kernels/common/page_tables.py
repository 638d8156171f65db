"""Page tables, for kernels whose loads do not find each key's row. A missing page still hides its keys."""

from anyhead._kernels.common.arithmetic import divided
from anyhead._kernels.common.lanes import lane_layout
from anyhead._runtime.gluon import gl, jit


@jit
def table_entries(pages, seq, entry, ok):
    return gl.load(pages.table + seq.index * pages.batch_stride + entry, ok, other=-1)


@jit
def is_missing(pages, page):
    return page.to(gl.uint32) >= pages.count.to(gl.uint32)


@jit
def lacks_key(pages, seq, key):
    return is_missing(pages, table_entries(pages, seq, divided(key, pages.size)[0], key < seq.kv_len))


@jit
def lacks_pages(pages, seq, blocks, block_k: gl.constexpr):
    """Whether a page of these blocks is missing."""
    threads: gl.constexpr = 32 * gl.num_warps()
    thread = gl.arange(0, threads, lane_layout(gl.num_warps()))
    end_key, lacks = gl.minimum(blocks.end * block_k, seq.kv_len), thread < 0
    first, end = [divided(key, pages.size)[0] for key in (blocks.first * block_k, end_key + pages.size - 1)]
    table = pages.table + seq.index * pages.batch_stride
    for start in range(first, end, 8 * threads):
        found = ()
        for i in gl.static_range(8):  # all are on their way before any is needed
            found += (
                gl.load(table + start + thread + i * threads, thread < end - start - i * threads, other=0),
            )
        for i in gl.static_range(8):
            lacks |= is_missing(pages, found[i])
    return gl.max(lacks.to(gl.int32), 0) != 0
