import torch
from torch import Tensor

from anyhead._kernels.common import arguments
from anyhead._kernels.common.arguments import Head, null
from anyhead._kernels.common.combine.launch import with_combine
from anyhead._kernels.common.pack_gqa_launch import DTYPES
from anyhead._kernels.common.sm90.probabilities import lazy_max_offset
from anyhead._kernels.common.sm90.promotion import promotion_buffer
from anyhead._kernels.common.sm90.registers import REGISTERS, at_launch
from anyhead._kernels.fwd_sm90 import kernel
from anyhead._kernels.fwd_sm90.epilogue import Fixups
from anyhead._kernels.fwd_sm90.tiles import PARTS, FwdSm90Traits, Schedule, Segment, Work
from anyhead._kernels.small.block_summary import launch as masks
from anyhead._kernels.small.dequantize import launch as dequantize
from anyhead._runtime import tma
from anyhead._runtime.compiler import Launch
from anyhead._runtime.ptx.sm90 import REWRITTEN
from anyhead._spec.call import UNBOUNDED, Call
from anyhead._spec.chunks import binary_edges, cdiv, tma_edges, tma_value_edges
from anyhead._spec.plan import FwdSm90Config, Plan
from anyhead._spec.promotion import promotion_interval

_SECTION_BYTES = 24 * 2**20  # of K and V in use at a time: about half the L2 cache
_OPTIONS = (*REWRITTEN, ("num_warps", 4), ("launch_pdl", True))


def launches(call: Call, plan: Plan, out: Tensor, lse: Tensor | None) -> list[Launch]:
    config = plan.config
    assert isinstance(config, FwdSm90Config)
    traits = _traits(call, plan, config)
    q = call.q
    if q.dtype != call.product_dtype:
        q = q.to(call.product_dtype, memory_format=torch.contiguous_format)
    mask, steps = None, []
    if call.mask is not None:
        mask, summarizing = masks.with_summary(
            call, config.block_q // plan.pack, config.block_k, masks.has_many_rows(call), plan.pdl
        )
        steps.append(summarizing)
    keys = min(plan.scratch_keys or call.k.length, call.k.length)
    buffers = [
        dequantize.buffer_for(call, x, keys) if plan.scratch_keys else x.data for x in (call.k, call.v)
    ]
    k, v = (buffer[..., : x.dim] for buffer, x in zip(buffers, (call.k, call.v), strict=True))
    streamed_mask = call.mask if plan.streams_mask else None
    sources = (
        *tma.for_queries(q, plan.pack, traits.k.edges),
        *tma.for_keys(k, call.batch, config.block_k, traits.k.edges),
        *tma.for_keys(v, call.batch, config.block_k, traits.v.edges)[:2],
        None if streamed_mask is None else tma.for_mask(streamed_mask, config.block_k),
    )
    ctas, schedule = _schedule(call, plan, config, keys)
    fixups = _fixups(ctas, schedule, keys < call.k.length and plan.splits == 1, traits, q.device)
    result, after = arguments.result(call, out, lse), []
    promoted = promotion_buffer(ctas * config.warpgroups if traits.promote_every else 0, call.v.dim, q.device)
    own_scratch = tuple(x for x in (*fixups, schedule.tile_counter, promoted) if x.numel())
    if plan.splits > 1:
        partials, combine = with_combine(call, plan, result, out.shape[:3].numel())
        # With four axes, `levels` has the type that handovers have, and needs no kernel of its own.
        fixups, after = fixups._replace(acc_o=partials.acc_o, stats=partials.stats[None, None]), [combine]
    common = (arguments.sequences(call), arguments.scoring(call), mask, schedule, fixups)
    options = (*_OPTIONS, ("maxnreg", at_launch(config.warpgroups)))
    for first in range(0, call.k.length, keys):
        if plan.scratch_keys:
            steps += [
                dequantize.dequantizing(call, x, first, to)
                for x, to in zip((call.k, call.v), buffers, strict=True)
            ]
        end = (first + keys) // config.block_k if first + keys < call.k.length else UNBOUNDED
        work = Work(*common, Segment(first // config.block_k, end), promoted)
        given = (*sources, work, result, traits)
        steps.append(Launch(kernel.fwd_sm90, ctas, given, options, () if first else own_scratch))
    return steps + after


def _traits(call: Call, plan: Plan, config: FwdSm90Config) -> FwdSm90Traits:
    registers, producer_registers = REGISTERS[config.warpgroups]
    promote_every = promotion_interval(
        call.most_keys // plan.fewest_splits, config.block_k, call.product_dtype
    )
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


def _schedule(call: Call, plan: Plan, config: FwdSm90Config, keys: int) -> tuple[int, Schedule]:
    """The count of programs, and their work."""
    m_tiles = arguments.max_m_tiles(call, plan.pack, config.block_q)
    planes = call.q.shape[0] * call.q.shape[2] // plan.pack
    tiles = m_tiles * planes * plan.splits
    ctas = min(plan.persistent_ctas, tiles)
    shared = ctas + tiles % ctas if plan.uses_stream_k and tiles % ctas else 0
    section = 1
    if call.right < UNBOUNDED or masks.has_many_rows(call) or call.packing is not None:
        # Like tiles run side by side, for as many heads as the cache holds. They then share a mask too.
        keys = cdiv(keys, call.batch) if call.packing and call.packing.kv_starts is not None else keys
        section = max(_SECTION_BYTES // (keys * (call.k.dim + call.v.dim) * 2), 1) * call.group // plan.pack
        section = cdiv(planes, cdiv(planes, section))  # a small last one would start its long tiles too late
    share = cdiv(shared * PARTS.value, ctas)
    is_dynamic = plan.schedules_dynamically and tiles > ctas
    tile_counter = call.q.new_empty(2, dtype=torch.int64) if is_dynamic else null(torch.int64, call.q.device)
    return ctas, Schedule(
        plan.pack.bit_length() - 1, m_tiles, planes, section, plan.splits, tiles - shared, share, tile_counter
    )


def _fixups(
    ctas: int, schedule: Schedule, in_segments: bool, traits: FwdSm90Traits, device: torch.device
) -> Fixups:
    """One for each tile between segments, whose launches order them; or else one between any two programs."""
    count = schedule.whole_tiles if in_segments else ctas - 1 if schedule.share else 0
    acc_o, stats = (
        torch.empty(count, traits.warpgroups, 64, width, dtype=torch.float32, device=device)
        for width in (traits.v.dim, 2)
    )
    flags = (
        acc_o.new_empty(count, traits.warpgroups, dtype=torch.int64)
        if schedule.share
        else null(torch.int64, device)
    )
    return Fixups(acc_o, stats, flags)
