"""The gradients, block by block."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyhead._kernels.cpu import fused
from anyhead._kernels.cpu.block import (
    Queries,
    dropout_factors,
    indices_of,
    key_ranges,
    leaves_visible,
    listed_keys,
    logits,
    mask_entries,
    query_blocks,
    read,
    rows_of,
    trimmed,
)
from anyhead._kernels.cpu.mods import through_score_mod
from anyhead._kernels.cpu.packed import Group, in_groups, sequences
from anyhead._kernels.cpu.runs import of_entries, runs, with_padding_as_lengths
from anyhead._spec.call import Call
from anyhead._spec.gradients import Gradients, Upstream
from anyhead._spec.score_options import capped, through_score_options


class Block(NamedTuple):
    keys: slice  # or places in the lists of selected keys
    key: Tensor  # (batch, tokens or 1, keys): their positions, or 0 for one that is not there
    k: Tensor  # (batch, tokens or 1, keys, KV heads, dim)
    scores: Tensor  # these are (batch, tokens, KV heads, group, keys)
    logits: Tensor
    dp: Tensor
    dropout_factors: Tensor | float


class Rows(NamedTuple):
    out_grad: Tensor
    shift: Tensor  # a probability is exp(logit - shift) / row_sum
    row_sum: Tensor
    delta: Tensor  # the mean of its dP under P
    lse_grad: Tensor  # kept apart, since it may be lost in the rounding of the delta


def differentiate(call: Call, upstream: Upstream, wanted: Gradients) -> None:
    sums: list[Any] = [
        None if x is None else x.new_zeros(x.shape, dtype=upstream.lse.dtype) for x in wanted[:-1]
    ]
    gradients = Gradients._make([*sums, wanted.captured])
    if call.packing is None:
        _add_gradients(call, upstream, gradients)
    else:
        _add_packed_gradients(call, upstream, gradients)
    for result, summed in zip(wanted[:-1], sums, strict=True):
        if result is not None and summed is not None:
            result.copy_(summed)


def _add_packed_gradients(call: Call, upstream: Upstream, to: Gradients) -> None:
    out, lse, out_grad, lse_grad, is_part = upstream
    if lse_grad is not None:  # for the tokens that see only a sink
        to.deltas[0] = -lse_grad.where(lse != -math.inf, 0)
    alone, groups = in_groups(call)
    for group in groups:
        _add_gradients_of_group(group, upstream, to)
    for sequence, tokens, keys in sequences(call, alone):
        own_lse_grad = None if lse_grad is None else lse_grad[..., tokens]
        own = Upstream(out[:, tokens], lse[..., tokens], out_grad[:, tokens], own_lse_grad, is_part)
        per_row = to.deltas[..., tokens], None if to.slopes is None else to.slopes[..., tokens]
        _add_gradients(
            sequence, own, Gradients(to.q[:, tokens], to.k[keys], to.v[keys], None, *per_row, to.captured)
        )


def _add_gradients_of_group(group: Group, upstream: Upstream, to: Gradients) -> None:
    call, (out, lse, out_grad, lse_grad, is_part) = group.call, upstream
    lse, lse_grad = (None if x is None else group.gathered(x[0].T).mT for x in (lse, lse_grad))
    if group.is_real is not None:
        lse = lse.where(group.is_real[:, None], -math.inf)
    q, k, v = (
        x.new_zeros(*places.shape, *x.shape[2:])
        for x, places in zip(to[:3], (group.tokens, group.keys, group.keys), strict=True)
    )
    own = Gradients(
        q, k, v, None, lse.new_zeros(2, *lse.shape), None if to.slopes is None else torch.zeros_like(lse), ()
    )
    _add_gradients(
        call, Upstream(group.gathered(out[0]), lse, group.gathered(out_grad[0]), lse_grad, is_part), own
    )
    group.scatter(to.q[0], q)
    group.scatter(to.deltas[0, 0].T, own.deltas[0].mT)
    if to.slopes is not None and own.slopes is not None:
        group.scatter(to.slopes[0].T, own.slopes.mT)
    for sums, found in ((to.k, k), (to.v, v)):
        sums[0].index_add_(0, group.keys.flatten(), found.flatten(0, 1))


def _add_gradients(call: Call, upstream: Upstream, to: Gradients) -> None:
    call = with_padding_as_lengths(call)
    if len(parts := runs(call)) > 1:
        for entries in parts:
            given: list[Any] = [
                None if x is None else x[entries] for x in (*upstream[:4], *to[:3], to.slopes)
            ]
            mask = to.mask if to.mask is None or len(to.mask) == 1 else to.mask[entries]
            own = Gradients(given[4], given[5], given[6], mask, to.deltas[:, entries], given[7], to.captured)
            _add_gradients(of_entries(call, entries), Upstream._make([*given[:4], upstream.is_part]), own)
    elif not (fused.takes(call) and fused.differentiate(call, upstream, to)):
        _add_gradients_in_blocks(call, upstream, to)


def _add_gradients_in_blocks(call: Call, upstream: Upstream, to: Gradients) -> None:
    for batches, tokens, queries in query_blocks(call):
        rows, q = _rows(call, upstream, batches, tokens, queries), _finite(queries.q)
        deltas = to.deltas[0, batches, :, tokens]
        deltas.copy_(trimmed((rows.delta - rows.lse_grad).flatten(2).mT, deltas))
        for block in _blocks(call, queries, rows.out_grad):
            p = (block.logits - rows.shift[..., None]).exp_().div_(rows.row_sum[..., None])
            kept = p * block.dropout_factors
            _add_to_keys(to.v[batches], kept, rows.out_grad, block, call)
            ds = p * (block.dp - rows.delta[..., None] + rows.lse_grad[..., None])
            if to.mask is not None:
                _add_to_mask(to.mask, ds.flatten(2, 3).transpose(1, 2), batches, tokens, block.keys)
            if to.slopes is not None:
                distance = (queries.position - block.key).abs().to(ds.dtype)
                _add(
                    to.slopes[batches, :, tokens],
                    -torch.einsum("bqhgn,bqn->bhgq", ds, distance).flatten(1, 2),
                )
            if call.biased:  # a hidden score may be NaN
                ds = _through_score_mod(ds, call, queries, block, to)
                ds = through_score_options(ds, block.scores, call.scale, call.score)
                ds.masked_fill_(block.logits == -math.inf, 0)
            q_grad = torch.einsum("bqhgn,bqnhd->bqhgd", ds, _finite(block.k)).flatten(2, 3)
            _add(to.q[batches, tokens], call.scale * q_grad)
            _add_to_keys(to.k[batches], call.scale * ds, q, block, call)


def _through_score_mod(ds: Tensor, call: Call, queries: Queries, block: Block, to: Gradients) -> Tensor:
    if call.score_mod is None:
        return ds
    scores, indices = (
        capped(block.scores.flatten(2, 3) * call.scale, call.score),
        indices_of(call, queries, block.key),
    )
    return through_score_mod(call, indices, scores, ds.flatten(2, 3), to.captured).view(ds.shape)


def _add_to_keys(sums: Tensor, matrix: Tensor, rows: Tensor, block: Block, call: Call) -> None:
    """Adds matrixᵀ · rows."""
    if call.kv_indices is None:
        return _add(sums[:, block.keys], torch.einsum("bqhgn,bqhgd->bnhd", matrix, rows))
    terms = torch.einsum("bqhgn,bqhgd->bqnhd", matrix, rows)
    for own, key, own_terms in zip(sums, block.key.expand(terms.shape[:3]), terms, strict=True):
        own.index_add_(0, key.flatten(), own_terms.flatten(0, 1))


def _finite(x: Tensor) -> Tensor:
    """A hidden score's gradient is 0, and 0 times NaN is NaN. One that is not hidden is NaN by itself."""
    return x.nan_to_num(0, 0, 0)


def _add(sums: Tensor, block: Tensor) -> None:
    sums += trimmed(block, sums)


def _add_to_mask(sums: Tensor, ds: Tensor, batches: slice, tokens: slice, keys: slice) -> None:
    for axis in (axis for axis in range(3) if sums.shape[axis] == 1):
        ds = ds.sum(axis, keepdim=True)
    batches, tokens = batches if len(sums) > 1 else slice(1), tokens if sums.shape[2] > 1 else slice(1)
    _add(sums[batches, :, tokens, keys], ds)


def _rows(call: Call, upstream: Upstream, batches: slice, tokens: slice, queries: Queries) -> Rows:
    def block_of(x: Tensor) -> Tensor:
        return rows_of(x, call, batches, tokens).to(queries.q.dtype).unflatten(2, (call.k.heads, call.group))

    out_grad, lse = block_of(upstream.out_grad), block_of(upstream.lse.mT)
    if upstream.is_part:
        shift, row_sum = lse.where(lse != -math.inf, 0), torch.ones_like(lse)
        delta = (block_of(upstream.out) * out_grad).sum(-1)
    else:
        shift, row_sum, delta = _statistics(call, queries, out_grad)
    lse_grad = torch.zeros_like(lse) if upstream.lse_grad is None else block_of(upstream.lse_grad.mT)
    return Rows(out_grad, shift, row_sum, *(x.where(lse != -math.inf, 0) for x in (delta, lse_grad)))


def _statistics(call: Call, queries: Queries, out_grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's maximum, its sum, and its delta. `lse` and `out` have them less exactly."""
    q = queries.q
    sinks = q.new_tensor(-math.inf) if call.sinks is None else call.sinks.view(call.k.heads, -1)
    shift = sinks.clamp(min=torch.finfo(q.dtype).min).expand(q.shape[:-1])
    row_sum, weighted = (sinks - shift).exp(), q.new_zeros(shift.shape)
    for block in _blocks(call, queries, out_grad):
        raised = torch.maximum(shift, block.logits.amax(-1))
        p, rescale, shift = (block.logits - raised[..., None]).exp_(), (shift - raised).exp(), raised
        row_sum = row_sum * rescale + p.sum(-1)
        weighted = weighted * rescale + (p * block.dp).sum(-1)
    row_sum = row_sum.where(row_sum != 0, 1)
    return shift, row_sum, weighted / row_sum


def _blocks(call: Call, queries: Queries, out_grad: Tensor) -> Iterator[Block]:
    for start, end in key_ranges(call, queries):
        key = listed_keys(call, queries, start, end)
        entries = mask_entries(call, queries, key)
        if entries is not None and not leaves_visible(entries).any():
            continue
        (k, stored), (v, _) = read(call.k, call, queries, key), read(call.v, call, queries, key)
        k, v = (x.where(stored[..., None, None], 0) for x in (k, v))
        scores, dp = (torch.einsum("bqhgd,bqnhd->bqhgn", *pair) for pair in ((queries.q, k), (out_grad, v)))
        x = logits(scores.clone(), call, queries, key, stored, entries)
        factors = dropout_factors(call, queries, key)
        dp = (dp * factors).masked_fill_(x == -math.inf, 0)
        yield Block(slice(start, end), key.where(stored, 0), k, scores, x, dp, factors)
