"""A paged cache under warpgroup products: loads through TMA, and the keys of pages that are missing.

TMA brings a run of keys at a time: the most that divide both a page and a block.
"""

from anyhead._kernels.common.arithmetic import anchored, divided
from anyhead._kernels.common.lanes import from_lane, lanes
from anyhead._kernels.common.page_tables import is_missing, lacks_key, table_entries
from anyhead._kernels.common.sm90.wgmma import column_parts
from anyhead._runtime.gluon import gl, jit, reinterpret, tma_load

# A block's origins are one vector. It has each run's page, or -1; its end; and its first row.
_END, _ROW = gl.constexpr(8), gl.constexpr(16)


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
def no_origins():
    return gl.full_like(lanes(gl.num_warps()), -1)


@jit
def origins_of(pages, seq, block, block_k: gl.constexpr, run: gl.constexpr):
    """As `clipped_origin` gives them, for each run of a block."""
    lane = lanes(gl.num_warps())
    key = block * block_k + (lane & 7) * run % block_k
    entry, within = divided(key, pages.size)
    count = gl.minimum(seq.kv_len - key, run)
    page = table_entries(pages, seq, entry, count > 0)
    page = gl.where(is_missing(pages, page), -1, page)
    return gl.where(lane < _END, page, gl.where(lane < _ROW, within + count, run - count))


@jit
def without_runs_missing_from(origins, others):
    """V is zero wherever K has no page, since 0 times NaN is NaN."""
    return gl.where((lanes(gl.num_warps()) < _END) & (others < 0), -1, origins)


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
def load_runs(descriptors, blank, origins, is_whole, kv_head, first, buffers, full):
    """Fills the buffers with a block's columns from `first` on. Each has a descriptor for one run.

    Unless the block `is_whole`, a run may end early, or have no page and be filled with zeros from `blank`.
    """
    runs: gl.constexpr = buffers[0].shape[0] // blank.block_type.shape[3]
    if is_whole:
        for whole in gl.static_range(runs):
            found = [from_lane(origins, gl.to_tensor(whole + field)) for field in (0, _END)]
            _load_run(descriptors, (found[0], kv_head, found[1], 0), whole, first, buffers, full, runs)
    else:
        run = anchored(0)
        while run < runs:
            page, end, row = [from_lane(origins, run + field) for field in (0, _END, _ROW)]
            if page >= 0:
                _load_run(descriptors, (page, kv_head, end, row), run, first, buffers, full, runs)
            else:
                for i in gl.static_range(len(buffers)):
                    _blank_run(blank, buffers[i], run, full, runs)
            run += 1
