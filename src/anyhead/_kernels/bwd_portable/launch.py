"""Turns a call and its plan into the launches of `bwd_portable`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from anyhead._kernels.bwd_portable.dcaptured import (
    ROUNDED_AT_ONCE,
    CapturedSums,
    bwd_portable_dcaptured,
    bwd_round_captured,
)
from anyhead._kernels.bwd_portable.dkv import bwd_portable_dkv
from anyhead._kernels.bwd_portable.dmask import bwd_portable_dmask
from anyhead._kernels.bwd_portable.dq import bwd_portable_dq
from anyhead._kernels.bwd_portable.dslopes import bwd_portable_dslopes
from anyhead._kernels.bwd_portable.finish import bwd_finish_dkv, bwd_finish_dq, bwd_round_dq
from anyhead._kernels.common import arguments
from anyhead._kernels.common.arguments import DTYPES, Head, Strided, optional, strided
from anyhead._kernels.common.backward.blocks import BwdPortableTraits
from anyhead._kernels.common.backward.operands import BwdInputs
from anyhead._kernels.common.backward.preprocess import bwd_preprocess
from anyhead._kernels.common.backward.single_pass import SinglePass
from anyhead._kernels.common.backward.statistics import Statistics
from anyhead._kernels.common.block_range import SUMMARY_BLOCK
from anyhead._kernels.common.mods.source import Inliner
from anyhead._kernels.common.portable_options import compiler_options, fusion_options
from anyhead._kernels.common.scheduler.tiles import key_grid, query_grid, tile_count
from anyhead._kernels.common.score_options import scoring_of
from anyhead._kernels.small.summarize_block_mask import with_summary_of_kinds
from anyhead._kernels.small.summarize_mask import with_entries
from anyhead._runtime.compiler import CompileOptions, Launch, Stride
from anyhead._spec.call import Call, is_aligned
from anyhead._spec.chunks import cdiv, chunk_edges, power_of_two_above
from anyhead._spec.gradients import Gradients, Upstream
from anyhead._spec.plan import BackwardPlan, Multiply, PortableConfig
from anyhead._spec.promotion import promotion_interval, terms_of

_ROWS_OF_A_DELTA_PROGRAM = 32
_TOLERATED_ROUNDINGS = 1.5  # of dQ, through a delta; 1 would redo many tiles of peaked rows


MainPass = Callable[[Call, BackwardPlan, BwdInputs, Statistics, Gradients, str], Launch]


def launches(call: Call, plan: BackwardPlan, upstream: Upstream, wanted: Gradients) -> list[Launch]:
    return launches_around(_main_pass, call, plan, upstream, wanted)


def launches_around(
    main_pass: MainPass,
    call: Call,
    plan: BackwardPlan,
    upstream: Upstream,
    wanted: Gradients,
    single: SinglePass | None = None,
) -> list[Launch]:
    """The whole backward pass. Another kernel may take its main passes, or make a `single` one."""
    inputs, before = inputs_of(call, plan, upstream)
    statistics, scratch = statistics_of(call, upstream, wanted)
    head = Head(call.v.dim, (0, min(power_of_two_above(call.v.dim), 128)))
    constants = (head, _ROWS_OF_A_DELTA_PROGRAM, call.batch_invariant, single is not None and call.biased)
    grid = query_grid(call, call.q.shape[2], 1, _ROWS_OF_A_DELTA_PROGRAM)
    estimating = Launch(
        bwd_preprocess,
        tile_count(grid),
        (_in_rows(upstream.out), inputs.out_grad, statistics, single, inputs.seqs, grid, *constants),
        fusion_options(call),
        (scratch,),
    )
    tolerance = _TOLERATED_ROUNDINGS * torch.finfo(call.q.dtype).eps / 2
    if single is None:
        repairing = [_for_queries(call, plan, inputs, statistics, wanted, tolerance)]
    else:
        repairing = _after_single_pass(call, plan, inputs, statistics, wanted, tolerance, single)
    main = [main_pass(call, plan, inputs, statistics, wanted, which) for which in plan.passes]
    rest = [] if wanted.mask is None else [_for_mask(call, plan, inputs, statistics, wanted.mask)]
    if wanted.slopes is not None:
        rest.append(_for_slopes(call, plan, inputs, statistics, wanted.slopes))
    rest += _for_captured(call, plan, inputs, statistics, wanted)
    return [*before, estimating, *main, *repairing, *rest]


def inputs_of(call: Call, plan: BackwardPlan, upstream: Upstream) -> tuple[BwdInputs, list[Launch]]:
    """With the launches that a BlockMask needs first."""
    out_grad, size = upstream.out_grad, SUMMARY_BLOCK.value
    widest = max(size, plan.keys.block_k)
    if call.block_mask is None or call.gathered:
        mask, before = with_entries(call, widest, True, False)
    else:
        mask, before = with_summary_of_kinds(call, size, size, widest, False)
    if not is_aligned(out_grad):
        out_grad = out_grad.clone(memory_format=torch.contiguous_format)
    return BwdInputs(
        _in_rows(call.q),
        _in_rows(call.k.data),
        _in_rows(call.v.data),
        _in_rows(out_grad),
        arguments.sequences(call),
        scoring_of(call, with_derivative=True)._replace(mask_gains=None),
        mask,
        call.dropout,
    ), before


def statistics_of(call: Call, upstream: Upstream, wanted: Gradients) -> tuple[Statistics, Tensor]:
    """With the scratch space in which most of them lie."""
    lse_grads, sinks = (optional(x, torch.float32, call.q.device) for x in (upstream.lse_grad, call.sinks))
    shifts, factors, spreads, units, key_units = scratch = upstream.lse.new_empty(5, upstream.lse.numel())
    deltas, corrections = wanted.deltas
    return Statistics(
        upstream.lse.contiguous(), lse_grads, sinks, int(upstream.is_part), shifts, factors, deltas,
        corrections, spreads, units, key_units.view(torch.int32),
    ), scratch  # fmt: skip


def _for_queries(
    call: Call,
    plan: BackwardPlan,
    inputs: BwdInputs,
    statistics: Statistics,
    wanted: Gradients,
    tolerance: float,
) -> Launch:
    traits, options = compiled_as(call, plan.queries, plan.multiply, terms_of(call, "q"))
    traits = replace(traits, cleans=tolerance > 0 and call.has_window and not call.may_hide_rows)
    grid = query_grid(call, call.q.shape[2], 1, traits.block_q, _slices(traits.k))
    given = (inputs, statistics, strided(wanted.q), grid, tolerance, traits)
    return Launch(bwd_portable_dq, tile_count(grid), given, options)


def _after_single_pass(
    call: Call,
    plan: BackwardPlan,
    inputs: BwdInputs,
    statistics: Statistics,
    wanted: Gradients,
    tolerance: float,
    single: SinglePass,
) -> list[Launch]:
    """A hidden NaN spoils that pass. These find it out, and load the rows again without it."""
    of_q, q_options = compiled_as(call, plan.queries, plan.multiply, terms_of(call, "q"))
    of_kv, kv_options = compiled_as(call, plan.keys, plan.multiply, terms_of(call, "kv"))
    queries, keys = query_grid(call, call.q.shape[2], 1, of_q.block_q), key_grid(call, of_kv.block_k)
    q_grad, k_grad, v_grad = map(strided, (wanted.q, wanted.k, wanted.v))
    cleaning_q = replace(of_q, cleans=call.has_window or call.masked)
    cleaning_kv, few = replace(of_kv, cleans=call.may_hide_rows), 2 * plan.processors
    for_q = (inputs, statistics, single, q_grad, queries, tolerance, cleaning_q)
    for_kv = (inputs, statistics, single, k_grad, v_grad, keys, cleaning_kv)
    return [
        Launch(bwd_round_dq, tile_count(queries), (inputs, single, q_grad, queries, of_q)),
        Launch(bwd_finish_dq, min(tile_count(queries), few), for_q, q_options),
        Launch(bwd_finish_dkv, min(tile_count(keys), few), for_kv, kv_options),
    ]


def _main_pass(
    call: Call, plan: BackwardPlan, inputs: BwdInputs, statistics: Statistics, wanted: Gradients, which: str
) -> Launch:
    if which == "q":
        return _for_queries(call, plan, inputs, statistics, wanted, 0.0)
    config = plan.config_of(which)
    assert isinstance(config, PortableConfig)
    traits, options = compiled_as(call, config, plan.multiply, terms_of(call, which))
    grid = key_grid(call, traits.block_k, max(_slices(traits.k), _slices(traits.v)))
    given = (
        inputs,
        statistics,
        strided(wanted.k),
        strided(wanted.v),
        grid,
        traits,
        "k" in which,
        "v" in which,
    )
    return Launch(bwd_portable_dkv, tile_count(grid), given, options)


def _for_mask(
    call: Call, plan: BackwardPlan, inputs: BwdInputs, statistics: Statistics, gradient: Tensor
) -> Launch:
    traits, options = _for_logits(call, plan)
    batches, heads, tokens, keys = gradient.shape
    programs = batches * heads * cdiv(tokens, traits.block_q) * cdiv(keys, traits.block_k)
    return Launch(
        bwd_portable_dmask, programs, (inputs, statistics, gradient, batches, heads, tokens, traits), options
    )


def _for_slopes(
    call: Call, plan: BackwardPlan, inputs: BwdInputs, statistics: Statistics, gradient: Tensor
) -> Launch:
    traits, options = _for_logits(call, plan)
    grid = query_grid(call, call.q.shape[2], 1, traits.block_q)
    return Launch(
        bwd_portable_dslopes, tile_count(grid), (inputs, statistics, gradient, grid, traits), options
    )


def _for_captured(
    call: Call, plan: BackwardPlan, inputs: BwdInputs, statistics: Statistics, wanted: Gradients
) -> list[Launch]:
    mod = call.score_mod
    pairs = [(read, wanted.captured[read.tensor]) for read in mod.reads] if mod else []
    reads = [(read, x) for read, x in pairs if x is not None and x.numel() and read.derivative is not None]
    if mod is None or not reads:
        return []
    inliner, (traits, options) = Inliner(call, mod), _for_logits(call, plan)
    nodes: list[Any] = [x for read, _ in reads for x in (read.derivative, read.element, read.ok)]
    function = inliner.function_for("(" + "({}, {}, {}), " * len(reads) + ")", nodes)
    sums = tuple(x.new_zeros(x.numel(), dtype=torch.int64) for _, x in reads)
    bounds, furthers = call.q.new_zeros(len(reads), dtype=torch.int32), torch.empty_like(statistics.shifts)
    gain = 2.0**62 / len(furthers)
    to = CapturedSums(function, inliner.arguments, sums, bounds, gain, furthers)
    grid = query_grid(call, call.q.shape[2], 1, traits.block_q)
    bounding, adding = (
        Launch(
            bwd_portable_dcaptured, tile_count(grid), (inputs, statistics, to, grid, adds, traits), options
        )
        for adds in (False, True)
    )
    rounding = (
        Launch(
            bwd_round_captured,
            cdiv(len(own), ROUNDED_AT_ONCE.value),
            (own, bounds, i, gain, x.view(-1), Stride(len(own))),
        )
        for i, (own, (_, x)) in enumerate(zip(sums, reads, strict=True))
    )
    return [bounding._replace(scratch=(furthers,), cleared=(*sums, bounds)), adding, *rounding]


def _for_logits(call: Call, plan: BackwardPlan) -> tuple[BwdPortableTraits, CompileOptions]:
    traits, options = compiled_as(call, plan.mask, plan.multiply, 0)
    return replace(traits, cleans=plan.is_single and call.may_hide_rows), options


def _in_rows(tensor: Tensor) -> Strided:
    """The kernels take only contiguous rows."""
    return strided(tensor if tensor.stride(3) == 1 else tensor.contiguous())._replace(column_stride=None)


def _slices(head: Head) -> int:
    return cdiv(head.dim, head.edges[-1])


def compiled_as(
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
        dtype=DTYPES[dtype],
        block_q=config.block_q,
        block_k=config.block_k,
        split_fp32=multiply is Multiply.SPLIT_FP32,
        biased=call.biased,
        masked=call.masked,
        skips=call.block_mask is not None,
        drops=call.dropout is not None,
        invariant=call.batch_invariant,
        two_levels=call.batch_invariant or promotion_interval(terms, 1, dtype) > 0,
        cleans=False,
    )
    options = (("num_warps", config.warps), ("num_stages", config.stages))
    return traits, options + compiler_options(call, multiply)
