"""Plans for the mma family."""

from dataclasses import replace

import torch

from anyhead._planning.table import tuned_config
from anyhead._spec.chunks import cdiv, padded
from anyhead._spec.plan import MAX_SPLITS, MmaConfig, Plan
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu, Nvidia

_FEWEST_KEYS_TO_SPLIT = 512
_MANY_ROWS = 1024


def plan(problem: Problem, target: Gpu, reason: str) -> Plan:
    rows = problem.group * (1 if problem.selects_per_query else problem.q_len)
    key = {
        "head_dim": padded(problem.head_dim),
        "v_dim": padded(problem.v_dim),
        "v_in_k": problem.v_in_k,
        "dtype": str(problem.dtype).removeprefix("torch."),
        "bits": problem.dtype.itemsize * 8,
        "storage": _storage(problem),
        "rows": next((limit for limit in (16, 32, _MANY_ROWS) if rows <= limit), "more"),
    }
    tuned = tuned_config(target.name, "mma", key)
    config = MmaConfig(**tuned) if tuned else _safe_config(problem, rows)
    if isinstance(target, Nvidia):
        split_fp32 = problem.dtype == torch.float32 and target.capability >= 80
        config = replace(config, split_fp32=split_fp32, early_join=target.capability >= 90)
    config = _fitted(config, problem, target)
    return Plan("mma", config, reason, target.name, _splits(problem, config, target))


def _storage(problem: Problem) -> str:
    if problem.k_format.block > 1 or problem.v_format.block > 1:
        return "blocks"
    return "native" if problem.dtype == problem.k_format.dtype == problem.v_format.dtype else "converted"


def _safe_config(problem: Problem, rows: int) -> MmaConfig:
    """Tiles whose sums fit the registers."""
    width = padded(max(problem.head_dim, problem.v_dim))
    block_q = 16 if rows <= 16 else 64
    if problem.dtype == torch.float32:
        config = MmaConfig(block_q, 32, 4, 2)
        return config if width <= 128 else _sliced(config, problem, 64, 128)
    if width > 576 or problem.v_dim > 512:
        return _sliced(MmaConfig(block_q, 64, 4, 2), problem, 128, 256)
    if rows <= 16 and _storage(problem) == "blocks":  # these loads are not pipelined: many programs hide them
        warps = 2 if width <= 128 else 4 if width <= 256 else 8
        return MmaConfig(16, 32, warps, 1, programs_per_processor=8 // warps)
    if rows > _MANY_ROWS and width <= 128:
        return MmaConfig(128, 64, 4 if width <= 80 and not problem.biased else 8, 3)
    warps = 8 if block_q * problem.v_dim > 64 * 256 else 4
    resident = 2 if block_q == 16 and width <= 256 else 1
    return MmaConfig(block_q, 64 if width <= 128 else 32, warps, 3, programs_per_processor=resident)


def _sliced(config: MmaConfig, problem: Problem, k_slice: int, v_slice: int) -> MmaConfig:
    k_slice, v_slice = max(k_slice, problem.k_format.block), max(v_slice, problem.v_format.block)
    return replace(
        config,
        k_slice=k_slice if problem.head_dim > k_slice else 0,
        v_slice=v_slice if problem.v_dim > v_slice else 0,
    )


def _fitted(config: MmaConfig, problem: Problem, target: Gpu) -> MmaConfig:
    """The first of ever smaller configs that fits."""
    two_stages = replace(config, stages=min(config.stages, 2))
    short_steps = replace(two_stages, block_k=min(config.block_k, 32))
    sliced = _sliced(replace(short_steps, block_q=min(config.block_q, 64), warps=4), problem, 64, 128)
    for candidate in (config, two_stages, short_steps, sliced):
        if shared_bytes(candidate, problem) <= target.shared_bytes:
            return candidate
    return replace(sliced, block_q=16, stages=1)


def shared_bytes(config: MmaConfig, problem: Problem) -> int:
    """An upper estimate, which the compile tests hold against the compiler's figure."""
    size = problem.dtype.itemsize
    k_width, v_width = config.k_slice or padded(problem.head_dim), config.v_slice or padded(problem.v_dim)
    if problem.v_in_k and not (config.k_slice or config.v_slice):
        v_width = 0

    # Warpgroup products, which need 64 rows, read shared memory while the next load is under way.
    buffers = config.stages if config.block_q >= 64 or size == 4 else max(config.stages - 1, 1)

    def block_bytes(width: int, stored: torch.dtype) -> int:
        staged = size if stored == problem.dtype else stored.itemsize * (stored != torch.int16)
        converted = 0 if stored == problem.dtype else size
        return config.block_k * width * (buffers * staged + converted)

    q = config.block_q * k_width * size * (config.stages if config.k_slice else 1)
    scores = config.block_q * config.block_k * (size + config.stages * problem.mask_itemsize)
    k, v = block_bytes(k_width, problem.k_format.dtype), block_bytes(v_width, problem.v_format.dtype)
    return (q + scores) * (2 if config.split_fp32 else 1) + k + v + 1024


def _splits(problem: Problem, config: MmaConfig, target: Gpu) -> int:
    """The count whose waves of programs end soonest."""
    room = target.processors * config.programs_per_processor
    rows_per_token = padded(problem.group, config.block_q) if problem.selects_per_query else problem.group
    tiles = problem.batch * cdiv(cdiv(problem.tokens, max(problem.batch, 1)) * rows_per_token, config.block_q)
    programs = tiles * problem.kv_heads * cdiv(problem.v_dim, config.v_slice or problem.v_dim)
    if problem.kv_len < _FEWEST_KEYS_TO_SPLIT or not 0 < programs < 2 * room:
        return 1
    blocks = cdiv(problem.kv_len, config.block_k)
    overhead = 4 * config.block_q  # in keys: a program's start, and its part of the join

    def duration(splits: int) -> int:
        return cdiv(programs * splits, room) * (cdiv(blocks, splits) * config.block_k + overhead)

    counts = range(1, min(blocks, MAX_SPLITS, 5 * room // programs) + 1)
    return min(counts, key=duration)
