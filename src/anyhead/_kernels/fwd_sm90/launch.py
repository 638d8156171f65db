"""Turns a call and its plan into the launches of `fwd_sm90`."""

import torch
from torch import Tensor

from anyhead._kernels.common import arguments
from anyhead._kernels.common.arguments import DTYPES, Head, null
from anyhead._kernels.common.combine import with_combine
from anyhead._kernels.common.scheduler.persistent import Scheduler, scheduler_for
from anyhead._kernels.common.scheduler.tiles import TileGrid, in_sections, query_grid, tile_count
from anyhead._kernels.common.score_options import scoring_of
from anyhead._kernels.common.sm90.probabilities import lazy_max_offset
from anyhead._kernels.common.sm90.promotion import promotion_buffer
from anyhead._kernels.common.sm90.registers import REGISTERS, at_launch
from anyhead._kernels.fwd_sm90.config import FwdSm90Config
from anyhead._kernels.fwd_sm90.kernel import fwd_sm90
from anyhead._kernels.fwd_sm90.layout import Fixups, FwdSm90Params, FwdSm90Traits, Segment
from anyhead._kernels.small.dequantize import buffer_for, dequantizing
from anyhead._kernels.small.summarize_mask import has_many_rows, with_summary
from anyhead._runtime import tma
from anyhead._runtime.compiler import Launch, pdl_options
from anyhead._runtime.ptx.sm90 import REWRITTEN
from anyhead._spec.call import UNBOUNDED, Call
from anyhead._spec.chunks import binary_edges, cdiv, tma_edges, tma_value_edges
from anyhead._spec.plan import Plan
from anyhead._spec.promotion import forward_interval

_OPTIONS = (*REWRITTEN, ("num_warps", 4), *pdl_options(True))


def launches(call: Call, plan: Plan, out: Tensor, lse: Tensor | None) -> list[Launch]:
    """A long cache that is dequantised to scratch space takes a launch for each segment of its keys."""
    config = plan.config
    assert isinstance(config, FwdSm90Config)
    traits = _traits(call, plan, config)
    q = call.q
    if q.dtype != call.product_dtype:
        q = q.to(call.product_dtype, memory_format=torch.contiguous_format)
    mask, steps = None, []
    if call.mask is not None:
        mask, summarizing = with_summary(
            call, config.block_q // plan.pack, config.block_k, has_many_rows(call), plan.pdl
        )
        steps.append(summarizing)
    keys = min(plan.scratch_keys or call.k.length, call.k.length)
    buffers = [buffer_for(call, x, keys) if plan.scratch_keys else x.data for x in (call.k, call.v)]
    k, v = (buffer[..., : x.dim] for buffer, x in zip(buffers, (call.k, call.v), strict=True))
    streamed_mask = call.mask if plan.streams_mask else None
    sources = (
        *tma.for_queries(q, plan.pack, traits.k.edges),
        *tma.for_keys(k, call.batch, config.block_k, traits.k.edges),
        *tma.for_keys(v, call.batch, config.block_k, traits.v.edges)[:2],
        None if streamed_mask is None else tma.for_mask(streamed_mask, config.block_k),
    )
    grid = _grid(call, plan, config, keys)
    ctas, scheduler = scheduler_for(plan, tile_count(grid), q.device)
    fixups = _fixups(ctas, scheduler, keys < call.k.length and plan.splits == 1, traits, q.device)
    result, after = arguments.result(call, out, lse), []
    promoted = promotion_buffer(ctas * config.warpgroups if traits.promote_every else 0, call.v.dim, q.device)
    own_scratch = tuple(x for x in (*fixups, scheduler.tile_counter, promoted) if x.numel())
    if plan.splits > 1:
        partials, combining = with_combine(call, plan, result, out.shape[:3].numel())
        # With four axes, `stats` has the type that it has in fix-ups, and needs no variant of its own.
        fixups, after = fixups._replace(acc_o=partials.acc_o, stats=partials.stats[None, None]), [combining]
    common = (
        arguments.sequences(call),
        scoring_of(call),
        mask,
        plan.pack.bit_length() - 1,
        grid,
        scheduler,
        fixups,
    )
    options = (*_OPTIONS, ("maxnreg", at_launch(config.warpgroups)))
    for first in range(0, call.k.length, keys):
        if plan.scratch_keys:
            steps += [
                dequantizing(call, x, first, to) for x, to in zip((call.k, call.v), buffers, strict=True)
            ]
        end = (first + keys) // config.block_k if first + keys < call.k.length else UNBOUNDED
        params = FwdSm90Params(*common, Segment(first // config.block_k, end), promoted)
        given = (*sources, params, result, traits)
        steps.append(Launch(fwd_sm90, ctas, given, options, () if first else own_scratch))
    return steps + after


def _traits(call: Call, plan: Plan, config: FwdSm90Config) -> FwdSm90Traits:
    registers, producer_registers = REGISTERS[config.warpgroups]
    promote_every = forward_interval(call, plan, call.product_dtype)
    return FwdSm90Traits(
        k=Head(call.k.dim, tma_edges(call.k.dim)),
        v=Head(call.v.dim, tma_value_edges(call.v.dim)),
        acc_edges=binary_edges(call.v.dim),
        block_k=config.block_k,
        warpgroups=config.warpgroups,
        stages=config.stages,
        q_stages=config.q_stages,
        registers=registers,
        producer_registers=producer_registers,
        biased=call.biased,
        masked=call.mask is not None,
        max_offset=lazy_max_offset(DTYPES[call.product_dtype], promote_every > 0),
        promote_every=promote_every,
    )


def _grid(call: Call, plan: Plan, config: FwdSm90Config, keys: int) -> TileGrid:
    grid = query_grid(call, call.q.shape[2] // plan.pack, plan.pack, config.block_q)
    is_causal = call.right < UNBOUNDED or call.causal is not None
    if not is_causal and not has_many_rows(call) and call.packing is None:
        return grid._replace(section=1)
    # Heads that run side by side also share a mask's rows.
    keys = cdiv(keys, call.batch) if call.packing and call.packing.kv_starts is not None else keys
    return in_sections(grid, 2 * keys * (call.k.dim + call.v.dim), call.group // plan.pack)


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
