"""How long a config of `fwd_sm90` takes, and which scheduler suits it."""

from math import ceil

from anyhead._kernels.fwd_sm90.config import FwdSm90Config
from anyhead._planning.fwd_sm90_loads import is_in_segments, loads_for, scratch_keys
from anyhead._planning.fwd_sm90_tiles import pack_for, small_tiles, tokens_per_tile, with_room_for_mask
from anyhead._spec.chunks import cdiv, padded
from anyhead._spec.plan import INVARIANT_SEGMENT, MAX_LISTED_BATCH, Config, Loads
from anyhead._spec.problem import Problem
from anyhead._spec.target import Gpu

# Measured costs, in keys of one tile.
_TILE_START = 96
_FIXUP = 850
_COMBINE = 600
_OUT_OF_STEP = 0.08  # of the whole time, once the L2 cache no longer holds the heads that are being read
_BYTES_OF_A_CACHED_HEAD = 8 * 2**20
_FEWEST_KEYS_OF_A_SPLIT = 256
_ROWS_AS_SLOW_AS_MEMORY = 200
_SHORT_FUNCTION = 5  # operations for each score
_FEW_SEQUENCES = 30  # up to here, the spare tiles of a packed batch come last


def duration(config: Config, problem: Problem, target: Gpu) -> float:
    """More warpgroups are faster for each query, but their larger tiles can fill the GPU less evenly."""
    assert isinstance(config, FwdSm90Config)
    waves = _waves(config, problem, target)
    if is_listed(problem, target):  # its splits fill the GPU, and its idle warpgroups cost nothing
        return config.warpgroups if mostly_decodes(problem) else -config.warpgroups
    splits = splits_for(config, problem, target)
    longest = padded(cdiv(problem.kv_len, splits), config.block_k) + _TILE_START + _COMBINE * (splits > 1)
    # Under a causal mask, short tiles fill the last wave.
    spread = min(problem.q_len, problem.kv_len) if problem.causal and splits == 1 else 0
    mean = longest - max(spread / 2 - max(tokens_per_tile(config, problem), config.block_k), 0)
    keys = max(waves * mean + (ceil(waves) - waves) * (longest - spread), longest)
    # A narrow head is mostly softmax, which only more warpgroups hide.
    slowness = {2: 1.2 if problem.head_dim <= 80 else 1.1, 3: 1.05, 4: 1}[config.warpgroups]
    if config.warpgroups == 4 and (problem.windowed or problem.full_mask):
        slowness = 1.2  # such large tiles take in many hidden keys
    if problem.has_block_mask and not problem.biased:
        slowness *= _slowness_of_a_function(config, problem)
    if problem.full_mask and not with_room_for_mask(config, problem, target):
        slowness *= 2
    return (keys - saved_by_stream_k(config, problem, target)) * config.warpgroups * slowness


def _slowness_of_a_function(config: FwdSm90Config, problem: Problem) -> float:
    """Each step works out its rows' terms anew, and a long function needs registers to spare."""
    if config.block_k < 128:  # heads that share a tile share those terms
        return 1.25 if pack_for(config, problem) == 1 else 1
    return 1.25 if problem.mask_operations > _SHORT_FUNCTION and config.warpgroups > 2 else 1


def _waves(config: FwdSm90Config, problem: Problem, target: Gpu) -> float:
    heads, size = (
        problem.kv_heads * problem.group // pack_for(config, problem),
        tokens_per_tile(config, problem),
    )
    tiles = problem.batch * cdiv(problem.q_len, size)
    if problem.packed and problem.has_lengths:
        tiles = min(tiles, problem.tokens // size + problem.batch)
    return heads * tiles / target.processors


def is_listed(problem: Problem, target: Gpu) -> bool:
    """Where the host cannot tell how long the tiles are; or may not split them but at fixed keys."""
    if (
        is_in_segments(problem)
        or problem.eight_bits
        or not problem.tokens
        or problem.batch > MAX_LISTED_BATCH
    ):
        return False
    if problem.packed and problem.has_lengths and problem.batch > 1:
        return True
    is_long = problem.kv_len > INVARIANT_SEGMENT and 4 * problem.q_len <= problem.kv_len
    if problem.has_lengths and problem.batch > 1:
        return is_long
    return problem.batch_invariant and is_long and small_tiles(problem) < 4 * target.processors


def mostly_decodes(problem: Problem) -> bool:
    """Whether reading each sequence's keys takes longer than the products, if all are equally long."""
    return problem.tokens * problem.group <= _ROWS_AS_SLOW_AS_MEMORY * problem.batch


def schedules_dynamically(config: FwdSm90Config, problem: Problem, target: Gpu, uses_stream_k: bool) -> bool:
    """Unequal tiles need it. Many short or wide ones gain too, as their reads then stay in order."""
    if uses_stream_k:
        return False
    if problem.uneven:
        return not (problem.evenly_packed and problem.batch <= _FEW_SEQUENCES)
    gains = _reads_much(config, problem) or (problem.head_dim > 80 and problem.kv_len <= 512)
    return gains and _waves(config, problem, target) > 3


def _reads_much(config: FwdSm90Config, problem: Problem) -> bool:
    """Few queries share each read of a wide head."""
    return config.warpgroups == 2 and problem.head_dim > 128


def splits_for(config: FwdSm90Config, problem: Problem, target: Gpu) -> int:
    waves = _waves(config, problem, target)
    if not 0 < waves <= 1 / 2 or problem.batch_invariant or problem.eight_bits or is_listed(problem, target):
        return 1
    keys = (
        min(problem.kv_len, scratch_keys(problem)) if loads_for(problem) is Loads.SCRATCH else problem.kv_len
    )
    splits = min(int(1 / waves), cdiv(keys, _FEWEST_KEYS_OF_A_SPLIT))
    return splits if problem.kv_len * (1 - 1 / max(splits, 1)) > _COMBINE else 1


def saved_by_stream_k(config: FwdSm90Config, problem: Problem, target: Gpu) -> float:
    """In keys: the last wave's idle share, less the cost of the fix-ups and of CTAs that read out of step."""
    waves, are_equal = _waves(config, problem, target), problem.evenly_masked or not problem.uneven
    if not are_equal or problem.batch_invariant or is_in_segments(problem) or waves < 1:
        return 0
    overflow = min(2 * problem.kv_len * (problem.head_dim + problem.v_dim) / _BYTES_OF_A_CACHED_HEAD, 1)
    lost = _OUT_OF_STEP * overflow * waves if _reads_much(config, problem) else 0
    return max((ceil(waves) - waves - lost) * problem.kv_len - _FIXUP, 0)
