"""The way in for `attention` and `varlen_attention`: autocast, then the torch op or a direct call."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from anyhead._interface import checks
from anyhead._interface.gradients import needs_gradients
from anyhead._interface.layouts import checked_call
from anyhead._interface.library import is_traced
from anyhead._interface.operands import KeysOrValues
from anyhead._interface.ops import run, through_op
from anyhead._interface.options import Options, window_sides
from anyhead._interface.repeats import replayed
from anyhead._interface.request import Request
from anyhead._interface.scales import with_scale_in_q
from anyhead._spec.call import Packing
from anyhead._spec.dropout import draw_seed

_CAST = (torch.float32, torch.float16, torch.bfloat16)


def attend(
    q: Tensor, k: KeysOrValues, v: KeysOrValues, options: Options, packing: Packing | None = None
) -> tuple[Tensor, Tensor | None]:
    """Packed results have a batch axis of 1."""
    q, k, v = autocast(q, k, v)
    if isinstance(options.scale, Tensor):
        q, options = with_scale_in_q(q, options)
    drops = isinstance(options.dropout, (float, Real)) and options.dropout != 0 and isinstance(q, Tensor)
    is_differentiated, traced = needs_gradients(q, k, v, options), is_traced(q)
    # The op would convert some bad arguments, and a refused call must leave the generator as it was.
    if traced:
        _check_constants(options)
    elif is_differentiated or drops:
        checked_call(q, k, v, options, packing, None)
    seed = draw_seed(q.device) if drops else None
    if not (is_differentiated or traced):
        return replayed(run, q, k, v, options, packing, seed)
    for_op = options._replace(return_lse=True) if is_differentiated else options
    out, lse = through_op(Request(q, k, v, for_op, packing, seed))
    return out, lse if options.return_lse else None


def _check_constants(options: Options) -> None:
    checks.flags(causal=options.causal, return_lse=options.return_lse)
    checks.floats(scale=options.scale, softcap=options.softcap, dropout=options.dropout)
    checks.not_bools(q_offset=options.q_offset)
    for side in window_sides(options.window):
        checks.not_bools(window=side)


def autocast(*values: Any) -> tuple[Any, ...]:
    """Plain tensors get the dtype that autocast gives the arguments of PyTorch's attention."""
    if not torch._C._is_any_autocast_enabled():
        return values
    return tuple(x.to(torch.get_autocast_dtype(x.device.type)) if _is_autocast(x) else x for x in values)


def _is_autocast(x: Any) -> bool:
    return (
        isinstance(x, Tensor)
        and x.dtype in _CAST
        and not x.is_meta
        and torch.is_autocast_enabled(x.device.type)
    )
