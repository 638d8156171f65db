"""What the kernels share: the two products of a block, and the gradient of its scores."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Head, Strided, Value
from anyhead._kernels.common.arithmetic import dot
from anyhead._kernels.common.dropout import is_kept, row_seeds
from anyhead._kernels.common.heads import load_head
from anyhead._kernels.common.loaders import plain
from anyhead._kernels.common.score_options import apply_mask, bias, mask_window, tanh
from anyhead._kernels.common.softmax import LOG2_E, RowMax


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
    drops: bool
    invariant: bool
    two_levels: bool  # each block is summed by itself
    cleans: bool  # hidden keys may hold NaN


class BwdInputs(NamedTuple):
    q: Value
    k: Value
    v: Value
    out_grad: Value
    seqs: Value
    scoring: Value
    mask: Value
    dropout: Value


class Operand(NamedTuple):
    """A block of rows of Q, K, V or the result's gradient. Each row is contiguous."""

    rows: Value
    ok: Value


@triton.jit
def operand(tensor, batch, head, first, number, end):
    """Rows `first + number` of one head, as far as they come before `end`."""
    start = tensor.data + batch * tensor.batch_stride + head * tensor.head_stride
    start += first * tensor.token_stride
    return Operand(start + number.to(tl.int64) * tensor.token_stride, number < end - first)


@triton.jit
def chunks_of(x, start, head: tl.constexpr, dtype: tl.constexpr):
    return load_head(Strided(x.rows, 0, 0, 0, None), x.rows, x.ok, start, head, plain, dtype)


@triton.jit
def zeros_for(rows: tl.constexpr, head: tl.constexpr):
    chunks = ()
    for i in tl.static_range(len(head.edges) - 1):
        chunks += (tl.full([rows, head.edges[i + 1] - head.edges[i]], 0, tl.float32),)
    return chunks


@triton.jit
def slice_start(slice, head: tl.constexpr):
    """A head that is not sliced belongs to the first slice."""
    return slice * head.edges[-1] if head.edges[-1] < head.dim else 0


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
def scores_of(products, inputs, seq, token, head, origin, is_partial, traits: tl.constexpr):
    """As in the forward pass: finished logits, or plain products if they are not biased."""
    step, scoring = tl.arange(0, traits.block_k), inputs.scoring
    token = tl.minimum(token, seq.q_len - 1)
    scores = products
    if traits.biased:
        scores = bias(products, scoring.scale, seq, token, head, origin + step, scoring)
    if traits.masked:
        in_mask = origin + step < inputs.mask.keys.to(tl.int32)
        scores = apply_mask(scores, inputs.mask, seq, token, head, origin + step, in_mask, scoring)
    if is_partial:
        scores = mask_window(scores, seq, token, origin, step[None, :], scoring)
    return scores


@triton.jit
def through_softcap(gradient, products, scoring):
    if scoring.softcap is not None:
        capped = tanh(products * (scoring.scale / scoring.softcap))
        gradient *= 1 - capped * capped
    return gradient


@triton.jit
def dropout_factors(inputs, batch, seq, token, head, key):
    """Dropout's factor for each weight."""
    first, second = row_seeds(inputs.dropout, inputs.seqs, batch, seq, token, head)
    return tl.where(
        is_kept(inputs.dropout, first[:, None], second[:, None], key[None, :]), inputs.dropout.gain, 0.0
    )


@triton.jit
def row_max_with(shift, scale):
    return RowMax(shift, tl.broadcast(tl.cast(scale * LOG2_E, tl.float32), shift)[0], shift)
