"""The torch ops of attention and of its backward pass. Tracers see only these."""

from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from anyhead._api import checks
from anyhead._api.checks.call import checked_call
from anyhead._api.checks.operands import KeysOrValues
from anyhead._api.checks.options import sum_dtype
from anyhead._api.dispatch.backward import check_differentiable, differentiate, sink_gradient, slope_gradient
from anyhead._api.dispatch.forward import execute
from anyhead._api.dispatch.modes import MODE_SCHEMA, Mode, in_mode, mode_for_graph, mode_of_op, untraced_mode
from anyhead._api.dispatch.replay import replayed
from anyhead._api.torch_ops import second_derivative
from anyhead._api.torch_ops.flops import backward_flops, count_as, forward_flops
from anyhead._api.torch_ops.library import is_stand_in, is_traced, torch_op
from anyhead._api.torch_ops.schema import (
    CAPTURED,
    FIXED,
    MODS,
    Arguments,
    Schema,
    from_arguments,
    pair_in,
    to_arguments,
)
from anyhead._api.torch_ops.seeds import pin_seed
from anyhead._spec.gradients import Upstream
from anyhead._spec.options import Options
from anyhead._spec.score_options import WITHOUT_GRADIENTS

_UPSTREAM = "Tensor out, Tensor lse, Tensor out_grad, Tensor? lse_grad, bool is_part, bool of_mask"
_DIFFERENTIABLE = ("q", "k", "v", "mask", "sinks", "alibi_slopes")


class _Ops:
    """A forward op and its backward one. Mods have a pair of their own, so that other calls stay quick."""

    def __init__(self, name: str, has_mods: bool) -> None:
        of_forward, of_backward = (f", {MODS}", f", {MODS}, int[] of_captured") if has_mods else ("", "")
        self.schema = Schema(f"{FIXED}, {MODE_SCHEMA}{of_forward}", "return_max_logit")
        self.backward_schema = Schema(f"{_UPSTREAM}, {MODE_SCHEMA}, {FIXED}{of_backward}", "of_slopes")
        self.leaves = _DIFFERENTIABLE + CAPTURED * has_mods
        self.forward = torch_op(
            f"{name}({self.schema.text}) -> (Tensor, Tensor)",
            partial(_run_forward, self),
            partial(_result_shapes, self),
            partial(_differentiate, self),
            partial(_save, self),
        )
        self.backward = torch_op(
            f"{name}_backward({self.backward_schema.text}) -> ({', '.join(['Tensor'] * len(self.leaves))})",
            partial(_run_backward, self),
            partial(_gradient_shapes, self),
            partial(second_derivative.differentiate, self.backward_schema),
            partial(second_derivative.save, self.backward_schema),
        )
        count_as(self.forward, lambda *flat: forward_flops(*from_arguments(self.schema.named(flat))))
        count_as(
            self.backward, lambda *flat: backward_flops(*from_arguments(self.backward_schema.named(flat)))
        )


def run(q: Tensor, k: KeysOrValues, v: KeysOrValues, options: Options) -> tuple[Tensor, Tensor | None]:
    return execute(checked_call(q, k, v, options))


def through_op(q: Tensor, k: KeysOrValues, v: KeysOrValues, options: Options) -> tuple[Tensor, Tensor]:
    named = to_arguments(q, k, v, options)
    named["family"], named["batch_invariant"] = mode_for_graph()
    ops = _PLAIN if options.mods is None else _WITH_MODS
    return tuple(ops.forward(*ops.schema.flat(named)))


def gradients_of(
    q: Tensor, k: Tensor, v: Tensor, options: Options, upstream: Upstream, mode: Mode, of_slopes: bool
) -> tuple[Tensor, ...]:
    """Of q, k, v and the slopes."""
    named = to_arguments(q, k, v, options) | mode._asdict() | {"of_mask": False, "of_slopes": of_slopes}
    with in_mode(mode):
        found = _gradients(_PLAIN, named, upstream)
    return *found[:3], found[-1]


def _gradients(ops: _Ops, named: Arguments, upstream: Upstream) -> tuple[Tensor, ...]:
    return tuple(ops.backward(*ops.backward_schema.flat(named | upstream._asdict())))


def _mode_of(named: Arguments) -> Mode:
    return mode_of_op(named["family"], named["batch_invariant"])


def _run_forward(ops: _Ops, *flat: Any) -> tuple[Tensor, Tensor]:
    named = ops.schema.named(flat)
    with torch.no_grad(), in_mode(_mode_of(named)):
        out, lse = replayed(run, *from_arguments(named))
    return out, named["q"].new_empty(0) if lse is None else lse


def _result_shapes(ops: _Ops, *flat: Any) -> tuple[Tensor, Tensor]:
    named = ops.schema.named(flat)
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


def _leaves(ops: _Ops, named: Arguments) -> list[Any]:
    """None for one that gets no gradient."""
    is_wanted = {"mask": named["of_mask"], "alibi_slopes": named["of_slopes"]}
    leaves = [named[name] if is_wanted.get(name, True) else None for name in _DIFFERENTIABLE]
    captured = enumerate(ops.leaves[len(leaves) :])
    return leaves + [named[name] if index in named["of_captured"] else None for index, name in captured]


def _run_backward(ops: _Ops, *flat: Any) -> tuple[Tensor, ...]:
    named = ops.backward_schema.named(flat)
    (q, k, v, mask, sinks, slopes, *captured), given = _leaves(ops, named), from_arguments(named)
    of_captured = named.get("of_captured", ())
    # The call may have been traced without gradients.
    check_differentiable(*given[1:], mask is not None, bool(of_captured))
    upstream = Upstream(*flat[:5])._replace(lse=named["lse"].contiguous())
    # An exported graph is told no mode, so invariance may come from this thread. The family never does.
    with in_mode(_mode_of(named)._replace(family=named["family"])):
        call = checked_call(*given)
        found = differentiate(
            call, upstream, None if mask is None else mask.shape, slopes is not None, of_captured
        )
    of_mask = q.new_empty(0)
    if found.mask is not None:
        of_mask = found.mask.sum_to_size((1,) * (4 - mask.ndim) + mask.shape).view(mask.shape).to(mask.dtype)
    of_sinks, of_slopes = q.new_empty(0), q.new_empty(0)
    if call.sinks is not None:
        of_sinks = sink_gradient(call.sinks, upstream.lse, found.deltas.sum(0)).to(sinks.dtype)
    if found.slopes is not None:
        of_slopes = slope_gradient(call, found.slopes).view(slopes.shape).to(slopes.dtype)
    rest = [q.new_empty(0) if y is None else y.to(x.dtype) for x, y in zip_longest(captured, found.captured)]
    of_operands = found.q.view(q.shape), found.k.view(k.shape), found.v.view(v.shape)
    return *of_operands, of_mask, of_sinks, of_slopes, *rest


def _gradient_shapes(ops: _Ops, *flat: Any) -> tuple[Tensor, ...]:
    leaves = _leaves(ops, ops.backward_schema.named(flat))
    return tuple(leaves[0].new_empty(0) if x is None else x.new_empty(x.shape) for x in leaves)


def _save(ops: _Ops, ctx: Any, flat: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    named = ops.schema.named(flat)
    if not is_stand_in(named["q"]):  # autograd has threads of its own, which the caller's mode does not reach
        named["family"], named["batch_invariant"] = _mode_of(named)[:2]
    ctx.differentiates_twice = untraced_mode().differentiates_twice
    ops.schema.save(ctx, named, *output)
    if named["seed"] is not None and is_traced(named["seed"]):
        pin_seed(ops.forward, ops.schema.names.index("seed"))


def _differentiate(
    ops: _Ops, ctx: Any, needs: tuple[bool, ...], out_grad: Tensor | None, lse_grad: Tensor | None
) -> tuple[Tensor | None, ...]:
    wanted = ops.schema.named(needs)
    named, (out, lse) = ops.schema.saved(ctx)
    without = WITHOUT_GRADIENTS if named["cu_seqlens_q"] is None else (*WITHOUT_GRADIENTS, "mask")
    for name in filter(wanted.get, without):
        raise checks.gradient_error(name)
    if named["return_max_logit"]:
        lse, lse_grad = lse[0], None if lse_grad is None else lse_grad[0]
    elif not named["return_lse"]:  # it was traced without gradients
        named["return_lse"] = True
        lse, lse_grad = ops.forward(*ops.schema.flat(named))[1], None
    upstream = Upstream(out, lse, torch.zeros_like(out) if out_grad is None else out_grad, lse_grad, False)
    named |= {"of_mask": wanted["mask"], "of_slopes": wanted["alibi_slopes"]}
    if ops is _WITH_MODS:
        named["of_captured"] = [index for index, name in enumerate(CAPTURED) if wanted[name]]
    with in_mode(untraced_mode()._replace(differentiates_twice=ctx.differentiates_twice)):
        found = dict(zip(ops.leaves, _gradients(ops, named, upstream), strict=True))
    return tuple(
        found.get(name) if needed else None for name, needed in zip(ops.schema.names, needs, strict=False)
    )


_PLAIN, _WITH_MODS = _Ops("attention", False), _Ops("attention_with_mods", True)
