"""Two warpgroups that share 64 keys, where one could not hold both dK and dV.

The first computes P and sums dV. The second computes dP, takes P from the first, and sums dK. Each thread
takes the very elements that its counterpart left.
"""

from typing import NamedTuple

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.pipeline.tma import (
    consumer_release,
    consumer_wait,
    make_tma_pipeline,
    producer_acquire,
    producer_pass_on,
)
from anyhead._kernels.common.sm90.wgmma import product_layout
from anyhead._runtime.gluon import gl, jit


class PStorage(NamedTuple):
    p: Value
    pipeline: Value


@jit
def allocate_p_storage(step: gl.constexpr):
    layout: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 4, [1, 0])
    return PStorage(gl.allocate_shared_memory(gl.float32, [64, step], layout), make_tma_pipeline(1, 1))


@jit
def give_p(storage, p, turn):
    stage = producer_acquire(storage.pipeline, turn)
    storage.p.store(p)
    producer_pass_on(storage.pipeline, stage)


@jit
def take_p(storage, turn):
    stage = consumer_wait(storage.pipeline, turn)
    p = storage.p.load(product_layout(storage.p.shape[1]))
    consumer_release(storage.pipeline, stage)
    return p


@jit
def own_sums(sums, place, traits: gl.constexpr):
    """A place in scratch space has dV's columns and then dK's. This passes over the other consumer's."""
    if traits.of_k and traits.is_paired:
        sums += (place + 1).to(gl.int64) * (64 * traits.v.edges[-1])
    elif traits.is_paired:
        sums += place.to(gl.int64) * (64 * traits.k.edges[-1])
    return sums
