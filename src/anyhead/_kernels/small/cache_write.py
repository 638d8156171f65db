"""Rotates and encodes new rows, and writes them into caches. One launch takes K and V, and can rotate Q too.

A program has a part of one token of one of these, as a tile of runs of columns.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyhead._kernels.common.arguments import Strided, Value, as_bytes, columns, strided
from anyhead._kernels.common.arithmetic import clamp, convert, divided, flag, unravelled
from anyhead._kernels.common.kv_cache import Cache, cache_of, scale_of
from anyhead._kernels.common.pdl import pdl_launch_dependents, pdl_wait
from anyhead._kernels.small.encoders import ENCODERS, divide, fp8_bytes
from anyhead._runtime.compiler import Launch, pdl_options
from anyhead._spec.call import Call
from anyhead._spec.chunks import cdiv, power_of_two_above
from anyhead._spec.formats import Fp8Format
from anyhead._spec.writes import Write

_NUMBERS = 1024  # of a program
_FEW_PROGRAMS = 512


@dataclass(frozen=True)
class RowTraits:
    dim: int
    run: int  # columns: a block of the format, or a whole row if that has a scale
    runs: int  # of a program
    words: int  # of 16 bits in a block; 0 if the format has no blocks
    fp8: Fp8Format | None
    shares_scales: bool
    pairs: int  # of columns that are rotated
    interleaved: bool


class Side(NamedTuple):
    """K, V or Q."""

    new: Strided
    cache: Cache
    pages: Value
    page_size: Value
    tokens: Value  # of one sequence
    heads: Value
    parts: Value  # of one token
    programs: Value
    advances: Value
    saturates: Value


class Tables(NamedTuple):
    cos: Strided
    sin: Strided
    count: Value
    positions: Value


class Appending(NamedTuple):
    lengths: Value  # before the new tokens
    count: Value  # of those
    room: Value
    pages: Value
    kv_lens: Value  # these two are filled in
    lost: Value


@triton.jit
def _rotated(x, rows, column, ok, new, tables, position, traits: tl.constexpr):
    if traits.interleaved:
        pair, is_second, partner = column // 2, column % 2 == 1, column ^ 1
    else:
        pair, is_second = column % traits.pairs, column >= traits.pairs
        partner = tl.where(is_second, pair, pair + traits.pairs)
    turns = column < 2 * traits.pairs
    known = turns & flag((position >= 0) & (position < tables.count))
    cos, sin = tables.cos, tables.sin
    c = tl.load(cos.data + position * cos.token_stride + columns(cos, pair), known, other=0.0).to(tl.float32)
    s = tl.load(sin.data + position * sin.token_stride + columns(sin, pair), known, other=0.0).to(tl.float32)
    other = tl.load(rows + columns(new, partner), ok & turns, other=0.0).to(tl.float32)
    turned = tl.where(known, x.to(tl.float32) * c + tl.where(is_second, other, -other) * s, float("nan"))
    return tl.where(turns, convert(turned, x.dtype), x)


@triton.jit
def _rows_of(tensor, page, row, head):
    return tensor.data + page * tensor.batch_stride + row * tensor.token_stride + head * tensor.head_stride


@triton.jit
def _over_scale(x, side, page, row, head, ok, traits: tl.constexpr):
    """A scale for each token is chosen and stored. Under any other, a value may be too large."""
    cache = side.cache
    if cache.row_scales is None:
        scale = scale_of(cache.scales, head)
        is_too_large = tl.abs(x) > tl.abs(scale) * traits.fp8.rounds_to_largest
        x = tl.where(is_too_large & flag(side.saturates == 0), float("nan"), x)
    else:
        peak = tl.max(tl.where(tl.abs(x) < float("inf"), tl.abs(x), 0.0), 1)[:, None]
        if traits.shares_scales:
            peak = tl.maximum(peak, tl.max(peak))
        scale = peak * (1 / traits.fp8.largest)
        tl.store(_rows_of(cache.row_scales, page, row, head), scale, ok)
    return divide(x, tl.where(scale == 0, 1.0, scale))


@triton.jit
def _write(side, tables, batch, token, part, place, traits: tl.constexpr, encoder: tl.constexpr):
    """`place` is the token's page, its row there and its position."""
    page, row, position = place
    per_row: tl.constexpr = (traits.dim + traits.run - 1) // traits.run
    number, cache = part.to(tl.uint32) * traits.runs + tl.arange(0, traits.runs)[:, None], side.cache
    head, run = tl.minimum(number // per_row, side.heads - 1).to(tl.int32), (number % per_row).to(tl.int32)
    column, exists = run * traits.run + tl.arange(0, traits.run)[None, :], number // per_row < side.heads
    rows, ok = _rows_of(side.new, batch, token, head), exists & (column < traits.dim)
    x = tl.load(rows + columns(side.new, column), ok, other=0.0)
    if traits.pairs > 0:
        x = _rotated(x, rows, column, ok, side.new, tables, position, traits)
    to, is_kept = _rows_of(cache.rows, page, row, head), flag((page >= 0) & (page < side.pages))
    if traits.words > 0:
        encoder(x.to(tl.float32), to + run * traits.words, exists & is_kept)
    elif traits.fp8 is None:
        tl.store(to + columns(cache.rows, column), convert(x, to.dtype.element_ty), ok & is_kept)
    else:
        fp8: tl.constexpr = traits.fp8
        x = _over_scale(x.to(tl.float32), side, page, row, head, exists & is_kept, traits)
        tl.store(to + columns(cache.rows, column), fp8_bytes(x, fp8), ok & is_kept)


@triton.jit
def _at_slot(side, slots, tables, token, traits: tl.constexpr):
    slot, position = tl.load(slots + token).to(tl.int64), token
    if traits.pairs > 0:
        position = tl.load(tables.positions + token)
    return tl.where(slot < 0, -1, slot // side.page_size), slot % side.page_size, position


@triton.jit
def _appended(side, appending, tables, batch, token, leads, traits: tl.constexpr):
    """A sequence is lost if any of its new tokens has no place. Then none of them is written."""
    length, pages = tl.load(appending.lengths + batch), appending.pages
    start = clamp(length, 0, appending.room - appending.count)
    is_lost, page, row = start != length, batch, start + token
    if pages is not None:
        table = pages.table + batch * pages.batch_stride
        own, row = divided(row, pages.size)
        for entry in range(start // pages.size, (start + appending.count - 1) // pages.size + 1):
            found = tl.load(table + entry)
            is_lost, page = (
                is_lost | (found < 0) | (found >= pages.count),
                tl.where(entry == own, found, page),
            )
    if leads:
        tl.store(appending.kv_lens + batch, start + appending.count)
        tl.store(appending.lost + batch, is_lost.to(tl.uint8))
    return tl.where(is_lost, -1, page), row, _position(side, tables, start, token, traits)


@triton.jit
def _position(side, tables, start, token, traits: tl.constexpr):
    return clamp(start + token * side.advances, 0, tables.count - 1) if traits.pairs > 0 else start


@triton.jit
def _write_to_cache(side, slots, appending, tables, index, traits: tl.constexpr, encoder: tl.constexpr):
    batch, token, part = unravelled(index, side.tokens, side.parts)
    if slots is None:
        leads = (token + part == 0) & (index == tl.program_id(0))
        place = _appended(side, appending, tables, batch, token, leads, traits)
    else:
        place = _at_slot(side, slots, tables, token, traits)
    _write(side, tables, batch, token, part, place, traits, encoder)


@triton.jit
def write_cache_rows(
    k, v, q, slots, appending, tables,
    k_traits: tl.constexpr, v_traits: tl.constexpr, q_traits: tl.constexpr,
    encode_k: tl.constexpr, encode_v: tl.constexpr, pdl: tl.constexpr,
):  # fmt: skip
    """It takes `slots`, or else `appending`. K's programs come first, then V's, and then Q's."""
    pdl_launch_dependents(pdl)
    pdl_wait(pdl)
    index = tl.program_id(0) - k.programs
    if index < 0:
        _write_to_cache(k, slots, appending, tables, tl.program_id(0), k_traits, encode_k)
    elif v_traits is not None:
        if index < v.programs:
            _write_to_cache(v, slots, appending, tables, index, v_traits, encode_v)
        elif q_traits is not None:
            batch, token, part = unravelled(index - v.programs, q.tokens, q.parts)
            position = _position(q, tables, tl.load(appending.lengths + batch), token, q_traits)
            _write(q, tables, batch, token, part, (batch, token, position), q_traits, None)


def to_slots(writes: list[Write], slots: Tensor, positions: Tensor | None, pdl: bool) -> Launch:
    return _launch(
        writes, slots.contiguous(), None, None if positions is None else positions.contiguous(), pdl
    )


def appending(writes: list[Write], lengths: Tensor, call: Call, pdl: bool) -> Launch:
    """K and V go after each sequence's `lengths`. It fills the call's lengths, `lost` and any rotated Q."""
    assert call.kv_lens is not None and call.lost is not None
    pages, count = cache_of(call.k, False).pages, writes[0].new.shape[1]
    given = Appending(lengths.contiguous(), count, call.k.length, pages, call.kv_lens, as_bytes(call.lost))
    scratch = (call.kv_lens, call.lost, *(write.cache.data for write in writes[2:]))
    return _launch(writes, None, given, None, pdl)._replace(scratch=scratch)


def _launch(
    writes: list[Write], slots: Tensor | None, given: Appending | None, positions: Tensor | None, pdl: bool
) -> Launch:
    traits, absent = [_traits(write) for write in writes], [None] * 3
    sides = [_side(*pair) for pair in zip(writes, traits, strict=True)]
    tables = None
    if rotary := writes[0].rotary:
        cos, sin = (strided(_narrowed(x)[None, :, None]) for x in (rotary.cos, rotary.sin))
        tables = Tables(cos, sin, len(rotary.cos), positions)
    encoders = [ENCODERS.get(write.cache.format.name) for write in writes]
    arguments = (
        *(sides + absent)[:3],
        slots,
        given,
        tables,
        *(traits + absent)[:3],
        *(encoders + absent)[:2],
        pdl,
    )
    programs = sum(side.programs for side in sides)
    # A decoding step waits for this kernel, so there each thread takes few numbers.
    options = (
        ("num_warps", 16 if programs <= _FEW_PROGRAMS else 4),
        ("enable_fp_fusion", False),
        *pdl_options(pdl),
    )
    return Launch(write_cache_rows, programs, arguments, options)


def _traits(write: Write) -> RowTraits:
    cache, stored, rotary = write.cache, write.cache.format, write.rotary
    run = max(stored.block, 32) if cache.row_scales is None else power_of_two_above(cache.dim)
    return RowTraits(
        dim=cache.dim,
        run=run,
        runs=max(power_of_two_above(cache.heads) if write.shares_scales else _NUMBERS // run, 1),
        words=stored.block_bytes // 2 if stored.block > 1 else 0,
        fp8=stored if isinstance(stored, Fp8Format) else None,
        shares_scales=write.shares_scales,
        pairs=rotary.cos.shape[1] if rotary else 0,
        interleaved=bool(rotary and rotary.interleaved),
    )


def _side(write: Write, traits: RowTraits) -> Side:
    batch, tokens, heads, dim = write.new.shape
    parts = cdiv(heads * cdiv(dim, traits.run), traits.runs)
    cache = cache_of(write.cache, use_alignment=not traits.words)
    pages, page_size = write.cache.data.shape[:2]
    sizes = (pages, page_size, tokens, heads, parts, batch * tokens * parts)
    return Side(strided(_narrowed(write.new)), cache, *sizes, int(write.advances), int(write.saturates))


def _narrowed(x: Tensor) -> Tensor:
    return x.float() if x.dtype == torch.float64 else x
