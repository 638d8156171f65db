import torch
from torch import Tensor

from anyhead._kernels.common import arguments
from anyhead._kernels.common.arguments import Head, null
from anyhead._kernels.common.combine.launch import joined
from anyhead._kernels.common.pack_gqa_launch import DTYPES
from anyhead._kernels.common.sm90.probabilities import lagging_lift
from anyhead._kernels.common.sm90.promotion import parking_lot
from anyhead._kernels.common.sm90.registers import REGISTERS, at_launch
from anyhead._kernels.fwd_sm90 import kernel
from anyhead._kernels.fwd_sm90.epilogue import Handovers
from anyhead._kernels.fwd_sm90.tiles import PARTS, Schedule, Segment, Shape, Work
from anyhead._kernels.small.block_summary import launch as masks
from anyhead._kernels.small.dequantize import launch as staging
from anyhead._runtime import tma
from anyhead._runtime.compiler import Launch
from anyhead._runtime.ptx.sm90 import REWRITTEN
from anyhead._spec.call import UNBOUNDED, Call
from anyhead._spec.chunks import binary_edges, cdiv, tma_edges, tma_value_edges
from anyhead._spec.plan import HopperConfig, Plan
from anyhead._spec.promotion import stretch_blocks

_SECTION_BYTES = 24 * 2**20  # of K and V in use at a time: about half the L2 cache
_OPTIONS = (*REWRITTEN, ("num_warps", 4), ("launch_pdl", True))


def launches(call: Call, plan: Plan, out: Tensor, lse: Tensor | None) -> list[Launch]:
    config = plan.config
    assert isinstance(config, HopperConfig)
    shape = _shape(call, plan, config)
    q = call.q
    if q.dtype != call.product_dtype:
        q = q.to(call.product_dtype, memory_format=torch.contiguous_format)
    mask, steps = None, []
    if call.mask is not None:
        mask, classifying = masks.classified(
            call, config.block_q // plan.pack, config.block_k, masks.has_many_rows(call), plan.overlaps
        )
        steps.append(classifying)
    keys = min(plan.staged_keys or call.k.length, call.k.length)
    buffers = [staging.buffer_for(call, x, keys) if plan.staged_keys else x.data for x in (call.k, call.v)]
    k, v = (buffer[..., : x.dim] for buffer, x in zip(buffers, (call.k, call.v), strict=True))
    streamed_mask = call.mask if plan.streams_mask else None
    sources = (
        *tma.for_queries(q, plan.pack, shape.k.edges),
        *tma.for_keys(k, call.batch, config.block_k, shape.k.edges),
        *tma.for_keys(v, call.batch, config.block_k, shape.v.edges)[:2],
        None if streamed_mask is None else tma.for_mask(streamed_mask, config.block_k),
    )
    programs, schedule = _schedule(call, plan, config, keys)
    handovers = _handovers(programs, schedule, keys < call.k.length and plan.splits == 1, shape, q.device)
    result, after = arguments.result(call, out, lse), []
    lot = parking_lot(programs * config.warpgroups if shape.stretch else 0, call.v.dim, q.device)
    own_scratch = tuple(x for x in (*handovers, schedule.tickets, lot) if x.numel())
    if plan.splits > 1:
        partials, join = joined(call, plan, result, out.shape[:3].numel())
        # With four axes, `levels` has the type that handovers have, and needs no kernel of its own.
        handovers, after = handovers._replace(sums=partials.sums, levels=partials.levels[None, None]), [join]
    common = (arguments.sequences(call), arguments.scoring(call), mask, schedule, handovers)
    options = (*_OPTIONS, ("maxnreg", at_launch(config.warpgroups)))
    for first in range(0, call.k.length, keys):
        if plan.staged_keys:
            steps += [
                staging.decoding(call, x, first, to) for x, to in zip((call.k, call.v), buffers, strict=True)
            ]
        end = (first + keys) // config.block_k if first + keys < call.k.length else UNBOUNDED
        work = Work(*common, Segment(first // config.block_k, end), lot)
        given = (*sources, work, result, shape)
        steps.append(Launch(kernel.attend, programs, given, options, () if first else own_scratch))
    return steps + after


def _shape(call: Call, plan: Plan, config: HopperConfig) -> Shape:
    registers, producer_registers = REGISTERS[config.warpgroups]
    stretch = stretch_blocks(call.most_keys // plan.fewest_splits, config.block_k, call.product_dtype)
    return Shape(
        k=Head(call.k.dim, tma_edges(call.k.dim)),
        v=Head(call.v.dim, tma_value_edges(call.v.dim)),
        sum_edges=binary_edges(call.v.dim),
        block_k=config.block_k,
        warpgroups=config.warpgroups,
        stages=config.stages,
        q_stages=config.q_stages,
        registers=registers,
        producer_registers=producer_registers,
        biased=call.biased,
        masked=call.mask is not None,
        lift=lagging_lift(DTYPES[call.product_dtype], stretch > 0),
        stretch=stretch,
    )


def _schedule(call: Call, plan: Plan, config: HopperConfig, keys: int) -> tuple[int, Schedule]:
    """The count of programs, and their work."""
    slots = arguments.tile_slots(call, plan.pack, config.block_q)
    planes = call.q.shape[0] * call.q.shape[2] // plan.pack
    tiles = slots * planes * plan.splits
    programs = min(plan.resident_programs, tiles)
    shared = programs + tiles % programs if plan.cuts_tiles and tiles % programs else 0
    section = 1
    if call.right < UNBOUNDED or masks.has_many_rows(call) or call.packing is not None:
        # Like tiles run side by side, for as many heads as the cache holds. They then share a mask too.
        keys = cdiv(keys, call.batch) if call.packing and call.packing.kv_starts is not None else keys
        section = max(_SECTION_BYTES // (keys * (call.k.dim + call.v.dim) * 2), 1) * call.group // plan.pack
        section = cdiv(planes, cdiv(planes, section))  # a small last one would start its long tiles too late
    share = cdiv(shared * PARTS.value, programs)
    draws = plan.draws_tickets and tiles > programs
    tickets = call.q.new_empty(2, dtype=torch.int64) if draws else null(torch.int64, call.q.device)
    return programs, Schedule(
        plan.pack.bit_length() - 1, slots, planes, section, plan.splits, tiles - shared, share, tickets
    )


def _handovers(
    programs: int, schedule: Schedule, in_segments: bool, shape: Shape, device: torch.device
) -> Handovers:
    """One for each tile between segments, whose launches order them; or else one between any two programs."""
    count = schedule.dealt if in_segments else programs - 1 if schedule.share else 0
    sums, levels = (
        torch.empty(count, shape.warpgroups, 64, width, dtype=torch.float32, device=device)
        for width in (shape.v.dim, 2)
    )
    flags = (
        sums.new_empty(count, shape.warpgroups, dtype=torch.int64)
        if schedule.share
        else null(torch.int64, device)
    )
    return Handovers(sums, levels, flags)
