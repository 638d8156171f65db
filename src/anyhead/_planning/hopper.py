"""Plans for the hopper family."""

import torch

from anyhead._planning.table import tuned_config
from anyhead._spec.chunks import cdiv, chunk_edges, padded
from anyhead._spec.plan import HopperConfig, Plan
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu, Nvidia

_MAX_HEAD_DIM = 256
_BARRIER_BYTES = 2048  # barriers, and the arguments that the warpgroups are handed


def refusal(problem: Problem, target: Gpu) -> str | None:
    if not (isinstance(target, Nvidia) and target.capability == 90):
        return f"hopper needs sm_90, not {target.name}"
    if problem.dtype not in (torch.float16, torch.bfloat16):
        return f"hopper multiplies in float16 or bfloat16, not {problem.dtype}"
    if not problem.dtype == problem.k_format.dtype == problem.v_format.dtype:
        return f"hopper cannot convert {problem.k_format.name} K and {problem.v_format.name} V as it loads them"
    if any(dim % 8 or dim > _MAX_HEAD_DIM for dim in (problem.head_dim, problem.v_dim)):
        sizes = f"{problem.head_dim}/{problem.v_dim}"
        return f"hopper takes head sizes that are multiples of 8 up to {_MAX_HEAD_DIM}, not {sizes}"
    if problem.paged or problem.gathered:
        return "TMA cannot address paged or selected keys"
    if not problem.aligned:
        return "TMA needs contiguous heads that start on 16-byte boundaries"
    return None


def drawback(problem: Problem, target: Gpu) -> str | None:
    """Why the portable kernel is faster, where both can serve."""
    if problem.q_len < 64:
        return f"a query length of {problem.q_len} would leave hopper's tiles mostly empty"
    tiles = cdiv(problem.tokens, 128) * problem.kv_heads * problem.group
    if 2 * tiles <= target.processors and problem.kv_len >= max(2048, 4 * problem.q_len):
        return "there are too few tiles to fill the GPU unless the keys are split"
    return None


def plan(problem: Problem, target: Gpu, reason: str) -> Plan:
    key = {
        "head_dim": padded(problem.head_dim),
        "v_dim": padded(problem.v_dim),
        "uneven": problem.uneven,
        "heavy_scores": problem.biased or problem.mask_itemsize > 0,
    }
    tuned = tuned_config(target.name, "hopper", key)
    config = HopperConfig(**tuned) if tuned else _safe_config(problem, target)
    width = chunk_edges(problem.head_dim, config.max_chunks)[-1]
    reason += f"; head size {problem.head_dim} is computed as {width}"
    # Tiles of equal work are dealt out in advance; the hardware balances unequal ones better.
    return Plan("hopper", config, reason, target.name, resident_programs=0 if problem.uneven else target.processors)


def _safe_config(problem: Problem, target: Gpu) -> HopperConfig:
    """The most keys a step that registers and shared memory hold."""
    k_width, v_width = (chunk_edges(dim, 3)[-1] for dim in (problem.head_dim, problem.v_dim))
    heavy_scores = problem.biased or problem.mask_itemsize > 0
    room = target.shared_bytes - _BARRIER_BYTES - 128 * k_width * 2
    wide_step = not heavy_scores and v_width <= 128 and 2 * 128 * (k_width + v_width) * 2 <= room
    block_k = 128 if wide_step else 64
    stages = min(room // (block_k * (k_width + v_width) * 2), 4)
    registers = block_k * 3 // 4 + v_width // 2 + k_width // 4  # scores and weights, sums, Q
    return HopperConfig(block_k, 2, stages, q_in_registers=registers <= (144 if heavy_scores else 192))
