"""One pass over a tile's part of a dense mask, which spares most blocks from reading it."""

from anyhead._kernels.gluon import gl, jit
from anyhead._kernels.masks.kernel import CLEAR, HIDDEN, states_of
from anyhead._kernels.parts.scores import columns, mask_rows
from anyhead._kernels.parts.sequences import divided

_KEYS = gl.constexpr(2048)


@jit
def survey(mask, tile, group, first, end):
    """The range of blocks without the hidden ones at its ends, and the first block that is not clear."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [1, 4], [1, 0])
    heads = gl.where(mask.heads > 1, group, 1)
    rows = gl.where(mask.entries.token_stride != 0, tile.last_token - tile.first_token + 1, 1) * heads
    lane = gl.arange(0, _KEYS, gl.SliceLayout(0, layout))
    low, high, unclear = end * 64 + lane * 0, lane * 0, end * 64 + lane * 0
    for start in range(first * 64, end * 64, _KEYS):
        key = start + lane
        ok = (key < end * 64) & (key < mask.keys.to(gl.int32))
        for first_row in range(0, rows, 4):
            token, member = divided(gl.minimum(first_row + gl.arange(0, 4, gl.SliceLayout(1, layout)), rows - 1), heads)
            starts = mask_rows(mask.entries, mask, tile.seq, tile.first_token + token, tile.kv_head * group + member)
            entries = gl.load(starts[:, None] + columns(mask.entries, key)[None, :], ok[None, :])
            least, most = [states_of(x.to(entries.dtype)) for x in (gl.min(entries, 0), gl.max(entries, 0))]
            visible = ok & (most != HIDDEN)
            low, high = gl.where(visible, gl.minimum(low, key), low), gl.where(visible, key + 64, high)
            unclear = gl.where(ok & ((least != CLEAR) | (most != CLEAR)), gl.minimum(unclear, key), unclear)
    first, end = gl.min(low, 0) // 64, gl.max(high, 0) // 64
    return first, end, gl.maximum(gl.minimum(gl.min(unclear, 0) // 64, end), first)
