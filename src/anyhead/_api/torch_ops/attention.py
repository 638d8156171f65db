"""The torch ops of attention and of its backward pass. Tracers and autograd see only these."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from anyhead._api import checks
from anyhead._api.checks.call import checked_call
from anyhead._api.checks.operands import KeysOrValues
from anyhead._api.checks.options import sum_dtype
from anyhead._api.dispatch.backward import check_differentiable, differentiate, sink_gradient, slope_gradient
from anyhead._api.dispatch.forward import execute
from anyhead._api.dispatch.modes import MODE_SCHEMA, Mode, in_mode, mode_for_graph, mode_of_op
from anyhead._api.dispatch.replay import replayed
from anyhead._api.torch_ops.flops import backward_flops, count_as, forward_flops
from anyhead._api.torch_ops.library import is_stand_in, is_traced, torch_op
from anyhead._api.torch_ops.schema import FIXED, Arguments, Schema, from_arguments, pair_in, to_arguments
from anyhead._api.torch_ops.seeds import pin_seed
from anyhead._spec.gradients import Upstream
from anyhead._spec.options import Options
from anyhead._spec.score_options import WITHOUT_GRADIENTS

_FORWARD = Schema(f"{FIXED}, {MODE_SCHEMA}", "return_max_logit")
_BACKWARD = Schema(
    f"Tensor out, Tensor lse, Tensor out_grad, Tensor? lse_grad, bool is_part, bool of_mask, "
    f"{MODE_SCHEMA}, {FIXED}",
    "of_slopes",
)
_DIFFERENTIABLE = ("q", "k", "v", "mask", "sinks", "alibi_slopes")


def run(q: Tensor, k: KeysOrValues, v: KeysOrValues, options: Options) -> tuple[Tensor, Tensor | None]:
    return execute(checked_call(q, k, v, options))


def through_op(q: Tensor, k: KeysOrValues, v: KeysOrValues, options: Options) -> tuple[Tensor, Tensor]:
    named = to_arguments(q, k, v, options)
    named["family"], named["batch_invariant"] = mode_for_graph()
    return tuple(_attention(*_FORWARD.flat(named)))


def gradients_of(
    q: Tensor, k: Tensor, v: Tensor, options: Options, upstream: Upstream, mode: Mode, of_slopes: bool
) -> tuple[Tensor, ...]:
    """Of q, k, v and the slopes."""
    with in_mode(mode):
        found = _gradients(to_arguments(q, k, v, options) | mode._asdict(), upstream, False, of_slopes)
    return *found[:3], found[-1]


def _gradients(named: Arguments, upstream: Upstream, of_mask: bool, of_slopes: bool) -> tuple[Tensor, ...]:
    wanted = {"of_mask": of_mask, "of_slopes": of_slopes}
    return tuple(_backward(*_BACKWARD.flat(named | upstream._asdict() | wanted)))


def _mode_of(named: Arguments) -> Mode:
    return mode_of_op(named["family"], named["batch_invariant"])


def _run_forward(*flat: Any) -> tuple[Tensor, Tensor]:
    named = _FORWARD.named(flat)
    with torch.no_grad(), in_mode(_mode_of(named)):
        out, lse = replayed(run, *from_arguments(named))
    return out, named["q"].new_empty(0) if lse is None else lse


def _result_shapes(*flat: Any) -> tuple[Tensor, Tensor]:
    named = _FORWARD.named(flat)
    q, is_packed = named["q"], named["cu_seqlens_q"] is not None
    checks.axes("q", q.shape, *(("tokens",) if is_packed else ("batch", "q_len")), "q_heads", "head_dim")
    batch, q_len, heads, _ = (1, *q.shape) if is_packed else q.shape
    shape = (2, batch, heads, q_len) if named["return_max_logit"] else (batch, heads, q_len)
    lse = (
        q.new_empty(shape, dtype=sum_dtype(q))
        if named["return_lse"] or named["return_max_logit"]
        else q.new_empty(0)
    )
    return q.new_empty((batch, q_len, heads, pair_in(named).v_dim)), lse


def _leaves(named: Arguments) -> list[Any]:
    """None for one that gets no gradient."""
    is_wanted = {"mask": named["of_mask"], "alibi_slopes": named["of_slopes"]}
    return [named[name] if is_wanted.get(name, True) else None for name in _DIFFERENTIABLE]


def _run_backward(*flat: Any) -> tuple[Tensor, ...]:
    named = _BACKWARD.named(flat)
    (q, k, v, mask, sinks, slopes), given = _leaves(named), from_arguments(named)
    check_differentiable(*given[1:], mask is not None)  # the call may have been traced without gradients
    upstream = Upstream(*flat[:5])._replace(lse=named["lse"].contiguous())
    # An exported graph is told no mode, so invariance may come from this thread. The family never does.
    with in_mode(_mode_of(named)._replace(family=named["family"])):
        call = checked_call(*given)
        found = differentiate(call, upstream, None if mask is None else mask.shape, slopes is not None)
    of_mask = q.new_empty(0)
    if found.mask is not None:
        of_mask = found.mask.sum_to_size((1,) * (4 - mask.ndim) + mask.shape).view(mask.shape).to(mask.dtype)
    of_sinks, of_slopes = q.new_empty(0), q.new_empty(0)
    if call.sinks is not None:
        of_sinks = sink_gradient(call.sinks, upstream.lse, found.deltas.sum(0)).to(sinks.dtype)
    if found.slopes is not None:
        of_slopes = slope_gradient(call, found.slopes).view(slopes.shape).to(slopes.dtype)
    return found.q.view(q.shape), found.k.view(k.shape), found.v.view(v.shape), of_mask, of_sinks, of_slopes


def _gradient_shapes(*flat: Any) -> tuple[Tensor, ...]:
    leaves = _leaves(_BACKWARD.named(flat))
    return tuple(leaves[0].new_empty(0) if x is None else x.new_empty(x.shape) for x in leaves)


def _save(ctx: Any, flat: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    named = _FORWARD.named(flat)
    if not is_stand_in(named["q"]):  # autograd has threads of its own, which the caller's mode does not reach
        named |= _mode_of(named)._asdict()
    ctx.save_for_backward(*output, *(x if isinstance(x, Tensor) else None for x in named.values()))
    ctx.others = [None if isinstance(x, Tensor) else x for x in named.values()]
    if named["seed"] is not None and is_traced(named["seed"]):
        pin_seed(_attention, _FORWARD.names.index("seed"))


def _differentiate(
    ctx: Any, needs: tuple[bool, ...], out_grad: Tensor | None, lse_grad: Tensor | None
) -> tuple[Tensor | None, ...]:
    wanted = _FORWARD.named(needs)
    out, lse, *tensors = ctx.saved_tensors
    named = _FORWARD.named(
        tuple(other if x is None else x for x, other in zip(tensors, ctx.others, strict=True))
    )
    without = WITHOUT_GRADIENTS if named["cu_seqlens_q"] is None else (*WITHOUT_GRADIENTS, "mask")
    for name in filter(wanted.get, without):
        raise checks.gradient_error(name)
    if named["return_max_logit"]:
        lse, lse_grad = lse[0], None if lse_grad is None else lse_grad[0]
    elif not named["return_lse"]:  # it was traced without gradients
        named["return_lse"] = True
        lse, lse_grad = _attention(*_FORWARD.flat(named))[1], None
    upstream = Upstream(out, lse, torch.zeros_like(out) if out_grad is None else out_grad, lse_grad, False)
    found = dict(
        zip(_DIFFERENTIABLE, _gradients(named, upstream, wanted["mask"], wanted["alibi_slopes"]), strict=True)
    )
    return tuple(
        found.get(name) if needed else None for name, needed in zip(_FORWARD.names, needs, strict=False)
    )


def _refuse_second_derivative(*unused: Any) -> NoReturn:
    raise NotImplementedError(
        "anyhead has no second derivative; detach the gradients, or use PyTorch's math attention there"
    )


_attention = torch_op(
    f"attention({_FORWARD.text}) -> (Tensor, Tensor)", _run_forward, _result_shapes, _differentiate, _save
)
_backward = torch_op(
    f"attention_backward({_BACKWARD.text}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run_backward,
    _gradient_shapes,
    _refuse_second_derivative,
)
count_as(_attention, lambda *flat: forward_flops(*from_arguments(_FORWARD.named(flat))))
count_as(_backward, lambda *flat: backward_flops(*from_arguments(_BACKWARD.named(flat))))
