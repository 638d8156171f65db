"""A paged cache under warpgroup products: loads through TMA, and the keys of pages that are missing.

TMA brings a run of keys at a time: the most that divide both a page and a block.
"""

from anyhead._kernels.common.arithmetic import anchored, clamp, divided
from anyhead._kernels.common.lanes import from_lane, lanes
from anyhead._kernels.common.page_tables import is_missing, lacks_key, table_entries
from anyhead._kernels.common.sm90.tma_loads import clipped_origin
from anyhead._kernels.common.sm90.wgmma import column_parts
from anyhead._runtime.gluon import gl, jit, reinterpret, tma_load


@jit
def without_missing_pages(scores, pages, seq, block):
    block_k: gl.constexpr = scores.shape[1]
    own, step = column_parts(block_k)
    word = anchored(0)
    while word < block_k // 32:
        key = block * block_k + 32 * word + lanes(4)
        missing = gl.sum(lacks_key(pages, seq, key).to(gl.int32) << lanes(4), 0)
        is_hidden = (step // 32 == word) & (missing >> own >> (step & 31) & 1 != 0)
        scores, word = gl.where(is_hidden[None, :], float("-inf"), scores), word + 1
    return scores


@jit
def look_up_runs(pages, seq, block, block_k: gl.constexpr, run: gl.constexpr, page_is_run: gl.constexpr):
    """A lane for each of the 32 runs from this block on: its page or -1, and where it starts there."""
    key = block * block_k + lanes(gl.num_warps()) * run
    if page_is_run:
        entry, within = key // run, 0
    else:
        entry, within = divided(key, pages.size)
    page = table_entries(pages, seq, entry, key < seq.kv_len)
    return gl.where(is_missing(pages, page), -1, page), within


@jit
def _start_of(within, lane):
    return from_lane(within, lane) if len(gl.to_tensor(within).shape) > 0 else 0


@jit
def _pieces(buffer, descriptor):
    """The buffer as TMA's boxes. Those of its first columns come first, a run after another."""
    box: gl.constexpr = descriptor.block_type
    count: gl.constexpr = buffer.shape[0] * buffer.shape[1] // (box.shape[3] * box.shape[4])
    return reinterpret(buffer, descriptor.dtype, [count] + box.shape, descriptor.layout)


@jit
def _load_run(descriptors, origin, run, first, buffers, full, runs: gl.constexpr):
    column = first
    for i in gl.static_range(len(buffers)):
        pieces = _pieces(buffers[i], descriptors[i])
        for piece in gl.static_range(pieces.shape[0] // runs):
            tma_load(descriptors[i], origin + (column,), full, pieces.index(piece * runs + run))
            column += pieces.shape[5]


@jit
def _blank_run(blank, buffer, run, full, runs: gl.constexpr):
    parts: gl.constexpr = min(buffer.shape[1], 64) // blank.block_type.shape[4]  # of a piece
    boxes = _pieces(buffer, blank)
    for box in range(boxes.shape[0] // runs):
        place = (box // parts * runs + run) * parts + box % parts
        tma_load(blank, (run * 0 + 1,) * 4 + (0,), full, boxes.index(place))


@jit
def load_runs(descriptors, blank, found, first, buffers, full):
    """Fills the buffers with a block's columns from `first` on. Each has a descriptor for one run.

    `found` has the runs' pages and starts, the block's first lane among those, its KV head, its count of
    keys, and whether a page may be missing. A run with no page is filled with zeros from `blank`.
    """
    pages, within, lane, kv_head, keys, may_lack = found
    size: gl.constexpr = blank.block_type.shape[3]
    runs: gl.constexpr = buffers[0].shape[0] // size
    if (keys == runs * size) & (not may_lack):
        for whole in gl.static_range(runs):
            origin = (from_lane(pages, lane + whole), kv_head, _start_of(within, lane + whole) + size, 0)
            _load_run(descriptors, origin, whole, first, buffers, full, runs)
    else:
        run = anchored(0)
        while run < runs:
            page, count = from_lane(pages, lane + run), clamp(keys - run * size, 0, size)
            if page >= 0:
                clipped = clipped_origin(page, kv_head, _start_of(within, lane + run), count, size)
                _load_run(descriptors, clipped, run, first, buffers, full, runs)
            else:
                for i in gl.static_range(len(buffers)):
                    _blank_run(blank, buffers[i], run, full, runs)
            run += 1
