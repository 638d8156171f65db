"""The tiles, stages and scratch space that `fwd_sm90` has room for."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import gcd

import torch

from anyhead._kernels.fwd_sm90.config import FwdSm90Config
from anyhead._planning.fwd_sm90_loads import loads_for, serves_a_cache
from anyhead._spec.chunks import cdiv, lines_of, padded, smem_pitch, tma_edges, tma_value_edges
from anyhead._spec.plan import Loads
from anyhead._spec.problem import Problem
from anyhead._spec.promotion import promotion_interval
from anyhead._spec.target import Gpu

_BARRIER_BYTES = 2048  # barriers, and the arguments that the warpgroups are handed
# What a thread can spare for its accumulator, scores and P, by the count of warpgroups.
_FREE_REGISTERS = {
    "plain": {2: 192, 3: 128, 4: 84},
    "masked": {2: 160, 3: 112, 4: 84},
    "biased": {2: 120, 3: 88, 4: 0},
}
_FREE_BESIDE_A_FUNCTION = {2: 160, 3: 132}


def fitting_configs(problem: Problem, target: Gpu) -> Iterator[FwdSm90Config]:
    """For each count of warpgroups, the most keys a step that registers and shared memory hold."""
    if loads_for(problem).is_by_row:
        yield _by_row(problem, target)[0]
        return
    kind = kind_of_scores(problem)
    is_function = kind == "masked" and problem.has_block_mask  # which holds no entries
    for warpgroups, free in (_FREE_BESIDE_A_FUNCTION if is_function else _FREE_REGISTERS[kind]).items():
        is_free = warpgroups <= 3 and not (is_brief(problem, target) or problem.batch_invariant)
        blocks = (128, 64) if is_free else (64,)
        for block_k, q_stages in product(blocks, (2, 1)):
            config = FwdSm90Config(block_k, warpgroups, 4, q_stages)
            registers = problem.v_dim // 2 + block_k // 2 + block_k // (8 if problem.eight_bits else 4)
            is_last_resort = (warpgroups, block_k) == (2, 64)
            if (registers <= free or is_last_resort) and (fitted := _fitted(config, problem, target)):
                # Short steps need a third stage more than a second buffer for Q.
                deeper = _fitted(replace(config, q_stages=1), problem, target) or fitted
                yield deeper if is_last_resort and fitted.stages == 2 < deeper.stages else fitted
                break


def deepest(config: FwdSm90Config, problem: Problem, target: Gpu) -> FwdSm90Config:
    """With the most bytes in flight, for tiles that wait for memory."""
    return _fitted(FwdSm90Config(64, config.warpgroups, 6), problem, target) or config


def raw_stages(problem: Problem, target: Gpu) -> int:
    return _by_row(problem, target)[1] if loads_for(problem) is Loads.CONVERTED else 0


def producer_warps(config: FwdSm90Config, problem: Problem) -> int:
    """Two warpgroups convert, if the consumers can spare the registers."""
    loads = loads_for(problem)
    if loads is Loads.CONVERTED and config.block_k == 64:
        return 8 if problem.v_dim // 2 + 48 <= _FREE_REGISTERS[kind_of_scores(problem)][3] else 4
    return 4 if loads.is_by_row else 1


def _by_row(problem: Problem, target: Gpu) -> tuple[FwdSm90Config, int]:
    """With its count of raw stages. The keys a step follow from the formats and head sizes alone."""
    if not problem.is_converted:
        configs = (
            _fitted(FwdSm90Config(64, 2, 4, q_stages), problem, target, 0, 2048) for q_stages in (2, 1)
        )
        return next(config for config in configs if config), 0
    sources = ((problem.k_format, problem.head_dim), (problem.v_format, problem.v_dim))
    per_key = 24 + sum(smem_pitch(lines_of(dim // x.block * x.block_bytes, 2)) for x, dim in sources)
    for block_k, (stages, raw) in product((64, 32), ((3, 4), (2, 4), (2, 3), (2, 2))):
        config = FwdSm90Config(block_k, 2, stages)
        if _fitted(config, problem, target, 0, raw * block_k * per_key + 2560) == config:
            break
    return config, raw


def _fitted(
    config: FwdSm90Config, problem: Problem, target: Gpu, mask_itemsize: int = 0, other_bytes: int = 0
) -> FwdSm90Config | None:
    """With as many of its stages as shared memory holds, if that is at least two."""
    k_width, v_width = tma_edges(problem.head_dim)[-1], tma_value_edges(problem.v_dim)[-1]
    v_width //= 2 if problem.eight_bits else 1
    room = target.shared_bytes - _BARRIER_BYTES - other_bytes - 2 * config.q_stages * config.block_q * k_width
    stages = room // (config.block_k * (2 * (k_width + v_width) + config.block_q * mask_itemsize))
    return replace(config, stages=min(stages, config.stages)) if stages >= 2 else None


def with_room_for_mask(config: FwdSm90Config, problem: Problem, target: Gpu) -> FwdSm90Config | None:
    is_by_tma = not (loads_for(problem).is_by_row or problem.has_k_scale)  # a scale's sign comes too late
    if not (problem.full_mask and is_by_tma) or pack_for(config, problem) > 1:
        return None
    stages = config.q_stages if problem.mask_itemsize == 1 else 1  # a wide mask needs the room more than Q
    return _fitted(replace(config, q_stages=stages), problem, target, problem.mask_itemsize)


def with_room_to_promote(config: FwdSm90Config, problem: Problem, target: Gpu) -> FwdSm90Config | None:
    """8-bit sums are promoted so often that the L2 cache would bound them."""
    if not (problem.eight_bits and promotion_interval(problem.kv_len, config.block_k, torch.float8_e4m3fn)):
        return None
    second_level = 4 * config.block_q * problem.v_dim
    fitted = (
        _fitted(replace(config, q_stages=stages), problem, target, 0, second_level)
        for stages in (config.q_stages, 1)
    )
    return next((config for config in fitted if config and config.stages >= 3), None)


def kind_of_scores(problem: Problem) -> str:
    return "biased" if problem.biased or problem.drops else "masked" if problem.mask_itemsize else "plain"


def small_tiles(problem: Problem) -> int:
    """Their count with two warpgroups, if the whole group shares them."""
    return cdiv(problem.tokens * problem.group, 128) * problem.kv_heads


def is_brief(problem: Problem, target: Gpu) -> bool:
    """One wave of short tiles, which a first block of half the size starts sooner."""
    return problem.head_dim > 80 and problem.kv_len <= 640 and small_tiles(problem) <= target.processors


def widest_pack(problem: Problem) -> int:
    """One that is no power of two is a variant of its own."""
    if problem.mask_per_head:
        return 1
    if serves_a_cache(problem):
        return max(pack for pack in range(1, 65) if max(problem.group, 1) % pack == 0)
    return gcd(problem.group, 64)


def pack_for(config: FwdSm90Config, problem: Problem) -> int:
    """Heads share tiles where one head's queries would leave a part of them empty, or hidden."""
    if problem.packed and problem.has_lengths:  # some of the sequences may decode
        return widest_pack(problem)
    spare = padded(problem.q_len, config.block_q) - problem.q_len
    if spare * (2 if problem.full_mask else 16) > problem.q_len:
        return widest_pack(problem)
    if (problem.causal or problem.windowed or problem.has_block_mask) and not problem.full_mask:
        return widest_pack(problem) if serves_a_cache(problem) else min(widest_pack(problem), 8)
    return 1


def tokens_per_tile(config: FwdSm90Config, problem: Problem) -> int:
    return config.warpgroups * (64 // pack_for(config, problem))
