"""Turns a call and its plan into the launches of `fwd_sm80`."""

from dataclasses import replace

import torch
from torch import Tensor

from anyhead._kernels.common import pack_gqa_launch
from anyhead._kernels.common.arguments import DTYPES
from anyhead._kernels.common.lazy_softmax import lazy_max_offset
from anyhead._kernels.common.loaders import LOADERS
from anyhead._kernels.common.portable_options import fusion_options
from anyhead._kernels.common.scheduler.tiles import in_sections
from anyhead._kernels.common.sm80.loads import stream_of
from anyhead._kernels.common.sm80.products import Warps
from anyhead._kernels.common.softmax import max_offset_for
from anyhead._kernels.fwd_sm80.config import FwdSm80Config
from anyhead._kernels.fwd_sm80.kernel import fwd_sm80
from anyhead._kernels.fwd_sm80.layout import FwdSm80Traits
from anyhead._kernels.small.summarize_mask import has_many_rows, with_summary, without_summary
from anyhead._runtime.compiler import Launch
from anyhead._runtime.gluon import resident_options
from anyhead._spec.call import UNBOUNDED, Call
from anyhead._spec.plan import Multiply, Plan
from anyhead._spec.promotion import forward_interval


def launches(call: Call, plan: Plan, out: Tensor, lse: Tensor | None) -> list[Launch]:
    config = plan.config
    assert isinstance(config, FwdSm80Config)
    traits = _traits(call, plan, config)
    ctas, grid, output, listing, after = pack_gqa_launch.tiling(call, plan, out, lse)
    is_causal = call.right < UNBOUNDED and call.packing is None and plan.splits == 1
    tiles = in_sections(grid.tiles, 2 * call.k.length * (call.k.dim + call.v.dim), 1)
    grid = grid._replace(tiles=tiles if is_causal else tiles._replace(section=1))
    selection, before = pack_gqa_launch.selected_keys(call)
    mask = None if call.mask is None else without_summary(call)
    if mask is not None and selection is None:
        tokens = max(config.block_q // call.group, 16)
        mask, summarizing = with_summary(call, tokens, config.block_k, has_many_rows(call), plan.pdl)
        before = [summarizing]
    loaders = (LOADERS[x.format.name] for x in (call.k, call.v))
    given = (*pack_gqa_launch.operands(call), mask, selection, call.dropout, output, grid, traits, *loaders)
    options = (
        *resident_options(config.warps, config.programs_per_processor, traits.own_shared),
        *pack_gqa_launch.spread_options(plan),
        *fusion_options(call),
    )
    return [*before, *listing, Launch(fwd_sm80, ctas, given, options), *after]


def _traits(call: Call, plan: Plan, config: FwdSm80Config) -> FwdSm80Traits:
    is_scalar, before_sm80 = plan.multiply.in_fp32, plan.multiply is not Multiply.AS_GIVEN
    dtype = torch.float32 if is_scalar else call.product_dtype
    v_in_k = call.v.is_prefix_of(call.k)
    k, v = (stream_of(x, config.block_k, dtype, before_sm80) for x in (call.k, call.v))
    like = DTYPES[torch.bfloat16 if is_scalar else dtype]  # for P's range
    buffers, k_columns = config.buffers(k.dim, v.dim, v_in_k, is_scalar), config.columns(k.dim)
    two_levels = forward_interval(call, plan, call.product_dtype) > 0 or call.batch_invariant
    is_lazy = not (call.batch_invariant or call.gathered or config.teams > 1)
    return FwdSm80Traits(
        warps=Warps(config.warps, config.warp_rows, DTYPES[dtype], before_sm80),
        is_scalar=is_scalar,
        q=replace(k, count=config.block_q, block=1, is_narrow=False, is_deferred=False),
        k=k,
        v=replace(v, pitch=k.pitch) if v_in_k else v,
        block_q=config.block_q,
        block_k=config.block_k,
        teams=config.teams,
        k_columns=k_columns,
        v_columns=config.columns(v.dim),
        q_in_registers=config.q_in_registers // 16,
        v_start=buffers.v,
        q_start=buffers.q,
        exchange_start=buffers.exchange,
        own_shared=buffers.end,
        v_in_k=v_in_k,
        run=1 if call.gathered else min(call.run, config.block_k),
        tables=call.tables,
        k_has_own_pages=call.k.table is not None and not call.v.is_paged_like(call.k),
        gathered=call.gathered,
        pdl=plan.pdl,
        biased=call.biased or call.k.scale is not None,
        masked=call.mask is not None,
        drops=call.dropout is not None,
        is_lazy=is_lazy,
        max_offset=lazy_max_offset(like, two_levels) if is_lazy else max_offset_for(like),
        two_levels=two_levels,
    )
