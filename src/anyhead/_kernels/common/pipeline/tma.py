"""A pipeline that TMA fills. It owns the barriers; the kernel owns the buffers, one for each stage.

    producer                                      each consumer warpgroup
    stage = producer_acquire(pipeline, step)      stage = consumer_wait(pipeline, step)
    full = producer_expect(pipeline, stage, n)    ... read the stage ...
    ... start loads of n bytes on `full` ...      consumer_release(pipeline, stage)

Each side's state is its count of steps, which gives the stage and the barriers' phase.
"""

from typing import NamedTuple

from anyhead._kernels.common.arguments import Value
from anyhead._runtime.gluon import gl, jit, mbarrier


class TmaPipeline(NamedTuple):
    full: Value  # an mbarrier for each stage, which completes when its bytes have arrived
    empty: Value  # likewise, when all the consumers have released it; () if the kernel knows that otherwise


@jit
def _barriers(count: gl.constexpr, arrivals: gl.constexpr):
    made = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(count):
        mbarrier.init(made.index(i), count=arrivals)
    return made


@jit
def make_tma_pipeline(stages: gl.constexpr, consumers: gl.constexpr, producers: gl.constexpr = 1):
    """With no `consumers`, its stages are neither acquired nor released."""
    full = _barriers(stages, producers)
    if consumers > 0:
        return TmaPipeline(full, _barriers(stages, consumers))
    else:
        return TmaPipeline(full, ())


@jit
def _stage_and_phase(pipeline, step):
    stages: gl.constexpr = pipeline.full.shape[0]
    step = gl.to_tensor(step).to(gl.uint32)
    return (step % stages).to(gl.int32), (step // stages & 1).to(gl.int32)


@jit
def producer_acquire(pipeline, step):
    stage, phase = _stage_and_phase(pipeline, step)
    mbarrier.wait(pipeline.empty.index(stage), phase ^ 1)
    return stage


@jit
def producer_expect(pipeline, stage, size: gl.constexpr, pred=True):
    """The barrier on which the stage's loads complete. The instruction takes only a constant size."""
    mbarrier.expect(pipeline.full.index(stage), size, pred)
    return pipeline.full.index(stage)


@jit
def producer_pass_on(pipeline, stage):
    """For a stage that the producer's own threads have filled."""
    mbarrier.arrive(pipeline.full.index(stage))


@jit
def await_release(pipeline, step):
    """Unless the step is negative. The stage's use before this one must be known to have ended."""
    stage, phase = _stage_and_phase(pipeline, step)
    mbarrier.wait(pipeline.empty.index(stage), phase, pred=step >= 0)


@jit
def producer_await_release(pipeline, earlier, step):
    """Waits until the consumers have released an earlier step. The producer has acquired `step`."""
    stage, phase = _stage_and_phase(pipeline, earlier)
    mbarrier.wait(pipeline.empty.index(stage), phase, pred=earlier > step - pipeline.full.shape[0])


@jit
def consumer_wait(pipeline, step, pred=True):
    stage, phase = _stage_and_phase(pipeline, step)
    mbarrier.wait(pipeline.full.index(stage), phase, pred=pred)
    return stage


@jit
def consumer_release(pipeline, stage):
    mbarrier.arrive(pipeline.empty.index(stage))
