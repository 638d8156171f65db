"""Page tables, for kernels whose loads do not find each key's row. A missing page still hides its keys."""

from anyhead._kernels.common.arithmetic import divided
from anyhead._kernels.common.lanes import threads
from anyhead._runtime.gluon import gl, jit


@jit
def tables_of(caches, traits: gl.constexpr):
    """Of K and V, those that `traits.tables` names. Joining tuples would lose their fields' names."""
    if len(traits.tables) == 2:
        return caches[0].pages, caches[1].pages
    else:
        return (caches[traits.tables[0]].pages,) if len(traits.tables) == 1 else ()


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
def without_missing_keys(scores, tables, seq, key):
    """`key` has one for each column."""
    for i in gl.static_range(len(tables)):
        scores = gl.where(lacks_key(tables[i], seq, key)[None, :], float("-inf"), scores)
    return scores


@jit
def lacks_pages(tables, seq, blocks, block_k: gl.constexpr):
    """Whether one of the tables lacks a page of these blocks."""
    is_lacking = gl.to_tensor(False)
    for i in gl.static_range(len(tables)):
        is_lacking |= _lacks_pages(tables[i], seq, blocks, block_k)
    return is_lacking


@jit
def _lacks_pages(pages, seq, blocks, block_k: gl.constexpr):
    thread = threads()
    count: gl.constexpr = thread.shape[0]
    end_key, lacks = gl.minimum(blocks.end * block_k, seq.kv_len), thread < 0
    first, end = [divided(key, pages.size)[0] for key in (blocks.first * block_k, end_key + pages.size - 1)]
    table = pages.table + seq.index * pages.batch_stride
    for start in range(first, end, 8 * count):
        found = ()
        for i in gl.static_range(8):  # all are on their way before any is needed
            found += (gl.load(table + start + thread + i * count, thread < end - start - i * count, other=0),)
        for i in gl.static_range(8):
            lacks |= is_missing(pages, found[i])
    return gl.max(lacks.to(gl.int32), 0) != 0
