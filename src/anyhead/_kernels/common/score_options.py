"""From Q·K to logits: the one definition of each score option. Rows are vectors; `key` is one too."""

import triton
import triton.language as tl

from anyhead._kernels.common.sequences import given, visible_keys


@triton.jit
def tanh(x):
    """To fp32 accuracy on every target. Near zero the exponential form would cancel."""
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.0625, series, 1 - 2 / (tl.exp2(x * 2.8853900817779268) + 1))


@triton.jit
def bias(products, scale, seq, token, head, key, scoring):
    """Scale, softcap and ALiBi."""
    if scoring.softcap is None:
        logits = products * scale
    else:
        logits = scoring.softcap * tanh(products * (scale / scoring.softcap))
    if given(scoring.slopes):
        slope = tl.load(scoring.slopes + seq.index * scoring.slopes_batch_stride + head + token * 0)
        logits -= slope[:, None] * tl.abs((seq.offset + token)[:, None] - key[None, :]).to(tl.float32)
    return logits


@triton.jit
def mask_rows(tensor, mask, seq, token, head):
    """Pointers to these rows in a mask's entries or states."""
    plane = seq.index % mask.batches * tensor.batch_stride + head % mask.heads * tensor.head_stride
    return tensor.data + plane + token.to(tl.int64) * tensor.token_stride


@triton.jit
def columns(tensor, column):
    if tensor.column_stride is not None:
        column = column.to(tl.int64) * tensor.column_stride
    return column


@triton.jit
def load_entries(mask, seq, token, head, key, key_ok):
    """`token` must lie within the mask, and so must `key` wherever `key_ok` holds."""
    pointers = mask_rows(mask.entries, mask, seq, token, head)[:, None] + columns(mask.entries, key)[None, :]
    return tl.load(pointers, key_ok[None, :], other=0)


@triton.jit
def apply_mask(logits, mask, seq, token, head, key, key_ok, scoring):
    return apply_entries(logits, load_entries(mask, seq, token, head, key, key_ok), token, head, scoring)


@triton.jit
def apply_entries(logits, entries, token, head, scoring):
    if entries.dtype == tl.uint8:
        return tl.where(entries != 0, logits, float("-inf"))
    else:
        gain = tl.load(scoring.mask_gains + head + token * 0, given(scoring.mask_gains), other=1.0)
        return logits + gain[:, None] * entries.to(tl.float32)


@triton.jit
def mask_window(logits, seq, token, origin, step, scoring):
    """The keys are `origin + step`, both of which broadcast along the rows."""
    start, end = visible_keys(seq, token, scoring)
    return tl.where((step >= start[:, None] - origin) & (step < end[:, None] - origin), logits, float("-inf"))
