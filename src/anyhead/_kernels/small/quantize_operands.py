"""Turns Q and K into int8, and V into e4m3, for 8-bit products.

The first launch finds a mean of K and of V over a sample of each sequence, since any vector would give the
exact result. V's scale comes from the same sample, which spares a pass over V. Where V turns out to overflow
it, a third launch writes that head again. NaN and infinity count in neither the means nor V's scale.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyhead._kernels.common.arguments import Head, Value, columns, sequences, strided
from anyhead._kernels.common.arithmetic import convert, divided, unravelled
from anyhead._kernels.common.eight_bits import block_number, value_statistics
from anyhead._kernels.common.heads import chunk_columns, load_tokens
from anyhead._kernels.common.pdl import pdl_wait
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
_SURVEYED_AT_ONCE, _SLICE = tl.constexpr(128), tl.constexpr(CODES_OF_A_STEP)  # tokens, and columns
_MOST_SLICES = tl.constexpr(8)  # of a V that has codes
_LARGEST_CODE = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)
_HEADROOM = tl.constexpr(4)  # over the largest number in V's sample
_RESCALING_PROGRAMS = 512  # to aim for; most calls leave them nothing to do
_LEAST_SCALE = tl.constexpr(2.0**-120)


@dataclass(frozen=True)
class QuantizingTraits:
    k: Head
    v: Head
    block: int  # of queries, and of keys
    has_v: bool
    pdl: bool

    @property
    def k_slices(self) -> int:
        return self.k.edges[-1] // _SLICE.value

    @property
    def v_slices(self) -> int:
        return cdiv(self.v.dim, _SLICE.value) * self.has_v


class Surveyed(NamedTuple):
    k_means: Value  # (sequences × KV heads, K's padded width)
    v_peaks: Value  # (sequences × KV heads, slices): the sample's largest finite magnitude in each
    v_scales: Value  # for each of those heads, 0 unless it needs a larger one than its sample's


@triton.jit
def _finite(x):
    return tl.where(tl.abs(x) < float("inf"), x, 0.0)


@triton.jit
def _survey(tensor, seq, head, first, dim: tl.constexpr):
    """The means of a slice's columns, and its largest magnitude.

    A mean is 0 where chance could explain it. That would add a bias, which many keys do not even out.
    """
    count, column = tl.minimum(seq.kv_len, _SAMPLE), first + tl.arange(0, _SLICE)[None, :]
    start = tensor.data + seq.index * tensor.batch_stride + head * tensor.head_stride
    mean, square, peak = tl.zeros([_SLICE], tl.float32), tl.zeros([_SLICE], tl.float32), 0.0
    for done in range(0, count, _SURVEYED_AT_ONCE):
        number = done + tl.arange(0, _SURVEYED_AT_ONCE)[:, None]
        token = seq.kv_start + number.to(tl.int64) * tl.maximum(seq.kv_len, _SAMPLE) // _SAMPLE
        places = start + token * tensor.token_stride + columns(tensor, column)
        x = _finite(convert(tl.load(places, (number < count) & (column < dim), other=0.0), tl.float32))
        share = x * (1 / count)
        mean, square = mean + tl.sum(share, 0), square + tl.sum(share * x, 0)
        peak = tl.maximum(peak, tl.max(tl.abs(x)))
    is_clear = count * mean * mean > _DEVIATIONS * _DEVIATIONS * (square - mean * mean)
    return tl.where(is_clear, mean, 0.0), peak


@triton.jit
def survey_operands(k, v, seqs, codes, surveyed, traits: tl.constexpr):
    """A program has a slice of one head's columns, of K or of V. A whole head would take it much longer."""
    k_head: tl.constexpr = traits.k
    v_head: tl.constexpr = traits.v
    pdl_wait(traits.pdl)
    slices: tl.constexpr = traits.k_slices + traits.v_slices
    index, slice = tl.program_id(0) // slices, tl.program_id(0) % slices
    owner, head = divided(index, seqs.q_heads // seqs.group)
    seq, column = sequence_of(seqs, owner), tl.arange(0, _SLICE)
    if slice < traits.k_slices:
        mean = _survey(k, seq, head, slice * _SLICE, k_head.dim)[0]
        tl.store(surveyed.k_means + index.to(tl.int64) * k_head.edges[-1] + slice * _SLICE + column, mean)
    elif traits.has_v:
        slice -= traits.k_slices
        mean, peak = _survey(v, seq, head, slice * _SLICE, v_head.dim)
        means = value_statistics(codes, seqs, seq, head * seqs.group, v_head.dim)
        tl.store(means + slice * _SLICE + column, mean, slice * _SLICE + column < v_head.dim)
        tl.store(surveyed.v_peaks + index * traits.v_slices + slice, peak)
        tl.store(surveyed.v_scales + index, 0.0)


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
def _quantize_values(v, to, seqs, seq, codes, head, first, scale, traits: tl.constexpr):
    """A block is transposed, and its keys come in the order in which a thread's registers hold P.

    It gives the least scale that the block does not overflow.
    """
    v_head: tl.constexpr = traits.v
    place, column = tl.arange(0, traits.block), chunk_columns(0, v_head)
    key = first + (place & ~14) + (place >> 1 & 6) + (place << 2 & 8)
    chunks = load_tokens(v, seq.index, head, seq.kv_start + key, key < seq.kv_len, v_head)
    means, peak = value_statistics(codes, seqs, seq, head * seqs.group, v_head.dim), 0.0
    tl.store(means + v_head.dim, scale, first == 0)
    number = block_number(codes, seqs, seq, head, first // traits.block, traits.block).to(tl.int64)
    to += number * (v_head.dim * traits.block)
    for i in tl.static_range(len(chunks)):
        x = chunks[i] - tl.load(means + column[i], column[i] < v_head.dim, other=0.0)[None, :]
        x = tl.where((key < seq.kv_len)[:, None], x, 0.0)
        peak = tl.maximum(peak, tl.max(tl.abs(_finite(x))))
        x = x * (1 / scale) + x * 0  # e4m3 has NaN, but no infinity
        places = to + column[i][:, None] * traits.block + place[None, :]
        tl.store(places, x.to(tl.float8e4nv).to(tl.uint8, bitcast=True).T, (column[i] < v_head.dim)[:, None])
    return peak / _LARGEST_CODE


@triton.jit
def _quantize_by_sample(v, to, seqs, seq, codes, surveyed, head, first, traits: tl.constexpr):
    index, slice = seq.index * (seqs.q_heads // seqs.group) + head, tl.arange(0, _MOST_SLICES)
    peaks = tl.load(surveyed.v_peaks + index * traits.v_slices + slice, slice < traits.v_slices, other=0.0)
    scale = tl.maximum(tl.max(peaks, 0) * (_HEADROOM / _LARGEST_CODE), _LEAST_SCALE)
    least = _quantize_values(v, to, seqs, seq, codes, head, first, scale, traits)
    if least > scale:
        tl.atomic_max(surveyed.v_scales + index, least, sem="relaxed")


@triton.jit
def quantize_operands(given, to, seqs, codes, surveyed, queries, keys, traits: tl.constexpr):
    """The first programs each have a block of V, the next one of K, and the others one of queries.

    Neighbouring programs read the same tokens.
    """
    pdl_wait(traits.pdl)
    key_tiles = keys.tiles * keys.heads * keys.batches
    index = tl.program_id(0) - (key_tiles if traits.has_v else 0)
    if index >= key_tiles:
        _quantize_queries(given[0], to[0], seqs, codes, surveyed, queries, index - key_tiles, traits)
    else:
        tile, batch, head = unravelled(tl.where(index < 0, tl.program_id(0), index), keys.batches, keys.heads)
        seq, first = find_key_tile(seqs, batch, tile, traits.block)
        if first < seq.kv_len:
            if index >= 0:
                scales = codes.of_keys + 4 * ((batch * keys.heads + head) * keys.tiles + tile).to(tl.int64)
                _quantize_keys(given[1], to[1], scales, seqs, seq, surveyed, batch, head, first, traits)
            elif traits.has_v:
                _quantize_by_sample(given[2], to[2], seqs, seq, codes, surveyed, head, first, traits)


@triton.jit
def rescale_values(v, to, seqs, codes, surveyed, parts, traits: tl.constexpr):
    """So many programs share each head."""
    pdl_wait(traits.pdl)
    index, part = divided(tl.program_id(0), parts)
    scale = tl.load(surveyed.v_scales + index)
    if scale > 0:
        owner, head = divided(index, seqs.q_heads // seqs.group)
        seq = sequence_of(seqs, owner)
        for first in range(part * traits.block, seq.kv_len, parts * traits.block):
            _quantize_values(v, to, seqs, seq, codes, head, first, scale, traits)


def quantized(call: Call, block: int, has_v: bool, pdl: bool) -> tuple[Call, Tensor, list[Launch]]:
    """The call with the codes of Q and K; V's codes, as (1, blocks, V's width, keys); and their launches."""
    q, k, v, width = call.q, call.k.data, call.v.data, padded(call.k.dim, CODES_OF_A_STEP)
    queries, keys = query_grid(call, q.shape[2], 1, block), key_grid(call, block)
    heads, blocks = call.batch * call.k.heads, tile_count(keys)

    def floats(*shape: int) -> Tensor:
        return q.new_empty(shape, dtype=torch.float32)

    of_q, of_k = (x.new_empty(*x.shape[:3], width, dtype=torch.int8) for x in (q, k))
    of_v = v.new_empty(1, blocks * has_v, call.v.dim, block, dtype=torch.uint8)
    of_values = floats(heads, call.v.dim + 1) if has_v else None
    codes = Codes(floats(q.shape[:3].numel(), 2), floats(blocks, 4), keys.tiles, of_values)
    k_head, v_head = Head(call.k.dim, chunk_edges(width)), Head(call.v.dim, chunk_edges(call.v.dim))
    traits = QuantizingTraits(k_head, v_head, block, has_v, pdl)
    surveyed = Surveyed(floats(heads, width), floats(heads, traits.v_slices), floats(heads * has_v))
    seqs, given = sequences(call), (strided(q), strided(k), strided(v))
    warps = 4 if block * max(width, call.v.dim * has_v) <= 8192 else 8
    options = (("num_warps", warps), *pdl_options(pdl))
    scratch = tuple(x for x in (of_q, of_k, of_v, *codes, *surveyed) if isinstance(x, Tensor) and x.numel())
    surveying = (*given[1:], seqs, codes, surveyed, traits)
    quantizing = (given, (of_q, of_k, of_v), seqs, codes, surveyed, queries, keys, traits)
    slices, four_warps = traits.k_slices + traits.v_slices, (("num_warps", 4), *pdl_options(pdl))
    launches = [
        Launch(survey_operands, heads * slices, surveying, four_warps, scratch),
        Launch(quantize_operands, blocks * (1 + has_v) + tile_count(queries), quantizing, options),
    ]
    if has_v and call.k.length > _SAMPLE.value:
        parts = min(cdiv(_RESCALING_PROGRAMS, heads), keys.tiles)
        rescaling = (given[2], of_v, seqs, codes, surveyed, parts, traits)
        launches.append(Launch(rescale_values, heads * parts, rescaling, options))
    dtype = dtype_beside_codes(call.product_dtype)
    in_scratch = Source(of_k, FORMAT_OF_DTYPE[dtype], width)
    return replace(call, q=of_q, k=in_scratch, product_dtype=dtype, codes=codes), of_v, launches
