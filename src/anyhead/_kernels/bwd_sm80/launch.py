"""Turns a call and its plan into the launches of `bwd_sm80`."""

from anyhead._kernels.bwd_portable.launch import launches_around
from anyhead._kernels.bwd_sm80.config import BwdSm80Config
from anyhead._kernels.bwd_sm80.kernel import BwdSm80Traits, bwd_sm80
from anyhead._kernels.common.arguments import DTYPES, strided
from anyhead._kernels.common.backward.operands import BwdInputs
from anyhead._kernels.common.backward.passes import Pair, pass_grid
from anyhead._kernels.common.backward.statistics import Statistics
from anyhead._kernels.common.scheduler.tiles import tile_count
from anyhead._kernels.common.sm80.loads import stream_of
from anyhead._kernels.common.sm80.products import Warps
from anyhead._runtime.compiler import Launch
from anyhead._runtime.gluon import resident_options
from anyhead._spec.call import Call, Source
from anyhead._spec.gradients import Gradients, Upstream
from anyhead._spec.plan import BackwardPlan, Multiply
from anyhead._spec.promotion import promotion_interval, terms_of


def launches(call: Call, plan: BackwardPlan, upstream: Upstream, wanted: Gradients) -> list[Launch]:
    return launches_around(_main_pass, call, plan, upstream, wanted)


def _main_pass(
    call: Call, plan: BackwardPlan, inputs: BwdInputs, statistics: Statistics, wanted: Gradients, which: str
) -> Launch:
    config, dtype, is_turing = plan.config_of(which), call.product_dtype, plan.multiply is Multiply.TURING
    assert isinstance(config, BwdSm80Config)
    streamed = (inputs.k, inputs.v) if which == "q" else (inputs.q, inputs.out_grad)
    k, v = (
        stream_of(Source(x.data, call.k.format, x.data.shape[3]), config.block_k, dtype, is_turing)
        for x in streamed
    )
    traits = BwdSm80Traits(
        Warps(config.warps, config.block_q // config.warps, DTYPES[dtype], is_turing),
        k,
        v,
        config.block_k,
        config.in_registers // 16,
        *config.buffers(k.dim, v.dim, which),
        of_q="q" in which,
        of_k="k" in which,
        of_v="v" in which,
        two_levels=promotion_interval(terms_of(call, which), 1, dtype) > 0,
    )
    gradients = Pair(*map(strided, (wanted.q, wanted.q) if which == "q" else (wanted.k, wanted.v)))
    grid = pass_grid(call, plan, which)
    options = resident_options(config.warps, config.programs_per_processor, traits.own_shared)
    return Launch(bwd_sm80, tile_count(grid), (inputs, statistics, gradients, grid, traits), options)
