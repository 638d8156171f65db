"""The torch ops of attention and of its backward pass. Tracers and autograd see only these."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyhead._interface import checks
from anyhead._interface.dispatch import execute, forced_family
from anyhead._interface.gradients import differentiate
from anyhead._interface.layouts import checked_call
from anyhead._interface.library import torch_op
from anyhead._interface.op_arguments import PAIR_SCHEMA, PairParts
from anyhead._interface.operands import KeysOrValues
from anyhead._interface.options import Options, sum_dtype, window_sides
from anyhead._interface.repeats import replayed
from anyhead._spec.call import Packing
from anyhead._spec.gradients import Upstream

_SCHEMA = (
    f"Tensor q, {PAIR_SCHEMA}, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, SymInt? max_q_len, "
    "SymInt? max_kv_len, bool return_lse, float? scale, bool causal, SymInt? left, SymInt? right, "
    "SymInt? q_offset, Tensor? q_offsets, Tensor? mask, float? softcap, Tensor? alibi_slopes, Tensor? sinks, "
    "Tensor? kv_lens, Tensor? kv_indices, float dropout, Tensor? seed"
)
_NAMES = [argument.split()[-1] for argument in _SCHEMA.split(",")]
_RETURN_LSE = _NAMES.index("return_lse")
_DIFFERENTIABLE = [_NAMES.index(name) for name in ("q", "k", "v", "mask", "sinks")]


class Request(NamedTuple):
    """A call before it is checked."""

    q: Tensor
    k: KeysOrValues
    v: KeysOrValues
    options: Options
    packing: Packing | None
    seed: Tensor | None  # with dropout


def run(*request: Any) -> tuple[Tensor, Tensor | None]:
    return execute(checked_call(*request))


def through_op(request: Request) -> tuple[Tensor, Tensor]:
    return tuple(_attention(*_flattened(request)))


def gradients_of(request: Request, upstream: Upstream, family: str | None) -> tuple[Tensor, ...]:
    """Of q, k and v."""
    return tuple(_backward(*upstream, False, family, *_flattened(request))[:3])


def _flattened(request: Request) -> tuple[Any, ...]:
    q, k, v, options, packing, seed = request
    scale, causal, window, offset, *others, return_lse = options
    offsets = (None, offset) if isinstance(offset, Tensor) else (offset, None)
    packed = (None,) * 4 if packing is None else packing
    return (
        q,
        *PairParts.of(k, v),
        *packed,
        return_lse,
        scale,
        causal,
        *window_sides(window),
        *offsets,
        *others,
        seed,
    )


def _request(q: Tensor, *arguments: Any) -> Request:
    pair, rest = PairParts.leading(arguments)
    return_lse, scale, causal, left, right, offset, offsets, *others, seed = rest[4:]
    options = Options(scale, causal, (left, right), offset if offsets is None else offsets, *others)
    packing = None if rest[0] is None else Packing(*rest[:4])
    k, v = pair.joined()
    return Request(q, k, v, options._replace(return_lse=return_lse), packing, seed)


def _run_forward(q: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    with torch.no_grad():
        out, lse = replayed(run, *_request(q, *arguments))
    return out, q.new_empty(0) if lse is None else lse


def _result_shapes(q: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    pair, (q_starts, _, _, _, return_lse, *_) = PairParts.leading(arguments)
    checks.axes(
        "q", q.shape, *(("batch", "q_len") if q_starts is None else ("tokens",)), "q_heads", "head_dim"
    )
    batch, q_len, heads, _ = q.shape if q_starts is None else (1, *q.shape)
    lse = q.new_empty((batch, heads, q_len), dtype=sum_dtype(q)) if return_lse else q.new_empty(0)
    return q.new_empty((batch, q_len, heads, pair.v_dim)), lse


def _run_backward(*arguments: Any) -> tuple[Tensor, ...]:
    out, lse, out_grad, lse_grad, is_part, of_mask, family = arguments[:7]
    q, k, v, mask, sinks = (arguments[7 + place] for place in _DIFFERENTIABLE)
    upstream = Upstream(out, lse.contiguous(), out_grad, lse_grad, is_part)
    found, of_sinks = differentiate(
        checked_call(*_request(*arguments[7:])), upstream, mask.shape if of_mask else None, family
    )
    return (
        found.q.view(q.shape),
        found.k.view(k.shape),
        found.v.view(v.shape),
        q.new_empty(0)
        if found.mask is None
        else found.mask.sum_to_size((1,) * (4 - mask.ndim) + mask.shape).view(mask.shape).to(mask.dtype),
        q.new_empty(0) if of_sinks is None else of_sinks.to(sinks.dtype),
    )


def _gradient_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    q, k, v, mask, sinks = (arguments[7 + place] for place in _DIFFERENTIABLE)
    of_mask = arguments[5]
    return tuple(
        q.new_empty(0) if x is None else x.new_empty(x.shape)
        for x in (q, k, v, mask if of_mask else None, sinks)
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *(x if isinstance(x, Tensor) else None for x in inputs))
    ctx.others = [None if isinstance(x, Tensor) else x for x in inputs]
    ctx.family = forced_family()  # autograd has threads of its own
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, out_grad: Tensor | None, lse_grad: Tensor | None) -> tuple[Tensor | None, ...]:
    out, lse, *tensors = ctx.saved_tensors
    arguments = [
        other if tensor is None else tensor for tensor, other in zip(tensors, ctx.others, strict=True)
    ]
    if not arguments[_RETURN_LSE]:  # it was traced without gradients
        arguments[_RETURN_LSE] = True
        lse, lse_grad = _attention(*arguments)[1], None
    out_grad = torch.zeros_like(out) if out_grad is None else out_grad
    of_mask = ctx.needs_input_grad[_NAMES.index("mask")]
    found = dict(
        zip(
            _DIFFERENTIABLE,
            _backward(out, lse, out_grad, lse_grad, False, of_mask, ctx.family, *arguments),
            strict=True,
        )
    )
    return tuple(found.get(place) if needed else None for place, needed in enumerate(ctx.needs_input_grad))


def _refuse_second_derivative(ctx: Any, *gradients: Tensor) -> None:
    raise NotImplementedError(
        "anyhead has no second derivative; detach the gradients, or use PyTorch's math attention there"
    )


_attention = torch_op(
    f"attention({_SCHEMA}) -> (Tensor, Tensor)", _run_forward, _result_shapes, _differentiate, _save
)
_backward = torch_op(
    "attention_backward(Tensor out, Tensor lse, Tensor out_grad, Tensor? lse_grad, bool is_part, "
    f"bool of_mask, str? family, {_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run_backward,
    _gradient_shapes,
    _refuse_second_derivative,
)
