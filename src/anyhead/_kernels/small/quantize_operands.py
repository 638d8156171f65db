"""Turns Q and K into int8, and V into e4m3, for 8-bit products.

The first launch finds a mean of K and of V over each sequence, and V's largest number. Any vector would give
the exact result, so the means are those of a sample. NaN and infinity count in neither.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyhead._kernels.common.arguments import Head, Value, sequences, strided
from anyhead._kernels.common.arithmetic import divided, unravelled
from anyhead._kernels.common.eight_bits import value_statistics
from anyhead._kernels.common.heads import chunk_columns, load_tokens
from anyhead._kernels.common.pdl import pdl_launch_dependents, pdl_wait
from anyhead._kernels.common.scheduler.tiles import (
    find_key_tile,
    find_query_tile,
    key_grid,
    query_grid,
    tile_count,
)
from anyhead._kernels.common.sequences import sequence_of
from anyhead._runtime.compiler import Launch, pdl_options
from anyhead._spec.call import Call, Source
from anyhead._spec.chunks import cdiv, chunk_edges, padded
from anyhead._spec.codes import CODES_OF_A_STEP, Codes, dtype_beside_codes
from anyhead._spec.formats import FORMAT_OF_DTYPE

_SAMPLE = tl.constexpr(256)
_DEVIATIONS = tl.constexpr(5)  # by which a sample's mean must differ from 0
_MOST_PARTS = tl.constexpr(128)  # among which programs share a sequence's V
_PROGRAMS_TO_AIM_FOR = 1024
_SURVEYED_AT_ONCE = 32  # tokens; more would leave registers for too few programs
_LEAST_SCALE = tl.constexpr(2.0**-120)


@dataclass(frozen=True)
class QuantizingTraits:
    k: Head
    v: Head
    block: int  # of queries, and of keys
    has_v: bool
    pdl: bool


class Surveyed(NamedTuple):
    k_means: Value  # (sequences × KV heads, K's padded width)
    v_peaks: Value  # (sequences × KV heads, parts): the largest finite magnitude in each
    parts: Value


@triton.jit
def _finite(x):
    return tl.where(tl.abs(x) < float("inf"), x, 0.0)


@triton.jit
def _store_mean(to, end, tensor, seq, head, width: tl.constexpr, block: tl.constexpr):
    """0 where chance could explain the sample's. That would add a bias, which many keys do not even out."""
    count, column = tl.minimum(seq.kv_len, _SAMPLE), chunk_columns(0, width)
    sums = [tl.zeros(places.shape, tl.float32) for places in column]
    squares = sums
    for start in range(0, count, block):
        number = start + tl.arange(0, block)
        token = seq.kv_start + number.to(tl.int64) * seq.kv_len // count
        chunks = load_tokens(tensor, seq.index, head, token, number < count, width)
        new_sums, new_squares = (), ()
        for i in tl.static_range(len(chunks)):
            share = _finite(chunks[i]) * (1 / count)
            new_sums += (sums[i] + tl.sum(share, 0),)
            new_squares += (squares[i] + tl.sum(share * _finite(chunks[i]), 0),)
        sums, squares = new_sums, new_squares
    for i in tl.static_range(len(column)):
        mean = sums[i]
        is_clear = count * mean * mean > _DEVIATIONS * _DEVIATIONS * (squares[i] - mean * mean)
        tl.store(to + column[i], tl.where(is_clear, mean, 0.0), column[i] < end)


@triton.jit
def _peak_of_part(v, seq, head, part, parts, width: tl.constexpr, block: tl.constexpr):
    peak = tl.zeros([block], tl.float32)
    for start in range(part * block, seq.kv_len, parts * block):
        key = start + tl.arange(0, block)
        chunks = load_tokens(v, seq.index, head, seq.kv_start + key, key < seq.kv_len, width)
        for i in tl.static_range(len(chunks)):
            peak = tl.maximum(peak, tl.max(tl.abs(_finite(chunks[i])), 1))
    return tl.max(peak, 0)


@triton.jit
def survey_operands(k, v, seqs, codes, surveyed, traits: tl.constexpr):
    """Of a head's programs, the first has K's mean, the second V's, and each other a part of V."""
    k_head: tl.constexpr = traits.k
    v_head: tl.constexpr = traits.v
    block: tl.constexpr = traits.block
    pdl_launch_dependents(traits.pdl)
    pdl_wait(traits.pdl)
    index, role = divided(tl.program_id(0), 2 + surveyed.parts if traits.has_v else surveyed.parts)
    owner, head = divided(index, seqs.q_heads // seqs.group)
    seq, width = sequence_of(seqs, owner), k_head.edges[-1]
    if role == 0:
        _store_mean(surveyed.k_means + index.to(tl.int64) * width, width, k, seq, head, k_head, block)
    elif traits.has_v:
        if role == 1:
            means = value_statistics(codes, seqs, seq, head * seqs.group, v_head.dim)
            _store_mean(means, v_head.dim, v, seq, head, v_head, block)
        else:
            peak = _peak_of_part(v, seq, head, role - 2, surveyed.parts, v_head, block)
            tl.store(surveyed.v_peaks + index * surveyed.parts + role - 2, peak)


@triton.jit
def _peaks(chunks):
    """Each row's largest magnitude. NaN counts as infinite."""
    found = tl.zeros([chunks[0].shape[0]], tl.float32)
    for i in tl.static_range(len(chunks)):
        found = tl.maximum(
            found, tl.max(tl.where(chunks[i] == chunks[i], tl.abs(chunks[i]), float("inf")), 1)
        )
    return found


@triton.jit
def _scale_for(peak):
    return tl.where(peak < float("inf"), tl.maximum(peak / 127, _LEAST_SCALE), float("nan"))


@triton.jit
def _store_codes(to, row, ok, chunks, scale, head: tl.constexpr):
    column, inverse = chunk_columns(0, head), 1 / scale
    for i in tl.static_range(len(chunks)):
        # Adding 1.5 × 2**23 rounds to the nearest whole number, and leaves that in the last bits.
        codes = (chunks[i] * inverse[:, None] + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
        tl.store(to + row.to(tl.int64)[:, None] * head.edges[-1] + column[i][None, :], codes, ok[:, None])


@triton.jit
def _k_means(surveyed, seqs, seq, head, width: tl.constexpr):
    index = ((seq.index * seqs.q_heads + head) // seqs.group).to(tl.int64)
    return [tl.load(surveyed.k_means + index * width.edges[-1] + x)[None, :] for x in chunk_columns(0, width)]


@triton.jit
def _quantize_queries(q, to, seqs, codes, surveyed, grid, index, traits: tl.constexpr):
    k_head: tl.constexpr = traits.k
    batch, tile, head = unravelled(index, grid.tiles, grid.heads)
    seq, first = find_query_tile(seqs, batch, tile, 1, traits.block)
    token = seq.q_start + first + tl.arange(0, traits.block)
    ok, row = token < seq.q_start + seq.q_len, (batch * seqs.q_len + token) * seqs.q_heads + head
    chunks = load_tokens(q, batch, head, token, ok, k_head)
    means = _k_means(surveyed, seqs, seq, head, k_head)
    scale, shift = _scale_for(_peaks(chunks)), tl.full([traits.block], 0, tl.float32)
    for i in tl.static_range(len(chunks)):
        shift += tl.sum(chunks[i] * means[i], 1)
    _store_codes(to, row, ok, chunks, scale, k_head)
    tl.store(codes.of_queries + 2 * row.to(tl.int64), scale, ok)
    tl.store(codes.of_queries + 2 * row.to(tl.int64) + 1, shift, ok)


@triton.jit
def _quantize_keys(k, to, scales, seqs, seq, surveyed, batch, head, first, traits: tl.constexpr):
    k_head: tl.constexpr = traits.k
    key = first + tl.arange(0, traits.block)
    ok, token = key < seq.kv_len, seq.kv_start + key
    chunks = load_tokens(k, batch, head, token, ok, k_head)
    means, centred = _k_means(surveyed, seqs, seq, head * seqs.group, k_head), ()
    for i in tl.static_range(len(chunks)):
        centred += (chunks[i] - means[i],)
    peaks = tl.where(ok, _peaks(centred), 0.0).reshape(traits.block // 8, 4, 2)
    of_quads = _scale_for(tl.max(tl.max(peaks, 2), 0))
    tl.store(scales + tl.arange(0, 4), of_quads)
    scale = tl.broadcast_to(of_quads[None, :, None], traits.block // 8, 4, 2).reshape(traits.block)
    row = (batch * seqs.kv_len + token).to(tl.int64) * (seqs.q_heads // seqs.group) + head
    _store_codes(to, row, ok, centred, scale, k_head)


@triton.jit
def _quantize_values(v, to, seqs, seq, codes, surveyed, batch, head, first, traits: tl.constexpr):
    """A block is transposed, and its keys come in the order in which a thread's registers hold P."""
    v_head: tl.constexpr = traits.v
    place, part, column = tl.arange(0, traits.block), tl.arange(0, _MOST_PARTS), chunk_columns(0, v_head)
    key = first + (place & ~14) + (place >> 1 & 6) + (place << 2 & 8)
    chunks = load_tokens(v, batch, head, seq.kv_start + key, key < seq.kv_len, v_head)
    means = value_statistics(codes, seqs, seq, head * seqs.group, v_head.dim)
    peaks = surveyed.v_peaks + (seq.index * (seqs.q_heads // seqs.group) + head) * surveyed.parts
    peak = tl.max(tl.load(peaks + part, part < surveyed.parts, other=0.0), 0)
    scale = tl.maximum(peak / 224, _LEAST_SCALE)  # without the mean, a number may be twice as large
    tl.store(means + v_head.dim, scale, first == 0)
    for i in tl.static_range(len(chunks)):
        x = (chunks[i] - tl.load(means + column[i], column[i] < v_head.dim)[None, :]) * (1 / scale)
        x = tl.where((key < seq.kv_len)[:, None], x + x * 0, 0.0)  # e4m3 has NaN, but no infinity
        places = to + column[i][:, None] * traits.block + place[None, :]
        tl.store(places, x.to(tl.float8e4nv).to(tl.uint8, bitcast=True).T, (column[i] < v_head.dim)[:, None])


@triton.jit
def quantize_operands(given, to, seqs, codes, surveyed, queries, keys, traits: tl.constexpr):
    """The first programs each have a block of V, the next one of K, and the others one of queries.

    Neighbouring programs read the same tokens. V goes backwards, since its end is still in the L2 cache.
    """
    pdl_launch_dependents(traits.pdl)
    pdl_wait(traits.pdl)
    key_tiles = keys.tiles * keys.heads * keys.batches
    index = tl.program_id(0) - (key_tiles if traits.has_v else 0)
    if index >= key_tiles:
        _quantize_queries(given[0], to[0], seqs, codes, surveyed, queries, index - key_tiles, traits)
    else:
        tile, batch, head = unravelled(tl.where(index < 0, -1 - index, index), keys.batches, keys.heads)
        seq, first = find_key_tile(seqs, batch, tile, traits.block)
        number = ((batch * keys.heads + head) * keys.tiles + tile).to(tl.int64)
        if first < seq.kv_len:
            if index >= 0:
                scales = codes.of_keys + 4 * number
                _quantize_keys(given[1], to[1], scales, seqs, seq, surveyed, batch, head, first, traits)
            elif traits.has_v:
                block = to[2] + number * (traits.v.dim * traits.block)
                _quantize_values(given[2], block, seqs, seq, codes, surveyed, batch, head, first, traits)


def quantized(call: Call, block: int, has_v: bool, pdl: bool) -> tuple[Call, Tensor, list[Launch]]:
    """The call with the codes of Q and K; V's codes, as (1, blocks, V's width, keys); and their launches."""
    q, k, v, width = call.q, call.k.data, call.v.data, padded(call.k.dim, CODES_OF_A_STEP)
    queries, keys = query_grid(call, q.shape[2], 1, block), key_grid(call, block)
    heads, blocks = call.batch * call.k.heads, tile_count(keys)
    parts = min(cdiv(_PROGRAMS_TO_AIM_FOR, heads), _MOST_PARTS.value, keys.tiles) if has_v else 1

    def floats(*shape: int) -> Tensor:
        return q.new_empty(shape, dtype=torch.float32)

    of_q, of_k = (x.new_empty(*x.shape[:3], width, dtype=torch.int8) for x in (q, k))
    of_v = v.new_empty(1, blocks * has_v, call.v.dim, block, dtype=torch.uint8)
    of_values = floats(heads, call.v.dim + 1) if has_v else None
    codes = Codes(floats(q.shape[:3].numel(), 2), floats(blocks, 4), keys.tiles, of_values)
    surveyed = Surveyed(floats(heads, width), floats(heads, parts), parts)
    k_head, v_head = Head(call.k.dim, chunk_edges(width)), Head(call.v.dim, chunk_edges(call.v.dim))
    traits = QuantizingTraits(k_head, v_head, block, has_v, pdl)
    seqs, given = sequences(call), (strided(q), strided(k), strided(v))
    warps = 4 if block * max(width, call.v.dim * has_v) <= 8192 else 8
    options = (("num_warps", warps), *pdl_options(pdl))
    scratch = tuple(x for x in (of_q, of_k, of_v, *codes, *surveyed) if isinstance(x, Tensor) and x.numel())
    surveying = (*given[1:], seqs, codes, surveyed, replace(traits, block=_SURVEYED_AT_ONCE))
    quantizing = (given, (of_q, of_k, of_v), seqs, codes, surveyed, queries, keys, traits)
    launches = [
        Launch(survey_operands, heads * (parts + 2 * has_v), surveying, options, scratch),
        Launch(quantize_operands, blocks * (1 + has_v) + tile_count(queries), quantizing, options),
    ]
    dtype = dtype_beside_codes(call.product_dtype)
    in_scratch = Source(of_k, FORMAT_OF_DTYPE[dtype], width)
    return replace(call, q=of_q, k=in_scratch, product_dtype=dtype, codes=codes), of_v, launches
