"""Latent attention on the compressed cache.

A layer would expand each cached latent into a key and a value for every head. Here that projection moves
to the queries and to the result, so that all heads attend over one row: the latent, then its rotary part.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from anyhead._adapters.transformers.cache import QuantizedCache
from anyhead._adapters.transformers.encoded import Encoded
from anyhead._adapters.transformers.names import runs_on_anyhead
from anyhead._spec.call import MAX_HEAD_DIM

_PLAIN_WEIGHTS = (nn.Parameter, Tensor)


def layers_of(model: nn.Module, required: bool) -> list[Any]:
    layers = [
        module for module in model.modules() if hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj")
    ]
    layers = [layer for layer in layers if _width(layer) <= MAX_HEAD_DIM]  # a wider one stays expanded
    if required and not layers:
        name = type(model).__name__
        raise ValueError(f"latent=True, but {name} has no latent attention up to {MAX_HEAD_DIM}; pass False")
    return layers


def switch(layer: Any, on: bool) -> None:
    if on and "expand_kv" not in vars(layer):
        layer.expand_kv = partial(_keep_compressed, layer)
        layer.register_forward_pre_hook(_cache_whole_rows, with_kwargs=True)
    layer.anyhead_latent = on


def is_on(layer: Any) -> bool:
    return vars(layer).get("anyhead_latent", False) and runs_on_anyhead(layer.config)


def can_absorb(layer: Any) -> bool:
    """Whether calling `kv_b_proj` is no more than a product with its weight. That may change at any time."""
    linear, everywhere = layer.kv_b_proj, nn.modules.module
    if type(linear) is not nn.Linear or linear.bias is not None or "forward" in vars(linear):
        return False
    return type(linear.weight) in _PLAIN_WEIGHTS and not (
        linear._forward_pre_hooks
        or linear._forward_hooks
        or linear._backward_pre_hooks
        or linear._backward_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_forward_hooks
        or everywhere._global_backward_pre_hooks
        or everywhere._global_backward_hooks
    )


def keys_and_values(layer: Any, rows: Tensor) -> tuple[Tensor, Tensor]:
    """As the layer would have expanded them."""
    rank = layer.kv_lora_rank
    return type(layer).expand_kv(layer, rows[..., :rank], rows[..., rank:])


def absorbed(layer: Any, query: Tensor) -> Tensor:
    content, rotary = query[..., : layer.qk_nope_head_dim], query[..., layer.qk_nope_head_dim :]
    in_latent = torch.einsum("bhqn,hnr->bqhr", content, _projections(layer)[0])
    return torch.cat([in_latent, rotary.transpose(1, 2).to(in_latent.dtype)], -1).transpose(1, 2)


def expanded(layer: Any, out: Tensor) -> Tensor:
    return torch.einsum("bqhr,hvr->bqhv", out, _projections(layer)[1]).contiguous()


def _projections(layer: Any) -> tuple[Tensor, Tensor]:
    """From the latent to each head's key and value, as (heads, dim, rank)."""
    weight = layer.kv_b_proj.weight.unflatten(0, (-1, layer.qk_nope_head_dim + layer.v_head_dim))
    return weight[:, : layer.qk_nope_head_dim], weight[:, layer.qk_nope_head_dim :]


def _width(layer: Any) -> int:
    return int(layer.kv_lora_rank + layer.qk_rope_head_dim)


def _row(layer: Any, latent: Any, rotary: Any) -> Any:
    """Layers expand and cache in either order, so the row may be whole already."""
    return latent if latent.shape[-1] == _width(layer) else torch.cat([latent, rotary.to(latent.dtype)], -1)


def _latent_of(layer: Any, rows: Tensor | Encoded) -> Tensor | Encoded:
    return rows.leading(layer.kv_lora_rank) if isinstance(rows, Encoded) else rows[..., : layer.kv_lora_rank]


def _keep_compressed(layer: Any, latent: Any, rotary: Any) -> tuple[Any, Any]:
    if not is_on(layer):
        return type(layer).expand_kv(layer, latent, rotary)
    row = _row(layer, latent, rotary)
    return row, _latent_of(layer, row)


class _WholeRows:
    """Stands before a cache, and stores each row as a key, with a value of no width."""

    def __init__(self, cache: Any, layer: Any) -> None:
        self._cache, self._layer = cache, layer

    def update(self, latent: Tensor, rotary: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        row = _row(self._layer, latent, rotary)
        if isinstance(self._cache, QuantizedCache):
            kwargs["latent_rank"] = self._layer.kv_lora_rank
        rows, _ = self._cache.update(row, row[..., :0], *args, **kwargs)
        return rows, _latent_of(self._layer, rows)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)


def _cache_whole_rows(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if not is_on(layer):
        return args, kwargs

    def wrapped(value: Any) -> Any:
        return _WholeRows(value, layer) if isinstance(value, Cache) else value

    return tuple(map(wrapped, args)), {name: wrapped(value) for name, value in kwargs.items()}
