"""Plans for the mma family's kernel for few rows."""

from dataclasses import replace

import torch

from anyhead._planning import table
from anyhead._planning.splitting import with_splits
from anyhead._spec.chunks import lines_of, padded, power_of_two_above, ring_pitch
from anyhead._spec.plan import DecodingConfig, Plan, TableKey
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu, Nvidia

_MOST_ROWS = 32


def serves(problem: Problem, target: Gpu) -> bool:
    formats = {problem.k_format.name, problem.v_format.name}
    return (
        isinstance(target, Nvidia)
        and target.runs_gluon
        and problem.dtype != torch.float32
        and "f32" not in formats
        and ("f8_e4m3" not in formats or target.capability >= 89)
        and problem.granule >= (4 if formats & {"f16", "bf16"} else 2)
        and problem.steady_rows
        and problem.rows <= _MOST_ROWS
        and fitted(safe_config(problem), problem, target) is not None
    )


def plan(problem: Problem, target: Gpu, reason: str, config: DecodingConfig | None = None) -> Plan:
    key, tuning = _key(problem), "given"
    found = None if config else table.lookup(target, "decoding", key)
    if config is None:
        wanted, tuning = found or (safe_config(problem), table.NO_ROW)
        assert isinstance(wanted, DecodingConfig)
        config = wanted
    config = fitted(config, problem, target) or fitted(safe_config(problem), problem, target)
    assert config is not None
    unsplit = Plan("mma", config, reason, target.name, tuning, key, overlaps=target.overlaps_kernels)
    return with_splits(unsplit, problem, target.processors * config.programs_per_processor, 4 * config.block_q)


def _key(problem: Problem) -> TableKey:
    sizes = ("head_dim", problem.head_dim), ("v_dim", problem.v_dim), ("v_in_k", problem.v_in_k)
    return *sizes, ("storage", f"{problem.k_format.name}/{problem.v_format.name}"), ("rows", _block_q(problem))


def _block_q(problem: Problem) -> int:
    return min(max(power_of_two_above(problem.rows), 8), _MOST_ROWS)


def safe_config(problem: Problem) -> DecodingConfig:
    return DecodingConfig(_block_q(problem), 64, 4, 3, 2)


def fitted(config: DecodingConfig, problem: Problem, target: Gpu) -> DecodingConfig | None:
    return config


def shared_bytes(config: DecodingConfig, problem: Problem) -> int:
    """An upper estimate, which the compile tests hold against the compiler's figure."""
    sources = [(problem.k_format, problem.head_dim)] + [(problem.v_format, problem.v_dim)] * (not problem.v_in_k)
    per_key = sum(ring_pitch(lines_of(dim // stored.block * stored.block_bytes, problem.granule)) for stored, dim in sources)
    queries = 2 * config.block_q * padded(problem.head_dim, 32)
    return config.block_k * (config.stages * (per_key + 4) + 2 * config.block_q + 16) + queries + 2048
