"""The tensors that the backward pass reads, and blocks of their rows."""

from typing import NamedTuple

import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Strided, Value
from anyhead._kernels.common.arithmetic import convert
from anyhead._kernels.common.heads import load_head
from anyhead._kernels.common.loaders import plain
from anyhead._spec import gradients

LARGE = tl.constexpr(gradients.LARGE)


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
    largest: Value  # with a number in it, NaN is loaded as 0, and infinity as that


@triton.jit
def operand(tensor, batch, head, first, number, end, cleans: tl.constexpr = False):
    """Rows `first + number` of one head, as far as they come before `end`."""
    start = tensor.data + batch * tensor.batch_stride + head * tensor.head_stride
    start += first * tensor.token_stride
    rows = start + number.to(tl.int64) * tensor.token_stride
    return Operand(rows, number < end - first, (LARGE,) if cleans else ())


@triton.jit
def chunks_of(x, start, head: tl.constexpr, dtype: tl.constexpr):
    chunks = load_head(Strided(x.rows, 0, 0, 0, None), x.rows, x.ok, start, head, plain, dtype)
    if len(x.largest) > 0:
        chunks = [_cleaned(chunk, x.largest[0]) for chunk in chunks]
    return chunks


@triton.jit
def _cleaned(chunk, largest):
    x = chunk.to(tl.float32)
    stand_in = tl.where(x > 0, largest, tl.where(x < 0, -largest, 0.0))
    return tl.where(tl.abs(x) < float("inf"), chunk, convert(stand_in, chunk.dtype))
