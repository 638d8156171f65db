"""The main passes, with one CTA on each SM. `bwd_portable` describes the whole sequence of launches.

A tile of K and V is held while Q and dO stream past. Up to head size 128 that single pass gives dQ too. Wider
heads take a pass of their own for dQ, in which it is the other way round.

Warp roles
    producer    one warp, which draws the tiles, loads through TMA, and prepares the queries' statistics
    consumers   two or three warpgroups. Each holds 64 of the tile's rows, except that
                - a pair shares 64 keys whose heads are too wide for one (`pairs`)
                - in the single pass, the third may only multiply dQ (`dq_parts`)
    writers     in the single pass, as many warps as consumers, which add the parts of dQ to global memory

Buffers
    each held stage  the rows that are held
    each stage       a step's descriptor and rows, their statistics if they are queries, and the mask's block
    single pass      dS, for all the tile's keys; and the parts of dQ that wait for their writer
    a pair           P

Who waits for whom
    The producer waits for a stage to be empty. A consumer waits for it to be full, and in the pass for dQ
    for its turn in a ping-pong. `dq_parts` and `pairs` have the rest.
    A CTA waits only for tiles that were drawn before its own, and whoever drew those is running. So the
    launch ends however few SMs it gets.
"""

from anyhead._kernels.bwd_sm90.dq_parts import allocate_dq_storage, consume_ds, write
from anyhead._kernels.bwd_sm90.keys import consume_keys
from anyhead._kernels.bwd_sm90.layout import BwdStorage
from anyhead._kernels.bwd_sm90.pairs import allocate_p_storage
from anyhead._kernels.bwd_sm90.producer import produce
from anyhead._kernels.bwd_sm90.queries import consume_queries
from anyhead._kernels.common.backward.passes import Pair
from anyhead._kernels.common.pipeline.tma import make_tma_pipeline
from anyhead._kernels.common.sm90.tma_loads import chunk_buffers, present
from anyhead._runtime.compat import with_functions
from anyhead._runtime.gluon import gl, jit


@jit
def _consume(smem, passed, params, warpgroup, traits: gl.constexpr):
    if traits.holds_queries:
        consume_queries(smem, params, warpgroup, traits)
    elif traits.of_k or traits.of_v:
        consume_keys(smem, passed, params, warpgroup, traits)
    else:
        consume_ds(smem, passed, traits)


@jit
def bwd_sm90(a0, a1, a2, b0, b1, b2, c0, c1, c2, d0, d1, d2, mask, params, traits: gl.constexpr):
    """It takes TMA descriptors: for the chunks of two held tensors and two that stream, and for the mask."""
    params = with_functions(params)
    held = Pair(present(a0, a1, a2), present(b0, b1, b2))
    streamed, masks = Pair(present(c0, c1, c2), present(d0, d1, d2)), present(mask, None, None)
    count: gl.constexpr = traits.held_stages * traits.warpgroups
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    smem = BwdStorage(
        Pair(chunk_buffers(held.k, count), chunk_buffers(held.v, count)),
        Pair(chunk_buffers(streamed.k, traits.stages), chunk_buffers(streamed.v, traits.stages)),
        chunk_buffers(masks, traits.stages * traits.warpgroups),
        gl.allocate_shared_memory(gl.float32, [traits.statistics * traits.stages, traits.step], plain),
        gl.allocate_shared_memory(gl.int32, [traits.stages, 32], plain),
        make_tma_pipeline(traits.held_stages, traits.consumers),
        make_tma_pipeline(traits.stages, traits.consumers),
    )
    dq = allocate_dq_storage(a0.dtype, traits) if traits.ds_stages > 0 else ()
    # What the consumers pass to one another.
    passed = allocate_p_storage(traits.step) if traits.is_paired else dq
    # Both of a pair hold the first 64 rows.
    first, second, third = gl.to_tensor(0), gl.to_tensor(1 - traits.is_paired), gl.to_tensor(2)
    many: gl.constexpr = traits.registers
    few: gl.constexpr = traits.producer_registers
    # A partition's arguments must stand in the call itself, so each count has its own.
    if traits.consumers == 2:
        of_first: gl.constexpr = traits.of_consumer(0)
        of_second: gl.constexpr = traits.of_consumer(1)
        gl.warp_specialize(
            [
                (_consume, (smem, passed, params, first, of_first)),
                (_consume, (smem, passed, params, second, of_second)),
                (produce, (held, streamed, masks, smem, params, traits)),
                (write, (dq, params, first, traits)),
                (write, (dq, params, second, traits)),
            ],
            [4, 1, 1, 1],
            [many, few, few, few],
        )
    else:
        of_third: gl.constexpr = traits.of_consumer(2)
        gl.warp_specialize(
            [
                (_consume, (smem, dq, params, first, traits)),
                (_consume, (smem, dq, params, second, traits)),
                (_consume, (smem, dq, params, third, of_third)),
                (produce, (held, streamed, masks, smem, params, traits)),
                (write, (dq, params, first, traits)),
                (write, (dq, params, second, traits)),
                (write, (dq, params, third, traits)),
            ],
            [4, 4, 1, 1, 1, 1],
            [many, traits.third_registers, few, few, few, few],
        )
