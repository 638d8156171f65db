"""Plans for the hopper family."""

import torch

from anyhead._planning import fwd_latent_sm90
from anyhead._planning.fwd_sm90_costs import duration, saved_by_stream_k, schedules_dynamically, splits_for
from anyhead._planning.fwd_sm90_tiles import (
    fitting_configs,
    is_brief,
    kind_of_scores,
    pack_for,
    scratch_keys,
    small_tiles,
    widest_pack,
    with_room_for_mask,
)
from anyhead._planning.tables import table
from anyhead._spec.chunks import tma_edges
from anyhead._spec.plan import LEAST_PAGE, Config, FwdSm90Config, Plan, TableKey
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu, Nvidia

_MAX_HEAD_DIM = 256
_FEWEST_ROWS_FOR_SCRATCH = 256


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
    if not (problem.suits_scratch or problem.dtype == problem.k_format.dtype == problem.v_format.dtype):
        return (
            f"hopper cannot convert {problem.k_format.name} K and {problem.v_format.name} V as it loads them"
        )
    if fwd_latent_sm90.fits(problem):
        if problem.packed and not problem.paged:  # its descriptor would take a sequence for a batch entry
            return "hopper takes packed latent queries only over a paged cache"
        if problem.suits_scratch and not fwd_latent_sm90.fits_scratch(problem):
            return f"hopper cannot decode this latent cache in {problem.k_format.name} into its scratch space"
    elif any(dim % 8 or dim > _MAX_HEAD_DIM for dim in (problem.head_dim, problem.v_dim)):
        sizes = f"{problem.head_dim}/{problem.v_dim}"
        return f"hopper takes head sizes that are multiples of 8 up to {_MAX_HEAD_DIM}, not {sizes}"
    if problem.gathered or (
        problem.paged and not (fwd_latent_sm90.fits(problem) and problem.page_size % LEAST_PAGE == 0)
    ):
        return "TMA cannot address paged or selected keys"
    if not (problem.aligned or problem.suits_scratch):
        return "TMA needs contiguous heads that start on 16-byte boundaries"
    return None


def drawback(problem: Problem, target: Gpu) -> str | None:
    """Why the portable kernel is faster, where both can serve."""
    is_latent = fwd_latent_sm90.fits(problem)
    if (
        problem.rows < fwd_latent_sm90.FEWEST_ROWS
        if is_latent
        else problem.q_len * widest_pack(problem) <= 64
    ):
        return f"a query length of {problem.q_len} would leave hopper's tiles mostly empty"
    if problem.suits_scratch and problem.rows < _FEWEST_ROWS_FOR_SCRATCH:
        return "there are too few queries to pay for decoding K and V ahead"
    if 2 * small_tiles(problem) <= target.processors and problem.kv_len <= 256 and problem.head_dim <= 128:
        return "there is too little work to fill the GPU unless the tiles are small"
    return None


def plan(problem: Problem, target: Gpu, reason: str, config: Config | None = None) -> Plan:
    choices = [(config, "given")] if config else _choices(problem, target)
    config, tuning = min(choices, key=lambda choice: duration(choice[0], problem, target))
    assert isinstance(config, FwdSm90Config)
    if (k_width := tma_edges(problem.head_dim)[-1]) != problem.head_dim:
        reason += f"; Q·K computes head size {problem.head_dim} as {k_width}"
    pack = pack_for(config, problem)
    with_mask = with_room_for_mask(config, problem, target)
    return Plan(
        "hopper", with_mask or config, reason, target.name, tuning, _key(problem, target, config.warpgroups),
        splits=splits_for(config, problem, target),
        pdl=True,
        pack=pack,
        persistent_ctas=target.processors,
        uses_stream_k=saved_by_stream_k(config, problem, target) > 0,
        schedules_dynamically=schedules_dynamically(config, problem, target),
        streams_mask=with_mask is not None,
        scratch_keys=scratch_keys(problem) if problem.suits_scratch else 0,
    )  # fmt: skip


def safe_config(problem: Problem, target: Gpu) -> FwdSm90Config:
    return min(fitting_configs(problem, target), key=lambda config: duration(config, problem, target))


def _choices(problem: Problem, target: Gpu) -> list[tuple[Config, str]]:
    return [
        table.lookup(target, "hopper", _key(problem, target, config.warpgroups)) or (config, table.NO_ROW)
        for config in fitting_configs(problem, target)
    ]


def _key(problem: Problem, target: Gpu, warpgroups: int) -> TableKey:
    widths = ("k_width", tma_edges(problem.head_dim)[-1]), ("v_width", problem.v_dim)
    return (
        *widths,
        ("scores", kind_of_scores(problem)),
        ("warpgroups", warpgroups),
        ("short", is_brief(problem, target)),
    )
