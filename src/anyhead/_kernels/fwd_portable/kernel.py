"""Attention in plain Triton. A tile's rows are (query, head of the group) pairs that share a KV head."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Head, Value
from anyhead._kernels.common.arithmetic import convert, dot, sum_rows
from anyhead._kernels.common.dropout import is_kept, row_seeds
from anyhead._kernels.common.heads import load_head
from anyhead._kernels.common.kv_cache import blocks_to_visit, find_key_list, key_rows, listed_keys
from anyhead._kernels.common.loaders import plain
from anyhead._kernels.common.pack_gqa import find_packed_tile, query_rows, rows_of, store_rows
from anyhead._kernels.common.pdl import pdl_launch_dependents
from anyhead._kernels.common.score_options import apply_mask, bias, mask_window
from anyhead._kernels.common.sequences import visible_keys, whole_blocks
from anyhead._kernels.common.softmax import (
    init_row_max,
    max_logit_of,
    max_offset_for,
    probabilities,
    rescale_between,
    update_row_max,
)
from anyhead._kernels.common.split_kv import MAX_BALANCED
from anyhead._kernels.fwd_portable.runs import next_run


@dataclass(frozen=True)
class FwdPortableTraits:
    q: Head  # a head whose chunks end before it does is worked through in slices
    k: Head
    v: Head
    dtype: tl.dtype
    block_q: int
    block_k: int
    v_in_k: bool
    narrow_steps: bool  # a block's rows lie within 32 bits of its first
    split_fp32: bool
    pdl: bool
    biased: bool
    masked: bool  # Triton 3.6 cannot compare a tuple that holds None with None
    drops: bool
    invariant: bool
    promote_every: int  # in blocks; 0 for sums in one level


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


@triton.jit
def _v_start(tile, traits: tl.constexpr):
    return tile.slice * traits.v.edges[-1] if traits.v.edges[-1] < traits.v.dim else 0


@triton.jit
def _multiply_qk(inputs, tile, q, k_rows, key_ok, traits: tl.constexpr, load_k: tl.constexpr):
    """Q·K, and K's chunks."""
    q_shape: tl.constexpr = traits.q  # Triton 3.6 passes a nested constant on only once it is named
    k_shape: tl.constexpr = traits.k
    products = tl.full([traits.block_q, traits.block_k], 0, tl.float32)
    k = ()
    if traits.k.edges[-1] >= traits.k.dim:
        k = load_head(inputs.k.rows, k_rows, key_ok, 0, k_shape, load_k, traits.dtype)
        for i in tl.static_range(len(k)):
            products = dot(q[i], k[i].T, products, traits.split_fp32)
    else:
        q_rows = query_rows(inputs.q, tile, inputs.rows)
        for start in range(0, traits.k.dim, traits.k.edges[-1]):
            q_slice = load_head(inputs.q, q_rows, inputs.rows.ok, start, q_shape, plain, traits.dtype)
            k_slice = load_head(inputs.k.rows, k_rows, key_ok, start, k_shape, load_k, traits.dtype)
            products = dot(q_slice[0], k_slice[0].T, products, traits.split_fp32)
    return products, k


@triton.jit
def _mainloop(
    state, inputs, tile, q, first, end, traits: tl.constexpr, load_k: tl.constexpr, load_v: tl.constexpr
):
    """Folds blocks `first` to `end` into the state."""
    v_shape: tl.constexpr = traits.v
    acc_o, row_max, row_sum = state
    seq, scoring, rows = tile.seq, inputs.scoring, inputs.rows
    whole_first, whole_end = whole_blocks(seq, tile.first_token, tile.last_token, scoring, traits.block_k)
    window_start, _ = visible_keys(seq, tile.first_token, scoring)
    _, window_end = visible_keys(seq, tile.last_token, scoring)
    scattered: tl.constexpr = (
        inputs.key_list is not None or inputs.k.pages is not None or inputs.v.pages is not None
    )
    for block in range(first, end):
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

        scores, k = _multiply_qk(inputs, tile, q, k_rows, stored, traits, load_k)
        if traits.biased:
            scores = bias(scores, tile.scale, seq, rows.token, rows.head, key, scoring)
        if traits.masked:
            in_mask = key < inputs.mask.keys.to(tl.int32) if inputs.key_list is None else key_ok
            scores = apply_mask(scores, inputs.mask, seq, rows.token, rows.head, key, in_mask, scoring)
        if scattered:
            scores = mask_window(scores, seq, rows.token, 0, tl.where(stored, key, -1)[None, :], scoring)
        elif (block < whole_first) | (block >= whole_end):
            scores = mask_window(scores, seq, rows.token, origin, step[None, :], scoring)
        row_max, rescale = update_row_max(
            scores, row_max, tile.scale, not traits.biased, max_offset_for(traits.dtype)
        )
        p = probabilities(scores, row_max, not traits.biased)
        row_sum = row_sum * rescale + sum_rows(p, traits.invariant)
        if traits.drops:
            kept = is_kept(inputs.dropout, inputs.seeds[0][:, None], inputs.seeds[1][:, None], key[None, :])
            p = tl.where(kept, p, 0.0)

        if traits.v_in_k:
            v = k
        else:
            v = load_head(
                inputs.v.rows, v_rows, stored, _v_start(tile, traits), v_shape, load_v, traits.dtype
            )
        rounded = convert(p, traits.dtype)
        updated = ()
        for i in tl.static_range(len(acc_o)):
            updated += (dot(rounded, v[i], acc_o[i] * rescale[:, None], traits.split_fp32),)
        acc_o = updated
    return acc_o, row_max, row_sum


@triton.jit
def _mainloop_skipping(
    state, inputs, tile, q, first, end, traits: tl.constexpr, load_k: tl.constexpr, load_v: tl.constexpr
):
    if not traits.masked or inputs.key_list is not None:
        state = _mainloop(state, inputs, tile, q, first, end, traits, load_k, load_v)
    else:
        while first < end:
            start, first = next_run(inputs.mask, tile.seq, inputs.rows.token, inputs.rows.head, first, end)
            state = _mainloop(state, inputs, tile, q, start, first, traits, load_k, load_v)
    return state


@triton.jit
def _mainloop_promoting(
    state, inputs, tile, q, first, end, traits: tl.constexpr, load_k: tl.constexpr, load_v: tl.constexpr
):
    """They end at fixed keys, so a row's bits do not depend on the other rows, nor on the cache's size."""
    acc_o, row_max, row_sum = state
    while first < end:
        start, first = first, tl.minimum((first // traits.promote_every + 1) * traits.promote_every, end)
        added, raised, added_sum = _mainloop_skipping(
            (state[0], row_max, state[2]), inputs, tile, q, start, first, traits, load_k, load_v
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
    q_shape: tl.constexpr = traits.q
    sequence = tl.arange(0, MAX_BALANCED)
    tile = find_packed_tile(
        seqs, scoring, k.scales, output.partials, grid, sequence, traits.block_q, traits.block_k, traits.pdl
    )
    rows = rows_of(tile, seqs, grid, tl.arange(0, traits.block_q))
    q_chunks = load_head(q, query_rows(q, tile, rows), rows.ok, 0, q_shape, plain, traits.dtype)
    first, end = blocks_to_visit(tile, selection, scoring, traits.block_k)
    key_list = None
    if selection is not None:
        key_list = find_key_list(selection, tile.seq, tile.first_token)

    acc_o, columns = (), ()
    for i in tl.static_range(len(traits.v.edges) - 1):
        acc_o += (tl.full([traits.block_q, traits.v.edges[i + 1] - traits.v.edges[i]], 0, tl.float32),)
        columns += (_v_start(tile, traits) + tl.arange(traits.v.edges[i], traits.v.edges[i + 1]),)
    zeros = tl.full([traits.block_q], 0, tl.float32)
    state = (acc_o, init_row_max(zeros), zeros)
    seeds = row_seeds(dropout, seqs, tile.batch, tile.seq, rows.token, rows.head) if traits.drops else None
    inputs = PortableInputs(q, k, v, scoring, mask, key_list, rows, dropout, seeds)
    if traits.promote_every > 0:
        state = _mainloop_promoting(state, inputs, tile, q_chunks, first, end, traits, load_k, load_v)
    else:
        state = _mainloop_skipping(state, inputs, tile, q_chunks, first, end, traits, load_k, load_v)
    pdl_launch_dependents(traits.pdl)
    acc_o, row_max, row_sum = state
    if traits.drops:
        acc_o = [chunk * dropout.gain for chunk in acc_o]
    max_score = max_logit_of(row_max, tile.scale, not traits.biased)
    store_rows(acc_o, columns, max_score, row_sum, tile.slice == 0, tile, rows, seqs, output, traits.v.dim)
