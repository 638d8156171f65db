"""Turns a call and its plan into the launches of `fwd_sm90`."""

from dataclasses import replace
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from anyhead._kernels.common import arguments
from anyhead._kernels.common.arguments import DTYPES, Head, Result, max_offset_for, null
from anyhead._kernels.common.combine import with_combine, with_listed_combine
from anyhead._kernels.common.kv_cache import cache_of
from anyhead._kernels.common.lazy_softmax import lazy_max_offset
from anyhead._kernels.common.pipeline.cp_async import row_layout
from anyhead._kernels.common.pipeline.tma_rows import stored_descriptors
from anyhead._kernels.common.portable_options import fusion_options
from anyhead._kernels.common.scheduler.persistent import Scheduler, scheduler_for
from anyhead._kernels.common.scheduler.tiles import TileGrid, in_sections, query_grid, tile_count
from anyhead._kernels.common.scheduler.work_list import WorkList
from anyhead._kernels.common.score_options import scoring_of
from anyhead._kernels.common.sm90.promotion import promotion_buffer
from anyhead._kernels.common.sm90.registers import REGISTERS, at_launch
from anyhead._kernels.common.staged_rows import STAGED_LOADERS
from anyhead._kernels.fwd_sm90.config import FwdSm90Config
from anyhead._kernels.fwd_sm90.kernel import fwd_sm90
from anyhead._kernels.fwd_sm90.layout import Fixups, FwdSm90Params, FwdSm90Traits, Segment
from anyhead._kernels.fwd_sm90.row_storage import own_shared_bytes
from anyhead._kernels.small.dequantize import buffer_for, dequantizing
from anyhead._kernels.small.list_work import listing
from anyhead._kernels.small.quantize_operands import quantized
from anyhead._kernels.small.summarize_mask import has_many_rows, with_entries, with_summary
from anyhead._runtime import tma
from anyhead._runtime.compiler import Launch, pdl_options
from anyhead._runtime.ptx.sm90 import REWRITTEN
from anyhead._spec.call import UNBOUNDED, Call, Source, is_aligned
from anyhead._spec.chunks import MAX_TMA_CHUNKS, binary_edges, cdiv, tma_edges, tma_value_edges
from anyhead._spec.formats import least_granule
from anyhead._spec.plan import INVARIANT_SEGMENT, Loads, Plan
from anyhead._spec.promotion import forward_interval

_OPTIONS = (*REWRITTEN, ("num_warps", 4), *pdl_options(True))
_CONTIGUOUS = torch.contiguous_format
_WAVES_OF_A_SECTION = 1.8  # with fewer, it has too few short tiles to even out its long ones
_SHORT = 2048  # tokens, up to which only the last section is worth an overflow of the L2 cache


class Work(NamedTuple):
    """How the CTAs find their tiles, and where they leave unfinished ones."""

    ctas: int
    scheduler: Scheduler | WorkList
    fixups: Fixups
    scratch: tuple[Tensor, ...]
    before: list[Launch]
    after: list[Launch]


def launches(call: Call, plan: Plan, out: Tensor, lse: Tensor | None) -> list[Launch]:
    """A long cache that is dequantised to scratch space takes a launch for each segment of its keys."""
    config = plan.config
    assert isinstance(config, FwdSm90Config)
    if plan.eight_bits:
        call, values, steps = quantized(call, config.block_k, True, plan.pdl)
    else:
        call, steps = _addressable(call, plan), []
    traits, device = _traits(call, plan, config), call.q.device
    tokens_per_tile = config.warpgroups * (64 // plan.pack)
    if traits.by_squares:
        mask, summarizing = with_entries(call, config.block_k, False, plan.pdl)
    else:
        mask, summarizing = with_summary(call, tokens_per_tile, config.block_k, has_many_rows(call), plan.pdl)
    keys = min(plan.scratch_keys or call.k.length, call.k.length)
    buffers = [buffer_for(call, x, keys) if plan.scratch_keys else x.data for x in (call.k, call.v)]
    sources = _descriptors(call, plan, traits, buffers[0], values if plan.eight_bits else buffers[1])
    grid, last_section = _grid(call, plan, tokens_per_tile, keys)
    result = arguments.result(call, out, lse)
    if plan.listing:
        work = _listed(call, plan, traits, grid, tokens_per_tile, result)
    else:
        work = _scheduled(call, plan, traits, grid, keys < call.k.length, result)
    promotes_to_scratch = traits.promote_every > 0 and not traits.promoted_bytes
    promoted = promotion_buffer(work.ctas * config.warpgroups * promotes_to_scratch, call.v.dim, device)
    own_scratch = tuple(x for x in (*work.scratch, promoted) if x.numel())
    caches = tuple(cache_of(x, use_alignment=False) for x in (call.k, call.v)) if traits.reads_caches else ()
    loaders = [STAGED_LOADERS[x.format.name] if traits.stored else None for x in (call.k, call.v)]
    common = (
        arguments.sequences(call),
        scoring_of(call),
        mask,
        call.dropout,
        plan.pack.bit_length() - 1,
        grid,
        last_section,
    )
    options = (*_OPTIONS, ("maxnreg", _registers(plan, config)[2]), *fusion_options(call))
    options += (("own_shared", own_shared_bytes(traits) if traits.by_row else traits.promoted_bytes),)
    steps += summarizing + work.before
    for first in range(0, call.k.length, keys):
        if plan.scratch_keys:
            steps += [
                dequantizing(call, x, first, to) for x, to in zip((call.k, call.v), buffers, strict=True)
            ]
        end = (first + keys) // config.block_k if first + keys < call.k.length else UNBOUNDED
        segment = Segment(first // config.block_k, end)
        params = FwdSm90Params(*common, work.scheduler, work.fixups, segment, promoted, caches)
        given = (*sources, params, result, *loaders, traits)
        steps.append(Launch(fwd_sm90, work.ctas, given, options, () if first else own_scratch))
    return steps + work.after


def _addressable(call: Call, plan: Plan) -> Call:
    """Under `batch_invariant` no layout may choose another kernel, so one that this cannot read is copied."""

    def copied(source: Source, is_readable: bool) -> Source:
        return source if is_readable else replace(source, data=source.data.clone(memory_format=_CONTIGUOUS))

    q, k, v = call.q, call.k, call.v
    if q.dtype != call.product_dtype or not is_aligned(q):
        q = q.to(call.product_dtype, memory_format=_CONTIGUOUS, copy=True)
    if plan.loads is Loads.CONVERTED:
        k, v = (copied(x, x.granule >= least_granule(x.format)) for x in (k, v))
    elif plan.loads is not Loads.SCRATCH:
        k, v = (copied(x, is_aligned(x.data)) for x in (k, v))
    return replace(call, q=q, k=k, v=v)


def _registers(plan: Plan, config: FwdSm90Config) -> tuple[int, int, int]:
    """Of a consumer's thread, of the producer's, and of each at the launch."""
    if plan.producer_warps == 1:
        return *REGISTERS[config.warpgroups], at_launch(config.warpgroups)
    return (208, 88, 168) if plan.producer_warps == 4 else (168, 88, 128)


def _traits(call: Call, plan: Plan, config: FwdSm90Config) -> FwdSm90Traits:
    assert plan.loads is not None
    registers, producer_registers, _ = _registers(plan, config)
    of_p = torch.float8_e4m3fn if plan.eight_bits else call.product_dtype
    promote_every = forward_interval(call, plan, of_p)
    is_long, dtype = promote_every > 0 and not call.batch_invariant, DTYPES[of_p]
    k_edges = tuple(2 * x for x in tma_edges(call.k.dim // 2)) if plan.eight_bits else tma_edges(call.k.dim)
    run = min(call.run, config.block_k) if plan.loads is Loads.PAGES else 0
    by_squares = call.masks_by_squares(config.block_k) and plan.pack.bit_count() == 1
    return FwdSm90Traits(
        eight_bits=plan.eight_bits,
        k=Head(call.k.dim, k_edges),
        v=Head(call.v.dim, tma_value_edges(call.v.dim)),
        acc_edges=binary_edges(call.v.dim),
        block_k=config.block_k,
        warpgroups=config.warpgroups,
        stages=config.stages,
        q_stages=config.q_stages,
        registers=registers,
        producer_registers=producer_registers,
        biased=call.biased,
        masked=call.masked,
        by_squares=by_squares,
        mask_is_usual=by_squares or plan.streams_mask,
        is_lazy=not call.return_max_logit,
        max_offset=max_offset_for(dtype) if call.return_max_logit else lazy_max_offset(dtype, is_long),
        promote_every=INVARIANT_SEGMENT // config.block_k if call.batch_invariant else promote_every,
        promoted_bytes=4 * config.block_q * call.v.dim if plan.promotes_in_shared and promote_every else 0,
        invariant=call.batch_invariant,
        odd_pack=plan.pack if plan.pack.bit_count() > 1 else 0,
        k_scaled=call.k.scale is not None,
        listed=plan.listing is not None,
        skips_idle=plan.skips_idle,
        run=run,
        page_is_run=run == call.k.data.shape[1],
        tables=call.tables,
        by_row=plan.loads.is_by_row,
        stored=tuple(row_layout(x, x) for x in (call.k, call.v)) if plan.loads is Loads.CONVERTED else (),
        raw_stages=plan.raw_stages,
        raw_run=min(call.run, config.block_k) if plan.stored_by_tma else 0,
        producer_warps=plan.producer_warps,
    )


def _descriptors(call: Call, plan: Plan, traits: FwdSm90Traits, k: Tensor, v: Tensor) -> tuple[object, ...]:
    """For stored rows; for the chunks of Q, K and V; for the mask; and for zeros."""
    pairs, blank = ((k[..., : call.k.dim], traits.k.edges), (v[..., : call.v.dim], traits.v.edges)), None
    if traits.by_row:
        keys = values = [None] * MAX_TMA_CHUNKS
    elif traits.eight_bits:
        keys, values = (
            tma.for_keys(k, call.batch, traits.block_k, traits.k.edges),
            tma.for_transposed(v, traits.v.edges),
        )
    elif traits.run:
        keys, values = (tma.for_runs(x, traits.run, edges) for x, edges in pairs)
        blank = tma.for_zeros(k, traits.run, min(64, *(edges[-1] - edges[-2] for _, edges in pairs)))
    else:
        keys, values = (tma.for_keys(x, call.batch, traits.block_k, edges) for x, edges in pairs)
    mask = tma.for_mask(call.mask, traits.block_k) if plan.streams_mask and call.mask is not None else None
    stored = stored_descriptors(call, traits.stored, traits.raw_run)
    return *stored, *tma.for_queries(call.q, plan.pack, traits.k.edges), *keys, *values[:2], mask, blank


def _grid(call: Call, plan: Plan, tokens_per_tile: int, keys: int) -> tuple[TileGrid, int]:
    """With the first pack of its last section."""
    grid = query_grid(call, call.q.shape[2] // plan.pack, 1, tokens_per_tile)
    are_uneven = call.right < UNBOUNDED or call.causal is not None or has_many_rows(call)
    if not are_uneven and call.packing is None:
        return grid._replace(section=1), grid.heads * grid.batches
    # Heads that run side by side also share a mask's rows.
    keys = cdiv(keys, call.batch) if call.packing and call.packing.kv_starts is not None else keys
    streamed = 2 * keys * (call.k.dim + call.v.dim)
    streamed *= 2 if call.group == 1 else 1  # Q and the result then take as much of the cache as K and V
    least = ceil(_WAVES_OF_A_SECTION * plan.persistent_ctas / grid.tiles) if are_uneven else 0
    is_long = min(keys, call.q.shape[1]) > _SHORT
    grid = in_sections(grid, streamed, call.group // plan.pack, least if is_long else 0)
    return grid, max(grid.heads * grid.batches - least, 0) // grid.section * grid.section


def _listed(
    call: Call, plan: Plan, traits: FwdSm90Traits, grid: TileGrid, tokens_per_tile: int, result: Result
) -> Work:
    segment = traits.promote_every if traits.invariant else 0
    work, listed = listing(call, plan, grid.heads, 1, tokens_per_tile, segment)
    partials, combining = with_listed_combine(call, plan, result, work)
    fixups = Fixups(partials.acc_o, partials.stats, null(torch.int64, call.q.device))
    return Work(plan.persistent_ctas, work, fixups, (), [listed], [combining])


def _scheduled(
    call: Call, plan: Plan, traits: FwdSm90Traits, grid: TileGrid, in_segments: bool, result: Result
) -> Work:
    ctas, scheduler = scheduler_for(plan, tile_count(grid), call.q.device)
    fixups = _fixups(ctas, scheduler, in_segments and plan.splits == 1, traits, call.q.device)
    work = Work(ctas, scheduler, fixups, (*fixups, scheduler.tile_counter), [], [])
    if plan.splits == 1:
        return work
    partials, combining = with_combine(call, plan, result, call.q.shape[:3].numel())
    # With four axes, `stats` has the type that it has in fix-ups, and needs no variant of its own.
    fixups = fixups._replace(acc_o=partials.acc_o, stats=partials.stats[None, None])
    return work._replace(fixups=fixups, after=[combining])


def _fixups(
    ctas: int, scheduler: Scheduler, in_segments: bool, traits: FwdSm90Traits, device: torch.device
) -> Fixups:
    """One for each tile between segments, or else one for each pair of neighbouring CTAs under stream-K."""
    count = scheduler.whole_tiles if in_segments else ctas - 1 if scheduler.stream_k_parts else 0
    acc_o, stats = (
        torch.empty(count, traits.warpgroups, 64, width, dtype=torch.float32, device=device)
        for width in (traits.v.dim, 2)
    )
    flags = (
        acc_o.new_empty(count, traits.warpgroups, dtype=torch.int64)
        if scheduler.stream_k_parts
        else null(torch.int64, device)
    )
    return Fixups(acc_o, stats, flags)
