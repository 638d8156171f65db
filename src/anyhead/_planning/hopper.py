"""Plans for the hopper family."""

from dataclasses import replace

import torch

from anyhead._planning import table
from anyhead._spec.chunks import cdiv, tma_edges
from anyhead._spec.plan import Config, HopperConfig, Plan, TableKey
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu, Nvidia

_MAX_HEAD_DIM = 256
_BARRIER_BYTES = 2048  # barriers, and the arguments that the warpgroups are handed
_FEWEST_ROWS_TO_STAGE = 256
_STAGING_BYTES = 32 * 2**20
_FREE_REGISTERS = {"plain": 192, "masked": 160, "biased": 120}  # of a thread's 240, for the matrices


def refusal(problem: Problem, target: Gpu) -> str | None:
    if not (isinstance(target, Nvidia) and target.capability == 90):
        return f"hopper needs sm_90, not {target.name}"
    if problem.dtype not in (torch.float16, torch.bfloat16):
        return f"hopper multiplies in float16 or bfloat16, not {problem.dtype}"
    if not (problem.stageable or problem.dtype == problem.k_format.dtype == problem.v_format.dtype):
        return (
            f"hopper cannot convert {problem.k_format.name} K and {problem.v_format.name} V as it loads them"
        )
    if any(dim % 8 or dim > _MAX_HEAD_DIM for dim in (problem.head_dim, problem.v_dim)):
        sizes = f"{problem.head_dim}/{problem.v_dim}"
        return f"hopper takes head sizes that are multiples of 8 up to {_MAX_HEAD_DIM}, not {sizes}"
    if problem.paged or problem.gathered:
        return "TMA cannot address paged or selected keys"
    if not (problem.aligned or problem.stageable):
        return "TMA needs contiguous heads that start on 16-byte boundaries"
    return None


def drawback(problem: Problem, target: Gpu) -> str | None:
    """Why the portable kernel is faster, where both can serve."""
    if problem.q_len < 64:
        return f"a query length of {problem.q_len} would leave hopper's tiles mostly empty"
    if problem.stageable and problem.rows < _FEWEST_ROWS_TO_STAGE:
        return "there are too few queries to pay for decoding K and V ahead"
    tiles = cdiv(problem.tokens, 128) * problem.kv_heads * problem.group
    if 2 * tiles <= target.processors and problem.kv_len >= max(2048, 4 * problem.q_len):
        return "there are too few tiles to fill the GPU unless the keys are split"
    return None


def plan(problem: Problem, target: Gpu, reason: str, config: Config | None = None) -> Plan:
    k_width, v_width, scores = _traits(problem)

    def key(warpgroups: int) -> TableKey:
        return ("k_width", k_width), ("v_width", v_width), ("scores", scores), ("warpgroups", warpgroups)

    tuning = "given"
    if config is None:
        tuned = (
            table.lookup(target, "hopper", key(3)) if _three_end_sooner(problem, k_width, target) else None
        )
        tuned = tuned or table.lookup(target, "hopper", key(2))
        config, tuning = tuned or (safe_config(problem, target), table.NO_ROW)
    assert isinstance(config, HopperConfig)
    if k_width != problem.head_dim:
        reason += f"; head size {problem.head_dim} is computed as {k_width}"
    # Tiles of equal work are dealt out in advance; the hardware balances unequal ones better.
    resident = 0 if problem.uneven else target.processors
    with_mask = _with_room_for_mask(config, problem, target)
    staged_keys = _staged_keys(problem) if problem.stageable else 0
    return Plan(
        "hopper", with_mask or config, reason, target.name, tuning, key(config.warpgroups),
        resident_programs=target.processors,
        cuts_tiles=not staged_keys and not problem.uneven and problem.kv_len >= 1024,
        streams_mask=with_mask is not None,
        staged_keys=staged_keys,
    )  # fmt: skip


def _staged_keys(problem: Problem) -> int:
    """Each segment costs a pass over the results, so the scratch space may grow with those."""
    width = 2 * problem.kv_heads * (problem.head_dim + problem.v_dim)
    room = max(_STAGING_BYTES, problem.tokens * problem.group * width)
    return max(room // (problem.batch * width) // 1024, 1) * 1024


def _with_room_for_mask(config: HopperConfig, problem: Problem, target: Gpu) -> HopperConfig | None:
    if not problem.full_mask:
        return None
    k_width, v_width, _ = _traits(problem)
    room = target.shared_bytes - _BARRIER_BYTES - 2 * config.q_stages * config.block_q * k_width
    stages = room // (config.block_k * (2 * (k_width + v_width) + config.block_q * problem.mask_itemsize))
    return replace(config, stages=min(stages, config.stages)) if stages >= 2 else None


def _traits(problem: Problem) -> tuple[int, int, str]:
    """The widths of K and V as they are computed, and the kind of scores."""
    scores = "biased" if problem.biased else "masked" if problem.mask_itemsize else "plain"
    return tma_edges(problem.head_dim)[-1], tma_edges(problem.v_dim)[-1], scores


def _three_end_sooner(problem: Problem, width: int, target: Gpu) -> bool:
    """Three warpgroups are faster per row than two, but their larger tiles can fill the GPU less evenly."""

    def rows_of_busiest_processor(block_q: int) -> int:
        tiles = problem.batch * problem.kv_heads * problem.group * cdiv(problem.q_len, block_q)
        return cdiv(tiles, target.processors) * block_q

    advantage = 1.15 if width <= 48 else 1.06  # a narrow head is mostly softmax, which a third one hides
    return not problem.uneven and rows_of_busiest_processor(192) < advantage * rows_of_busiest_processor(128)


def safe_config(problem: Problem, target: Gpu) -> HopperConfig:
    """The most keys a step that registers and shared memory hold."""
    k_width, v_width, scores = _traits(problem)
    room = target.shared_bytes - _BARRIER_BYTES - 128 * k_width * 2
    registers = _FREE_REGISTERS[scores] - v_width // 2
    block_k = 128 if registers >= 96 and 2 * 128 * (k_width + v_width) * 2 <= room else 64
    stages = min(room // (block_k * (k_width + v_width) * 2), 4)
    registers -= block_k * 3 // 4  # the scores, and the weights in 16 bits
    return HopperConfig(block_k, 2, stages, q_in_registers=registers >= k_width // 4)
