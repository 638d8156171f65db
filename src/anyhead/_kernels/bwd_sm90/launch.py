"""Turns a call and its plan into the launches of `bwd_sm90`."""

from anyhead._kernels.bwd_portable.launch import launches_around
from anyhead._kernels.bwd_sm90.config import BwdSm90Config
from anyhead._kernels.bwd_sm90.kernel import bwd_sm90
from anyhead._kernels.bwd_sm90.producer import BwdSm90Traits
from anyhead._kernels.common.arguments import Head, strided
from anyhead._kernels.common.backward.operands import BwdInputs
from anyhead._kernels.common.backward.passes import Pair, pass_grid
from anyhead._kernels.common.backward.statistics import Statistics
from anyhead._kernels.common.scheduler.tiles import tile_count
from anyhead._kernels.common.sm90.promotion import promotion_buffer
from anyhead._kernels.common.sm90.registers import REGISTERS, at_launch
from anyhead._runtime.compiler import Launch
from anyhead._runtime.ptx.sm90 import REWRITTEN
from anyhead._runtime.tma import for_keys
from anyhead._spec.call import Call
from anyhead._spec.chunks import tma_edges
from anyhead._spec.gradients import Gradients, Upstream
from anyhead._spec.plan import BackwardPlan
from anyhead._spec.promotion import promotion_interval, terms_of


def launches(call: Call, plan: BackwardPlan, upstream: Upstream, wanted: Gradients) -> list[Launch]:
    return launches_around(_main_pass, call, plan, upstream, wanted)


def _main_pass(
    call: Call,
    plan: BackwardPlan,
    inputs: BwdInputs,
    statistics: Statistics,
    wanted: Gradients,
    which: str,
) -> Launch:
    config = plan.config_of(which)
    assert isinstance(config, BwdSm90Config)
    heads = [Head(x.dim, tma_edges(x.dim)) for x in (call.k, call.v)]
    held, streamed = (inputs.q, inputs.out_grad), (inputs.k, inputs.v)
    gradients, grid = (wanted.q, wanted.q), pass_grid(call, plan, which)
    if which != "q":
        held, streamed, gradients = streamed, held, (wanted.k, wanted.v)
    descriptors = [
        descriptor
        for pair, rows in ((held, 64), (streamed, config.block_k))
        for x, head in zip(pair, heads, strict=True)
        for descriptor in for_keys(x.data, max(len(x.data), call.batch), rows, head.edges)
    ]
    if which == "v":  # its gradient does not depend on V
        descriptors[3:6] = [None] * 3
    registers, producer_registers = REGISTERS[config.warpgroups]
    # Exponentials bound the keys' pass with narrow heads. With wide ones, a ping-pong gains nothing.
    ping_pongs_exp = which != "q" and config.warpgroups > 2
    traits = BwdSm90Traits(
        k=heads[0],
        v=heads[1],
        step=config.block_k,
        warpgroups=config.warpgroups,
        stages=config.stages,
        registers=registers,
        producer_registers=producer_registers,
        of_q="q" in which,
        of_k="k" in which,
        of_v="v" in which,
        promote_every=promotion_interval(terms_of(call, which), config.block_k, call.product_dtype),
        ping_pongs_mma=which == "q" or (not ping_pongs_exp and max(call.k.dim, call.v.dim) <= 96),
        ping_pongs_exp=ping_pongs_exp,
    )
    columns = sum(heads[name == "v"].edges[-1] for name in which)
    promoted = promotion_buffer(
        tile_count(grid) * config.warpgroups if traits.promote_every else 0, columns, call.q.device
    )
    given = (
        *descriptors,
        inputs.seqs,
        inputs.scoring,
        statistics,
        Pair(*map(strided, gradients)),
        promoted,
        grid,
        traits,
    )
    options = (*REWRITTEN, ("num_warps", 4), ("maxnreg", at_launch(config.warpgroups)))
    return Launch(bwd_sm90, tile_count(grid), given, options)
