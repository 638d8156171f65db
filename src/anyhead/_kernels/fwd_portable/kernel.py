"""Attention for one tile of packed rows, or for one slice of its result's columns.

The three families differ only in how they multiply. There are no warp roles: Triton shares the work among
the warps, allocates shared memory, and pipelines the main loop's loads. No program waits for another.
"""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Head, Value
from anyhead._kernels.common.arithmetic import convert, dot, sum_rows
from anyhead._kernels.common.block_range import LOOKAHEAD, is_at_edge, narrowed, next_alike_run, next_run
from anyhead._kernels.common.dropout import is_kept, row_seeds
from anyhead._kernels.common.eight_bits import KEYS_OF_A_BLOCK, factors_of_tile
from anyhead._kernels.common.heads import chunk_columns, load_head, slice_start, zero_chunks
from anyhead._kernels.common.kv_cache import find_key_list, key_rows, listed_keys, row_scales_of
from anyhead._kernels.common.loaders import plain
from anyhead._kernels.common.pack_gqa import (
    blocks_to_visit,
    find_packed_tile,
    query_rows,
    rows_of,
    store_rows,
    tile_window,
)
from anyhead._kernels.common.pdl import pdl_launch_dependents
from anyhead._kernels.common.scheduler.split_kv import MAX_BALANCED
from anyhead._kernels.common.score_options import (
    Coords,
    already_read,
    apply_score_options,
    load_entries,
    read_dense_mask,
)
from anyhead._kernels.common.softmax import (
    init_row_max,
    max_logit_of,
    probabilities,
    rescale_between,
    update_row_max,
)


@dataclass(frozen=True)
class FwdPortableTraits:
    q: Head  # a head whose chunks end before it does is worked through in slices
    k: Head
    v: Head
    dtype: tl.dtype
    eight_bits: bool
    block_q: int
    block_k: int
    v_in_k: bool
    narrow_steps: bool  # a block's rows lie within 32 bits of its first
    split_fp32: bool
    pdl: bool
    biased: bool
    masked: bool  # Triton 3.6 cannot compare a tuple that holds None with None
    has_entries: bool  # the mask is a dense one
    drops: bool
    invariant: bool
    max_offset: float
    promote_every: int  # in blocks; 0 for sums in one level

    @property
    def qk_dtype(self) -> tl.dtype:
        """With 8-bit products, P·V still takes `dtype`."""
        return tl.int8 if self.eight_bits else self.dtype


class PortableInputs(NamedTuple):
    q: Value
    k: Value
    v: Value
    scoring: Value
    mask: Value
    key_list: Value
    rows: Value
    dropout: Value
    seeds: Value
    factors: Value  # of 8-bit codes


@triton.jit
def _read_in_order(source, at):
    return read_dense_mask(source[0], at)


@triton.jit
def _read_listed(source, at):
    return load_entries(source[0], at, source[1])


@triton.jit
def _multiply_qk(inputs, tile, q, k_rows, key_ok, scales, traits: tl.constexpr, load_k: tl.constexpr):
    """Q·K, and K's chunks."""
    q_head: tl.constexpr = traits.q  # Triton 3.6 passes a nested constant on only once it is named
    k_head: tl.constexpr = traits.k
    scores = tl.full([traits.block_q, traits.block_k], 0, tl.int32 if traits.eight_bits else tl.float32)
    k = ()
    if traits.k.edges[-1] >= traits.k.dim:
        k = load_head(inputs.k.rows, k_rows, key_ok, 0, k_head, load_k, traits.qk_dtype, scales)
        for i in tl.static_range(len(k)):
            scores = dot(q[i], k[i].T, scores, traits.split_fp32)
    else:
        q_rows = query_rows(inputs.q, tile, inputs.rows)
        for start in range(0, traits.k.dim, traits.k.edges[-1]):
            q_slice = load_head(inputs.q, q_rows, inputs.rows.ok, start, q_head, plain, traits.qk_dtype)
            k_slice = load_head(inputs.k.rows, k_rows, key_ok, start, k_head, load_k, traits.qk_dtype, scales)
            scores = dot(q_slice[0], k_slice[0].T, scores, traits.split_fp32)
    return scores, k


@triton.jit
def _scores_from(products, factors, key, key_ok):
    of_queries, shifts, of_keys = factors
    scales = tl.load(of_keys + key // KEYS_OF_A_BLOCK * 4 + (key >> 1 & 3), key_ok, other=1.0)
    return products.to(tl.float32) * of_queries[:, None] * scales[None, :] + shifts[:, None]


@triton.jit
def _mainloop(
    state,
    inputs,
    tile,
    q,
    blocks,
    is_partial,
    traits: tl.constexpr,
    load_k: tl.constexpr,
    load_v: tl.constexpr,
):
    """Folds these blocks into the state."""
    v_head: tl.constexpr = traits.v
    acc_o, row_max, row_sum = state
    seq, scoring, rows = tile.seq, inputs.scoring, inputs.rows
    window_start, window_end = tile_window(tile, scoring)
    scattered: tl.constexpr = (
        inputs.key_list is not None or inputs.k.pages is not None or inputs.v.pages is not None
    )
    read_mask: tl.constexpr = _read_in_order if inputs.key_list is None else _read_listed
    for block in range(blocks.first, blocks.end):
        origin, step = block * traits.block_k, tl.arange(0, traits.block_k)
        if inputs.key_list is None:
            key_ok = step < window_end - origin
        else:
            step, key_ok = listed_keys(inputs.key_list, origin + step, window_start, window_end)
            origin = 0
        key = origin + step
        k_rows, stored = key_rows(inputs.k, seq, tile.kv_head, origin, step, key_ok, traits.narrow_steps)
        if not traits.v_in_k:
            v_rows, v_stored = key_rows(
                inputs.v, seq, tile.kv_head, origin, step, key_ok, traits.narrow_steps
            )
            stored &= v_stored

        k_scales, v_scales = None, None
        if inputs.k.row_scales is not None:
            k_scales = row_scales_of(inputs.k, seq, tile.kv_head, origin, step, stored)
        if inputs.v.row_scales is not None:
            v_scales = row_scales_of(inputs.v, seq, tile.kv_head, origin, step, stored)

        if scattered:
            at = Coords(
                seq, rows.token, rows.head, key, block * 0, tl.where(stored, key, -1)[None, :], origin
            )
        else:
            at = Coords(seq, rows.token, rows.head, key, origin, step[None, :], origin)
        # Triton gives the softmax the layout of the later of the two, so a dense mask comes before Q·K.
        source = read_mask((inputs.mask, key_ok), at) if traits.has_entries else (inputs.mask, key_ok)
        scores, k = _multiply_qk(inputs, tile, q, k_rows, stored, k_scales, traits, load_k)
        if traits.eight_bits:
            scores = _scores_from(scores, inputs.factors, key, key_ok)
        scores = apply_score_options(
            scores, tile.scale, scoring, at, traits.biased,
            source, traits.masked and is_partial, already_read if traits.has_entries else read_mask,
            scattered or is_at_edge(blocks, block),
        )  # fmt: skip
        row_max, rescale = update_row_max(scores, row_max, tile.scale, not traits.biased, traits.max_offset)
        p = probabilities(scores, row_max, not traits.biased)
        row_sum = row_sum * rescale + sum_rows(p, traits.invariant)
        if traits.drops:
            kept = is_kept(inputs.dropout, inputs.seeds[0][:, None], inputs.seeds[1][:, None], key[None, :])
            p = tl.where(kept, p, 0.0)

        if traits.v_in_k:
            v = k
        else:
            start = slice_start(tile.slice, v_head)
            v = load_head(inputs.v.rows, v_rows, stored, start, v_head, load_v, traits.dtype, v_scales)
        rounded = convert(p, traits.dtype)
        updated = ()
        for i in tl.static_range(len(acc_o)):
            updated += (dot(rounded, v[i], acc_o[i] * rescale[:, None], traits.split_fp32),)
        acc_o = updated
    return acc_o, row_max, row_sum


@triton.jit
def _mainloop_skipping(
    state, inputs, tile, q, blocks, traits: tl.constexpr, load_k: tl.constexpr, load_v: tl.constexpr
):
    """Without the blocks that a mask's summary calls empty."""
    if not traits.masked or inputs.key_list is not None:
        state = _mainloop(state, inputs, tile, q, blocks, True, traits, load_k, load_v)
    else:
        rows, end = inputs.rows, blocks.first
        while end < blocks.end:
            lane = tl.arange(0, LOOKAHEAD)
            if inputs.mask.mod is None:
                first, end = next_run(inputs.mask, tile.seq, rows.token, rows.head, end, blocks.end, lane)
                run = narrowed(blocks, first, end)
                state = _mainloop(state, inputs, tile, q, run, True, traits, load_k, load_v)
            else:
                first, end, is_partial = next_alike_run(
                    inputs.mask, tile.seq, rows.token, rows.head, end, blocks.end, lane
                )
                run = narrowed(blocks, first, end)
                state = _mainloop(state, inputs, tile, q, run, is_partial, traits, load_k, load_v)
    return state


@triton.jit
def _mainloop_promoting(
    state, inputs, tile, q, blocks, traits: tl.constexpr, load_k: tl.constexpr, load_v: tl.constexpr
):
    """It promotes at fixed keys, so a row's bits depend neither on the other rows nor on the cache's size."""
    acc_o, row_max, row_sum = state
    end = blocks.first
    while end < blocks.end:
        first, end = end, tl.minimum((end // traits.promote_every + 1) * traits.promote_every, blocks.end)
        added, raised, added_sum = _mainloop_skipping(
            (state[0], row_max, state[2]),
            inputs,
            tile,
            q,
            narrowed(blocks, first, end),
            traits,
            load_k,
            load_v,
        )
        rescale, updated = rescale_between(row_max, raised, not traits.biased), ()
        for i in tl.static_range(len(acc_o)):
            updated += (acc_o[i] * rescale[:, None] + added[i],)
        acc_o, row_max, row_sum = updated, raised, row_sum * rescale + added_sum
    return acc_o, row_max, row_sum


@triton.jit
def fwd_portable(
    q, k, v, seqs, scoring, mask, selection, dropout, output, grid,
    traits: tl.constexpr, load_k: tl.constexpr, load_v: tl.constexpr,
):  # fmt: skip
    q_head: tl.constexpr = traits.q
    sequence, lane = tl.arange(0, MAX_BALANCED), tl.arange(0, 32)
    tile = find_packed_tile(
        seqs, scoring, k.scales, output, grid, sequence, lane,
        traits.block_q, traits.block_k, traits.pdl, has_ptx=traits.pdl,
    )  # fmt: skip
    rows = rows_of(tile, seqs, grid, tl.arange(0, traits.block_q))
    q_chunks = load_head(q, query_rows(q, tile, rows), rows.ok, 0, q_head, plain, traits.qk_dtype)
    blocks = blocks_to_visit(tile, selection, scoring, traits.block_k)
    key_list = None
    if selection is not None:
        key_list = find_key_list(selection, tile.seq, tile.first_token)

    v_head: tl.constexpr = traits.v
    acc_o, places = (
        zero_chunks(traits.block_q, v_head),
        chunk_columns(slice_start(tile.slice, v_head), v_head),
    )
    zeros = tl.full([traits.block_q], 0, tl.float32)
    state = (acc_o, init_row_max(zeros), zeros)
    seeds = row_seeds(dropout, seqs, tile.batch, tile.seq, rows.token, rows.head) if traits.drops else None
    factors = factors_of_tile(scoring.codes, seqs, tile, rows) if traits.eight_bits else None
    inputs = PortableInputs(q, k, v, scoring, mask, key_list, rows, dropout, seeds, factors)
    if traits.promote_every > 0:
        state = _mainloop_promoting(state, inputs, tile, q_chunks, blocks, traits, load_k, load_v)
    else:
        state = _mainloop_skipping(state, inputs, tile, q_chunks, blocks, traits, load_k, load_v)
    pdl_launch_dependents(traits.pdl)
    acc_o, row_max, row_sum = state
    max_score = max_logit_of(row_max, tile.scale, not traits.biased)
    store_rows(acc_o, places, max_score, row_sum, tile.slice == 0, tile, rows, seqs, output, traits.v.dim)
