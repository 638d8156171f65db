"""Turns a call and its plan into the launches of `fwd_portable`."""

import torch
from torch import Tensor

from anyhead._kernels.common import pack_gqa_launch
from anyhead._kernels.common.arguments import DTYPES, Head, max_offset_for
from anyhead._kernels.common.eight_bits import KEYS_OF_A_BLOCK
from anyhead._kernels.common.loaders import LOADERS
from anyhead._kernels.common.portable_options import compiler_options
from anyhead._kernels.common.score_options import scoring_of
from anyhead._kernels.fwd_portable.kernel import FwdPortableTraits, fwd_portable
from anyhead._kernels.small.quantize_operands import quantized
from anyhead._kernels.small.summarize_mask import has_many_rows
from anyhead._runtime import compat
from anyhead._runtime.compiler import Launch
from anyhead._runtime.ptx.fences import without_repeated_fences
from anyhead._runtime.ptx.hook import with_rewriters
from anyhead._spec.call import Call
from anyhead._spec.chunks import cdiv, chunk_edges
from anyhead._spec.plan import Multiply, Plan, PortableConfig
from anyhead._spec.promotion import forward_interval

_TOKENS_PER_SUMMARY_BLOCK = 16
_FEWER_FENCES = with_rewriters(compat.TRITON_SOURCE, (without_repeated_fences,))


def launches(call: Call, plan: Plan, out: Tensor, lse: Tensor | None) -> list[Launch]:
    config = plan.config
    assert isinstance(config, PortableConfig)
    quantizing: list[Launch] = []
    if plan.eight_bits:
        call, _, quantizing = quantized(call, KEYS_OF_A_BLOCK.value, False, plan.pdl)
    traits = _traits(call, plan, config)
    programs, grid, output, listing, after = pack_gqa_launch.tiling(
        call, plan, out, lse, cdiv(call.v.dim, traits.v.edges[-1])
    )
    aligned = config.block_q > 32 and has_many_rows(call)  # a small tile reads little of it too
    mask, selection, before = pack_gqa_launch.keys_to_skip(call, plan, _TOKENS_PER_SUMMARY_BLOCK, aligned)
    loaders = (LOADERS[x.format.name] for x in (call.k, call.v))
    given = (
        *pack_gqa_launch.operands(call),
        scoring_of(call),
        mask,
        selection,
        call.dropout,
        output,
        grid,
        traits,
        *loaders,
    )
    options = (
        ("num_warps", config.warps),
        ("num_stages", config.stages),
        *pack_gqa_launch.spread_options(plan),
    )
    options += _FEWER_FENCES if plan.drops_fences else ()
    return [
        *quantizing,
        *before,
        *listing,
        Launch(fwd_portable, programs, given, options + compiler_options(call, plan.multiply)),
        *after,
    ]


def _traits(call: Call, plan: Plan, config: PortableConfig) -> FwdPortableTraits:
    k, v = call.k, call.v
    v_in_k = v.is_prefix_of(k) and not config.k_slice and not config.v_slice
    step = config.head_step
    k_edges = (0, config.k_slice) if config.k_slice else chunk_edges(k.dim, v.dim if v_in_k else 0, step)
    v_edges = (0, config.v_slice) if config.v_slice else chunk_edges(v.dim, 0, step)
    block_span = max(k.data.stride(1), v.data.stride(1)) * config.block_k
    dtype = torch.float32 if plan.multiply.in_fp32 else call.product_dtype
    return FwdPortableTraits(
        q=Head(k.dim, k_edges),
        k=Head(k.dim, k_edges, k.format.block, k.format.block_bytes // 2),
        v=Head(v.dim, v_edges, v.format.block, v.format.block_bytes // 2),
        dtype=DTYPES[dtype],
        eight_bits=plan.eight_bits,
        block_q=config.block_q,
        block_k=config.block_k,
        v_in_k=v_in_k,
        narrow_steps=block_span < 2**31 and not call.gathered,
        biased=call.biased or k.scale is not None,
        masked=call.masked,
        has_entries=call.mask is not None,
        drops=call.dropout is not None,
        split_fp32=plan.multiply is Multiply.SPLIT_FP32,
        pdl=plan.pdl,
        invariant=call.batch_invariant,
        max_offset=max_offset_for(DTYPES[call.product_dtype]),  # `tile` too must keep bf16's range
        promote_every=forward_interval(call, plan, dtype),
    )
