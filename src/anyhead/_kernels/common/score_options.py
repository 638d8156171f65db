"""From Q·K to logits, and the derivative of that. Every GPU kernel inlines these two functions.

`_spec.score_options` declares the options, and has the same arithmetic for the CPU.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from anyhead._kernels.common.arguments import Value, as_bytes, columns, gain_of, mask_rows, optional
from anyhead._kernels.common.arithmetic import given, tanh
from anyhead._kernels.common.mods.inlining import block_mask_entries, inlined
from anyhead._kernels.common.mods.source import Inliner
from anyhead._kernels.common.sequences import visible_keys, visible_queries
from anyhead._spec.call import Call


class Scoring(NamedTuple):
    scale: Value
    softcap: Value  # None without one
    left: Value
    right: Value
    causal: Value  # if not None, the sequences for which `right` is 0
    slopes: Value
    slopes_batch_stride: Value
    mask_gains: Value
    mod: Value  # these three are None without a score_mod
    derivative: Value  # None too if it is 1, or not needed
    captured: Value
    codes: Value  # None unless Q and K are 8-bit codes


class Coords(NamedTuple):
    """Where a block's scores lie. `token` and `head` have an entry for each row, and `key` for each column.

    The window takes each key as `origin + step`, which both broadcast along the rows. Where `step` is made
    of constants, that needs no register for each column. A `step` of -1 hides its key.
    """

    seq: Value
    token: Value
    head: Value
    key: Value
    origin: Value
    step: Value
    first_key: Value  # one number, where the keys are consecutive


def scoring_of(call: Call, with_derivative: bool = False) -> Scoring:
    device, slopes = call.q.device, call.score.alibi_slopes
    function = derivative = captured = None
    if (mod := call.score_mod) is not None:
        inliner = Inliner(call, mod)
        function = inliner.result()
        if with_derivative and mod.derivative is not None:
            derivative = inliner.function_for("{0}", [mod.derivative])
        captured = inliner.arguments
    return Scoring(
        scale=call.scale * gain_of(call.k),
        softcap=call.score.softcap,
        left=call.left,
        right=call.right,
        causal=as_bytes(call.causal),
        slopes=optional(slopes, torch.float32, device),
        slopes_batch_stride=0 if slopes is None or slopes.shape[0] == 1 else slopes.shape[1],
        mask_gains=optional(call.mask_gains, torch.float32, device),
        mod=function,
        derivative=derivative,
        captured=captured,
        codes=call.codes,
    )


@triton.jit
def _check_held(function, arguments):
    if function is None:
        tl.static_assert(arguments is None, "a function was lost; pass its tuple through `with_functions`")


@triton.jit
def capped(scores, scale, scoring):
    """From unscaled scores to what a score_mod takes."""
    if scoring.softcap is None:
        return scores * scale
    else:
        return scoring.softcap * tanh(scores * (scale / scoring.softcap))


@triton.jit
def apply_score_options(
    scores, scale, scoring, at, biased: tl.constexpr, mask, is_masked, read_mask: tl.constexpr, at_edge,
    transposed: tl.constexpr = False,
):  # fmt: skip
    """Logits if it is `biased`. Otherwise the scores stay unscaled, and the softmax fuses their scale.

    `is_masked` and `at_edge` say whether the mask and the window can change this block. They are constants,
    or alike in all threads. `read_mask(mask, at)` gives the mask's entries. In a `transposed` block the
    rows are keys: `at.key` has those, and `at.origin + at.step` the queries.
    """
    _check_held(scoring.mod, scoring.captured)
    if biased:
        tl.static_assert(not transposed, "a transposed block takes only a window")
        scores = capped(scores, scale, scoring)
        if scoring.mod is not None:
            scores = tl.broadcast(inlined(scoring.mod, scores, at, scoring.captured), scores)[0]
        if given(scoring.slopes):
            slope = tl.load(
                scoring.slopes + at.seq.index * scoring.slopes_batch_stride + at.head + at.token * 0
            )
            scores -= slope[:, None] * tl.abs((at.seq.offset + at.token)[:, None] - at.key[None, :]).to(
                tl.float32
            )
    if is_masked:
        entries = read_mask(mask, at)
        if entries.dtype == tl.uint8:
            scores = tl.where(entries != 0, scores, float("-inf"))
        elif scoring.mask_gains is None:
            scores += entries.to(tl.float32)
        else:
            gain = tl.load(scoring.mask_gains + at.head + at.token * 0, given(scoring.mask_gains), other=1.0)
            scores += gain[:, None] * entries.to(tl.float32)
    if at_edge:
        if transposed:
            start, end = visible_queries(at.seq, at.key, scoring)
        else:
            start, end = visible_keys(at.seq, at.token, scoring)
        inside = (at.step >= start[:, None] - at.origin) & (at.step < end[:, None] - at.origin)
        scores = tl.where(inside, scores, float("-inf"))
    return scores


@triton.jit
def through_score_options(ds, scores, scoring, at):
    """From the logits' gradient to that of the scaled scores. `scores` are the unscaled ones.

    Only a score_mod's derivative needs `at`. It may be NaN where a score is hidden.
    """
    _check_held(scoring.mod, scoring.captured)
    if scoring.derivative is not None:
        derivative = inlined(scoring.derivative, capped(scores, scoring.scale, scoring), at, scoring.captured)
        ds = tl.where(ds == 0, 0.0, ds * derivative)
    if scoring.softcap is not None:
        share = tanh(scores * (scoring.scale / scoring.softcap))
        ds *= 1 - share * share
    return ds


@triton.jit
def load_entries(mask, at, key_ok):
    """`at.token` must lie within the mask, and so must `at.key` wherever `key_ok` holds."""
    if mask.mod is None:
        _check_held(mask.mod, mask.blocks)
        return entries_in(mask_rows(mask, at.seq, at.token, at.head), mask, at.key, key_ok)
    else:
        return block_mask_entries(mask, at)


@triton.jit
def entries_in(rows, mask, key, key_ok):
    return tl.load(rows[:, None] + columns(mask.entries, key)[None, :], key_ok[None, :], other=0)


@triton.jit
def already_read(entries, at):
    """The `read_mask` for entries in registers."""
    return entries


@triton.jit
def read_dense_mask(mask, at):
    """The `read_mask` for a `Mask` in global memory, and keys that are not negative."""
    return load_entries(mask, at, at.key < mask.keys.to(tl.int32))
