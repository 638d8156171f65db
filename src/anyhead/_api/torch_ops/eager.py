"""Autograd without the ops, for the usual eager training call: only Q, K and V get gradients.

The dispatcher and the checks would take the host several times as long as the launches. Here each pass is
one replay.
"""

from typing import Any

import torch
from torch import Tensor

from anyhead._api.checks.call import checked_call
from anyhead._api.dispatch.backward import differentiate
from anyhead._api.dispatch.modes import in_mode, untraced_mode
from anyhead._api.dispatch.replay import replayed_untraced
from anyhead._api.torch_ops.attention import gradients_of, run
from anyhead._api.torch_ops.library import needs_dispatch
from anyhead._spec.gradients import Upstream
from anyhead._spec.options import Options

Place = tuple[int, ...]  # among nested tuples


def serves(options: Options) -> bool:
    if options.mods is not None or options.return_max_logit:
        return False
    others = (options.mask, options.sinks, *options.score)
    return not any(isinstance(x, Tensor) and x.requires_grad for x in others if x is not None)


def attend(q: Tensor, k: Any, v: Any, options: Options) -> tuple[Tensor, Tensor]:
    """The options must ask for lse."""
    return tuple(Attention.apply(q, k, v, options))


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
        results = replayed_untraced(run, (q, k, v, options))
        tensors: dict[Place, Tensor] = {}
        # Checkpointing, and the test for changes in place, see only tensors that are saved so.
        ctx.options = _without_tensors(options, (), tensors)
        ctx.save_for_backward(q, k, v, *results, *tensors.values())
        ctx.places, ctx.mode = [*tensors], untraced_mode()
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor | None, lse_grad: Tensor | None) -> Any:
        (q, k, v, out, lse, *tensors), options = ctx.saved_tensors, ctx.options
        for place, tensor in zip(ctx.places, tensors, strict=True):
            options = _with(options, place, tensor)
        upstream = Upstream(
            out, lse, torch.zeros_like(out) if out_grad is None else out_grad, lse_grad, False
        )
        if torch.is_grad_enabled() or needs_dispatch(q, out_grad, lse_grad):
            return *gradients_of(q, k, v, options, upstream, ctx.mode, False)[:3], None
        with in_mode(ctx.mode):
            return *replayed_untraced(_gradients, (q, k, v, options, upstream)), None


def _gradients(q: Tensor, k: Tensor, v: Tensor, options: Options, upstream: Upstream) -> tuple[Tensor, ...]:
    upstream = upstream._replace(lse=upstream.lse.contiguous())
    found = differentiate(checked_call(q, k, v, options), upstream, None, False)
    return found.q.view(q.shape), found.k.view(k.shape), found.v.view(v.shape)


def _without_tensors(values: Any, place: Place, found: dict[Place, Tensor]) -> Any:
    members = [*values]
    for index, member in enumerate(members):
        if member is None:
            continue
        if isinstance(member, Tensor):
            found[*place, index], members[index] = member, None
        elif isinstance(member, (tuple, list)):
            members[index] = _without_tensors(member, (*place, index), found)
    return _like(values, members)


def _with(values: Any, place: Place, tensor: Tensor) -> Any:
    members, index = [*values], place[0]
    members[index] = _with(values[index], place[1:], tensor) if place[1:] else tensor
    return _like(values, members)


def _like(values: Any, members: list[Any]) -> Any:
    return tuple.__new__(type(values) if hasattr(values, "_fields") else tuple, members)
