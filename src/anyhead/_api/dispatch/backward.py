"""Runs the backward pass of a checked call, and says which gradients there are."""

import math
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from anyhead._api import checks
from anyhead._api.checks.operands import KeysOrValues
from anyhead._api.dispatch import forward, listening
from anyhead._api.dispatch.fallback import with_fallback
from anyhead._api.dispatch.modes import current_mode
from anyhead._api.dispatch.replay import replayed_untraced
from anyhead._api.paged import Paged
from anyhead._api.quantized import Quantized
from anyhead._planning import planner
from anyhead._spec.call import Call
from anyhead._spec.chunks import cdiv
from anyhead._spec.formats import FP8_DTYPES
from anyhead._spec.gradients import LARGE, Gradients, Upstream
from anyhead._spec.options import Options
from anyhead._spec.plan import BackwardPlan
from anyhead._spec.problem import describe
from anyhead._spec.score_options import WITHOUT_GRADIENTS
from anyhead._spec.target import Gpu, Target

if TYPE_CHECKING:
    from anyhead._runtime.compiler import Launch

_BLOCKS_OF_A_MASK = 256


def needs_gradients(q: Tensor, k: KeysOrValues, v: KeysOrValues, options: Options) -> bool:
    """Raises if it needs one that cannot be given."""
    if not torch.is_grad_enabled():
        return False
    captured = () if options.mods is None else options.mods.captured
    for given in (q, k, v, options.mask, options.sinks, *options.score, *captured):  # quicker than `any`
        x = given.pages if isinstance(given, Paged) else given
        if x is not None and isinstance(x, Tensor) and x.requires_grad:
            break
    else:
        return False
    checks.no_gradient(**{name: getattr(options.score, name) for name in WITHOUT_GRADIENTS})
    if options.packing is not None:
        checks.no_gradient(mask=options.mask)
    if options.out is not None:
        raise ValueError(
            "out is given, but an input requires a gradient; pass no out, or use torch.no_grad()"
        )
    of_mask = isinstance(options.mask, Tensor) and options.mask.requires_grad
    check_differentiable(k, v, options, of_mask, any(x.requires_grad for x in captured))
    return True


def check_differentiable(
    k: KeysOrValues, v: KeysOrValues, options: Options, of_mask: bool, of_captured: bool
) -> None:
    if checks.precision(options.precision):
        raise NotImplementedError(
            "precision='8bit' has no gradients, but an input requires one; "
            "call it under torch.no_grad(), or leave precision out"
        )
    fix = "call it under torch.no_grad(), or pass plain tensors"
    for name, x in (("k", k), ("v", v)):
        if isinstance(x, (Paged, Quantized)) or (isinstance(x, Tensor) and x.dtype in FP8_DTYPES):
            kind = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise NotImplementedError(
                f"{name} is {kind}, and anyhead has no gradients through such a cache; {fix}"
            )
    if options.kv_indices is not None and of_mask:
        raise NotImplementedError(
            "mask requires a gradient, which anyhead does not give beside kv_indices; "
            "detach it, or hide the other keys in the mask itself"
        )
    if options.kv_indices is not None and of_captured:
        raise NotImplementedError(
            "score_mod captures a tensor that requires a gradient, which anyhead does not give beside "
            "kv_indices; detach it, or hide the other keys with a BlockMask"
        )


def differentiate(
    call: Call,
    upstream: Upstream,
    mask_shape: torch.Size | None,
    of_slopes: bool,
    of_captured: Collection[int] = (),
) -> Gradients:
    """With the mask's gradient if its shape is given."""
    wanted = _allocate(call, upstream, mask_shape, of_slopes, of_captured)
    target = forward.target_for(call.q.device)
    if call.q.numel() == 0 or call.sees_no_key:
        for gradient in (wanted.q, wanted.k, wanted.v, wanted.mask):
            if gradient is not None:
                gradient.zero_()
        wanted.deltas[0] = 0 if upstream.lse_grad is None else -upstream.lse_grad
    elif isinstance(target, Gpu):
        # A replay knows an argument by its start, so it is told of the deltas' second half too.
        replayed_untraced(_on_gpu, (call, upstream, wanted, wanted.deltas[1]))
    else:
        from anyhead._kernels.cpu import backward as cpu

        with forward.on_the_cpu():
            cpu.differentiate(call, upstream, wanted)
    if listening.listener:
        kernel = plan_for(_in_range(call), target).kernel if isinstance(target, Gpu) else "cpu, backward"
        listening.tell_of(call, kernel)
    return wanted


def sink_gradient(sinks: Tensor, lse: Tensor, deltas: Tensor) -> Tensor:
    return -((sinks[:, None] - lse).exp() * deltas).where(lse != -math.inf, 0).sum((0, 2))


def slope_gradient(call: Call, of_rows: Tensor) -> Tensor:
    assert call.score.alibi_slopes is not None
    if len(call.score.alibi_slopes) == 1:
        return of_rows.sum((0, 2))
    if call.packing is None:
        return of_rows.sum(2)
    starts = call.packing.q_starts.clamp(0, of_rows.shape[2]).cummax(0).values
    return torch.segment_reduce(of_rows[0].T.contiguous(), "sum", offsets=starts, unsafe=True)


def plan_for(call: Call, target: Gpu) -> BackwardPlan:
    return planner.backward_plan(describe(call), target, current_mode().family)


def planned_launches(call: Call, target: Target) -> "list[Launch]":
    """As `forward.planned_launches`, for a call with meta tensors. All that can gets its gradient."""
    assert isinstance(target, Gpu)
    batch, q_len, heads, _ = call.q.shape
    out = call.q.new_empty(batch, q_len, heads, call.v.dim)
    lse = call.q.new_empty(batch, heads, q_len, dtype=torch.float32)
    upstream = Upstream(out, lse, out, None, False)
    mask_shape = call.mask.shape if call.mask is not None and call.mask.is_floating_point() else None
    captured = range(0 if call.mods is None or call.gathered else len(call.mods.captured))
    wanted = _allocate(
        call, upstream, None if call.gathered else mask_shape, call.score.alibi_slopes is not None, captured
    )
    plan = plan_for(call := _in_range(call), target)
    return _launches(_cleaned(call, plan), plan, upstream, wanted)


def _on_gpu(call: Call, *others: Any) -> None:
    """Where copies keep this from being replayed, the launches after them still are."""
    call = _in_range(call)

    def run(plan: BackwardPlan) -> None:
        replayed_untraced(_launch, (_cleaned(call, plan), plan, *others))

    with_fallback(run, partial(plan_for, call), forward.target_for(call.q.device))


def _in_range(call: Call) -> Call:
    """In fp16, dS has a unit that leaves little room for the derivative of a `score_mod`."""
    if call.product_dtype == torch.float16 and not 2**-6 <= call.mod_derivative.size < 1.99:
        return replace(call, product_dtype=torch.float32)
    return call


def _cleaned(call: Call, plan: BackwardPlan) -> Call:
    """Without NaN, where a hidden one would spread as 0 × NaN. Any other still reaches the deltas."""
    if plan.is_single or not call.may_hide_rows:
        return call
    q, k, v = (x.nan_to_num(0, LARGE, -LARGE) for x in (call.q, call.k.data, call.v.data))
    return replace(call, q=q, k=replace(call.k, data=k), v=replace(call.v, data=v))


def _launch(call: Call, plan: BackwardPlan, upstream: Upstream, wanted: Gradients, *views: Tensor) -> None:
    (first, *rest), record = _launches(call, plan, upstream, wanted), forward.recording.get()
    results, zeros = [], []
    if record and wanted.q.data_ptr() not in record.addresses:  # the replay is of their allocation too
        first = first._replace(cleared=(*first.cleared, wanted.deltas))
        results, zeros = [wanted.q, wanted.k, wanted.v], [wanted.k, wanted.v] * (call.known_keys is None)
    forward.launch([first, *rest], call.q.device, results, [], zeros, call)


def _launches(call: Call, plan: BackwardPlan, upstream: Upstream, wanted: Gradients) -> "list[Launch]":
    return list(
        import_module(f"anyhead._kernels.{plan.kernel}.launch").launches(call, plan, upstream, wanted)
    )


def _in_parts(call: Call, batches: int, heads: int, tokens: int) -> tuple[int, int, int]:
    """A small mask that many sequences or heads share has its gradient summed in parts, to fill a GPU."""
    if isinstance(forward.target_for(call.q.device), Gpu) and call.q.numel() and not call.batch_invariant:
        blocks = cdiv(tokens, 64) * cdiv(max(call.k.length, 1), 64)
        batches = min(max(batches, _BLOCKS_OF_A_MASK // (heads * blocks)), call.batch)
        heads = min(max(heads, _BLOCKS_OF_A_MASK // (batches * blocks)), call.q.shape[2])
    return batches, heads, tokens


def _allocate(
    call: Call,
    upstream: Upstream,
    mask_shape: torch.Size | None,
    of_slopes: bool,
    of_captured: Collection[int],
) -> Gradients:
    has_unused_keys = call.known_keys is None
    k, v = (
        (x.data.new_zeros if has_unused_keys else x.data.new_empty)(x.data.shape) for x in (call.k, call.v)
    )
    mask = None
    if mask_shape is not None and call.mask is not None:
        given = (1, 1, 1, 1, *mask_shape)[-4:]
        shape = (*_in_parts(call, *given[:3]), call.k.length)
        is_summed_later = shape != given
        mask = call.mask.new_empty(shape, dtype=upstream.lse.dtype if is_summed_later else call.mask.dtype)
    deltas, slopes = (
        upstream.lse.new_zeros(2, *upstream.lse.shape),
        torch.zeros_like(upstream.lse) if of_slopes else None,
    )
    tensors = enumerate(() if call.mods is None else call.mods.captured)
    captured = tuple(deltas.new_zeros(x.shape) if index in of_captured else None for index, x in tensors)
    return Gradients(call.q.new_empty(call.q.shape), k, v, mask, deltas, slopes, captured)
