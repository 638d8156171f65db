"""Plans for `bwd_sm90`."""

from dataclasses import replace
from itertools import product

from anyhead._kernels.bwd_sm90.config import BwdSm90Config
from anyhead._planning import bwd_portable, sm90
from anyhead._planning.entries import BackwardKernel
from anyhead._spec.chunks import cdiv, padded, tma_edges
from anyhead._spec.plan import BackwardPlan, PortableConfig
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu

_FEW_ROWS = 64  # with no more queries or keys, the single pass would leave everything to be redone
_MANY_KEYS = 1536
_STATISTICS = 7  # numbers for each row
_MOST_SPLITS = 16
_TILE_OVERHEAD = 3  # in steps: its first loads, and its stores
_SPLIT_OVERHEAD = 2  # likewise: to pass the sums on


def _claims(problem: Problem, target: Gpu, forced: str | None) -> bool:
    refusal = sm90.refusal(problem, target) or sm90.size_refusal(problem)
    is_addressable = problem.aligned and problem.aligned_queries and not problem.is_converted
    # P's sign says whether it is dropped, and P already holds that derivative.
    is_ruled_out = refusal or problem.batch_invariant or problem.drops_and_negates
    return forced in (None, "hopper") and is_addressable and not is_ruled_out


def _plan(problem: Problem, target: Gpu, forced: str | None) -> BackwardPlan:
    plan = replace(bwd_portable.KERNEL.plan(problem, target, forced), kernel=KERNEL.name)
    k, v = tma_edges(problem.head_dim)[-1], tma_edges(problem.v_dim)[-1]
    passes: tuple[str, ...] = ("q", "kv")
    if max(k, v) <= 128 and _suits_single_pass(problem):
        # The tiles that are done again must be those of dQ's sums.
        passes, plan = ("qkv",), replace(plan, queries=PortableConfig(64, 32, 4, 1))
    configs = (_config(problem, target, which, k, v) for which in passes)
    with_splits = (
        x if which == "q" else _with_splits(x, problem, target)
        for x, which in zip(configs, passes, strict=True)
    )
    return replace(plan, passes=passes, configs=tuple(with_splits))


def _suits_single_pass(problem: Problem) -> bool:
    """Its sums of dQ and the rows' statistics must also take no more than an fp32 copy of the gradients."""
    rows = (
        problem.tokens + 64 * (problem.batch + 2)
        if problem.packed
        else problem.batch * padded(problem.q_len, 64)
    )
    keys = problem.capacity * (1 if problem.packed else problem.batch)
    room = problem.group * problem.tokens * problem.head_dim + keys * (problem.head_dim + problem.v_dim)
    return (
        min(problem.q_len, problem.kv_len) > _FEW_ROWS
        and problem.group * rows * (problem.head_dim + _STATISTICS) <= room
    )


def _config(problem: Problem, target: Gpu, which: str, k: int, v: int) -> BwdSm90Config:
    """The first that fits shared memory."""
    roles = _roles(problem, which, k, v)
    # As (stages, held stages, stages of dS, stages of dQ).
    depths = [(4, 2, 0, 0), (3, 2, 0, 0), (4, 1, 0, 0), (3, 1, 0, 0), (2, 1, 0, 0)]
    if which == "qkv":
        some, most = roles.warpgroups, roles.consumers
        depths = [(4, 2, 2, most), (3, 2, 2, some), (3, 1, 2, some), (3, 1, 2, 1), (2, 1, 2, 1)]
    configs = (
        replace(roles, block_k=step, streams_mask=streams, stages=a, held_stages=b, ds_stages=c, dq_stages=d)
        for step, streams, (a, b, c, d) in product((64, 32), (problem.full_mask, False), depths)
        if step == 64 or not streams
    )
    return next(x for x in configs if shared_bytes(x, problem, which) <= target.shared_bytes)


def _roles(problem: Problem, which: str, k: int, v: int) -> BwdSm90Config:
    """As many warpgroups as have registers for their accumulators."""
    is_plain = not (problem.biased or problem.drops)
    if which == "q":
        return BwdSm90Config(warpgroups=3 if is_plain and max(k, v) <= 128 else 2)
    if k + v > 256:
        return BwdSm90Config(warpgroups=1, is_paired=True)
    if which == "kv":
        return BwdSm90Config(warpgroups=3 if is_plain and k + v <= 96 else 2)
    if is_plain and k + v <= 128 and _fills_tall_tiles(problem):
        return BwdSm90Config(warpgroups=3)
    return BwdSm90Config(warpgroups=2, has_dq_warpgroup=k <= 96 and k + v <= 192)


def _fills_tall_tiles(problem: Problem) -> bool:
    """A third warpgroup of keys gains about 7% over one for dQ, unless edges leave its tile partly empty."""
    return not (problem.causal or problem.windowed or problem.packed) and problem.kv_len >= _MANY_KEYS


def shared_bytes(config: BwdSm90Config, problem: Problem, which: str) -> int:
    """An upper estimate, which the compile tests hold against the compiler's figure."""
    k, v = tma_edges(problem.head_dim)[-1], tma_edges(problem.v_dim)[-1]
    held = config.held_stages * config.block_q * 2 * (k + v)
    per_row = (
        2 * (k + v)
        + 4 * (3 + 2 * problem.drops)
        + config.streams_mask * config.block_q * problem.mask_itemsize
    )
    passed = config.ds_stages * config.block_q * 128 + config.dq_stages * 256 * problem.head_dim
    passed += config.is_paired * 256 * config.block_k
    return held + config.stages * (config.block_k * per_row + 128) + passed + 1024 * (1 + (which == "qkv"))


def _with_splits(config: BwdSm90Config, problem: Problem, target: Gpu) -> BwdSm90Config:
    """Where tiles of keys are too few for a wave, several CTAs share each one's steps.

    Among equal tiles, those are the last wave's. It takes the count of splits that ends soonest.
    """
    tiles = problem.batch * problem.kv_heads * cdiv(problem.kv_len, config.block_q)
    longest = problem.group * cdiv(problem.q_len, config.block_k)
    whole = 0 if problem.causal or problem.packed else tiles - tiles % target.processors
    if tiles - whole >= 4 * target.processors or (whole and problem.windowed):
        return config

    def duration(splits: int) -> float:
        item, items, fix_up = cdiv(longest, splits), (tiles - whole) * splits, splits * _SPLIT_OVERHEAD
        if problem.causal:  # the mean tile is half the longest, and short ones fill the last wave
            return (
                max(item + _TILE_OVERHEAD, items / target.processors * (item / 2 + _TILE_OVERHEAD)) + fix_up
            )
        return cdiv(items, target.processors) * (item + _TILE_OVERHEAD) + fix_up

    splits = min(range(1, _MOST_SPLITS + 1), key=duration)
    return replace(config, splits=splits, whole_tiles=whole) if splits > 1 else config


KERNEL: BackwardKernel = BackwardKernel("bwd_sm90", _plan, _claims)
