"""The tiles, stages and scratch space that `fwd_sm90` has room for."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import gcd

from anyhead._kernels.fwd_sm90.config import FwdSm90Config
from anyhead._spec.chunks import cdiv, padded, tma_edges, tma_value_edges
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu

_BARRIER_BYTES = 2048  # barriers, and the arguments that the warpgroups are handed
_SCRATCH_BYTES = 32 * 2**20
# What a thread can spare for its accumulator, scores and P, by the count of warpgroups.
_FREE_REGISTERS = {
    "plain": {2: 192, 3: 128, 4: 84},
    "masked": {2: 160, 3: 112, 4: 84},
    "biased": {2: 120, 3: 88, 4: 0},
}


def fitting_configs(problem: Problem, target: Gpu) -> Iterator[FwdSm90Config]:
    """For each count of warpgroups, the most keys a step that registers and shared memory hold."""
    for warpgroups, free in _FREE_REGISTERS[kind_of_scores(problem)].items():
        blocks = (128, 64) if warpgroups == 2 and not is_brief(problem, target) else (64,)
        for block_k, q_stages in product(blocks, (2, 1)):
            config = FwdSm90Config(block_k, warpgroups, 4, q_stages)
            registers = problem.v_dim // 2 + block_k * 3 // 4  # P has 16 bits
            is_last_resort = (warpgroups, block_k) == (2, 64)
            if (registers <= free or is_last_resort) and (fitted := _fitted(config, problem, target)):
                yield fitted
                break


def _fitted(
    config: FwdSm90Config, problem: Problem, target: Gpu, mask_itemsize: int = 0
) -> FwdSm90Config | None:
    """With as many of its stages as shared memory holds, if that is at least two."""
    k_width, v_width = tma_edges(problem.head_dim)[-1], tma_value_edges(problem.v_dim)[-1]
    room = target.shared_bytes - _BARRIER_BYTES - 2 * config.q_stages * config.block_q * k_width
    stages = room // (config.block_k * (2 * (k_width + v_width) + config.block_q * mask_itemsize))
    return replace(config, stages=min(stages, config.stages)) if stages >= 2 else None


def with_room_for_mask(config: FwdSm90Config, problem: Problem, target: Gpu) -> FwdSm90Config | None:
    if not problem.full_mask or pack_for(config, problem) > 1:
        return None
    stages = config.q_stages if problem.mask_itemsize == 1 else 1  # a wide mask needs the room more than Q
    return _fitted(replace(config, q_stages=stages), problem, target, problem.mask_itemsize)


def kind_of_scores(problem: Problem) -> str:
    return "biased" if problem.biased else "masked" if problem.mask_itemsize else "plain"


def small_tiles(problem: Problem) -> int:
    """Their count with two warpgroups, if the whole group shares them."""
    return cdiv(problem.tokens * problem.group, 128) * problem.kv_heads


def is_brief(problem: Problem, target: Gpu) -> bool:
    """One wave of short tiles, which a first block of half the size starts sooner."""
    return problem.head_dim > 80 and problem.kv_len <= 640 and small_tiles(problem) <= target.processors


def widest_pack(problem: Problem) -> int:
    return 1 if problem.mask_per_head else gcd(problem.group, 64)


def pack_for(config: FwdSm90Config, problem: Problem) -> int:
    """Heads share tiles where one head's queries would leave a part of them empty."""
    spare = padded(problem.q_len, config.block_q) - problem.q_len
    return widest_pack(problem) if spare * (2 if problem.full_mask else 16) > problem.q_len else 1


def is_in_segments(problem: Problem) -> bool:
    return problem.suits_scratch and scratch_keys(problem) < problem.capacity


def scratch_keys(problem: Problem) -> int:
    """Each segment costs a pass over the results, so the scratch space may grow with those."""
    width = 2 * problem.kv_heads * (problem.head_dim + problem.v_dim)
    room = max(_SCRATCH_BYTES, problem.tokens * problem.group * width)
    return padded(max(room // (max(problem.batch, 1) * width), 1), 1024)
