"""Finds the rows of Q, and of a block of K or V, and starts their load."""

from anyhead._kernels.common.kv_cache import key_rows, listed_keys, row_scales_of
from anyhead._kernels.common.loaders import plain
from anyhead._kernels.common.pack_gqa import query_rows, rows_of, tile_window
from anyhead._kernels.common.page_tables import lacks_key
from anyhead._kernels.common.sm80.loads import begin_load, held_rows, row_numbers, warp_rows_of
from anyhead._runtime.gluon import gl, jit


@jit
def load_queries(q, inputs, tile, seqs, grid, traits: gl.constexpr):
    """The left operand of Q·K: its fragments, or its address for scalar products."""
    start = inputs.smem + traits.q_start
    if traits.is_scalar:
        stream: gl.constexpr = traits.q
        rows = rows_of(tile, seqs, grid, row_numbers(stream)[0])
        begin_load(
            start,
            q,
            ((query_rows(q, tile, rows), rows.token * 0, rows.ok.to(gl.int32)),),
            None,
            stream,
            plain,
        )
        return start
    else:
        warps: gl.constexpr = traits.warps
        return held_rows(
            q, query_rows(q, tile, inputs.rows), inputs.rows.ok, inputs.team * traits.k_columns, traits.k.dim,
            start, traits.k_columns, traits.q_in_registers, warps,
        )  # fmt: skip


@jit
def keys_at(inputs, tile, origin, step, traits: gl.constexpr):
    """The keys at these places of the tile's range, as an origin and steps; and which of them it sees."""
    window_start, window_end = tile_window(tile, inputs.scoring)
    if traits.gathered:
        step, ok = listed_keys(inputs.key_list, origin + step, window_start, window_end)
        return origin * 0, step, ok
    else:
        return origin, step, step < window_end - origin


@jit
def _rows_at(cache, inputs, tile, origin, number, is_needed, of_v: gl.constexpr, traits: gl.constexpr):
    """Pointers to these rows of a block, and which of them exist. V is zero wherever K has no page."""
    origin, step, ok = keys_at(inputs, tile, origin, number, traits)
    rows, stored = key_rows(cache, tile.seq, tile.kv_head, origin, step, ok & is_needed, False)
    if of_v and traits.k_has_own_pages:
        stored &= ~lacks_key(inputs.k.pages, tile.seq, gl.where(ok, origin + step, 0))
    return rows, stored


@jit
def begin_block(
    to, inputs, tile, block, is_needed, of_v: gl.constexpr, traits: gl.constexpr, loader: gl.constexpr
):
    """It looks up as few rows as it can: the block's first, the first of each warp, or else all."""
    stream: gl.constexpr = traits.v if of_v else traits.k
    own: gl.constexpr = warp_rows_of(stream, traits.warps.count)
    cache, numbers, origin = inputs.v if of_v else inputs.k, row_numbers(stream), block * traits.block_k
    if traits.run >= own and not traits.gathered:
        first = origin * 0 if traits.run >= traits.block_k else numbers[0] // own * own
        start, stored = _rows_at(cache, inputs, tile, origin, first, is_needed, of_v, traits)
        end = gl.where(stored, tile_window(tile, inputs.scoring)[1] - origin - first, 0)
        found = [(start, number - first, end) for number in numbers]
    else:
        looked_up = [
            _rows_at(cache, inputs, tile, origin, number, is_needed, of_v, traits) for number in numbers
        ]
        found = [(pair[0], numbers[0] * 0, pair[1].to(gl.int32)) for pair in looked_up]
    scales = None
    if cache.row_scales is not None:
        origin, step, _ = keys_at(inputs, tile, origin, numbers[0], traits)
        scales = row_scales_of(cache, tile.seq, tile.kv_head, origin, step, found[0][1] < found[0][2])
    return begin_load(to, cache.rows, found, scales, stream, loader)
