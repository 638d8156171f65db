"""Plans for the hopper family."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import ceil, gcd

import torch

from anyhead._planning import latent, table
from anyhead._spec.chunks import cdiv, padded, tma_edges, tma_value_edges
from anyhead._spec.plan import LEAST_PAGE, Config, HopperConfig, Plan, TableKey
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu, Nvidia

_MAX_HEAD_DIM = 256
_BARRIER_BYTES = 2048  # barriers, and the arguments that the warpgroups are handed
_FEWEST_ROWS_TO_STAGE = 256
_STAGING_BYTES = 32 * 2**20
# What a thread can spare for its sums, scores and weights, by the count of warpgroups.
_FREE_REGISTERS = {
    "plain": {2: 192, 3: 128, 4: 84},
    "masked": {2: 160, 3: 112, 4: 84},
    "biased": {2: 120, 3: 88, 4: 0},
}
# Measured costs, in keys of one tile.
_TILE_START_PER_QUERY = 0.75
_CUT = 850
_FEW_SEQUENCES = 30  # up to here, the spare slots of a packed batch come last
_JOIN = 600
_FEWEST_KEYS_OF_A_SPLIT = 256


def refusal(problem: Problem, target: Gpu) -> str | None:
    if not (isinstance(target, Nvidia) and target.capability == 90):
        return f"hopper needs sm_90, not {target.name}"
    if not target.runs_gluon:
        return "hopper needs Gluon, which fails with this Triton"
    if problem.batch_invariant:
        return "under batch_invariant(), hopper would let a row's neighbours bear on its bits"
    if problem.drops:
        return "hopper has no dropout"
    if problem.dtype not in (torch.float16, torch.bfloat16):
        return f"hopper multiplies in float16 or bfloat16, not {problem.dtype}"
    if not (problem.stageable or problem.dtype == problem.k_format.dtype == problem.v_format.dtype):
        return (
            f"hopper cannot convert {problem.k_format.name} K and {problem.v_format.name} V as it loads them"
        )
    if latent.fits(problem):
        if problem.packed and not problem.paged:  # its descriptor would take a sequence for a batch entry
            return "hopper takes packed latent queries only over a paged cache"
        if problem.stageable and not latent.can_stage(problem):
            return f"hopper cannot decode this latent cache in {problem.k_format.name} into its scratch space"
    elif any(dim % 8 or dim > _MAX_HEAD_DIM for dim in (problem.head_dim, problem.v_dim)):
        sizes = f"{problem.head_dim}/{problem.v_dim}"
        return f"hopper takes head sizes that are multiples of 8 up to {_MAX_HEAD_DIM}, not {sizes}"
    if problem.gathered or (
        problem.paged and not (latent.fits(problem) and problem.page_size % LEAST_PAGE == 0)
    ):
        return "TMA cannot address paged or selected keys"
    if not (problem.aligned or problem.stageable):
        return "TMA needs contiguous heads that start on 16-byte boundaries"
    return None


def drawback(problem: Problem, target: Gpu) -> str | None:
    """Why the portable kernel is faster, where both can serve."""
    is_latent = latent.fits(problem)
    if problem.rows < latent.FEWEST_ROWS if is_latent else problem.q_len * _widest_pack(problem) <= 64:
        return f"a query length of {problem.q_len} would leave hopper's tiles mostly empty"
    if problem.stageable and problem.rows < _FEWEST_ROWS_TO_STAGE:
        return "there are too few queries to pay for decoding K and V ahead"
    if 2 * _small_tiles(problem) <= target.processors and problem.kv_len <= 256 and problem.head_dim <= 128:
        return "there is too little work to fill the GPU unless the tiles are small"
    return None


def plan(problem: Problem, target: Gpu, reason: str, config: Config | None = None) -> Plan:
    choices = [(config, "given")] if config else _choices(problem, target)
    config, tuning = min(choices, key=lambda choice: _duration(choice[0], problem, target))
    assert isinstance(config, HopperConfig)
    if (k_width := tma_edges(problem.head_dim)[-1]) != problem.head_dim:
        reason += f"; Q·K computes head size {problem.head_dim} as {k_width}"
    pack = _pack(config, problem)
    with_mask = _with_room_for_mask(config, problem, target)
    return Plan(
        "hopper", with_mask or config, reason, target.name, tuning, _key(problem, target, config.warpgroups),
        splits=_splits(config, problem, target),
        overlaps=True,
        pack=pack,
        resident_programs=target.processors,
        cuts_tiles=_saved_by_cuts(config, problem, target) > 0,
        draws_tickets=problem.uneven and not (problem.evenly_packed and problem.batch <= _FEW_SEQUENCES),
        streams_mask=with_mask is not None,
        staged_keys=_staged_keys(problem) if problem.stageable else 0,
    )  # fmt: skip


def safe_config(problem: Problem, target: Gpu) -> HopperConfig:
    return min(_fitting_configs(problem, target), key=lambda config: _duration(config, problem, target))


def _choices(problem: Problem, target: Gpu) -> list[tuple[Config, str]]:
    return [
        table.lookup(target, "hopper", _key(problem, target, config.warpgroups)) or (config, table.NO_ROW)
        for config in _fitting_configs(problem, target)
    ]


def _key(problem: Problem, target: Gpu, warpgroups: int) -> TableKey:
    is_brief = _is_brief(problem, target)
    widths = ("k_width", tma_edges(problem.head_dim)[-1]), ("v_width", problem.v_dim)
    return *widths, ("scores", _scores(problem)), ("warpgroups", warpgroups), ("short", is_brief)


def _scores(problem: Problem) -> str:
    return "biased" if problem.biased else "masked" if problem.mask_itemsize else "plain"


def _small_tiles(problem: Problem) -> int:
    """Their count with two warpgroups, if the whole group shares them."""
    return cdiv(problem.tokens * problem.group, 128) * problem.kv_heads


def _is_brief(problem: Problem, target: Gpu) -> bool:
    """One round of short tiles, which a first block of half the size starts sooner."""
    return problem.head_dim > 80 and problem.kv_len <= 640 and _small_tiles(problem) <= target.processors


def _fitting_configs(problem: Problem, target: Gpu) -> Iterator[HopperConfig]:
    """For each count of warpgroups, the most keys a step that registers and shared memory hold."""
    is_brief = _is_brief(problem, target)
    for warpgroups, free in _FREE_REGISTERS[_scores(problem)].items():
        for block_k, q_stages in product((128, 64) if warpgroups == 2 and not is_brief else (64,), (2, 1)):
            config = HopperConfig(block_k, warpgroups, 4, q_stages)
            registers = problem.v_dim // 2 + block_k * 3 // 4  # the weights have 16 bits
            is_last_resort = (warpgroups, block_k) == (2, 64)
            if (registers <= free or is_last_resort) and (fitted := _fitted(config, problem, target)):
                yield fitted
                break


def _fitted(
    config: HopperConfig, problem: Problem, target: Gpu, mask_itemsize: int = 0
) -> HopperConfig | None:
    """With as many of its stages as shared memory holds, if that is at least two."""
    k_width, v_width = tma_edges(problem.head_dim)[-1], tma_value_edges(problem.v_dim)[-1]
    room = target.shared_bytes - _BARRIER_BYTES - 2 * config.q_stages * config.block_q * k_width
    stages = room // (config.block_k * (2 * (k_width + v_width) + config.block_q * mask_itemsize))
    return replace(config, stages=min(stages, config.stages)) if stages >= 2 else None


def _with_room_for_mask(config: HopperConfig, problem: Problem, target: Gpu) -> HopperConfig | None:
    if not problem.full_mask or _pack(config, problem) > 1:
        return None
    stages = config.q_stages if problem.mask_itemsize == 1 else 1  # a wide mask needs the room more than Q
    return _fitted(replace(config, q_stages=stages), problem, target, problem.mask_itemsize)


def _widest_pack(problem: Problem) -> int:
    return 1 if problem.mask_per_head else gcd(problem.group, 64)


def _pack(config: HopperConfig, problem: Problem) -> int:
    """Heads share tiles where one head's queries would leave a part of them empty."""
    spare = padded(problem.q_len, config.block_q) - problem.q_len
    return _widest_pack(problem) if spare * (2 if problem.full_mask else 16) > problem.q_len else 1


def _rounds(config: HopperConfig, problem: Problem, target: Gpu) -> float:
    pack = _pack(config, problem)
    tiles = (
        problem.batch * problem.kv_heads * problem.group // pack * cdiv(problem.q_len * pack, config.block_q)
    )
    return tiles / target.processors


def _splits(config: HopperConfig, problem: Problem, target: Gpu) -> int:
    rounds = _rounds(config, problem, target)
    if not 0 < rounds <= 1 / 2:
        return 1
    keys = min(problem.kv_len, _staged_keys(problem)) if problem.stageable else problem.kv_len
    splits = min(int(1 / rounds), cdiv(keys, _FEWEST_KEYS_OF_A_SPLIT))
    return splits if problem.kv_len * (1 - 1 / max(splits, 1)) > _JOIN else 1


def _saved_by_cuts(config: HopperConfig, problem: Problem, target: Gpu) -> float:
    """In keys: the last round's idle share, less the cost of the handovers."""
    rounds = _rounds(config, problem, target)
    if problem.uneven or _is_in_segments(problem) or rounds < 1:
        return 0
    return max((ceil(rounds) - rounds) * problem.kv_len - _CUT, 0)


def _duration(config: Config, problem: Problem, target: Gpu) -> float:
    """More warpgroups are faster for each query, but their larger tiles can fill the GPU less evenly."""
    assert isinstance(config, HopperConfig)
    rounds = _rounds(config, problem, target)
    splits = _splits(config, problem, target)
    longest = (
        padded(cdiv(problem.kv_len, splits), config.block_k)
        + _TILE_START_PER_QUERY * config.block_q
        + _JOIN * (splits > 1)
    )
    spread = (
        min(problem.q_len, problem.kv_len) if problem.causal and splits == 1 else 0
    )  # short tiles fill the last round
    mean = longest - max(spread / 2 - config.block_q, 0)
    keys = max(rounds * mean + (ceil(rounds) - rounds) * (longest - spread), longest)
    # A narrow head is mostly softmax, which only more warpgroups hide.
    slowness = {2: 1.2 if problem.head_dim <= 80 else 1.1, 3: 1.05, 4: 1}[config.warpgroups]
    if config.warpgroups == 4 and (problem.windowed or problem.full_mask):
        slowness = 1.2  # such large tiles take in many hidden keys
    if problem.full_mask and not _with_room_for_mask(config, problem, target):
        slowness *= 2
    return (keys - _saved_by_cuts(config, problem, target)) * config.warpgroups * slowness


def _is_in_segments(problem: Problem) -> bool:
    return problem.stageable and _staged_keys(problem) < problem.capacity


def _staged_keys(problem: Problem) -> int:
    """Each segment costs a pass over the results, so the scratch space may grow with those."""
    width = 2 * problem.kv_heads * (problem.head_dim + problem.v_dim)
    room = max(_STAGING_BYTES, problem.tokens * problem.group * width)
    return padded(max(room // (max(problem.batch, 1) * width), 1), 1024)
