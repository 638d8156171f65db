from anyhead._kernels.bwd_portable.blocks import Inputs
from anyhead._kernels.bwd_sm90.kernel import hopper_gradients
from anyhead._kernels.bwd_sm90.producer import Pair, Shape
from anyhead._kernels.common.arguments import Head, strided
from anyhead._kernels.common.backward.statistics import Statistics
from anyhead._kernels.common.backward.tiles import key_tiles, query_tiles, terms_of
from anyhead._kernels.common.sm90.promotion import parking_lot
from anyhead._kernels.common.sm90.registers import REGISTERS, at_launch
from anyhead._runtime.compiler import Launch
from anyhead._runtime.ptx.sm90 import REWRITTEN
from anyhead._runtime.tma import for_keys
from anyhead._spec.call import Call
from anyhead._spec.chunks import tma_edges
from anyhead._spec.gradients import Gradients
from anyhead._spec.plan import HopperConfig
from anyhead._spec.promotion import stretch_blocks


def on_hopper(
    call: Call, config: HopperConfig, inputs: Inputs, statistics: Statistics, wanted: Gradients, which: str
) -> Launch:
    heads = [Head(x.dim, tma_edges(x.dim)) for x in (call.k, call.v)]
    held, streamed = (inputs.q, inputs.out_grad), (inputs.k, inputs.v)
    gradients, (slots, planes) = (wanted.q, wanted.q), query_tiles(call, config.block_q)
    if which != "q":
        held, streamed = streamed, held
        gradients, (slots, planes) = (wanted.k, wanted.v), key_tiles(call, config.block_q)
    descriptors = [
        descriptor
        for pair, rows in ((held, 64), (streamed, config.block_k))
        for x, head in zip(pair, heads, strict=True)
        for descriptor in for_keys(x.data, max(len(x.data), call.batch), rows, head.edges)
    ]
    if which == "v":  # its gradient does not depend on V
        descriptors[3:6] = [None] * 3
    registers, producer_registers = REGISTERS[config.warpgroups]
    # Exponentials bound the keys' pass with narrow heads. With wide ones, it gains nothing by turns.
    weighs_in_turn = which != "q" and config.warpgroups > 2
    shape = Shape(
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
        stretch=stretch_blocks(terms_of(call, which), config.block_k, call.product_dtype),
        multiplies_in_turn=which == "q" or (not weighs_in_turn and max(call.k.dim, call.v.dim) <= 96),
        weighs_in_turn=weighs_in_turn,
    )
    columns = sum(heads[name == "v"].edges[-1] for name in which)
    lot = parking_lot(slots * planes * config.warpgroups if shape.stretch else 0, columns, call.q.device)
    given = (
        *descriptors,
        inputs.seqs,
        inputs.scoring,
        statistics,
        Pair(*map(strided, gradients)),
        lot,
        slots,
        shape,
    )
    options = (*REWRITTEN, ("num_warps", 4), ("maxnreg", at_launch(config.warpgroups)))
    return Launch(hopper_gradients, slots * planes, given, options)
