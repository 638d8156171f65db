"""Plans for the backward pass. Its kernels multiply as the portable one does, or are hopper's own."""

from dataclasses import replace
from functools import lru_cache

import torch

from anyhead._planning import fwd_portable, fwd_sm90
from anyhead._planning.fwd_portable_fitting import sliced
from anyhead._spec.chunks import padded, tma_edges
from anyhead._spec.plan import BackwardPlan, FwdSm90Config, Multiply, PortableConfig
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu, Nvidia

_WIDEST_WHOLE_HEAD = 256
_MOST_ACCUMULATORS = 128  # of a thread


@lru_cache(maxsize=1024)
def plan(problem: Problem, target: Gpu, forced: str | None) -> BackwardPlan:
    problem = problem.in_any_batch() if problem.batch_invariant else problem
    families = [forced] if forced in fwd_portable.FAMILIES else fwd_portable.FAMILIES
    family = next(name for name in families if not fwd_portable.refusal(name, problem, target))
    multiply = fwd_portable.multiply_for(family, problem, target)
    tiles = _tiles(problem, target, multiply)
    queries = _fitted(tiles, problem, target, multiply)
    keys = _fitted([x for x in tiles if x.block_k <= 32], problem, target, multiply)
    keys = replace(keys, block_q=keys.block_k, block_k=keys.block_q)
    on_hopper = forced in (None, "hopper") and _suits_hopper(problem, target)
    if on_hopper:
        sums = (tma_edges(problem.head_dim)[-1] + tma_edges(problem.v_dim)[-1]) // 2
    else:
        sums = keys.block_k * _width(keys, problem) // (32 * keys.warps)
    mask = sliced(PortableConfig(32, 32, 4, 1), problem, 64, 64)
    if problem.dtype == torch.float32:  # only products that round alike cancel against the corrected delta
        mask = replace(queries, stages=1)
    passes = ("q", "k", "v") if sums > _MOST_ACCUMULATORS else ("q", "kv")
    configs = tuple(_hopper_config(problem, target, which) for which in passes if on_hopper)
    return BackwardPlan(queries, keys, mask, configs, passes, multiply)


def _suits_hopper(problem: Problem, target: Gpu) -> bool:
    is_plain = not (problem.biased or problem.mask_itemsize) and problem.head_dim <= _WIDEST_WHOLE_HEAD
    return is_plain and not fwd_sm90.refusal(problem._replace(suits_scratch=False), target)


def _hopper_config(problem: Problem, target: Gpu, which: str) -> FwdSm90Config:
    """Three warpgroups, if their registers hold the sums; and long steps, if two fit shared memory."""
    k, v = tma_edges(problem.head_dim)[-1], tma_edges(problem.v_dim)[-1]
    warpgroups = 3 if (max(k, v) <= 128 if which == "q" else k + v <= 96) else 2
    room = target.shared_bytes - 1024 - 2 * 64 * warpgroups * (k if which == "v" else k + v)
    rows = room // (2 * (k + v) + 12)  # with their three statistics
    step = 64 if rows >= 128 else 32
    return FwdSm90Config(step, warpgroups, min(rows // step, 4))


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
    has_tensor_memory = 100 <= capability < 120  # too little of it for two products and two sums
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
    scores = config.block_q * config.block_k * (2 * size + config.stages * problem.mask_itemsize)
    return (held + streamed) * _width(config, problem) * size + scores + 4096
