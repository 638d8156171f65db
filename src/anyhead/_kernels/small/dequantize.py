"""Dequantises a segment of a cache into scratch space, where TMA can read it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyhead._kernels.common.arguments import Head, optional
from anyhead._kernels.common.arithmetic import given
from anyhead._kernels.common.heads import load_head, store_head
from anyhead._kernels.common.kv_cache import Cache, cache_of, key_rows, row_scales_of
from anyhead._kernels.common.loaders import LOADERS
from anyhead._kernels.common.sequences import Sequence
from anyhead._runtime.compiler import Launch
from anyhead._spec.call import Call, Source
from anyhead._spec.chunks import cdiv, chunk_edges, padded


@triton.jit
def dequantize_rows(
    cache, k_pages, out, kv_lens, heads, capacity, first, end,
    head: tl.constexpr, width: tl.constexpr, loader: tl.constexpr, block: tl.constexpr,
):  # fmt: skip
    """Tokens `first` to `end` go to `out`: (batch, capacity, heads, width). A missing page gives zeros."""
    programs = tl.cdiv((end - first) * heads, block)
    batch, row = tl.program_id(0) // programs, tl.program_id(0) % programs * block + tl.arange(0, block)
    seq, step, kv_head = Sequence(batch, 0, 0, 0, 0, 0), row // heads, row % heads
    ok = first + step < tl.minimum(tl.load(kv_lens + batch, given(kv_lens), other=end), end)
    rows, stored = key_rows(cache, seq, kv_head, first, step, ok, False)
    if k_pages is not None:  # V must be zero where K has no page
        stored &= key_rows(
            Cache(cache.rows, k_pages, cache.scales, None), seq, kv_head, first, step, ok, False
        )[1]
    scales = None if cache.row_scales is None else row_scales_of(cache, seq, kv_head, first, step, stored)
    chunks = load_head(cache.rows, rows, stored, 0, head, loader, out.dtype.element_ty, scales)
    places = out + (batch.to(tl.int64) * capacity * heads + row) * width
    store_head(places, ok, 0, chunks, tl.full([block], 1, out.dtype.element_ty), head)


_ROWS = 32


def buffer_for(call: Call, source: Source, keys: int) -> Tensor:
    width = padded(source.dim, 32)  # so that no row straddles a sector of the L2 cache
    return call.q.new_empty(call.batch, keys, source.heads, width, dtype=call.product_dtype)


def dequantizing(call: Call, source: Source, first: int, buffer: Tensor) -> Launch:
    """Fills the buffer with the keys from `first` on."""
    stored, capacity = source.format, buffer.shape[1]
    end = min(first + capacity, source.length)
    arguments = (
        cache_of(source, use_alignment=stored.block == 1),
        None if source.is_paged_like(call.k) else cache_of(call.k, False).pages,
        buffer,
        optional(call.kv_lens, torch.int32, buffer.device),
        source.heads,
        capacity,
        first,
        end,
        Head(source.dim, chunk_edges(source.dim), stored.block, stored.block_bytes // 2),
        buffer.shape[3],
        LOADERS[stored.name],
        _ROWS,
    )
    programs = call.batch * cdiv((end - first) * source.heads, _ROWS)
    return Launch(dequantize_rows, programs, arguments, scratch=() if first else (buffer,))
