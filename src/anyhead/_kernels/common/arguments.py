"""A call as the GPU kernels receive it: the same named tuples serve on the host and in device code.

An optional vector is a null pointer when absent, so that its presence compiles nothing new.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyhead._kernels.common.arithmetic import given
from anyhead._runtime.compiler import Stride, stride_type
from anyhead._spec.call import Call, Source, is_aligned, used_strides

Value = Any  # a tensor or number on the host; a Triton value in a kernel

# A block's scale times its largest code can pass fp16's range. So its loader gives the values divided by
# 2 to this power, and the scores and the result are multiplied by it.
SHIFTS = {"q8_0": 7, "iq4_nl": 7, "q5_1": 5, "q5_0": 4, "q4_1": 4, "q4_0": 3, "q2_0": 1}


DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}
DTYPES[torch.float8_e4m3fn] = tl.float8e4nv


@triton.constexpr_function
def max_offset_for(dtype: tl.dtype, in_fp16: float = 15.0) -> float:
    """The largest probability is 2 to this power; see `softmax`. fp32 would lose bits to a larger one."""
    return in_fp16 if dtype == tl.float16 else -16.0 if dtype == tl.bfloat16 else 0.0


class Strided(NamedTuple):
    """A (batch, token, head, column) tensor."""

    data: Value
    batch_stride: Value
    token_stride: Value
    head_stride: Value
    column_stride: Value  # None when it is 1


class Sequences(NamedTuple):
    count: Value
    q_len: Value  # the token axis: all the sequences together when they are packed
    kv_len: Value
    q_heads: Value
    group: Value
    q_starts: Value
    kv_starts: Value
    kv_lens: Value
    q_offsets: Value
    q_offset: Value
    aligns_last: Value  # 1 puts the last query on the last key
    most_keys: Value  # if not None, later keys are hidden


class Mask(NamedTuple):
    entries: Strided
    batches: Value
    heads: Value
    keys: Value  # the key axis's size, whose type sets the width of loads
    summary: Strided  # each block's kind; see `block_summary`
    tokens_per_block: Value  # of the summary
    last_row: Value  # these two are None unless the sequences are packed
    by_token: Value  # 1 if the rows are the packed tokens
    mod: Value  # these two are None unless it is a BlockMask
    blocks: Value


class Result(NamedTuple):
    out: Strided  # with no strides if it is contiguous
    lse: Value
    sinks: Value
    gain: Value  # undoes the shift of V's loader, and makes up for dropout
    v_scales: Value  # these three are None unless V has a scale for each head
    v_scales_stride: Value
    group: Value
    lost: Value  # if not None, the sequences whose results are NaN
    max_logits_at: Value  # these two are None unless the rows' largest logits are stored, this far past lse
    max_offset: Value  # by which the kernel's row max lies below those


@dataclass(frozen=True)
class Head:
    """The shape of a row of Q, K or V. A compile-time constant."""

    dim: int
    edges: tuple[int, ...]
    block: int = 1  # elements and 16-bit words in a block of a block format
    words: int = 1


@cache
def null(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device)


def optional(vector: Tensor | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    return null(dtype, device) if vector is None else vector.contiguous()


def strided(tensor: Tensor, use_alignment: bool = True) -> Strided:
    if tensor.itemsize == 1 and tensor.dtype != torch.int8:
        tensor = tensor.view(torch.uint8)
    batch, token, head, column = used_strides(tensor)
    stride = stride_type(16 // tensor.itemsize) if use_alignment and is_aligned(tensor) else Stride
    return Strided(
        tensor, stride(batch), stride(token), stride(head), None if column == 1 else Stride(column)
    )


def sequences(call: Call) -> Sequences:
    device, packing, offset = call.q.device, call.packing, call.q_offset
    return Sequences(
        count=call.batch,
        q_len=call.q.shape[1],
        kv_len=call.k.length,
        q_heads=call.q.shape[2],
        group=call.group,
        q_starts=optional(packing.q_starts if packing else None, torch.int32, device),
        kv_starts=optional(packing.kv_starts if packing else None, torch.int32, device),
        kv_lens=optional(call.kv_lens, torch.int32, device),
        q_offsets=optional(offset if isinstance(offset, Tensor) else None, torch.int32, device),
        q_offset=offset if isinstance(offset, int) else 0,
        aligns_last=int(offset is None),
        most_keys=call.mask_keys if packing and call.mask is not None else None,
    )


def result(call: Call, out: Tensor, lse: Tensor | None) -> Result:
    lses, sinks = (optional(x, torch.float32, call.q.device) for x in (lse, call.sinks))
    rows = Strided(out, None, None, None, None) if out.is_contiguous() else strided(out)
    scale = call.v.scale
    stride, group = (None, None) if scale is None else (scale.stride(0), call.group)
    for_max = (
        (lses[0].numel(), max_offset_for(DTYPES[call.product_dtype]) * math.log(2))
        if call.return_max_logit
        else (None, None)
    )
    gain = gain_of(call.v) * (1.0 if call.dropout is None else call.dropout.gain)
    return Result(rows, lses, sinks, gain, scale, stride, group, as_bytes(call.lost), *for_max)


def as_bytes(flags: Tensor | None) -> Tensor | None:
    return None if flags is None else flags.contiguous().view(torch.uint8)


def gain_of(source: Source) -> float:
    """Undoes the shift of its format's loader."""
    return 2.0 ** SHIFTS.get(source.format.name, 0)


@triton.jit
def columns(tensor, column):
    """These columns' offsets within a row of a `Strided`."""
    if tensor.column_stride is not None:
        column = column.to(tl.int64) * tensor.column_stride
    return column


@triton.jit
def result_rows(out, row, batch, token, head, v_dim):
    """Pointers to these rows of the result. `row` counts all three of the other coordinates."""
    if out.batch_stride is None:
        return out.data + row.to(tl.int64) * v_dim
    else:
        return out.data + batch * out.batch_stride + token * out.token_stride + head * out.head_stride


@triton.jit
def gain_at(result, head, ok):
    """What multiplies these rows of the result, besides their softmax's factor."""
    if result.v_scales is None:
        return result.gain
    else:
        return result.gain * tl.load(result.v_scales + head // result.group * result.v_scales_stride, ok)


@triton.jit
def store_statistics(result, lse_at, lse, max_score, row_sum, ok):
    """`max_score` must be from a row max that is not lazy, if the largest logits are wanted."""
    tl.store(lse_at, lse, ok & given(result.lse))
    if result.max_logits_at is not None:
        largest = tl.where(row_sum == 0, float("-inf"), max_score + result.max_offset)
        tl.store(lse_at + result.max_logits_at, tl.where(row_sum == row_sum, largest, row_sum), ok)


@triton.jit
def unless_lost(row_sum, result, seq):
    if result.lost is not None:
        row_sum = tl.where(tl.load(result.lost + seq.index) != 0, float("nan"), row_sum)
    return row_sum


@triton.jit
def rows_in(tensor, mask, seq, row, head):
    """Pointers to these rows in a mask's entries or its summary."""
    batch_head = seq.index % mask.batches * tensor.batch_stride + head % mask.heads * tensor.head_stride
    return tensor.data + batch_head + row.to(tl.int64) * tensor.token_stride


@triton.jit
def mask_row_of(mask, seq, token):
    if mask.last_row is not None:  # the host does not know that the mask covers every sequence
        token = tl.minimum(tl.maximum(token + seq.q_start * mask.by_token, 0), mask.last_row)
    return token


@triton.jit
def mask_rows(mask, seq, token, head):
    """Pointers to the mask's entries for these queries."""
    return rows_in(mask.entries, mask, seq, mask_row_of(mask, seq, token), head)
