"""Persistent, warp-specialised attention for many rows, and for batches that mix them with few.

Warp roles
    producer    it walks the tile scheduler or the work list, and loads each step. It is one warp if TMA
                brings K and V, and one or two warpgroups if it copies or converts their rows.
    consumers   two to four warpgroups, each with 64 of a tile's rows. A step is one block's Q·K and the
                previous block's P·V, across the ends of tiles too, so the pipeline never drains.

Buffers
    each stage  a work descriptor, a block of K with its part of the mask, and the previous step's V
    Q           one or two tiles. A tile's Q arrives on the barrier of its first step.
    raw stages  rows that wait to be converted; see `row_steps`

Who waits for whom
    The producer waits for a stage to be empty; and to load Q, for the last step that read that buffer.
    A consumer waits for the stage to be full, and then for its turn in the ping-pong.
    Under stream-K, a consumer that continues a tile waits for the previous CTA's fix-up.
    Only the producer waits for the kernels before. Consumers touch no global memory until their first step.
"""

from anyhead._kernels.common.pipeline.tma import make_tma_pipeline
from anyhead._kernels.common.sm90.tma_loads import chunk_buffers, matrices, present, swizzled_buffers
from anyhead._kernels.fwd_sm90.consumer import consume
from anyhead._kernels.fwd_sm90.layout import FwdSm90Storage, Sources
from anyhead._kernels.fwd_sm90.producer import produce
from anyhead._runtime.compat import with_functions
from anyhead._runtime.gluon import fence_async_shared, gl, jit


@jit
def _kv_buffers(descriptors, head: gl.constexpr, dtype: gl.constexpr, traits: gl.constexpr):
    if traits.by_row or traits.run > 0:
        chunks = ()
        for i in gl.static_range(len(head.edges) - 1):
            chunks += (
                swizzled_buffers(dtype, traits.stages, traits.block_k, head.edges[i + 1] - head.edges[i]),
            )
        return chunks
    else:
        return chunk_buffers(descriptors, traits.stages)


@jit
def _clear(q):
    """TMA never fills the rows that an odd pack leaves, and they too could make a warp raise its row max."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [16, 2], [4, 1], [1, 0])
    for index in gl.static_range(gl.constexpr(q[0].shape[0])):
        chunks = matrices(q, index)
        for i in gl.static_range(len(chunks)):
            chunks[i].store(gl.full([64, chunks[i].shape[1]], 0, q[0].dtype, layout))
    fence_async_shared()


@jit
def fwd_sm90(
    k_rows, v_rows, q0, q1, q2, k0, k1, k2, v0, v1, mask, blank, params, result,
    load_k: gl.constexpr, load_v: gl.constexpr, traits: gl.constexpr,
):  # fmt: skip
    """It takes `tma_rows`' two descriptors, then one for each chunk of Q, K and V, and the mask's."""
    params = with_functions(params)
    sources = Sources(
        present(q0, q1, q2),
        present(k0, k1, k2),
        present(v0, v1, None),
        present(mask, None, None),
        present(blank, None, None),
    )
    smem = FwdSm90Storage(
        chunk_buffers(sources.q, traits.q_stages * traits.warpgroups),
        _kv_buffers(sources.k, gl.constexpr(traits.k), q0.dtype, traits),
        _kv_buffers(sources.v, gl.constexpr(traits.v), q0.dtype, traits),
        chunk_buffers(sources.mask, traits.stages * traits.warpgroups),
        gl.allocate_shared_memory(gl.int32, [traits.stages, 32], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        make_tma_pipeline(traits.stages, traits.warpgroups),
    )
    if traits.odd_pack > 0:
        _clear(smem.q)
    # A partition's arguments must stand in the call itself, so each count has its own.
    first, second, third, fourth = gl.to_tensor(0), gl.to_tensor(1), gl.to_tensor(2), gl.to_tensor(3)
    if traits.warpgroups == 2:
        gl.warp_specialize(
            [
                (consume, (smem, params, result, first, traits)),
                (consume, (smem, params, result, second, traits)),
                (produce, (sources, smem, params, load_k, load_v, traits)),
            ],
            [4, traits.producer_warps],
            [traits.registers, traits.producer_registers],
        )
    elif traits.warpgroups == 3:
        gl.warp_specialize(
            [
                (consume, (smem, params, result, first, traits)),
                (consume, (smem, params, result, second, traits)),
                (consume, (smem, params, result, third, traits)),
                (produce, (sources, smem, params, load_k, load_v, traits)),
            ],
            [4, 4, 1],
            [traits.registers, traits.registers, traits.producer_registers],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (smem, params, result, first, traits)),
                (consume, (smem, params, result, second, traits)),
                (consume, (smem, params, result, third, traits)),
                (consume, (smem, params, result, fourth, traits)),
                (produce, (sources, smem, params, load_k, load_v, traits)),
            ],
            [4, 4, 4, 1],
            [traits.registers, traits.registers, traits.registers, traits.producer_registers],
        )
