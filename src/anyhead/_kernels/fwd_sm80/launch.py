"""Turns a call and its plan into the launches of `fwd_sm80`."""

from dataclasses import replace

import torch
from torch import Tensor

from anyhead._kernels.common import pack_gqa_launch
from anyhead._kernels.common.arguments import DTYPES, max_offset_for
from anyhead._kernels.common.eight_bits import KEYS_OF_A_BLOCK
from anyhead._kernels.common.kv_cache import cache_of
from anyhead._kernels.common.lazy_softmax import lazy_max_offset
from anyhead._kernels.common.loaders import LOADERS
from anyhead._kernels.common.portable_options import fusion_options
from anyhead._kernels.common.scheduler.tiles import TileGrid, in_sections
from anyhead._kernels.common.score_options import scoring_of
from anyhead._kernels.common.sm80.loads import stream_of
from anyhead._kernels.common.sm80.products import Warps
from anyhead._kernels.fwd_sm80.config import FwdSm80Config
from anyhead._kernels.fwd_sm80.kernel import fwd_sm80
from anyhead._kernels.fwd_sm80.layout import FwdSm80Traits
from anyhead._kernels.small.dequantize import buffer_for, dequantizing
from anyhead._kernels.small.quantize_operands import quantized
from anyhead._kernels.small.summarize_mask import has_many_rows
from anyhead._runtime.compiler import Launch
from anyhead._runtime.gluon import resident_options
from anyhead._spec.call import UNBOUNDED, Call, Source
from anyhead._spec.formats import FORMAT_OF_DTYPE
from anyhead._spec.plan import Multiply, Plan
from anyhead._spec.promotion import forward_interval


def launches(call: Call, plan: Plan, out: Tensor, lse: Tensor | None) -> list[Launch]:
    config = plan.config
    assert isinstance(config, FwdSm80Config)
    call, quantizing = _in_pairs_of_codes(call, plan) if plan.eight_bits else (call, [])
    read, dequantized = _from_scratch(call) if plan.scratch_keys else (call, [])
    traits = _traits(call, read, plan, config)
    ctas, grid, output, listing, after = pack_gqa_launch.tiling(call, plan, out, lse)
    tokens = max(config.block_q // call.group, 16)
    mask, selection, before = pack_gqa_launch.keys_to_skip(call, plan, tokens, has_many_rows(call))
    tables = tuple(cache_of((call.k, call.v)[i], False).pages for i in call.tables)
    given = (
        *pack_gqa_launch.operands(read), scoring_of(call), tables, mask, selection, call.dropout, output,
        grid._replace(tiles=_in_order(grid.tiles, call, plan)), traits,
        *(LOADERS[x.format.name] for x in (read.k, read.v)),
    )  # fmt: skip
    options = (
        *resident_options(config.warps, config.programs_per_processor, traits.own_shared),
        *pack_gqa_launch.spread_options(plan),
        *fusion_options(call),
    )
    return [*quantizing, *dequantized, *before, *listing, Launch(fwd_sm80, ctas, given, options), *after]


def _in_pairs_of_codes(call: Call, plan: Plan) -> tuple[Call, list[Launch]]:
    """Two codes are loaded as one 16-bit number would be."""
    call, _, quantizing = quantized(call, KEYS_OF_A_BLOCK.value, False, plan.pdl)
    q, k = (x.view(call.product_dtype) for x in (call.q, call.k.data))
    return replace(call, q=q, k=replace(call.k, data=k, dim=k.shape[3])), quantizing


def _from_scratch(call: Call) -> tuple[Call, list[Launch]]:
    """The call with K and V as they lie in scratch space, and the launches that put them there."""
    sources = (call.k,) if call.v.is_prefix_of(call.k) else (call.k, call.v)
    buffers = [buffer_for(call, x, x.length) for x in sources]
    k, v = (
        Source(buffer[..., : x.dim], FORMAT_OF_DTYPE[buffer.dtype], x.dim, scale=x.scale)
        for x, buffer in ((call.k, buffers[0]), (call.v, buffers[-1]))
    )
    return replace(call, k=k, v=v), [
        dequantizing(call, x, 0, to) for x, to in zip(sources, buffers, strict=True)
    ]


def _in_order(tiles: TileGrid, call: Call, plan: Plan) -> TileGrid:
    if plan.whole_tiles:  # so that the tiles which are split hold the first rows of every head
        return tiles._replace(section=tiles.heads)
    if call.right < UNBOUNDED and call.packing is None and plan.splits == 1:
        return in_sections(tiles, 2 * call.k.length * (call.k.dim + call.v.dim), 1)
    return tiles._replace(section=1)


def _traits(call: Call, read: Call, plan: Plan, config: FwdSm80Config) -> FwdSm80Traits:
    """`read` has K and V as the kernel reads them."""
    is_scalar, before_sm80 = plan.multiply.in_fp32, plan.multiply is not Multiply.AS_GIVEN
    dtype = torch.float32 if is_scalar else call.product_dtype
    v_in_k = call.v.is_prefix_of(call.k)
    k, v = (stream_of(x, config.block_k, dtype, before_sm80) for x in (read.k, read.v))
    like = DTYPES[torch.bfloat16 if is_scalar else dtype]  # for P's range
    buffers, k_columns = config.buffers(k.dim, v.dim, v_in_k, is_scalar), config.columns(k.dim)
    two_levels = forward_interval(call, plan, call.product_dtype) > 0 or call.batch_invariant
    is_lazy = not (call.batch_invariant or call.gathered or config.teams > 1 or call.return_max_logit)
    return FwdSm80Traits(
        warps=Warps(config.warps, config.warp_rows, DTYPES[dtype], before_sm80),
        is_scalar=is_scalar,
        eight_bits=plan.eight_bits,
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
        run=1 if call.gathered else min(read.run, config.block_k),
        k_has_own_pages=read.k.table is not None and not read.v.is_paged_like(read.k),
        gathered=call.gathered,
        pdl=plan.pdl,
        biased=call.biased or call.k.scale is not None,
        masked=call.masked,
        reads_mask_early=call.mask is not None and config.warp_rows * config.block_k <= 512,
        drops=call.dropout is not None,
        is_lazy=is_lazy,
        max_offset=lazy_max_offset(like, two_levels)
        if is_lazy
        else max_offset_for(DTYPES[call.product_dtype]),
        two_levels=two_levels,
    )
