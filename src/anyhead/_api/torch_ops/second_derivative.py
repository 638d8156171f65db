"""The derivative of the backward op, in PyTorch's operations and in memory that grows with queries × keys.

Only the override has it, so it knows only the options of SDPA.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from anyhead._api.dispatch import listening
from anyhead._api.dispatch.modes import untraced_mode
from anyhead._api.handing_back import warn_once
from anyhead._api.torch_ops.schema import Arguments, Schema
from anyhead._spec.dropout import at_rate, is_kept

_REASON = "anyhead has no second derivative"


def save(schema: Schema, ctx: Any, flat: tuple[Any, ...], results: object) -> None:
    named, ctx.others = schema.named(flat), None
    if untraced_mode().differentiates_twice and named["cu_seqlens_q"] is None:
        schema.save(ctx, named)


def differentiate(schema: Schema, ctx: Any, needs: tuple[bool, ...], *cotangents: Any) -> tuple[Any, ...]:
    """`out` and `lse` get nothing: they are computed again from Q, K and V."""
    if ctx.others is None:
        raise NotImplementedError(f"{_REASON}; detach the gradients, or use PyTorch's math attention there")
    named, _ = schema.saved(ctx)
    warn_once(_REASON)
    listening.tell_of_shapes(named["q"].transpose(1, 2), named["k"].transpose(1, 2), f"PyTorch: {_REASON}")
    names = ("q", "k", "v", "mask") if named["of_mask"] else ("q", "k", "v")

    leaves = tuple(named[name] for name in names)

    def gradients(out_grad: Tensor, *leaves: Tensor) -> tuple[Tensor, ...]:
        return _vjp(partial(_plainly, named), leaves, out_grad)

    given = tuple(torch.zeros_like(x) if y is None else y for x, y in zip(leaves, cotangents, strict=False))
    found = dict(zip(("out_grad", *names), _vjp(gradients, (named["out_grad"], *leaves), given), strict=True))
    return tuple(
        found.get(name) if needed else None for name, needed in zip(schema.names, needs, strict=False)
    )


def _vjp(function: Callable[..., Any], inputs: tuple[Tensor, ...], cotangents: Any) -> Any:
    """Only the first works within a transform, and only the second under hooks for saved tensors."""
    if torch._C._are_functorch_transforms_active():
        return torch.func.vjp(function, *inputs)[1](cotangents)
    return torch.autograd.functional.vjp(function, inputs, cotangents, torch.is_grad_enabled())[1]


def _plainly(named: Arguments, q: Tensor, k: Tensor, v: Tensor, learnt_mask: Tensor | None = None) -> Tensor:
    (batch, q_len, heads, dim), kv_len = q.shape, k.shape[1]
    wide, mask = (
        torch.promote_types(q.dtype, torch.float32),
        named["mask"] if learnt_mask is None else learnt_mask,
    )
    queries, keys, values = (
        x.to(wide).repeat_interleave(heads // x.shape[2], 2).transpose(1, 2) for x in (q, k, v)
    )
    scores = queries @ keys.mT * (dim**-0.5 if named["scale"] is None else named["scale"])
    if mask is not None:
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    key = torch.arange(kv_len, device=q.device)
    if named["causal"]:
        offset = kv_len - q_len if named["q_offset"] is None else named["q_offset"]
        scores = scores.where(key <= torch.arange(q_len, device=q.device)[:, None] + offset, -math.inf)
    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    p = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
    if named["dropout"]:
        dropout = at_rate(named["dropout"], named["seed"])
        row = (
            torch.arange(batch * q_len * heads, device=q.device).view(batch, q_len, heads, 1).transpose(1, 2)
        )
        p = p * is_kept(dropout, row, key) * dropout.gain
    return (p @ values).transpose(1, 2).to(q.dtype)
