"""Plans for `fwd_sm90`."""

from itertools import product

from anyhead._kernels.fwd_sm90.config import FwdSm90Config
from anyhead._planning import fwd_short, fwd_sm90_loads, sm90
from anyhead._planning.entries import SAFE_RULE, ForwardKernel, Pick, TableFormat
from anyhead._planning.fwd_sm90_costs import (
    duration,
    is_listed,
    mostly_decodes,
    saved_by_stream_k,
    schedules_dynamically,
    splits_for,
)
from anyhead._planning.fwd_sm90_loads import loads_for, scratch_keys, serves_a_cache
from anyhead._planning.fwd_sm90_tiles import (
    deepest,
    fitting_configs,
    is_brief,
    kind_of_scores,
    pack_for,
    producer_warps,
    raw_stages,
    small_tiles,
    widest_pack,
    with_room_for_mask,
    with_room_to_promote,
)
from anyhead._planning.split_kv import listing_for
from anyhead._planning.tables import keys
from anyhead._spec.chunks import tma_edges
from anyhead._spec.plan import Config, Loads, Plan, TableKey
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu


def _refusal(problem: Problem, target: Gpu) -> str | None:
    if problem.eight_bits:
        if problem.head_dim > sm90.WIDEST_HEAD:
            return sm90.size_refusal(problem)
        problem = problem.in_codes(has_v=True)
    return sm90.refusal(problem, target) or sm90.size_refusal(problem) or fwd_sm90_loads.refusal(problem)


def _drawback(problem: Problem, target: Gpu) -> str | None:
    if problem.batch_invariant:  # no length may choose the kernel
        return None
    if fwd_short.serves(problem, target):
        return "its tiles would be mostly empty, and each sequence fits one step"
    # The other kernels are slow with more than 32 rows of such a cache.
    fewest_rows = 33 if problem.is_converted or problem.paged else 65
    if problem.q_len * widest_pack(problem) < fewest_rows:
        return sm90.mostly_empty(problem)
    if 2 * small_tiles(problem) <= target.processors and problem.kv_len <= 256 and problem.head_dim <= 128:
        return "there is too little work to fill the GPU unless the tiles are small"
    return None


def _plan(problem: Problem, target: Gpu, reason: str, pick: Pick) -> Plan:
    """A table has a row for each count of warpgroups. The lengths then decide between those."""
    problem = problem.in_codes(has_v=True) if problem.eight_bits else problem
    loads = loads_for(problem)
    is_tuned = not (loads.is_by_row or problem.batch_invariant)  # a table knows of neither
    choices = [
        pick(_key(problem, target, safe.warpgroups), safe) if is_tuned else (safe, SAFE_RULE)
        for safe in fitting_configs(problem, target)
    ]
    config, tuning = min(choices, key=lambda choice: duration(choice[0], problem, target))
    assert isinstance(config, FwdSm90Config)
    lists = is_listed(problem, target)
    if lists and mostly_decodes(problem) and not loads.is_by_row:
        config, tuning = deepest(config, problem, target), SAFE_RULE
    if (k_width := tma_edges(problem.head_dim)[-1]) != problem.head_dim and not problem.eight_bits:
        reason += f"; Q·K computes head size {problem.head_dim} as {k_width}"
    with_mask = with_room_for_mask(config, problem, target)
    promoting = None if with_mask else with_room_to_promote(config, problem, target)
    uses_stream_k = saved_by_stream_k(config, problem, target) > 0
    return Plan(
        KERNEL.name, KERNEL.family, with_mask or promoting or config, reason, target.name, tuning,
        key=_key(problem, target, config.warpgroups),
        pdl=True,
        splits=splits_for(config, problem, target),
        persistent_ctas=target.processors,
        uses_stream_k=uses_stream_k,
        schedules_dynamically=schedules_dynamically(config, problem, target, uses_stream_k),
        pack=pack_for(config, problem),
        streams_mask=with_mask is not None,
        promotes_in_shared=promoting is not None,
        loads=loads,
        scratch_keys=scratch_keys(problem) if loads is Loads.SCRATCH else 0,
        stored_by_tma=loads is Loads.CONVERTED and problem.suits_tma,
        raw_stages=raw_stages(problem, target),
        producer_warps=producer_warps(config, problem),
        skips_idle=serves_a_cache(problem),
        listing=listing_for(problem, config.block_q, target.processors, True) if lists else None,
    )  # fmt: skip


def _key(problem: Problem, target: Gpu, warpgroups: int) -> TableKey:
    widths = ("k_width", tma_edges(problem.head_dim)[-1]), ("v_width", problem.v_dim)
    return (
        *widths,
        ("scores", kind_of_scores(problem)),
        ("warpgroups", warpgroups),
        ("short", is_brief(problem, target)),
    )


def _candidates(plan: Plan, problem: Problem) -> list[Config]:
    assert isinstance(plan.config, FwdSm90Config)
    choices = product((64, 128), (2, 3, 4), (1, 2))
    return [FwdSm90Config(block_k, plan.config.warpgroups, *stages) for block_k, *stages in choices]


_WIDTH = keys.size(sm90.WIDEST_HEAD, step=8)
KERNEL: ForwardKernel = ForwardKernel(
    name="fwd_sm90",
    family="hopper",
    plan=_plan,
    refusal=_refusal,
    drawback=_drawback,
    merit=sm90.MERIT,
    candidates=_candidates,
    table=TableFormat(
        family="hopper",
        config=FwdSm90Config,
        legal={"block_k": (64, 128), "warpgroups": (2, 3, 4), "stages": (2, 3, 4), "q_stages": (1, 2)},
        key={
            "k_width": lambda value: tma_edges(_WIDTH(value))[-1],
            "v_width": _WIDTH,
            "scores": keys.one_of("plain", "masked", "biased"),
            "warpgroups": keys.one_of(2, 3, 4),
            "short": keys.FLAG,
        },
        runs_on=sm90.is_sm90,
    ),
)
