"""Attention in plain Triton. A tile's rows are (query, head of the group) pairs that share a KV head."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Head, Value
from anyhead._kernels.common.arithmetic import convert, dot, row_sums
from anyhead._kernels.common.dropout import is_kept, row_seeds
from anyhead._kernels.common.heads import load_head
from anyhead._kernels.common.kv_cache import blocks_to_visit, find_key_list, key_rows, listed_keys
from anyhead._kernels.common.loaders import plain
from anyhead._kernels.common.pack_gqa import find_row_tile, query_rows, rows_of, store_rows
from anyhead._kernels.common.pdl import admit_next_kernel
from anyhead._kernels.common.score_options import apply_mask, bias, hide_outside_band
from anyhead._kernels.common.sequences import visible_keys, whole_blocks
from anyhead._kernels.common.softmax import (
    decay_between,
    lift_for,
    natural_peak,
    no_keys_yet,
    raise_level,
    weights_at,
)
from anyhead._kernels.common.split_kv import MAX_BALANCED
from anyhead._kernels.fwd_portable.runs import next_run


@dataclass(frozen=True)
class Shape:
    q: Head  # a head whose chunks end before it does is worked through in slices
    k: Head
    v: Head
    dtype: tl.dtype
    block_q: int
    block_k: int
    v_in_k: bool
    narrow_steps: bool  # a block's rows lie within 32 bits of its first
    split_fp32: bool
    overlaps: bool
    biased: bool
    masked: bool  # Triton 3.6 cannot compare a tuple that holds None with None
    drops: bool
    invariant: bool
    stretch: int  # in blocks; 0 for sums in one level


class Inputs(NamedTuple):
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
def _v_start(tile, shape: tl.constexpr):
    return tile.slice * shape.v.edges[-1] if shape.v.edges[-1] < shape.v.dim else 0


@triton.jit
def _multiply_keys(inputs, tile, q, k_rows, key_ok, shape: tl.constexpr, load_k: tl.constexpr):
    """Q·K, and K's chunks."""
    q_shape: tl.constexpr = shape.q  # Triton 3.6 passes a nested constant on only once it is named
    k_shape: tl.constexpr = shape.k
    products = tl.full([shape.block_q, shape.block_k], 0, tl.float32)
    k = ()
    if shape.k.edges[-1] >= shape.k.dim:
        k = load_head(inputs.k.rows, k_rows, key_ok, 0, k_shape, load_k, shape.dtype)
        for i in tl.static_range(len(k)):
            products = dot(q[i], k[i].T, products, shape.split_fp32)
    else:
        q_rows = query_rows(inputs.q, tile, inputs.rows)
        for start in range(0, shape.k.dim, shape.k.edges[-1]):
            q_slice = load_head(inputs.q, q_rows, inputs.rows.ok, start, q_shape, plain, shape.dtype)
            k_slice = load_head(inputs.k.rows, k_rows, key_ok, start, k_shape, load_k, shape.dtype)
            products = dot(q_slice[0], k_slice[0].T, products, shape.split_fp32)
    return products, k


@triton.jit
def _sweep(
    state, inputs, tile, q, first, end, shape: tl.constexpr, load_k: tl.constexpr, load_v: tl.constexpr
):
    """Folds blocks `first` to `end` into the state."""
    v_shape: tl.constexpr = shape.v
    acc, level, total = state
    seq, scoring, rows = tile.seq, inputs.scoring, inputs.rows
    whole_first, whole_end = whole_blocks(seq, tile.first_token, tile.last_token, scoring, shape.block_k)
    band_start, _ = visible_keys(seq, tile.first_token, scoring)
    _, band_end = visible_keys(seq, tile.last_token, scoring)
    scattered: tl.constexpr = (
        inputs.key_list is not None or inputs.k.pages is not None or inputs.v.pages is not None
    )
    for block in range(first, end):
        origin, step = block * shape.block_k, tl.arange(0, shape.block_k)
        if inputs.key_list is None:
            key_ok = step < band_end - origin
        else:
            step, key_ok = listed_keys(inputs.key_list, origin + step, band_start, band_end)
            origin = 0
        key = origin + step
        k_rows, stored = key_rows(inputs.k, seq, tile.kv_head, origin, step, key_ok, shape.narrow_steps)
        if not shape.v_in_k:
            v_rows, v_stored = key_rows(inputs.v, seq, tile.kv_head, origin, step, key_ok, shape.narrow_steps)
            stored &= v_stored

        scores, k = _multiply_keys(inputs, tile, q, k_rows, stored, shape, load_k)
        if shape.biased:
            scores = bias(scores, tile.scale, seq, rows.token, rows.head, key, scoring)
        if shape.masked:
            in_mask = key < inputs.mask.keys.to(tl.int32) if inputs.key_list is None else key_ok
            scores = apply_mask(scores, inputs.mask, seq, rows.token, rows.head, key, in_mask, scoring)
        if scattered:
            scores = hide_outside_band(
                scores, seq, rows.token, 0, tl.where(stored, key, -1)[None, :], scoring
            )
        elif (block < whole_first) | (block >= whole_end):
            scores = hide_outside_band(scores, seq, rows.token, origin, step[None, :], scoring)
        level, decay = raise_level(scores, level, tile.scale, not shape.biased, lift_for(shape.dtype))
        weights = weights_at(scores, level, not shape.biased)
        total = total * decay + row_sums(weights, shape.invariant)
        if shape.drops:
            kept = is_kept(inputs.dropout, inputs.seeds[0][:, None], inputs.seeds[1][:, None], key[None, :])
            weights = tl.where(kept, weights, 0.0)

        if shape.v_in_k:
            v = k
        else:
            v = load_head(inputs.v.rows, v_rows, stored, _v_start(tile, shape), v_shape, load_v, shape.dtype)
        rounded = convert(weights, shape.dtype)
        updated = ()
        for i in tl.static_range(len(acc)):
            updated += (dot(rounded, v[i], acc[i] * decay[:, None], shape.split_fp32),)
        acc = updated
    return acc, level, total


@triton.jit
def _sweep_visible(
    state, inputs, tile, q, first, end, shape: tl.constexpr, load_k: tl.constexpr, load_v: tl.constexpr
):
    if not shape.masked or inputs.key_list is not None:
        state = _sweep(state, inputs, tile, q, first, end, shape, load_k, load_v)
    else:
        while first < end:
            start, first = next_run(inputs.mask, tile.seq, inputs.rows.token, inputs.rows.head, first, end)
            state = _sweep(state, inputs, tile, q, start, first, shape, load_k, load_v)
    return state


@triton.jit
def _sweep_in_stretches(
    state, inputs, tile, q, first, end, shape: tl.constexpr, load_k: tl.constexpr, load_v: tl.constexpr
):
    """They end at fixed keys, so a row's bits do not depend on the other rows, nor on the cache's size."""
    acc, level, total = state
    while first < end:
        start, first = first, tl.minimum((first // shape.stretch + 1) * shape.stretch, end)
        added, raised, added_total = _sweep_visible(
            (state[0], level, state[2]), inputs, tile, q, start, first, shape, load_k, load_v
        )
        decay, updated = decay_between(level, raised, not shape.biased), ()
        for i in tl.static_range(len(acc)):
            updated += (acc[i] * decay[:, None] + added[i],)
        acc, level, total = updated, raised, total * decay + added_total
    return acc, level, total


@triton.jit
def attend(
    q, k, v, seqs, scoring, mask, selection, dropout, output, grid,
    shape: tl.constexpr, load_k: tl.constexpr, load_v: tl.constexpr,
):  # fmt: skip
    q_shape: tl.constexpr = shape.q
    sequence = tl.arange(0, MAX_BALANCED)
    tile = find_row_tile(
        seqs, scoring, k.scales, output.partials, grid, sequence, shape.block_q, shape.block_k, shape.overlaps
    )
    rows = rows_of(tile, seqs, grid, tl.arange(0, shape.block_q))
    q_chunks = load_head(q, query_rows(q, tile, rows), rows.ok, 0, q_shape, plain, shape.dtype)
    first, end = blocks_to_visit(tile, selection, scoring, shape.block_k)
    key_list = None
    if selection is not None:
        key_list = find_key_list(selection, tile.seq, tile.first_token)

    acc, columns = (), ()
    for i in tl.static_range(len(shape.v.edges) - 1):
        acc += (tl.full([shape.block_q, shape.v.edges[i + 1] - shape.v.edges[i]], 0, tl.float32),)
        columns += (_v_start(tile, shape) + tl.arange(shape.v.edges[i], shape.v.edges[i + 1]),)
    zeros = tl.full([shape.block_q], 0, tl.float32)
    state = (acc, no_keys_yet(zeros), zeros)
    seeds = row_seeds(dropout, seqs, tile.batch, tile.seq, rows.token, rows.head) if shape.drops else None
    inputs = Inputs(q, k, v, scoring, mask, key_list, rows, dropout, seeds)
    if shape.stretch > 0:
        state = _sweep_in_stretches(state, inputs, tile, q_chunks, first, end, shape, load_k, load_v)
    else:
        state = _sweep_visible(state, inputs, tile, q_chunks, first, end, shape, load_k, load_v)
    admit_next_kernel(shape.overlaps)
    acc, level, total = state
    if shape.drops:
        acc = [chunk * dropout.gain for chunk in acc]
    peak = natural_peak(level, tile.scale, not shape.biased)
    store_rows(acc, columns, peak, total, tile.slice == 0, tile, rows, seqs, output, shape.v.dim)
