"""The first launch of a backward pass."""

import triton
import triton.language as tl

from anyhead._kernels.common.arithmetic import divided, given, sum_rows
from anyhead._kernels.common.backward.operands import chunks_of, operand
from anyhead._kernels.common.backward.units import guessed_unit


@triton.jit
def bwd_preprocess(
    out, out_grad, statistics, tokens, heads, head: tl.constexpr, block: tl.constexpr, invariant: tl.constexpr
):
    """Estimates each row's delta from the result, which spares a pass over the keys, and guesses its unit."""
    batch_head, run = divided(tl.program_id(0), tl.cdiv(tokens, block))
    number, dots = tl.arange(0, block), tl.full([block], 0, tl.float32)
    largest = dots
    left = operand(out, batch_head // heads, batch_head % heads, run * block, number, tokens)
    right = operand(out_grad, batch_head // heads, batch_head % heads, run * block, number, tokens)
    for start in tl.range(0, head.dim, head.edges[-1], num_stages=1):
        gradients = chunks_of(right, start, head, tl.float32)[0]
        dots += sum_rows(chunks_of(left, start, head, tl.float32)[0] * gradients, invariant)
        largest = tl.maximum(largest, tl.max(tl.abs(gradients), 1))
    places = batch_head * tokens + run * block + number
    lse_grad = tl.load(statistics.lse_grads + places, left.ok & given(statistics.lse_grads), other=0.0)
    is_empty = tl.load(statistics.lses + places, left.ok) == float("-inf")
    tl.store(statistics.deltas + places, tl.where(is_empty, 0.0, dots - lse_grad), left.ok)
    tl.store(statistics.units + places, guessed_unit(tl.maximum(largest, tl.abs(lse_grad))), left.ok)
    tl.store(statistics.key_units + places, 0, left.ok)
