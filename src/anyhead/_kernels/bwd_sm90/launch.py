"""Turns a call and its plan into the launches of `bwd_sm90`."""

from functools import partial

import torch
from torch import Tensor

from anyhead._kernels.bwd_portable.launch import launches_around
from anyhead._kernels.bwd_sm90.config import BwdSm90Config
from anyhead._kernels.bwd_sm90.kernel import bwd_sm90
from anyhead._kernels.bwd_sm90.layout import BwdSm90Params, BwdSm90Traits
from anyhead._kernels.common.arguments import Head, Mask, strided
from anyhead._kernels.common.backward.operands import BwdInputs
from anyhead._kernels.common.backward.passes import Pair, pass_grid
from anyhead._kernels.common.backward.single_pass import BLOCK, SinglePass
from anyhead._kernels.common.backward.statistics import Statistics
from anyhead._kernels.common.block_range import SUMMARY_BLOCK
from anyhead._kernels.common.scheduler.tiles import query_grid, tile_count
from anyhead._kernels.common.sm90.promotion import promotion_buffer
from anyhead._kernels.common.sm90.registers import REGISTERS, at_launch
from anyhead._kernels.small.summarize_mask import has_many_rows, with_summary
from anyhead._runtime import tma
from anyhead._runtime.compiler import Launch
from anyhead._runtime.ptx.sm90 import REWRITTEN
from anyhead._spec.call import Call
from anyhead._spec.chunks import tma_edges
from anyhead._spec.gradients import Gradients, Upstream
from anyhead._spec.plan import BackwardPlan
from anyhead._spec.promotion import promotion_interval, terms_of

_BESIDE_DQ = 200, 80  # registers of a consumer's thread, and of one that only multiplies dQ


def launches(call: Call, plan: BackwardPlan, upstream: Upstream, wanted: Gradients) -> list[Launch]:
    mask: Mask | None = None
    before: list[Launch] = []
    if call.mask is not None:  # a BlockMask has its summary among the inputs
        size = SUMMARY_BLOCK.value
        mask, before = with_summary(call, size, size, has_many_rows(call), False)
    zeros, counters, single = _cleared(call, plan)
    main_pass = partial(_main_pass, mask, counters, single)
    first, *rest = launches_around(main_pass, call, plan, upstream, wanted, single)
    return [*before, first._replace(cleared=(zeros,)), *rest]


def _cleared(call: Call, plan: BackwardPlan) -> tuple[Tensor, dict[str, Tensor], SinglePass | None]:
    """All that must begin as zeros, in one fill. Each pass counts its tiles, and then its finished splits."""
    sizes = [1 + tile_count(pass_grid(call, plan, x)) * max(REGISTERS) for x in plan.passes]
    grid = query_grid(call, call.q.shape[2], 1, BLOCK.value)
    blocks = tile_count(grid)
    of_single = [6 * call.batch * call.k.heads, blocks, 1 + blocks, 1, 1] if plan.is_single else []
    zeros = call.q.new_zeros(sum(of_single + sizes), dtype=torch.int32)
    parts = zeros.split(of_single + sizes)
    counters = dict(zip(plan.passes, parts[len(of_single) :], strict=True))
    if not of_single:
        return zeros, counters, None
    sums = call.q.new_empty(1, blocks, BLOCK.value, call.k.dim, dtype=torch.float32)
    return zeros, counters, SinglePass(sums, parts[1], grid.tiles, parts[0].view(torch.float64), *parts[2:5])


def _main_pass(
    mask: Mask | None, counters: dict[str, Tensor], single: SinglePass | None,
    call: Call, plan: BackwardPlan, inputs: BwdInputs, statistics: Statistics, wanted: Gradients, which: str,
) -> Launch:  # fmt: skip
    config = plan.config_of(which)
    assert isinstance(config, BwdSm90Config)
    traits, grid, device = _traits(call, config, which), pass_grid(call, plan, which), call.q.device
    held, streamed, gradients = (inputs.q, inputs.out_grad), (inputs.k, inputs.v), (wanted.q, wanted.q)
    if not traits.holds_queries:
        held, streamed, gradients = streamed, held, (wanted.k, wanted.v)
    descriptors = [
        descriptor
        for pair, rows in ((held, 64), (streamed, config.block_k))
        for x, head in zip(pair, (traits.k, traits.v), strict=True)
        for descriptor in tma.for_keys(x.data, max(len(x.data), call.batch), rows, head.edges)
    ]
    descriptors.append(tma.for_mask(call.mask, 64) if config.streams_mask and call.mask is not None else None)
    whole = min(config.whole_tiles, tile_count(grid)) if config.splits > 1 else tile_count(grid)
    ctas = min(whole + (tile_count(grid) - whole) * config.splits, plan.processors)
    columns = traits.k.edges[-1] + traits.v.edges[-1] * traits.of_v
    promoted, split_sums = (
        promotion_buffer(count * config.warpgroups, columns, device)
        for count in (ctas * (traits.promote_every > 0), tile_count(grid) - whole)
    )
    params = BwdSm90Params(
        inputs.seqs, inputs.scoring, mask or inputs.mask, inputs.dropout, statistics,
        Pair(*map(strided, gradients)), promoted, grid, counters[which], whole, config.splits, split_sums,
        counters[which][1:], single,
    )  # fmt: skip
    options = (
        *REWRITTEN,
        ("num_warps", 4),
        ("maxnreg", at_launch(config.consumers)),
        ("own_shared", traits.own_shared),
    )
    scratch = (promoted, split_sums) if single is None else (promoted, split_sums, single.dq_sums)
    return Launch(bwd_sm90, ctas, (*descriptors, params, traits), options, scratch)


def _traits(call: Call, config: BwdSm90Config, which: str) -> BwdSm90Traits:
    registers, producer_registers = REGISTERS[config.consumers]
    registers, third_registers = _BESIDE_DQ if config.has_dq_warpgroup else (registers, registers)
    k, v = (Head(x.dim, tma_edges(x.dim)) for x in (call.k, call.v))
    # Beyond a thread's accumulators, and one block each of P and dP.
    spare = registers - (k.edges[-1] + v.edges[-1]) // 2 - config.block_k
    return BwdSm90Traits(
        k=k,
        v=v,
        step=config.block_k,
        warpgroups=config.warpgroups,
        is_paired=config.is_paired,
        has_dq_warpgroup=config.has_dq_warpgroup,
        consumers=config.consumers,
        stages=config.stages,
        held_stages=config.held_stages,
        ds_stages=config.ds_stages,
        dq_stages=config.dq_stages,
        own_shared=config.dq_stages * 256 * call.k.dim,
        registers=registers,
        third_registers=third_registers,
        producer_registers=producer_registers,
        holds_queries=which == "q",
        of_q="q" in which,
        of_k="k" in which,
        of_v="v" in which,
        biased=call.biased,
        masked=call.masked,
        by_squares=call.masks_by_squares(64),
        mask_is_row=call.mask is not None and not has_many_rows(call),
        drops=call.dropout is not None,
        statistics=3 if call.dropout is None else 5,
        promote_every=promotion_interval(
            terms_of(call, which) // (1 if config.whole_tiles else config.splits),
            config.block_k,
            call.product_dtype,
        ),
        overlaps_dv=spare >= 40,
        loads_early=spare >= 48 or config.is_paired,
    )
