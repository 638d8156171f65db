"""Continuous batching."""

import functools
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface

from anyhead._adapters.transformers import latent
from anyhead._adapters.transformers.backend import forward
from anyhead._adapters.transformers.names import NAME, PAGED, runs_on_anyhead


@functools.cache
def admit_anyhead() -> None:
    """The manager would move the model to flash-attn where that is installed, or refuse an unknown name."""
    from transformers.generation.continuous_batching import ContinuousBatchingManager

    usual = ContinuousBatchingManager.switch_to_cb_friendly_attn

    @functools.wraps(usual)
    def switch(manager: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if not runs_on_anyhead(model.config):
            usual(manager, model, *args, **kwargs)
        elif model.config._attn_implementation != PAGED and "paged|sdpa" in AttentionInterface().valid_keys():
            model.set_attn_implementation(PAGED)
            manager._original_attn_impl = NAME

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch


def paged_forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, cache: Any = None, **extras: Any
) -> tuple[Tensor, Tensor | None]:
    """The backend for releases whose layers leave the paged cache to it."""
    if cache is None:
        raise ValueError(f"attn_implementation={PAGED!r} is for continuous batching alone; use {NAME!r} here")
    if latent.is_on(module):
        raise NotImplementedError(
            "latent=True, but this release's continuous batching caches expanded keys; apply latent=False"
        )
    keys, values = cache.update(key, value, module.layer_idx, extras["read_index"], extras["write_index"])
    return forward(module, query, keys.transpose(0, 1)[None], values.transpose(0, 1)[None], *args, **extras)
