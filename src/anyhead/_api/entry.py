"""The way in for `attention` and `varlen_attention`: autocast, then the torch op or a direct call."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from anyhead._api import checks
from anyhead._api.checks.call import checked_call
from anyhead._api.checks.operands import KeysOrValues
from anyhead._api.checks.options import window_sides
from anyhead._api.checks.out import check_apart, check_like_result
from anyhead._api.dispatch.backward import needs_gradients
from anyhead._api.dispatch.replay import replayed_untraced
from anyhead._api.dtensor import BY_HEAD, BY_TOKEN, Axes, Sharding, grouped, is_dtensor
from anyhead._api.mods.tracing import with_mods_traced
from anyhead._api.quantized import Quantized
from anyhead._api.scales import with_scale_in_q
from anyhead._api.torch_ops import eager
from anyhead._api.torch_ops.attention import run, through_op
from anyhead._api.torch_ops.library import is_traced, is_traced_size
from anyhead._spec.dropout import MULTIPLIERS, draw_seed
from anyhead._spec.formats import FP8_DTYPES
from anyhead._spec.options import Options
from anyhead._spec.score_options import PER_HEAD, ScoreOptions

_CAST = (torch.float32, torch.float16, torch.bfloat16)
_OPTION_AXES: dict[str, Axes] = {
    "scale": (),
    "causal": ("batch",),
    "q_offset": ("batch",),
    "mask": BY_HEAD,
    "sinks": ("head",),
    "kv_lens": ("batch",),
    "kv_indices": ("batch", None, None),
}


def attend(q: Tensor, k: KeysOrValues, v: KeysOrValues, options: Options) -> tuple[Tensor, Tensor | None]:
    """Packed results have a batch axis of 1. Where `options.out` is given, the first result is void.

    With `return_max_logit`, the second is as `Call` describes it.
    """
    q, k, v = autocast(q, k, v)
    options = with_mods_traced(q, k, options)
    if (traced := is_traced(q)) and is_dtensor(q):
        return _attend_on_shards(q, k, v, options)
    if isinstance(options.scale, Tensor):
        q, options = with_scale_in_q(q, options)
        traced = is_traced(q)
    drops = isinstance(options.dropout, (float, Real)) and options.dropout != 0 and isinstance(q, Tensor)
    is_differentiated = needs_gradients(q, k, v, options)
    is_eager = is_differentiated and not traced and eager.serves(options)
    # The op would convert some bad arguments, and a refused call must leave the generator as it was.
    if traced:
        _check_constants(options)
        if isinstance(offset := options.q_offset, Tensor) and is_traced_size(offset):
            batch = q.shape[0] if options.packing is None else options.packing.q_starts.shape[0] - 1
            options = options._replace(q_offset=offset.to(q.device, torch.int32).expand(batch))
    elif drops or (is_differentiated and not is_eager):
        checked_call(q, k, v, options)
    elif is_eager:
        checks.flag("return_lse", options.return_lse)
    if drops:
        seed = draw_seed(q.device)
        if options.shard:  # the ranks' generators are usually in step
            seed = seed ^ options.shard * MULTIPLIERS[0] % 2**31
        options = options._replace(seed=seed)
    if not (is_differentiated or traced):
        return replayed_untraced(run, (q, k, v, options))
    # torch.jit.trace wants one graph with gradients and without. Its backward pass finds `lse` again.
    keeps_lse = is_differentiated and not torch.jit.is_tracing()
    for_op = options._replace(return_lse=True, in_any_layout=False) if keeps_lse else options
    out, lse = (eager.attend if is_eager else through_op)(q, k, v, for_op)
    return out, lse if options.return_lse or options.return_max_logit else None


def attend_into(
    out: Tensor | None, q: Tensor | Quantized, k: KeysOrValues, v: KeysOrValues, options: Options
) -> Any:
    """With the queries and the results of the public functions."""
    queries = widened(q, out)
    if out is not None:  # its checks must see what the functions capture
        options = with_mods_traced(queries, k, options)
    if out is None or is_traced(queries):
        result, lse = attend(queries, k, v, options)
        # The gradient of an index would be a copy into zeros.
        result = result if options.packing is None else result.squeeze(0)
        if out is not None:  # the op is functional, and no tracer sees an address
            needs_gradients(queries, k, v, options._replace(out=out))
            check_like_result(out, result.dtype, None if is_dtensor(result) else result.device, result.shape)
            result = out.copy_(result)
    else:
        copies = queries is not q or isinstance(options.scale, Tensor) or torch._C._is_any_autocast_enabled()
        if copies and isinstance(out, Tensor):  # the other checks see only the copies
            check_apart(out, q, k, v, options)
        result, lse = out, attend(queries, k, v, options._replace(out=out))[1]
        torch.autograd.graph.increment_version(out)
    if lse is None:
        return result
    if not options.return_max_logit:
        return result, lse if options.packing is None else lse[0]
    lse, largest = lse[0], _of_each_head(lse[1].detach())
    if not options.return_lse:
        return result, largest
    return result, lse if options.packing is None else lse[0], largest


def _of_each_head(max_logits: Tensor) -> Tensor:
    if max_logits.shape[0] * max_logits.shape[2] == 0:
        return max_logits.sum((0, 2)) - math.inf
    return max_logits.amax((0, 2))


def widened(q: Tensor | Quantized, out: Tensor | None) -> Tensor:
    """Queries in fp8 or another format are multiplied in the dtype of `out`, and by default in bf16."""
    if not (isinstance(q, Quantized) or (isinstance(q, Tensor) and q.dtype in FP8_DTYPES)):
        return q
    dtype = out.dtype if isinstance(out, Tensor) and out.dtype in checks.FLOATS else torch.bfloat16
    return q.dequantize(dtype) if isinstance(q, Quantized) else q.to(dtype)


def _attend_on_shards(
    q: Tensor, k: KeysOrValues, v: KeysOrValues, options: Options
) -> tuple[Tensor, Tensor | None]:
    packing = options.packing
    rows = BY_TOKEN if packing is None else (None, *BY_TOKEN[1:])
    operands = {"q": (q, rows), "k": (k, grouped(rows)), "v": (v, grouped(rows))}
    others = {name: (getattr(options, name), axes) for name, axes in _OPTION_AXES.items()}
    others |= {name: (getattr(options.score, name), ("batch", "head")) for name in PER_HEAD}
    if packing is not None:
        others |= {"cu_seqlens_q": (packing.q_starts, ()), "cu_seqlens_k": (packing.kv_starts, ())}
    sharding = Sharding(operands | others, operands)
    own = sharding.shards()
    if packing is not None:
        packing = packing._replace(q_starts=own["cu_seqlens_q"], kv_starts=own["cu_seqlens_k"])
    score = options.score._replace(**{name: own[name] for name in PER_HEAD})
    options = options._replace(
        score=score, packing=packing, shard=sharding.index, **{name: own[name] for name in _OPTION_AXES}
    )
    out, lse = attend(own["q"], own["k"], own["v"], options)
    of_lse = (None, rows[0], "head", None)[not options.return_max_logit :]
    return sharding.joined(out, rows), None if lse is None else sharding.joined(lse, of_lse)


def _check_constants(options: Options) -> None:
    checks.flags(
        causal=options.causal, return_lse=options.return_lse, return_max_logit=options.return_max_logit
    )
    numbers = {name: getattr(options.score, name) for name in ScoreOptions._fields if name not in PER_HEAD}
    checks.floats(scale=options.scale, dropout=options.dropout, **numbers)
    checks.precision(options.precision)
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
