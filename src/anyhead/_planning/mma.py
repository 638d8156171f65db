"""Plans for the mma family."""

from dataclasses import replace

import torch

from anyhead._planning.table import tuned_config
from anyhead._spec.chunks import cdiv, padded
from anyhead._spec.plan import MAX_SPLITS, MmaConfig, Plan
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu

_MIN_KEYS_PER_SPLIT = 128


def plan(problem: Problem, target: Gpu, reason: str) -> Plan:
    rows = problem.group * (1 if problem.selects_per_query else problem.q_len)
    key = {
        "head_dim": padded(problem.head_dim),
        "v_dim": padded(problem.v_dim),
        "v_in_k": problem.v_in_k,
        "precision": problem.dtype.itemsize * 8,
        "storage": _storage(problem),
        "rows": next((limit for limit in (16, 32) if rows <= limit), "many"),
    }
    tuned = tuned_config(target.name, "mma", key) or {}
    per_processor = tuned.pop("programs_per_processor", 2)
    config = _fitted(MmaConfig(**tuned), problem, target) if tuned else _safe_config(problem, rows, target)
    return Plan("mma", config, reason, target.name, _splits(problem, config, target.processors * per_processor))


def _storage(problem: Problem) -> str:
    if problem.k_format.block > 1 or problem.v_format.block > 1:
        return "blocks"
    return "native" if problem.dtype == problem.k_format.dtype == problem.v_format.dtype else "converted"


def _safe_config(problem: Problem, rows: int, target: Gpu) -> MmaConfig:
    """Tiles whose sums fit the registers, shrunk until they fit shared memory."""
    width = padded(max(problem.head_dim, problem.v_dim))
    if problem.dtype == torch.float32:
        config = MmaConfig(16 if rows <= 16 else 32, 32, 4, 2)
        return _fitted(config if width <= 128 else _sliced(config, problem, 64, 128), problem, target)
    block_q = 16 if rows <= 16 else 64
    if width > 576 or problem.v_dim > 512:
        return _fitted(_sliced(MmaConfig(block_q, 64, 4, 2), problem, 128, 256), problem, target)
    warps = 8 if block_q * problem.v_dim > 64 * 256 else 4
    return _fitted(MmaConfig(block_q, 64 if width <= 128 else 32, warps, 3), problem, target)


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

    def block_bytes(width: int, stored: torch.dtype) -> int:
        staged = size if stored == problem.dtype else stored.itemsize * (stored != torch.int16)
        converted = 0 if stored == problem.dtype else size
        return config.block_k * width * (config.stages * staged + converted)

    q = config.block_q * k_width * size * (config.stages if config.k_slice else 1)
    scores = config.block_q * config.block_k * (size + config.stages * problem.mask_itemsize)
    k, v = block_bytes(k_width, problem.k_format.dtype), block_bytes(v_width, problem.v_format.dtype)
    return q + k + v + scores + 1024


def _splits(problem: Problem, config: MmaConfig, room: int) -> int:
    """As many as keep every program resident at once."""
    rows_per_token = padded(problem.group, config.block_q) if problem.selects_per_query else problem.group
    tiles = problem.batch * cdiv(cdiv(problem.tokens, max(problem.batch, 1)) * rows_per_token, config.block_q)
    programs = tiles * problem.kv_heads * cdiv(problem.v_dim, config.v_slice or problem.v_dim)
    return max(min(room // max(programs, 1), problem.kv_len // _MIN_KEYS_PER_SPLIT, MAX_SPLITS), 1)
