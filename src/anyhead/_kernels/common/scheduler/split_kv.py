"""Split-KV: several programs share a tile's keys. Each leaves a partial result, for `combine` to add up."""

from typing import NamedTuple

import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.arithmetic import clamp, divided, given, uniform
from anyhead._kernels.common.block_range import narrowed
from anyhead._spec import plan

MAX_BALANCED = tl.constexpr(plan.MAX_BALANCED_BATCH)
_FEWEST_KEYS = tl.constexpr(256)  # of a balanced split


class Partials(NamedTuple):
    acc_o: Value  # (places, v_dim), not normalised
    stats: Value  # (places, 2): the row max and the row sum. One lse would lose the sum beside a huge max
    splits: Value
    whole_tiles: Value  # the first tiles are not split
    runs: Value  # (batch, 2), if splits follow `kv_lens`: each sequence's first split and their count
    longest: Value  # the most keys that a tile can see
    wave: Value  # the splits, over all sequences, that fill the GPU once


class Split(NamedTuple):
    tile: Value  # past the last one if the program has nothing to do
    number: Value
    count: Value
    first: Value  # the splits of the sequences before this one
    is_partial: Value


@triton.jit
def place_of(first, count, rows_per_sequence, row):
    """Where the first partial result of a sequence's row lies. Its others follow."""
    return first.to(tl.int64) * rows_per_sequence + row.to(tl.int64) * count


@triton.jit
def _balanced(
    partials, kv_lens, per_sequence, batches, sequence, block_k: tl.constexpr, has_ptx: tl.constexpr
):
    """Each sequence is split in proportion to its length. Rounding up takes one spare split for each."""
    number, tile = divided(tl.program_id(0), per_sequence)
    exists = sequence < batches
    blocks = (clamp(tl.load(kv_lens + sequence, exists, other=0), 1, partials.longest) - 1) // block_k + 1
    total, longest = tl.sum(tl.where(exists, blocks, 0), 0), tl.max(blocks, 0)
    size = (total - 1) // ((partials.splits - 1) * batches) + 1
    alike = tl.minimum(partials.wave // batches, partials.splits)
    if (alike > 0) & (longest.to(tl.float32) * partials.wave < 1.2 * total.to(tl.float32) * alike):
        size = (longest - 1) // alike + 1  # sequences of about one length end together in a single wave
    counts = tl.where(exists, (blocks - 1) // tl.maximum(size, _FEWEST_KEYS // block_k) + 1, 0)
    ends = tl.cumsum(counts, 0)
    batch = tl.sum((exists & (ends <= number)).to(tl.int32), 0)
    first = tl.max(tl.where(ends <= number, ends, 0), 0)
    count = tl.maximum(tl.max(tl.where(sequence == batch, counts, 0), 0), 1)
    if has_ptx:
        batch, first, count = uniform(batch), uniform(first), uniform(count)
    if (number == first) & (batch < batches):
        tl.store(partials.runs + 2 * batch, first)
        tl.store(partials.runs + 2 * batch + 1, count)
    tile += tl.where(batch < batches, batches - 1 - batch, batches) * per_sequence
    return Split(tile, number - first, count, first, count > 0)


@triton.jit
def find_split(
    partials, kv_lens, per_sequence, batches, sequence, block_k: tl.constexpr, has_ptx: tl.constexpr
):
    """Tiles count from the last sequence to the first. `sequence` is a range of MAX_BALANCED."""
    if given(partials.runs):
        split = _balanced(partials, kv_lens, per_sequence, batches, sequence, block_k, has_ptx)
    else:
        index = tl.program_id(0) - partials.whole_tiles
        shared = tl.maximum(per_sequence * batches - partials.whole_tiles, 1)
        is_partial = index >= 0
        number, tile = divided(tl.maximum(index, 0), shared)
        tile = partials.whole_tiles + tl.where(is_partial, tile, index)
        count = tl.where(is_partial, partials.splits, 1)
        first = (batches - 1 - divided(tile, per_sequence)[0]) * count
        split = Split(tile, number, count, first, is_partial)
    return split


@triton.jit
def blocks_of_split(split, blocks):
    """The split's part of its tile's range."""
    least, spare = divided(blocks.end - blocks.first, split.count)
    first = blocks.first + (split.number * least + tl.minimum(split.number, spare))
    return narrowed(blocks, first, first + least + (split.number < spare))
