from dataclasses import replace

import torch
from torch import Tensor

from anyhead._kernels.bwd_portable.blocks import BwdInputs, BwdPortableTraits
from anyhead._kernels.bwd_portable.dkv import bwd_portable_dkv
from anyhead._kernels.bwd_portable.dmask import bwd_portable_dmask
from anyhead._kernels.bwd_portable.dq import bwd_portable_dq
from anyhead._kernels.common import arguments, pack_gqa_launch
from anyhead._kernels.common.arguments import Head, Strided, optional, strided
from anyhead._kernels.common.backward.statistics import Statistics, bwd_preprocess
from anyhead._kernels.common.backward.tiles import key_tiles, query_tiles, terms_of
from anyhead._kernels.fwd_portable.launch import compiler_options, fusion_options
from anyhead._kernels.small.block_summary import launch as masks
from anyhead._runtime.compiler import CompileOptions, Launch
from anyhead._spec.call import UNBOUNDED, Call, is_aligned, same_start
from anyhead._spec.chunks import cdiv, chunk_edges, power_of_two_above
from anyhead._spec.gradients import Gradients, Upstream
from anyhead._spec.plan import BackwardPlan, Multiply, PortableConfig
from anyhead._spec.promotion import promotion_interval

_ROWS_OF_A_DELTA_PROGRAM = 32
_LARGE = 2.0**15  # stands in for infinity
_TOLERATED_ROUNDINGS = 1.5  # of Q's gradient, through a delta; 1 would redo many tiles of peaked rows


def launches(call: Call, plan: BackwardPlan, upstream: Upstream, wanted: Gradients) -> list[Launch]:
    device, (batch, q_len, heads, _) = call.q.device, call.q.shape
    out_grad = upstream.out_grad
    if not is_aligned(out_grad):
        out_grad = out_grad.clone(memory_format=torch.contiguous_format)
    q, k, v = call.q, call.k.data, call.v.data
    if _may_hide_rows(call):  # 0 times NaN is NaN. One that is not hidden still reaches the deltas
        q, k, v = (x.nan_to_num(0, _LARGE, -_LARGE) for x in (q, k, v))
    inputs = BwdInputs(
        _in_rows(q),
        _in_rows(k),
        _in_rows(v),
        _in_rows(out_grad),
        arguments.sequences(call),
        arguments.scoring(call),
        None if call.mask is None else masks.without_summary(call, use_alignment=True),
        call.dropout,
    )
    lse, lse_grad, sinks = (
        optional(x, torch.float32, device) for x in (upstream.lse, upstream.lse_grad, call.sinks)
    )
    shifts, factors, spreads, units, key_units = upstream.lse.new_empty(5, upstream.lse.numel())
    deltas, corrections = wanted.deltas
    statistics = Statistics(
        lse, lse_grad, sinks, int(upstream.is_part),
        shifts, factors, deltas, corrections, spreads, units, key_units.view(torch.int32),
    )  # fmt: skip
    head = Head(call.v.dim, (0, min(power_of_two_above(call.v.dim), 128)))
    constants = (head, _ROWS_OF_A_DELTA_PROGRAM, call.batch_invariant)
    estimating = Launch(
        bwd_preprocess,
        batch * heads * cdiv(q_len, _ROWS_OF_A_DELTA_PROGRAM),
        (_in_rows(upstream.out), inputs.out_grad, statistics, q_len, heads, *constants),
        fusion_options(call),
    )
    tolerance = _TOLERATED_ROUNDINGS * torch.finfo(call.q.dtype).eps / 2
    repairing = _for_queries(call, plan, inputs, statistics, wanted, tolerance)
    if plan.hopper:
        from anyhead._kernels.bwd_sm90.launch import on_hopper  # only this needs Gluon

        main = [
            on_hopper(call, config, inputs, statistics, wanted, which)
            for config, which in zip(plan.hopper, plan.passes, strict=True)
        ]
    else:
        main = [_for_queries(call, plan, inputs, statistics, wanted, 0.0)]
        main += [_for_keys(call, plan, inputs, statistics, wanted, which) for which in plan.passes[1:]]
    rest = [] if wanted.mask is None else [_for_mask(call, plan, inputs, statistics, wanted.mask)]
    return [estimating, *main, repairing, *rest]


def _has_window(call: Call) -> bool:
    return min(call.left, call.right) < UNBOUNDED


def _may_hide_rows(call: Call) -> bool:
    """Whether a key may be hidden from all queries, or a query from all keys, other than by the lengths."""
    packing, offset = call.packing, call.q_offset
    is_own_key_seen = (  # by each query
        call.q.shape[1] == call.k.length
        and call.kv_lens is None
        and (offset is None or (isinstance(offset, int) and offset == 0))
        and (packing is None or same_start(packing.q_starts, packing.kv_starts))
    )
    return call.mask is not None or (_has_window(call) and not is_own_key_seen)


def _for_queries(
    call: Call,
    plan: BackwardPlan,
    inputs: BwdInputs,
    statistics: Statistics,
    wanted: Gradients,
    tolerance: float,
) -> Launch:
    traits, options = _compiled_as(call, plan.queries, plan.multiply, terms_of(call, "q"))
    traits = replace(traits, cleans=tolerance > 0 and _has_window(call) and not _may_hide_rows(call))
    m_tiles, planes = query_tiles(call, traits.block_q)
    given = (inputs, statistics, strided(wanted.q), m_tiles, tolerance, traits)
    return Launch(bwd_portable_dq, m_tiles * planes * _slices(traits.k), given, options)


def _for_keys(
    call: Call, plan: BackwardPlan, inputs: BwdInputs, statistics: Statistics, wanted: Gradients, which: str
) -> Launch:
    traits, options = _compiled_as(call, plan.keys, plan.multiply, terms_of(call, which))
    (m_tiles, planes), slices = key_tiles(call, traits.block_k), max(_slices(traits.k), _slices(traits.v))
    gradients = strided(wanted.k), strided(wanted.v)
    given = (inputs, statistics, *gradients, m_tiles, slices, traits, "k" in which, "v" in which)
    return Launch(bwd_portable_dkv, m_tiles * planes * slices, given, options)


def _for_mask(
    call: Call, plan: BackwardPlan, inputs: BwdInputs, statistics: Statistics, gradient: Tensor
) -> Launch:
    traits, options = _compiled_as(call, plan.mask, plan.multiply, 0)
    batches, heads, tokens, keys = gradient.shape
    programs = batches * heads * cdiv(tokens, traits.block_q) * cdiv(keys, traits.block_k)
    return Launch(
        bwd_portable_dmask, programs, (inputs, statistics, gradient, batches, heads, tokens, traits), options
    )


def _in_rows(tensor: Tensor) -> Strided:
    """The kernels take only contiguous rows."""
    return strided(tensor if tensor.stride(3) == 1 else tensor.contiguous())._replace(column_stride=None)


def _slices(head: Head) -> int:
    return cdiv(head.dim, head.edges[-1])


def _compiled_as(
    call: Call, config: PortableConfig, multiply: Multiply, terms: int
) -> tuple[BwdPortableTraits, CompileOptions]:
    k, v = (
        Head(dim, (0, width) if width else chunk_edges(dim))
        for dim, width in ((call.k.dim, config.k_slice), (call.v.dim, config.v_slice))
    )
    dtype = torch.float32 if multiply.in_fp32 else call.product_dtype
    traits = BwdPortableTraits(
        k=k,
        v=v,
        dtype=pack_gqa_launch.DTYPES[dtype],
        block_q=config.block_q,
        block_k=config.block_k,
        split_fp32=multiply is Multiply.SPLIT_FP32,
        biased=call.biased,
        masked=call.mask is not None,
        drops=call.dropout is not None,
        invariant=call.batch_invariant,
        two_levels=call.batch_invariant or promotion_interval(terms, 1, dtype) > 0,
        cleans=False,
    )
    options = (("num_warps", config.warps), ("num_stages", config.stages))
    return traits, options + compiler_options(call, multiply)
