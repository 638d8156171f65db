"""Plans for `bwd_portable`, which multiplies as `fwd_portable` does."""

from dataclasses import replace

import torch

from anyhead._planning import fwd_portable, sm90
from anyhead._planning.entries import BackwardKernel
from anyhead._planning.fwd_portable_fitting import sliced
from anyhead._spec.chunks import padded
from anyhead._spec.plan import BackwardPlan, Multiply, PortableConfig
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu, Nvidia

_WIDEST_WHOLE_HEAD = 256
_MOST_ACCUMULATORS = 128  # of a thread


def _plan(problem: Problem, target: Gpu, forced: str | None) -> BackwardPlan:
    families = sorted(fwd_portable.FAMILIES, key=lambda name: name != forced)
    family = next(name for name in families if not fwd_portable.refusal(name, problem, target))
    multiply = fwd_portable.multiply_for(family, problem, target)
    tiles = _tiles(problem, target, multiply)
    queries = _fitted(tiles, problem, target, multiply)
    keys = _fitted([x for x in tiles if x.block_k <= 32], problem, target, multiply)
    keys = replace(keys, block_q=keys.block_k, block_k=keys.block_q)
    mask = sliced(PortableConfig(32, 32, 4, 1), problem, 64, 64)
    if sm90.is_sm90(target) and not multiply.in_fp32:
        stages = 2 if max(problem.head_dim, problem.v_dim) <= 64 else 1
        mask = sliced(PortableConfig(64, 64, 4, stages), problem, 64, 64)
    if problem.dtype == torch.float32:  # only products that round alike cancel against the corrected delta
        mask = replace(queries, stages=1)
    passes = passes_for(keys.block_k * _width(keys, problem) // (32 * keys.warps))
    configs = tuple(queries if which == "q" else keys for which in passes)
    return BackwardPlan(KERNEL.name, passes, configs, queries, keys, mask, multiply, target.processors)


def is_plain(problem: Problem) -> bool:
    """Whether a kernel in Gluon may take the main passes."""
    has_options = problem.biased or problem.mask_itemsize or problem.drops or problem.batch_invariant
    return problem.aligned and problem.aligned_queries and not (has_options or problem.is_converted)


def passes_for(accumulators: int) -> tuple[str, ...]:
    """`accumulators` counts a thread's registers for dK and dV together."""
    return ("q", "k", "v") if accumulators > _MOST_ACCUMULATORS else ("q", "kv")


def _tiles(problem: Problem, target: Gpu, multiply: Multiply) -> list[PortableConfig]:
    """The fastest first, as (rows that stay, rows of a step)."""
    width = padded(max(problem.head_dim, problem.v_dim))
    stages = 1 if multiply.is_relabelled else 2
    small = [PortableConfig(32, 32, 4, stages), PortableConfig(32, 32, 4, 1)]
    in_slices = [sliced(config, problem, 64, 64) for config in (*small, PortableConfig(16, 16, 4, 1))]
    if multiply.in_fp32 or problem.dtype == torch.float32:
        return small * (width <= 128) + in_slices
    if width > _WIDEST_WHOLE_HEAD:
        return in_slices
    capability = target.capability if isinstance(target, Nvidia) else 0
    if capability == 90:
        step = 64 if width <= 128 and not (problem.biased or problem.mask_itemsize or problem.drops) else 32
        rows = 64 if width <= 80 else 128
        return [PortableConfig(rows, size, rows // 16, 3) for size in (step, 32)] + small + in_slices
    has_tensor_memory = 100 <= capability < 120  # too little of it for two products and two accumulators
    large = [PortableConfig(64, step, 4, stages) for step in ((64, 32) if width <= 80 else (32,))]
    return large * (not has_tensor_memory) + small + in_slices


def _fitted(
    configs: list[PortableConfig], problem: Problem, target: Gpu, multiply: Multiply
) -> PortableConfig:
    fitting = (config for config in configs if shared_bytes(config, problem, multiply) <= target.shared_bytes)
    return next(fitting, configs[-1])


def _width(config: PortableConfig, problem: Problem) -> int:
    """The columns of K and V that a program works on at a time."""
    return (config.k_slice or padded(problem.head_dim)) + (config.v_slice or padded(problem.v_dim))


def shared_bytes(config: PortableConfig, problem: Problem, multiply: Multiply) -> int:
    """An upper estimate. The compile tests hold the kernels to the target's limit."""
    stored = max(problem.k_format.block_bytes, problem.v_format.block_bytes, problem.dtype.itemsize)
    size = 4 if multiply.in_fp32 else stored
    is_sliced = bool(config.k_slice or config.v_slice)
    held = (
        config.block_q * (config.stages if is_sliced else 1) * (2 if multiply is Multiply.SPLIT_FP32 else 1)
    )
    streamed = config.block_k * (config.stages + is_sliced + (config.block_q < 128))  # one may be transposed
    scores = config.block_q * config.block_k * (2 * size + config.stages * problem.entry_bytes)
    return (held + streamed) * _width(config, problem) * size + scores + 4096


KERNEL: BackwardKernel = BackwardKernel("bwd_portable", _plan)
