"""The attention weights, which the kernels never store. Tensors are (batch, heads, seq, dim)."""

import math
import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from transformers.utils.output_capturing import _active_collector

from anyhead._adapters.transformers import masks
from anyhead._api.checks.options import sum_dtype
from anyhead._spec.options import Options

# Their eager attention gives the weights as if there were no sink.
_WITHOUT_SINKS = ("GraniteSWAAttention", "GraniteMoeSWAAttention")


def are_wanted(module: Any, extras: dict[str, Any]) -> bool:
    """Some models, such as GPT-2, tell only the hooks that collect the weights."""
    if extras.get("output_attentions"):
        return True
    is_compiling = torch.compiler.is_compiling()
    collected = _active_collector.global_var if is_compiling else _active_collector.get()
    if collected is not None:
        wanted = any(name.endswith("attentions") for name in collected)
    elif not is_compiling and (asked := _nearest_argument()) is not None:
        wanted = asked
    else:
        config = getattr(module, "config", None)
        wanted = extras.get("output_attentions") is None and getattr(config, "output_attentions", False)
    if is_compiling or not getattr(module, "training", False):
        return wanted
    # A checkpointed layer must do in the backward pass what it did before, and the collector is gone by then.
    if collected is None and torch._C._current_graph_task_id() != -1:
        return vars(module).get("anyhead_gave_weights", wanted)
    vars(module)["anyhead_gave_weights"] = wanted
    return wanted


def of(module: Any, query: Tensor, key: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """The weights after dropout, and those that the model reports. A row that sees no key is 0."""
    dtype, heads = sum_dtype(query), query.shape[1]
    with torch.autocast(query.device.type, enabled=False):
        grouped = query.to(dtype).unflatten(1, (key.shape[1], -1))
        scores = (grouped @ key.to(dtype)[:, :, None].mT).flatten(1, 2) * options.scale
    if options.score.softcap is not None:
        scores = options.score.softcap * (scores / options.score.softcap).tanh()
    if options.mask is not None:
        mask = options.mask
        scores = scores.where(mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    scores = scores.where(masks.by_position(query, key.shape[2], options), -math.inf)
    if options.kv_indices is not None:
        scores = scores.where(_chosen(options.kv_indices, key.shape[2]), -math.inf)
    is_empty = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0)
    weights = torch.nn.functional.dropout(scores.softmax(-1).masked_fill(is_empty, 0), options.dropout)
    if options.sinks is None:
        return (weights.to(query.dtype),) * 2
    applied = weights * (scores.logsumexp(-1, keepdim=True) - options.sinks.view(heads, 1, 1)).sigmoid()
    applied = applied.to(query.dtype)
    return applied, weights.to(query.dtype) if type(module).__name__ in _WITHOUT_SINKS else applied


def applied_to(weights: Tensor, value: Tensor) -> Tensor:
    """The result, with tokens before heads."""
    grouped = weights.unflatten(1, (value.shape[1], -1))
    return (grouped @ value.to(weights.dtype)[:, :, None]).flatten(1, 2).transpose(1, 2).contiguous()


def _nearest_argument() -> bool | None:
    """Older models, such as Falcon, collect the weights themselves, and pass the argument only part way."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "forward":
            names: Any = frame.f_locals
            for given in (names, names.get("kwargs")):
                if hasattr(given, "get") and (asked := given.get("output_attentions")) is not None:
                    return bool(asked)
        frame = frame.f_back
    return None


def _chosen(kv_indices: Tensor, kv_len: int) -> Tensor:
    indices = kv_indices.long()[:, None]
    indices = indices.where((indices >= 0) & (indices < kv_len), kv_len)  # padding goes to a spare column
    chosen = indices.new_zeros(*indices.shape[:3], kv_len + 1, dtype=torch.bool)
    return chosen.scatter(3, indices, True)[..., :kv_len]
