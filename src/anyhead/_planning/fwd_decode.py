"""Plans for the mma family's kernel for few rows."""

import torch

from anyhead._planning.split_kv import with_splits
from anyhead._planning.tables import table
from anyhead._spec.chunks import lines_of, padded, power_of_two_above, smem_pitch
from anyhead._spec.plan import Config, FwdDecodeConfig, Plan, TableKey
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu, Nvidia

_MOST_ROWS = 32  # of a tile; twice that for narrow heads in a block format
_MOST_ACCUMULATORS = 128  # of a thread


def serves(problem: Problem, target: Gpu) -> bool:
    formats = {problem.k_format.name, problem.v_format.name}
    return (
        isinstance(target, Nvidia)
        and target.runs_gluon
        and not target.is_interpreted
        and target.capability >= 80
        and problem.dtype != torch.float32
        and "f32" not in formats
        and ("f8_e4m3" not in formats or target.capability >= 89)
        and problem.granule >= (4 if formats & {"f16", "bf16"} else 2)
        and problem.steady_rows
        and not (problem.drops or problem.batch_invariant)
        and safe_config(problem, target) is not None
    )


def is_faster(problem: Problem) -> bool:
    """Than the portable kernel, whose loads run ahead only where they are plain and regular."""
    is_converted = not problem.dtype == problem.k_format.dtype == problem.v_format.dtype
    is_irregular = problem.paged or problem.gathered or problem.mask_itemsize > 0
    return problem.rows <= (4 * _MOST_ROWS if is_converted else _MOST_ROWS if is_irregular else 0)


def plan(problem: Problem, target: Gpu, reason: str, config: Config | None = None) -> Plan:
    key, tuning, safe = _key(problem, target), "given", safe_config(problem, target)
    if config is None:
        config, tuning = table.lookup(target, "decoding", key) or (safe, table.NO_ROW)
    assert isinstance(config, FwdDecodeConfig) and safe is not None
    config = config if _fits(config, problem, target) else safe
    unsplit = Plan("mma", config, reason, target.name, tuning, key, pdl=target.has_pdl)
    return with_splits(unsplit, problem, target, config.programs_per_processor)


def _key(problem: Problem, target: Gpu) -> TableKey:
    sizes = ("head_dim", problem.head_dim), ("v_dim", problem.v_dim), ("v_in_k", problem.v_in_k)
    return (
        *sizes,
        ("storage", f"{problem.k_format.name}/{problem.v_format.name}"),
        ("rows", _block_q(problem)),
        ("short", _is_short(problem, target)),
    )


def _block_q(problem: Problem) -> int:
    narrow_blocks = problem.k_format.block > 1 and max(problem.head_dim, problem.v_dim) <= 128
    return min(max(power_of_two_above(problem.rows), 8), _MOST_ROWS * (2 if narrow_blocks else 1))


def _is_short(problem: Problem, target: Gpu) -> bool:
    """Whether long steps would leave processors idle."""
    lists = problem.tokens if problem.selects_per_query else problem.batch
    return lists * problem.kv_heads * problem.kv_len <= 32 * target.processors


def safe_config(problem: Problem, target: Gpu) -> FwdDecodeConfig | None:
    """A warp for each 32 of V's columns, and eight warps on a processor, as far as they fit."""
    is_short = _is_short(problem, target)
    warps = 2 if is_short else min(max(power_of_two_above(problem.v_dim) // 32, 2), 8)
    # More bytes in flight only make the programs end further apart.
    keys_per_warp = 32 if _bytes_per_key(problem) <= 256 and problem.rows <= 16 and not is_short else 16
    configs = (
        FwdDecodeConfig(_block_q(problem), min(keys_per_warp * count, 128), count, 2, programs)
        for count in (warps, 4, 2)
        for programs in (8 // count, 1)
    )
    return next((config for config in configs if _fits(config, problem, target)), None)


def _bytes_per_key(problem: Problem) -> int:
    sources = [(problem.k_format, problem.head_dim)] + [(problem.v_format, problem.v_dim)] * (
        not problem.v_in_k
    )
    return sum(
        smem_pitch(lines_of(dim // stored.block * stored.block_bytes, problem.granule))
        for stored, dim in sources
    )


def _fits(config: FwdDecodeConfig, problem: Problem, target: Gpu) -> bool:
    sums = padded(problem.v_dim, 32 * config.warps) * config.block_q // (32 * config.warps)
    room = target.shared_bytes // config.programs_per_processor
    return (
        sums <= _MOST_ACCUMULATORS
        and config.block_k >= 16 * config.warps
        and shared_bytes(config, problem) <= room
    )


def shared_bytes(config: FwdDecodeConfig, problem: Problem) -> int:
    """An upper estimate, which the compile tests hold against the compiler's figure."""
    per_key = _bytes_per_key(problem)
    queries = 2 * config.block_q * padded(problem.head_dim, 32)
    return config.block_k * (config.stages * (per_key + 4) + 2 * config.block_q + 16) + queries + 2048
