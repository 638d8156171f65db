"""Attention in plain Triton. A tile's rows are (query, head of the group) pairs that share a KV head."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from anyhead._kernels.arguments import Head, Value
from anyhead._kernels.parts.arithmetic import convert, dot, flag
from anyhead._kernels.parts.heads import load_head, store_head
from anyhead._kernels.parts.loaders import plain
from anyhead._kernels.parts.scores import apply_mask, bias, hide_outside_band
from anyhead._kernels.parts.sequences import find_tile, given, key_blocks, visible_keys, whole_blocks
from anyhead._kernels.parts.softmax import finish, natural_peak, no_keys_yet, raise_level, weights_at
from anyhead._kernels.portable.keys import find_key_list, key_rows, listed_keys, next_run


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
    early_join: bool
    biased: bool
    masked: bool  # Triton 3.6 cannot compare a tuple that holds None with None


class Grid(NamedTuple):
    """Programs run through the tiles of a head, then V's slices, the heads, the batch and the splits."""

    slots: Value
    kv_heads: Value
    batches: Value
    rows_per_token: Value  # the group, padded to whole tiles when each query selects its own keys


class Tile(NamedTuple):
    seq: Value
    kv_head: Value
    v_start: Value
    first_token: Value
    last_token: Value
    token: Value  # of each row; rows that do not exist repeat one that does
    head: Value
    row_ok: Value
    q_rows: Value
    scale: Value


class Inputs(NamedTuple):
    q: Value
    k: Value
    v: Value
    scoring: Value
    mask: Value
    key_list: Value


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
        for start in range(0, shape.k.dim, shape.k.edges[-1]):
            q_slice = load_head(inputs.q, tile.q_rows, tile.row_ok, start, q_shape, plain, shape.dtype)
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
    seq, scoring = tile.seq, inputs.scoring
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
            scores = bias(scores, tile.scale, seq, tile.token, tile.head, key, scoring)
        if shape.masked:
            in_mask = key < inputs.mask.keys.to(tl.int32) if inputs.key_list is None else key_ok
            scores = apply_mask(scores, inputs.mask, seq, tile.token, tile.head, key, in_mask, scoring)
        if scattered:
            scores = hide_outside_band(
                scores, seq, tile.token, 0, tl.where(stored, key, -1)[None, :], scoring
            )
        elif (block < whole_first) | (block >= whole_end):
            scores = hide_outside_band(scores, seq, tile.token, origin, step[None, :], scoring)
        level, decay = raise_level(scores, level, tile.scale, not shape.biased)
        weights = weights_at(scores, level, not shape.biased)
        total = total * decay + tl.sum(weights, 1)

        if shape.v_in_k:
            v = k
        else:
            v = load_head(inputs.v.rows, v_rows, stored, tile.v_start, v_shape, load_v, shape.dtype)
        rounded = convert(weights, shape.dtype)
        updated = ()
        for i in tl.static_range(len(acc)):
            updated += (dot(rounded, v[i], acc[i] * decay[:, None], shape.split_fp32),)
        acc = updated
    return acc, level, total


@triton.jit
def _find_work(q, k, seqs, scoring, grid, shape: tl.constexpr):
    """This program's tile and its split of the keys."""
    slices: tl.constexpr = (shape.v.dim + shape.v.edges[-1] - 1) // shape.v.edges[-1]
    index = tl.program_id(0)
    slot, index = grid.slots - 1 - index % grid.slots, index // grid.slots  # causal: the longest first
    v_start, index = index % slices * shape.v.edges[-1], index // slices
    kv_head, index = index % grid.kv_heads, index // grid.kv_heads
    batch, split = index % grid.batches, index // grid.batches
    seq, first_row = find_tile(seqs, batch, slot, grid.rows_per_token, shape.block_q)

    row = first_row + tl.arange(0, shape.block_q)
    token, member = row // grid.rows_per_token, row % grid.rows_per_token
    row_ok = (token < seq.q_len) & (member < seqs.group)
    last_token = tl.minimum((first_row + shape.block_q - 1) // grid.rows_per_token, seq.q_len - 1)
    token = tl.minimum(token, tl.maximum(last_token, 0))
    head = kv_head * seqs.group + tl.minimum(member, seqs.group - 1)
    q_rows = q.data + seq.index * q.batch_stride + head.to(tl.int64) * q.head_stride
    q_rows += (seq.q_start + token).to(tl.int64) * q.token_stride
    scale = scoring.scale * tl.load(k.scales + kv_head, given(k.scales), other=1.0)
    first_token = first_row // grid.rows_per_token
    return (
        Tile(seq, kv_head, v_start, first_token, last_token, token, head, row_ok, q_rows, scale),
        batch,
        split,
    )


@triton.jit
def _store(state, tile, v, seqs, result, partials, batch, split, shape: tl.constexpr):
    v_shape: tl.constexpr = shape.v
    acc, level, total = state
    peak = natural_peak(level, tile.scale, not shape.biased)
    v_scale = tl.load(v.scales + tile.kv_head, given(v.scales), other=1.0)
    token = tile.seq.q_start + tile.token
    row = ((batch * seqs.q_len + token) * seqs.q_heads + tile.head).to(tl.int64)
    leads = tile.row_ok & flag(tile.v_start == 0)
    if partials.splits > 1:
        place = row * partials.splits + split
        factor = tl.full([shape.block_q], 1, tl.float32) * v_scale
        store_head(partials.sums + place * shape.v.dim, tile.row_ok, tile.v_start, acc, factor, v_shape)
        tl.store(partials.levels + place * 2, peak, leads)
        tl.store(partials.levels + place * 2 + 1, total, leads)
    else:
        factor, lse = finish(peak, total, result.sinks, tile.head)
        store_head(result.out + row * shape.v.dim, tile.row_ok, tile.v_start, acc, factor * v_scale, v_shape)
        tl.store(
            result.lse + (batch * seqs.q_heads + tile.head) * seqs.q_len + token,
            lse,
            leads & given(result.lse),
        )


@triton.jit
def attend(
    q, k, v, seqs, scoring, mask, selection, result, partials, grid,
    shape: tl.constexpr, load_k: tl.constexpr, load_v: tl.constexpr,
):  # fmt: skip
    q_shape: tl.constexpr = shape.q
    tile, batch, split = _find_work(q, k, seqs, scoring, grid, shape)
    q_chunks = load_head(q, tile.q_rows, tile.row_ok, 0, q_shape, plain, shape.dtype)
    first, end = key_blocks(tile.seq, tile.first_token, tile.last_token, scoring, shape.block_k)
    key_list = None
    if selection is not None:
        key_list = find_key_list(selection, tile.seq, tile.first_token)
        first, end = 0, tl.where(first < end, tl.cdiv(key_list.length, shape.block_k), 0)
    share = tl.cdiv(end - first, partials.splits)
    first += split * share
    end = tl.minimum(first + share, end)

    acc = ()
    for i in tl.static_range(len(shape.v.edges) - 1):
        acc += (tl.full([shape.block_q, shape.v.edges[i + 1] - shape.v.edges[i]], 0, tl.float32),)
    zeros = tl.full([shape.block_q], 0, tl.float32)
    state = (acc, no_keys_yet(zeros), zeros)
    inputs = Inputs(q, k, v, scoring, mask, key_list)
    if not shape.masked or selection is not None:
        state = _sweep(state, inputs, tile, q_chunks, first, end, shape, load_k, load_v)
    else:
        while first < end:
            run_first, first = next_run(mask, tile.seq, tile.token, tile.head, first, end)
            state = _sweep(state, inputs, tile, q_chunks, run_first, first, shape, load_k, load_v)
    if shape.early_join:
        gdc_launch_dependents()
    _store(state, tile, v, seqs, result, partials, batch, split, shape)
