"""What the passes in plain Triton share: the products of a block, its scores and its dropout."""

from dataclasses import dataclass

import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Head
from anyhead._kernels.common.arithmetic import dot
from anyhead._kernels.common.backward.operands import chunks_of
from anyhead._kernels.common.block_range import LOOKAHEAD, SUMMARY_BLOCK, kinds_over, run_of_one_kind
from anyhead._kernels.common.block_summary import EMPTY
from anyhead._kernels.common.dropout import is_kept, row_seeds
from anyhead._kernels.common.heads import slice_start
from anyhead._kernels.common.score_options import Coords, already_read, apply_score_options, read_dense_mask


@dataclass(frozen=True)
class BwdPortableTraits:
    k: Head  # a head whose chunks end before it does is worked through in slices
    v: Head
    dtype: tl.dtype
    block_q: int
    block_k: int
    split_fp32: bool
    biased: bool
    masked: bool
    skips: bool  # the mask has a summary
    drops: bool
    invariant: bool
    two_levels: bool  # each block's product starts from zero, and is then added with rounding
    cleans: bool  # hidden rows of Q, K and V may hold NaN


@triton.jit
def multiply(held, left, right, slice, head: tl.constexpr, traits: tl.constexpr):
    """left · rightᵀ, and the chunks of `right` in this slice. `held` is `left`, unless that is sliced."""
    product = tl.full([left.rows.shape[0], right.rows.shape[0]], 0, tl.float32)
    chunks = chunks_of(right, slice_start(slice, head), head, traits.dtype)
    if head.edges[-1] >= head.dim:
        for i in tl.static_range(len(chunks)):
            product = dot(held[i], chunks[i].T, product, traits.split_fp32)
    else:
        for start in range(0, head.dim, head.edges[-1]):
            a, b = chunks_of(left, start, head, traits.dtype), chunks_of(right, start, head, traits.dtype)
            product = dot(a[0], b[0].T, product, traits.split_fp32)
    return product, chunks


@triton.jit
def add_products(acc, matrix, chunks, traits: tl.constexpr):
    added = ()
    for i in tl.static_range(len(acc)):
        if traits.two_levels:  # Triton would move a plain sum into the product
            added += (tl.fma(dot(matrix, chunks[i], tl.zeros_like(acc[i]), traits.split_fp32), 1.0, acc[i]),)
        else:
            added += (dot(matrix, chunks[i], acc[i], traits.split_fp32),)
    return added


@triton.jit
def coords_of(seq, token, head, origin, traits: tl.constexpr):
    """Rows past the sequence's end repeat its last."""
    step = tl.arange(0, traits.block_k)
    return Coords(seq, tl.minimum(token, seq.q_len - 1), head, origin + step, origin, step[None, :], origin)


@triton.jit
def logits_of(
    scores, inputs, seq, token, head, origin, at_edge, is_partial, traits: tl.constexpr, entries=None
):
    """As in the forward pass. `entries` are the mask's, if they have been read."""
    at, scoring = coords_of(seq, token, head, origin, traits), inputs.scoring
    read: tl.constexpr = read_dense_mask if entries is None else already_read
    mask = inputs.mask if entries is None else entries
    logits = apply_score_options(
        scores, scoring.scale, scoring, at, traits.biased, mask, traits.masked and is_partial, read, at_edge
    )
    if scoring.mod is not None:  # it may make NaN of the zeros in a row that does not exist
        logits = tl.where((token < seq.q_len)[:, None], logits, float("-inf"))
    return logits


@triton.jit
def next_steps(inputs, seq, head, held, start, end, traits: tl.constexpr, holds_queries: tl.constexpr):
    """A tile's next run of blocks, and whether a mask may hide some of their scores.

    `held` is the tile's first token, or its first key.
    """
    if traits.skips:
        rows: tl.constexpr = traits.block_q if holds_queries else traits.block_k
        step: tl.constexpr = traits.block_k if holds_queries else traits.block_q
        tl.static_assert(step <= SUMMARY_BLOCK)
        block = start + tl.arange(0, LOOKAHEAD)
        token, key = (held, block * step) if holds_queries else (block * step, held)
        kinds = kinds_over(inputs.mask, seq, head, token, key, (rows - 1) // SUMMARY_BLOCK + 1, holds_queries)
        return run_of_one_kind(tl.where(block < end, kinds, EMPTY), block, start, end)
    else:
        return start, end, start < end


@triton.jit
def dropout_factors(inputs, batch, seq, token, head, key):
    """Dropout's factor for each probability."""
    first, second = row_seeds(inputs.dropout, inputs.seqs, batch, seq, token, head)
    return tl.where(
        is_kept(inputs.dropout, first[:, None], second[:, None], key[None, :]), inputs.dropout.gain, 0.0
    )
