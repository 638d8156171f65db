"""Turns a call and its plan into the launches of `fwd_latent_sm90`."""

from torch import Tensor

from anyhead._kernels.common import arguments, pack_gqa_launch
from anyhead._kernels.common.arguments import DTYPES
from anyhead._kernels.common.kv_cache import cache_of
from anyhead._kernels.common.score_options import scoring_of
from anyhead._kernels.common.sm90.promotion import promotion_buffer
from anyhead._kernels.fwd_latent_sm90.config import FwdLatentSm90Config
from anyhead._kernels.fwd_latent_sm90.kernel import FwdLatentTraits, fwd_latent_sm90
from anyhead._kernels.small.dequantize import buffer_for, dequantizing
from anyhead._kernels.small.summarize_mask import without_summary
from anyhead._runtime import tma
from anyhead._runtime.compiler import Launch, pdl_options
from anyhead._runtime.gluon import GluonASTSource
from anyhead._runtime.ptx.hook import with_rewriters
from anyhead._runtime.ptx.operand_copies import without_operand_copies
from anyhead._runtime.ptx.tma_bursts import in_bursts
from anyhead._spec.call import Call
from anyhead._spec.plan import Loads, Plan
from anyhead._spec.promotion import forward_interval

_OPTIONS = (
    *with_rewriters(GluonASTSource, (without_operand_copies, in_bursts)),
    ("num_warps", 4),
    ("maxnreg", 168),
    *pdl_options(True),
)


def launches(call: Call, plan: Plan, out: Tensor, lse: Tensor | None) -> list[Launch]:
    config = plan.config
    assert isinstance(config, FwdLatentSm90Config)
    ctas, grid, output, before, after = pack_gqa_launch.tiling(call, plan, out, lse)
    k, masked, data = cache_of(call.k, use_alignment=False), call.mask is not None, call.k.data
    if plan.scratch_keys:
        buffer = buffer_for(call, call.k, plan.scratch_keys)
        data, before = buffer[..., : call.k.dim], [dequantizing(call, call.k, 0, buffer), *before]
    paged = plan.loads is Loads.PAGES
    run = min(call.k.run, config.block_k) if paged else config.block_k
    promote_every = forward_interval(call, plan, call.product_dtype)
    promoted = promotion_buffer(2 * ctas if promote_every else 0, call.v.dim // 2, data.device)
    given = (
        arguments.strided(call.q),
        tma.for_keys(data, data.shape[0], run, (0, 64))[0],
        tma.for_zeros(data, run, 64),
        k.pages,
        k.scales,
        arguments.sequences(call),
        scoring_of(call),
        without_summary(call, use_alignment=True) if masked else None,
        output,
        grid,
        promoted,
        FwdLatentTraits(
            k_dim=call.k.dim,
            v_dim=call.v.dim,
            dtype=DTYPES[call.product_dtype],
            stages=config.stages,
            run=run,
            page_is_run=data.shape[1] == run,
            paged=paged,
            biased=call.biased_without_mask or call.k.scale is not None,
            masked=masked,
            promote_every=promote_every,
        ),
    )
    return [
        *before,
        Launch(fwd_latent_sm90, ctas, given, _OPTIONS, (promoted,) if promote_every else ()),
        *after,
    ]
