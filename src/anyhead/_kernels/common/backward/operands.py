"""The tensors that the backward pass reads, and blocks of their rows."""

from typing import NamedTuple

import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Strided, Value
from anyhead._kernels.common.heads import load_head
from anyhead._kernels.common.loaders import plain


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
