"""The torch ops of attention and of its backward pass. Tracers and autograd see only these."""

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from anyhead._api import checks
from anyhead._api.checks.layouts import checked_call
from anyhead._api.checks.options import sum_dtype
from anyhead._api.dispatch.backward import check_differentiable, differentiate
from anyhead._api.dispatch.forward import execute
from anyhead._api.dispatch.modes import MODE_SCHEMA, Mode, in_mode, mode_for_graph, mode_of_op
from anyhead._api.dispatch.replay import replayed
from anyhead._api.torch_ops.flops import backward_flops, count_as, forward_flops
from anyhead._api.torch_ops.kv_arguments import PairParts
from anyhead._api.torch_ops.library import is_stand_in, is_traced, torch_op
from anyhead._api.torch_ops.schema import ARGUMENT_NAMES, SCHEMA, Request, flattened, unflattened
from anyhead._api.torch_ops.seeds import pin_seed
from anyhead._spec.gradients import Upstream

_RETURN_LSE, _SEED = map(ARGUMENT_NAMES.index, ("return_lse", "seed"))
_DIFFERENTIABLE = [ARGUMENT_NAMES.index(name) for name in ("q", "k", "v", "mask", "sinks")]
_BACKWARD_SCHEMA = (
    "Tensor out, Tensor lse, Tensor out_grad, Tensor? lse_grad, bool is_part, bool of_mask, "
    f"{MODE_SCHEMA}, {SCHEMA}"
)


class _BackwardArguments(NamedTuple):
    upstream: Upstream
    of_mask: bool
    mode: Mode
    forward: tuple[Any, ...]

    @staticmethod
    def of(flat: tuple[Any, ...]) -> "_BackwardArguments":
        return _BackwardArguments(Upstream(*flat[:5]), flat[5], Mode(*flat[6:8]), flat[8:])

    def leaves(self) -> list[Any]:
        """Q, K, V, the mask and the sinks; None for one that gets no gradient."""
        q, k, v, mask, sinks = (self.forward[place] for place in _DIFFERENTIABLE)
        return [q, k, v, mask if self.of_mask else None, sinks]


def run(*request: Any) -> tuple[Tensor, Tensor | None]:
    return execute(checked_call(*request))


def through_op(request: Request) -> tuple[Tensor, Tensor]:
    return tuple(_attention(*flattened(request), *mode_for_graph()))


def gradients_of(request: Request, upstream: Upstream, mode: Mode) -> tuple[Tensor, ...]:
    """Of q, k and v."""
    return tuple(_backward(*upstream, False, *mode, *flattened(request))[:3])


def _run_forward(q: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    with torch.no_grad(), in_mode(mode_of_op(*arguments[-2:])):
        out, lse = replayed(run, *unflattened(q, *arguments[:-2]))
    return out, q.new_empty(0) if lse is None else lse


def _result_shapes(q: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    pair, (q_starts, _, _, _, return_lse, *_) = PairParts.leading(arguments)
    checks.axes(
        "q", q.shape, *(("batch", "q_len") if q_starts is None else ("tokens",)), "q_heads", "head_dim"
    )
    batch, q_len, heads, _ = q.shape if q_starts is None else (1, *q.shape)
    lse = q.new_empty((batch, heads, q_len), dtype=sum_dtype(q)) if return_lse else q.new_empty(0)
    return q.new_empty((batch, q_len, heads, pair.v_dim)), lse


def _run_backward(*flat: Any) -> tuple[Tensor, ...]:
    given = _BackwardArguments.of(flat)
    q, k, v, mask, sinks = given.leaves()
    request = unflattened(*given.forward)
    check_differentiable(request.k, request.v, request.options)  # the call may have been traced without them
    upstream = given.upstream._replace(lse=given.upstream.lse.contiguous())
    # An exported graph is told no mode, so invariance may come from this thread. The family never does.
    with in_mode(Mode(given.mode.family, mode_of_op(*given.mode).batch_invariant)):
        call = checked_call(*request)
        found, of_sinks = differentiate(call, upstream, None if mask is None else mask.shape)
    of_mask = q.new_empty(0)
    if found.mask is not None:
        of_mask = found.mask.sum_to_size((1,) * (4 - mask.ndim) + mask.shape).view(mask.shape).to(mask.dtype)
    of_sinks = q.new_empty(0) if of_sinks is None else of_sinks.to(sinks.dtype)
    return found.q.view(q.shape), found.k.view(k.shape), found.v.view(v.shape), of_mask, of_sinks


def _gradient_shapes(*flat: Any) -> tuple[Tensor, ...]:
    leaves = _BackwardArguments.of(flat).leaves()
    return tuple(leaves[0].new_empty(0) if x is None else x.new_empty(x.shape) for x in leaves)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    request, told = inputs[:-2], inputs[-2:]
    ctx.save_for_backward(*output, *(x if isinstance(x, Tensor) else None for x in request))
    ctx.others = [None if isinstance(x, Tensor) else x for x in request]
    ctx.mode = told if is_stand_in(inputs[0]) else mode_of_op(*told)  # autograd has threads of its own
    if inputs[_SEED] is not None and is_traced(inputs[_SEED]):
        pin_seed(_attention, _SEED)


def _differentiate(
    ctx: Any, wanted: tuple[bool, ...], out_grad: Tensor | None, lse_grad: Tensor | None
) -> tuple[Tensor | None, ...]:
    if wanted[ARGUMENT_NAMES.index("alibi_slopes")]:
        raise checks.gradient_error("alibi_slopes")
    out, lse, *tensors = ctx.saved_tensors
    arguments = [
        other if tensor is None else tensor for tensor, other in zip(tensors, ctx.others, strict=True)
    ]
    if not arguments[_RETURN_LSE]:  # it was traced without gradients
        arguments[_RETURN_LSE] = True
        lse, lse_grad = _attention(*arguments, *ctx.mode)[1], None
    out_grad = torch.zeros_like(out) if out_grad is None else out_grad
    of_mask = wanted[ARGUMENT_NAMES.index("mask")]
    gradients = _backward(out, lse, out_grad, lse_grad, False, of_mask, *ctx.mode, *arguments)
    found = dict(zip(_DIFFERENTIABLE, gradients, strict=True))
    return tuple(found.get(place) if needed else None for place, needed in enumerate(wanted))


def _refuse_second_derivative(*unused: Any) -> NoReturn:
    raise NotImplementedError(
        "anyhead has no second derivative; detach the gradients, or use PyTorch's math attention there"
    )


_attention = torch_op(
    f"attention({SCHEMA}, {MODE_SCHEMA}) -> (Tensor, Tensor)",
    _run_forward,
    _result_shapes,
    _differentiate,
    _save,
)
_backward = torch_op(
    f"attention_backward({_BACKWARD_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run_backward,
    _gradient_shapes,
    _refuse_second_derivative,
)
count_as(_attention, lambda *flat: forward_flops(unflattened(*flat[:-2])))
count_as(_backward, lambda *flat: backward_flops(unflattened(*_BackwardArguments.of(flat).forward)))
