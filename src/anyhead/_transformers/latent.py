"""Latent attention on the compressed cache.

A layer would expand each cached latent into a key and a value for every head. Here that projection moves
to the queries and to the result, so that all heads attend over one row: the latent, then its rotary part.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from anyhead._spec.call import MAX_HEAD_DIM
from anyhead._transformers.names import runs_on_anyhead


def layers_of(model: nn.Module, required: bool) -> list[Any]:
    layers = [
        module for module in model.modules() if hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj")
    ]
    layers = [layer for layer in layers if _width(layer) <= MAX_HEAD_DIM]  # a wider one stays expanded
    if required and not layers:
        name = type(model).__name__
        raise ValueError(f"latent=True, but {name} has no latent attention up to {MAX_HEAD_DIM}; pass False")
    for layer in layers if required else ():
        _projections(layer)
    return layers


def switch(layer: Any, on: bool) -> None:
    if on and "expand_kv" not in vars(layer):
        layer.expand_kv = partial(_keep_compressed, layer)
        layer.register_forward_pre_hook(_cache_whole_rows, with_kwargs=True)
    layer.anyhead_latent = on


def is_on(layer: Any) -> bool:
    return vars(layer).get("anyhead_latent", False) and runs_on_anyhead(layer.config)


def absorbed(layer: Any, query: Tensor) -> Tensor:
    content, rotary = query[..., : layer.qk_nope_head_dim], query[..., layer.qk_nope_head_dim :]
    in_latent = torch.einsum("bhqn,hnr->bqhr", content, _projections(layer)[0])
    return torch.cat([in_latent, rotary.transpose(1, 2).to(in_latent.dtype)], -1).transpose(1, 2)


def expanded(layer: Any, out: Tensor) -> Tensor:
    return torch.einsum("bqhr,hvr->bqhv", out, _projections(layer)[1]).contiguous()


def _projections(layer: Any) -> tuple[Tensor, Tensor]:
    """From the latent to each head's key and value, as (heads, dim, rank)."""
    linear = layer.kv_b_proj
    if type(linear) is not nn.Linear or linear.bias is not None:
        raise ValueError(
            f"latent=True needs the weights of kv_b_proj, which is a {type(linear).__name__}; "
            "merge its adapter, keep it unquantised, or pass False"
        )
    weight = linear.weight.unflatten(0, (-1, layer.qk_nope_head_dim + layer.v_head_dim))
    return weight[:, : layer.qk_nope_head_dim], weight[:, layer.qk_nope_head_dim :]


def _width(layer: Any) -> int:
    return int(layer.kv_lora_rank + layer.qk_rope_head_dim)


def _row(layer: Any, latent: Any, rotary: Any) -> Any:
    """Layers expand and cache in either order, so the row may be whole already."""
    return latent if latent.shape[-1] == _width(layer) else torch.cat([latent, rotary.to(latent.dtype)], -1)


def _keep_compressed(layer: Any, latent: Any, rotary: Any) -> tuple[Any, Any]:
    if not is_on(layer):
        return type(layer).expand_kv(layer, latent, rotary)
    row = _row(layer, latent, rotary)
    return row, row[..., : layer.kv_lora_rank]


class _WholeRows:
    """Stands before a cache, and stores each row as a key, with a value of no width."""

    def __init__(self, cache: Any, layer: Any) -> None:
        self._cache, self._layer = cache, layer

    def update(self, latent: Tensor, rotary: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        row = _row(self._layer, latent, rotary)
        rows, _ = self._cache.update(row, row[..., :0], *args, **kwargs)
        return rows, rows[..., : self._layer.kv_lora_rank]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)


def _cache_whole_rows(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    if not is_on(layer):
        return args, kwargs

    def wrapped(value: Any) -> Any:
        return _WholeRows(value, layer) if isinstance(value, Cache) else value

    return tuple(map(wrapped, args)), {name: wrapped(value) for name, value in kwargs.items()}
