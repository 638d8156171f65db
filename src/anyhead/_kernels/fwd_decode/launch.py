"""Turns a call and its plan into the launches of `fwd_decode`."""

from dataclasses import replace

from torch import Tensor

from anyhead._kernels.common import arguments, pack_gqa_launch
from anyhead._kernels.common.arguments import DTYPES
from anyhead._kernels.common.kv_cache import cache_of
from anyhead._kernels.common.pipeline.cp_async import row_layout
from anyhead._kernels.common.pipeline.tma_rows import stored_descriptors
from anyhead._kernels.common.score_options import scoring_of
from anyhead._kernels.common.staged_rows import STAGED_LOADERS
from anyhead._kernels.fwd_decode.config import FwdDecodeConfig
from anyhead._kernels.fwd_decode.kernel import FwdDecodeTraits, fwd_decode
from anyhead._kernels.small.summarize_mask import has_many_rows, without_summary
from anyhead._runtime.compiler import Launch
from anyhead._runtime.gluon import resident_options
from anyhead._spec.call import Call, Source
from anyhead._spec.plan import Plan
from anyhead._spec.promotion import forward_interval


def launches(call: Call, plan: Plan, out: Tensor, lse: Tensor | None) -> list[Launch]:
    config = plan.config
    assert isinstance(config, FwdDecodeConfig)
    ctas, grid, output, listing, after = pack_gqa_launch.tiling(call, plan, out, lse, together=config.heads)
    selection, before = pack_gqa_launch.selected_keys(call, plan)
    rows = replace(call, k=_side_by_side(call.k, config.heads), v=_side_by_side(call.v, config.heads))
    traits = _traits(call, rows, plan, config)
    # With long steps, the scan of even one row is much of a call's time.
    use_alignment = selection is None and (has_many_rows(call) or config.block_k > 32)
    given = (
        *stored_descriptors(rows, (traits.k,) if traits.v_in_k else (traits.k, traits.v), traits.run),
        arguments.strided(call.q),
        *(cache_of(x, use_alignment=False) for x in (rows.k, rows.v)),
        arguments.sequences(call),
        scoring_of(call),
        None if call.mask is None else without_summary(call, use_alignment),
        selection,
        output,
        grid,
        traits,
        *(STAGED_LOADERS[x.format.name] for x in (call.k, call.v)),
    )
    options = (
        *resident_options(config.warps, config.programs_per_processor, traits.pipeline_bytes),
        *pack_gqa_launch.spread_options(plan),
    )
    return [*before, *listing, Launch(fwd_decode, ctas, given, options), *after]


def _side_by_side(source: Source, heads: int) -> Source:
    """So many neighbouring heads as one."""
    return replace(source, data=source.data.unflatten(2, (-1, heads)).flatten(3)) if heads > 1 else source


def _traits(call: Call, rows: Call, plan: Plan, config: FwdDecodeConfig) -> FwdDecodeTraits:
    v_in_k = call.v.is_prefix_of(call.k)
    k, v = row_layout(call.k, rows.k), row_layout(call.v, rows.k if v_in_k else rows.v)
    v_start = 0 if v_in_k else config.block_k * k.pitch
    stage_bytes = v_start + config.block_k * v.pitch
    return FwdDecodeTraits(
        k=k,
        v=v,
        dtype=DTYPES[call.product_dtype],
        block_q=config.block_q,
        block_k=config.block_k,
        warps=config.warps,
        stages=config.stages,
        v_start=v_start,
        stage_bytes=stage_bytes,
        pipeline_bytes=config.stages * (stage_bytes + 16 * config.block_k),
        v_in_k=v_in_k,
        gathered=call.gathered,
        scattered=call.gathered or (bool(call.tables) and not plan.stored_by_tma),
        run=min(call.run, config.block_k) if plan.stored_by_tma else 0,
        tables=call.tables if plan.stored_by_tma else (),
        pdl=plan.pdl,
        biased=call.biased_without_mask or call.k.scale is not None,
        masked=call.mask is not None,
        warp_splits=config.has_warp_splits(call.v.dim),
        heads=config.heads,
        two_levels=forward_interval(call, plan, call.product_dtype) > 0,
    )
