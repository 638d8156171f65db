import torch
from torch import Tensor

from anyhead._kernels import arguments
from anyhead._kernels.arguments import Head
from anyhead._kernels.hopper import descriptors, kernel
from anyhead._kernels.hopper.gluon import GluonASTSource
from anyhead._kernels.hopper.tiles import Schedule, Shape, Work
from anyhead._kernels.masks import launch as masks
from anyhead._kernels.runtime import Launch
from anyhead._spec.call import UNBOUNDED, Call
from anyhead._spec.chunks import tma_edges
from anyhead._spec.plan import HopperConfig, Plan

_SECTION_BYTES = 24 * 2**20  # of K and V in use at a time: about half the L2 cache


def launches(call: Call, plan: Plan, out: Tensor, lse: Tensor | None) -> list[Launch]:
    config = plan.config
    assert isinstance(config, HopperConfig)
    shape = _shape(call, config)
    q = call.q.to(call.product_dtype, memory_format=torch.contiguous_format) if _is_rounded(call) else call.q
    mask, before = None, []
    if call.mask is not None:
        mask, classifying = masks.classified(call, config.block_q, config.block_k, use_alignment=True)
        before = [classifying]
    planes = q.shape[0] * q.shape[2]
    schedule = Schedule(arguments.tile_slots(call, 1, config.block_q), planes, min(_section(call), planes))
    tiles = schedule.slots * planes
    attend = Launch(
        kernel.attend,
        min(plan.resident_programs or tiles, tiles),
        (
            *descriptors.for_queries(q, shape.k.edges),
            *descriptors.for_keys(call.k.data, call.batch, config.block_k, shape.k.edges),
            *descriptors.for_keys(call.v.data, call.batch, config.block_k, shape.v.edges),
            Work(arguments.sequences(call), arguments.scoring(call), mask, schedule),
            arguments.result(call, out, lse),
            shape,
        ),
        (("source", GluonASTSource), ("num_warps", 4), ("maxnreg", 168 if config.warpgroups == 2 else 128)),
    )
    return [*before, attend]


def _is_rounded(call: Call) -> bool:
    return call.q.dtype != call.product_dtype


def _shape(call: Call, config: HopperConfig) -> Shape:
    k, v = (Head(source.dim, tma_edges(source.dim)) for source in (call.k, call.v))
    v_in_k = call.v.is_prefix_of(call.k) and k.edges[: len(v.edges)] == v.edges
    # Without V's buffers K gets more, which it needs: a block then stays until P·V is done.
    stages = config.stages * (k.edges[-1] + v.edges[-1]) // k.edges[-1] if v_in_k else config.stages
    return Shape(
        k, v, config.block_k, config.warpgroups, stages, config.q_in_registers, config.q_stages,
        config.take_turns, config.late_wait, v_in_k, call.biased, call.mask is not None,
    )  # fmt: skip


def _section(call: Call) -> int:
    """Causal tiles differ in length, so as many heads as the cache holds go through them together."""
    if call.right >= UNBOUNDED:
        return 1
    head_bytes = call.k.length * (call.k.dim + call.v.dim) * 2
    return max(_SECTION_BYTES // head_bytes, 1) * call.group
