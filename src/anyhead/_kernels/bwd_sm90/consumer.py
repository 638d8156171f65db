"""What a consumer warpgroup does alike in every pass."""

from anyhead._kernels.bwd_sm90.layout import IDLE, flags_of
from anyhead._kernels.bwd_sm90.pairs import own_sums
from anyhead._kernels.common.arithmetic import uniform
from anyhead._kernels.common.lanes import lane_layout
from anyhead._kernels.common.pipeline.tma import consumer_release, consumer_wait
from anyhead._kernels.common.sm90.promotion import promote, with_promoted
from anyhead._kernels.common.sm90.wgmma import row_numbers, start_accumulating
from anyhead._runtime.gluon import gl, jit, warpgroup_mma_wait


@jit
def await_step(smem, count):
    """Its stage and its descriptor."""
    stage = consumer_wait(smem.pipeline, uniform(count))  # or each address would be a counter of its own
    return stage, smem.descriptors.index(stage).load(lane_layout(4))


@jit
def begin_tile(smem, descriptor, count, visits, traits: gl.constexpr):
    """Whether the tile has steps, its held stage, and the count of steps before its first."""
    has_steps = flags_of(descriptor) & IDLE == 0
    if not has_steps:
        consumer_release(smem.pipeline, count % traits.stages)
    return has_steps, consumer_wait(smem.held_pipeline, visits, has_steps), count + (not has_steps)


@jit
def in_step(held, count):
    """The same stage, but the compiler cannot keep all the addresses within it in registers between steps."""
    return held + (count >> 31)


@jit
def start_chunks(acc, pairs, streamed):
    pending = ()
    for i in gl.static_range(len(acc)):
        pending += (start_accumulating(acc[i], pairs, streamed[i]),)
    return pending


@jit
def awaited(pending):
    return (warpgroup_mma_wait(0, pending),) if len(pending) == 1 else warpgroup_mma_wait(0, pending)


@jit
def for_each_row(number):
    return gl.zeros_like(row_numbers(64), dtype=gl.float32) + number


@jit
def with_second_level(acc, steps, params, warpgroup, traits: gl.constexpr):
    """The whole sum after this many steps."""
    if traits.promote_every > 0:
        place = gl.program_id(0) * traits.warpgroups + warpgroup
        acc = with_promoted(
            acc, for_each_row(steps >= traits.promote_every), own_sums(params.promoted, place, traits), place
        )
    return acc


@jit
def promoted_if_due(acc, step, params, warpgroup, traits: gl.constexpr):
    if traits.promote_every > 0 and step % traits.promote_every == traits.promote_every - 1:
        whole = with_second_level(acc, step, params, warpgroup, traits)
        place = gl.program_id(0) * traits.warpgroups + warpgroup
        acc = promote(whole, own_sums(params.promoted, place, traits), place)
    return acc
