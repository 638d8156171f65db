"""Plans for `fwd_decode`."""

from dataclasses import replace
from itertools import product

import torch

from anyhead._kernels.fwd_decode.config import FwdDecodeConfig
from anyhead._planning import fwd_sm80, sm80, sm90
from anyhead._planning.entries import ForwardKernel, Pick, TableFormat
from anyhead._planning.split_kv import with_splits
from anyhead._planning.tables import keys
from anyhead._spec.call import MOST_TMA_ROW_BYTES
from anyhead._spec.chunks import lines_of, padded, power_of_two_above, smem_pitch
from anyhead._spec.formats import FORMATS
from anyhead._spec.plan import Config, Plan, TableKey
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu, Nvidia

_MOST_ROWS = 32  # of a tile; twice that for narrow heads in a block format
_MOST_ACCUMULATORS = 128  # of a thread
_LONG_RUN = 3500  # keys


def _serves(problem: Problem, target: Gpu) -> bool:
    formats = {problem.k_format.name, problem.v_format.name}
    return (
        isinstance(target, Nvidia)
        and target.runs_gluon
        and not target.is_interpreted
        and target.capability >= 80
        and problem.dtype != torch.float32
        and "f32" not in formats
        and ("f8_e4m3" not in formats or target.capability >= 89)
        and problem.is_decodable
        and problem.steady_rows
        and not (problem.drops or problem.batch_invariant or problem.has_block_mask or problem.eight_bits)
        and _safe_config(problem, target) is not None
    )


def _is_faster(problem: Problem, target: Gpu) -> bool:
    """Whether it beats the other kernels, whose loads run ahead only where they are plain and regular."""
    is_latent = problem.v_in_k and problem.v_dim > sm80.WIDEST_WHOLE_HEAD and not problem.is_converted
    if is_latent and not problem.gathered and fwd_sm80.takes("mma", problem, target):  # it has more warps
        return False
    is_irregular = problem.paged or problem.gathered or problem.mask_itemsize > 0
    return problem.rows <= (4 * _MOST_ROWS if problem.is_converted else _MOST_ROWS if is_irregular else 0)


def _plan(problem: Problem, target: Gpu, reason: str, pick: Pick) -> Plan:
    key, safe = _key(problem, target), _safe_config(problem, target)
    assert safe is not None
    config, tuning = pick(key, safe)
    assert isinstance(config, FwdDecodeConfig)
    config = config if _fits(config, problem, target) else safe
    unsplit = Plan(KERNEL.name, KERNEL.family, config, reason, target.name, tuning, key, pdl=target.has_pdl)
    if deeper := _for_tma(config, problem, target):
        unsplit = replace(unsplit, config=deeper, stored_by_tma=True)
    return with_splits(unsplit, problem, target, config.programs_per_processor, together=config.heads)


def _suits_tma(problem: Problem, target: Gpu) -> bool:
    """It spares instructions, which only block formats lack."""
    has_blocks = max(problem.k_format.block, problem.v_format.block) > 1
    return (
        has_blocks
        and sm90.is_sm90(target)
        and problem.suits_tma
        and not (problem.gathered or problem.mask_itemsize)
    )


def _for_tma(config: FwdDecodeConfig, problem: Problem, target: Gpu) -> FwdDecodeConfig | None:
    """It may refill a stage late, so it needs three."""
    if not _suits_tma(problem, target):
        return None
    deeper = (replace(config, stages=stages) for stages in (4, 3))
    return next((config for config in deeper if _fits(config, problem, target)), None)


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
    """Whether long steps would leave SMs idle."""
    lists = problem.tokens if problem.selects_per_query else problem.batch
    return lists * problem.kv_heads * problem.kv_len <= 32 * target.processors


def _safe_config(problem: Problem, target: Gpu) -> FwdDecodeConfig | None:
    """A warp for each 32 of V's columns, and eight warps on an SM, as far as they fit."""
    is_short = _is_short(problem, target)
    warps = 2 if is_short else min(max(power_of_two_above(problem.v_dim) // 32, 2), 8)
    # More bytes in flight only make the CTAs end further apart.
    keys_per_warp = 32 if _bytes_per_key(problem, 1) <= 256 and problem.rows <= 16 and not is_short else 16
    apart = (
        FwdDecodeConfig(_block_q(problem), min(keys_per_warp * count, 128), count, 2, programs)
        for count in (warps, 4, 2)
        for programs in (8 // count, 1)
    )
    together = _with_heads_together(problem, target, keys_per_warp)
    return next((config for config in (*together, *apart) if _fits(config, problem, target)), None)


def _with_heads_together(problem: Problem, target: Gpu, keys_per_warp: int) -> list[FwdDecodeConfig]:
    """Short rows share the L2 cache's lines. On long runs CTAs drift apart, and fetch those again."""
    keys = problem.batch * problem.kv_heads * problem.kv_len
    if problem.kv_len < _LONG_RUN or keys < _LONG_RUN * target.processors:
        return []
    counts = [heads for heads in (4, 2) if heads * min(_row_bytes(problem)) < 600]
    return [
        FwdDecodeConfig(_block_q(problem), 8 * keys_per_warp // heads, 8, 3, 1, heads) for heads in counts
    ]


def _row_bytes(problem: Problem) -> list[int]:
    """Of the rows that are copied."""
    sources = [(problem.k_format, problem.head_dim), (problem.v_format, problem.v_dim)]
    return [dim // stored.block * stored.block_bytes for stored, dim in sources[: 1 if problem.v_in_k else 2]]


def _bytes_per_key(problem: Problem, heads: int) -> int:
    granule = problem.granule if heads == 1 else 16
    return sum(smem_pitch(lines_of(heads * size, granule)) for size in _row_bytes(problem))


def _can_read_together(config: FwdDecodeConfig, problem: Problem, target: Gpu) -> bool:
    """As one row of whole 16-byte lines, through TMA."""
    return (
        _suits_tma(problem, target)
        and min(problem.k_format.block, problem.v_format.block) > 1
        and problem.adjacent_heads
        and problem.kv_heads % config.heads == config.warps % config.heads == 0
        and all(
            config.heads * size % 16 == 0 and config.heads * size <= MOST_TMA_ROW_BYTES
            for size in _row_bytes(problem)
        )
        and config.has_warp_splits(problem.v_dim)
        and config.stages >= 3
    )


def _fits(config: FwdDecodeConfig, problem: Problem, target: Gpu) -> bool:
    accumulators = padded(problem.v_dim, 32 * config.warps) * config.block_q // (32 * config.warps)
    room = target.shared_bytes // config.programs_per_processor
    return (
        accumulators <= _MOST_ACCUMULATORS
        and config.block_k * config.heads >= 16 * config.warps
        and (config.heads == 1 or _can_read_together(config, problem, target))
        and shared_bytes(config, problem) <= room
    )


def shared_bytes(config: FwdDecodeConfig, problem: Problem) -> int:
    """An upper estimate, which the compile tests hold against the compiler's figure."""
    per_key = config.stages * (_bytes_per_key(problem, config.heads) + 20 + 8 * problem.has_row_scales)
    queries = 2 * config.heads * config.block_q * padded(problem.head_dim, 32)
    exchanged = 128 * config.warps if config.has_warp_splits(problem.v_dim) else 2 * config.block_k
    return config.block_k * per_key + queries + config.block_q * exchanged + 2048


def _candidates(plan: Plan, problem: Problem) -> list[Config]:
    sizes = product((32, 64, 128), (2, 4, 8), (2, 3), (1, 2, 4))
    return [FwdDecodeConfig(_block_q(problem), *size) for size in sizes if 4 <= size[1] * size[3] <= 16]


def _read_storage(value: object) -> str:
    """One format stands for both."""
    names = [name.strip() for name in str(value).split("/")]
    known = [name for name in FORMATS if name != "f32"]
    if len(names) > 2 or any(name not in known for name in names):
        raise keys.NeverMatches(f"use K's format/V's format, each one of {', '.join(known)}")
    return f"{names[0]}/{names[-1]}"


KERNEL: ForwardKernel = ForwardKernel(
    name="fwd_decode",
    family="mma",
    plan=_plan,
    claims=lambda problem, target: _is_faster(problem, target) and _serves(problem, target),
    candidates=_candidates,
    table=TableFormat(
        family="decoding",
        config=FwdDecodeConfig,
        legal={
            "block_q": (8, 16, 32, 64),
            "block_k": (16, 32, 64, 128, 256),
            "warps": (2, 4, 8),
            "stages": (2, 3, 4),
            "programs_per_processor": (1, 2, 3, 4),
            "heads": (1, 2, 4),
        },
        key={
            "head_dim": keys.HEAD,
            "v_dim": keys.HEAD,
            "v_in_k": keys.FLAG,
            "storage": _read_storage,
            "rows": lambda value: keys.rows((8, 16, 32, 64), keys.size(64)(value)),
            "short": keys.FLAG,
        },
        runs_on=lambda target: isinstance(target, Nvidia) and target.capability >= 80,
    ),
)
