"""The function that a model's attention layers call. Its tensors are (batch, heads, seq, dim)."""

import math
from typing import Any

from torch import Tensor, nn

from anyhead._adapters.flash_attn.conventions import flash_window
from anyhead._adapters.transformers import arguments, boundaries, latent, layers, masks, weights
from anyhead._adapters.transformers.encoded import plain, recognised
from anyhead._adapters.transformers.names import MASKED, NAME
from anyhead._adapters.transformers.running import run
from anyhead._spec.call import Packing
from anyhead._spec.options import Options
from anyhead._spec.score_options import ScoreOptions


def forward(
    module: nn.Module,
    query: Tensor,
    key: Any,
    value: Any,
    attention_mask: Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | Tensor | None = None,
    is_causal: bool | None = None,
    **extras: Any,
) -> tuple[Tensor, Tensor | None]:
    arguments.check(module, extras)
    key, value = recognised(module, key), recognised(module, value)
    if isinstance(scaling, Tensor):
        query, scaling = _scaled(query, scaling), 1.0
    packing, fit = boundaries.of_layer(module, query, key.shape[2], attention_mask, extras)
    options = _options(module, query, key.shape[2], attention_mask, is_causal, packing, extras)
    options = options._replace(
        scale=query.shape[3] ** -0.5 if scaling is None else float(scaling),
        dropout=dropout if getattr(module, "training", True) else 0.0,
    )

    is_absorbed = latent.is_on(module)
    if is_absorbed and not latent.can_absorb(module):
        (key, value), is_absorbed = latent.keys_and_values(module, plain(key)), False
    if is_absorbed:
        query = latent.absorbed(module, query)
    applied = reported = None
    if weights.are_wanted(module, extras):
        applied, reported = weights.of(module, query, plain(key), options)
    # The result must come from these very weights if they were dropped at random or await a gradient.
    if applied is not None and (options.dropout or applied.requires_grad):
        out = weights.applied_to(applied, plain(value))
    else:
        out = run(query, key, value, options)
    if is_absorbed:
        out = latent.expanded(module, out)
    return out if fit is None else out.where(fit, math.nan), reported


def _options(
    module: nn.Module,
    query: Tensor,
    kv_len: int,
    attention_mask: Tensor | None,
    is_causal: bool | None,
    packing: Packing | None,
    extras: dict[str, Any],
) -> Options:
    mask = masks.with_bias(attention_mask, extras.get("position_bias"))
    indices, sinks = extras.get("indices"), extras.get("s_aux")

    # A model's mask, or its choice of keys, holds all that is hidden, a sliding window included.
    # Where it leaves the mask out, only causality is left to the backend, and not under eager's conventions.
    name = getattr(getattr(module, "config", None), "_attn_implementation", None)
    makes_masks = name in (NAME, MASKED) and extras.get("read_index") is None
    causal = layers.is_causal(module) if is_causal is None else bool(is_causal)
    window = None
    if (causal or not makes_masks) and (size := extras.get("sliding_window")):
        window = flash_window(size) if isinstance(size, tuple) else (size - 1, size - 1)
    is_prefill = causal and packing is None and query.shape[2] > 1  # perhaps into a longer static cache
    unmasked = Options(
        None, causal, window, 0 if is_prefill else None, score=ScoreOptions(extras.get("softcap")),
        sinks=None if sinks is None else sinks.float(), kv_indices=None if indices is None else indices.int(),
        packing=packing,
    )  # fmt: skip
    options = unmasked._replace(mask=mask)
    if attention_mask is not None or indices is not None or (makes_masks and name == MASKED):
        options = options._replace(causal=False, window=None, q_offset=None)
    if packing is None or (mask is None and indices is None):
        return options

    # A packed call counts a mask's columns and the indices within each sequence, and a model does not.
    if attention_mask is not None and mask is attention_mask and indices is None:
        mask = boundaries.joined(module, attention_mask, query, kv_len, unmasked, extras)
    else:
        mask = masks.only(mask, masks.by_position(query, kv_len, options))
    return unmasked if mask is None else options._replace(causal=False, window=None, mask=mask, packing=None)


def _scaled(query: Tensor, scaling: Tensor) -> Tensor:
    """In the queries it gets its gradient, and the host need not read it."""
    if scaling.ndim > 4 or scaling.shape[-1:] not in ((), (1,)):
        raise ValueError(
            f"scaling has shape {tuple(scaling.shape)}, but anyhead scales all of a query's scores alike; "
            "broadcast it to (batch, heads, q_len, 1)"
        )
    return (query * scaling).to(query.dtype)
