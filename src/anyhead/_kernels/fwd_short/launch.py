"""Turns a call and its plan into the launch of `fwd_short`."""

from torch import Tensor

from anyhead._kernels.common import arguments
from anyhead._kernels.common.arguments import DTYPES, Head, max_offset_for
from anyhead._kernels.common.portable_options import compiler_options
from anyhead._kernels.common.score_options import scoring_of
from anyhead._kernels.fwd_short.kernel import FwdShortTraits, fwd_short
from anyhead._kernels.small.summarize_mask import without_summary
from anyhead._runtime.compiler import Launch, pdl_options
from anyhead._spec.call import Call
from anyhead._spec.chunks import cdiv, chunk_edges, padded
from anyhead._spec.plan import Plan, PortableConfig


def launches(call: Call, plan: Plan, out: Tensor, lse: Tensor | None) -> list[Launch]:
    config, dtype, heads = plan.config, DTYPES[call.product_dtype], call.q.shape[2]
    assert isinstance(config, PortableConfig)
    traits = FwdShortTraits(
        k=Head(call.k.dim, chunk_edges(call.k.dim)),
        v=Head(call.v.dim, chunk_edges(call.v.dim)),
        dtype=dtype,
        block_q=config.block_q,
        block_k=config.block_k,
        pdl=plan.pdl,
        biased=call.biased,
        masked=call.masked,
        max_offset=max_offset_for(dtype),
    )
    mask = without_summary(call) if call.masked else None
    step = min(padded(cdiv(plan.persistent_ctas, heads), mask.batches if mask else 1), call.batch)
    given = (
        *map(arguments.strided, (call.q, call.k.data, call.v.data)),
        arguments.sequences(call),
        scoring_of(call),
        mask,
        arguments.result(call, out, lse),
        step,
        traits,
    )
    options = (("num_warps", config.warps), ("num_stages", config.stages), *pdl_options(plan.pdl))
    return [Launch(fwd_short, step * heads, given, options + compiler_options(call, plan.multiply))]
