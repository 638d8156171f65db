"""PyTorch's signature and semantics."""

import sys
from typing import Any

import torch
from torch import Tensor

from anyhead._adapters.sdpa.broadcast import attend_broadcast
from anyhead._adapters.sdpa.nested import attend_nested
from anyhead._adapters.sdpa.sharded import attend_sharded
from anyhead._api import checks
from anyhead._api.dispatch.replay import replayed_untraced
from anyhead._api.dtensor import is_dtensor
from anyhead._api.entry import autocast
from anyhead._api.renaming import with_names
from anyhead._api.torch_ops.library import LIBRARY, is_traced
from anyhead._api.torch_ops.symbolic import fx_leaf
from anyhead._spec.options import Options

_NAMES = {"q": "query", "k": "key", "v": "value", "mask": "attn_mask", "dropout": "dropout_p"}


@fx_leaf
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | Tensor | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A drop-in for `torch.nn.functional.scaled_dot_product_attention`.

    Tensors are (..., heads, length, dim), and their leading axes broadcast. `is_causal` puts the first
    query on the first key. The result's axes lie in memory as PyTorch's would.
    """
    if (traced := is_traced(query)) and torch.jit.is_tracing() and not is_causal_bias(attn_mask):
        return _as_one_call(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if type(dropout_p) is not float or (scale is not None and type(scale) is not float):
        checks.no_gradient(dropout_p=dropout_p)
        dropout_p, scale = _number(dropout_p), _scale(scale)
    arguments = (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    return translate(*arguments) if traced else replayed_untraced(translate, arguments)


def _as_one_call(*arguments: Any) -> Tensor:
    """For `torch.jit.trace`, which would fix each choice that follows the example's shapes and strides."""
    *tensors, dropout_p, is_causal, scale, enable_gqa = arguments
    checks.no_gradient(dropout_p=dropout_p)
    scales = (None, scale) if isinstance(scale, Tensor) else (scale, None)
    return _op(*tensors, _number(dropout_p), bool(is_causal), bool(enable_gqa), *scales)


def _run_op(*arguments: Any) -> Tensor:
    *leading, enable_gqa, scale, scale_tensor = arguments
    leading += [scale if scale_tensor is None else scale_tensor, enable_gqa]
    return scaled_dot_product_attention(*leading)


LIBRARY.define(
    "sdpa(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p, bool is_causal, "
    "bool enable_gqa, float? scale, Tensor? scale_tensor) -> Tensor"
)
LIBRARY.impl("sdpa", _run_op, "CompositeImplicitAutograd")
_op = torch.ops.anyhead.sdpa.default


def _number(value: Any) -> Any:
    is_scalar = isinstance(value, bool) or (isinstance(value, Tensor) and value.numel() == 1)
    return float(value) if is_scalar else value


def _scale(scale: Any) -> Any:
    """A tensor stays one unless it is a constant that the host has at hand."""
    if not isinstance(scale, Tensor):
        return scale
    if scale.is_cpu and not (scale.requires_grad or is_traced(scale)):
        return _number(scale)
    return scale if scale.is_floating_point() else scale.float()


def translate(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | Tensor | None = None,
    enable_gqa: bool = False,
    precision: str | None = None,
) -> Tensor:
    offset: int | None = 0
    if attn_mask is not None and is_causal_bias(attn_mask):
        offset = _offset_of(attn_mask, is_causal, query, key)
        attn_mask, is_causal = None, True
    query, key, value, attn_mask = autocast(query, key, value, attn_mask)
    is_causal, enable_gqa = checks.flag("is_causal", is_causal), checks.flag("enable_gqa", enable_gqa)
    options = Options(
        scale, is_causal, None, offset if is_causal else None, attn_mask, dropout=dropout_p,
        precision=precision,
    )  # fmt: skip
    _check(query, key, value, attn_mask)
    run = attend_nested if query.is_nested else attend_broadcast
    if any(is_dtensor(x) for x in (query, key, value, attn_mask)):
        run = attend_sharded
    return with_names(_NAMES, run, query, key, value, options, enable_gqa)


def _check(query: Any, key: Any, value: Any, mask: Any) -> None:
    for name, x in (("query", query), ("key", key), ("value", value)):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}; pass a torch.Tensor")
        if x.ndim < 2:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; give it at least 2 axes: (length, dim)")
        if x.dtype != query.dtype:
            raise TypeError(f"{name} has dtype {x.dtype} and query {query.dtype}; convert them to one dtype")
        if x.layout != query.layout or (x.is_nested and x.layout != torch.jagged):
            kind = f"{'a nested' if x.is_nested else 'a'} tensor of layout {x.layout}"
            raise TypeError(f"{name} is {kind}; make all three dense, or all three torch.jagged")
    if mask is not None and not isinstance(mask, Tensor):
        raise TypeError(f"attn_mask is a {type(mask).__name__}; pass a torch.Tensor")
    if key.shape[-1] != query.shape[-1]:
        raise ValueError(f"key has head size {key.shape[-1]} and query {query.shape[-1]}; make them equal")
    if not key.is_nested and key.shape[-2] != value.shape[-2]:
        raise ValueError(f"key has length {key.shape[-2]} and value {value.shape[-2]}; make them equal")


def is_causal_bias(mask: Any) -> bool:
    # Its module is slow to import, and whoever holds one has done so.
    return type(mask) is not Tensor and isinstance(
        mask, getattr(sys.modules.get("torch.nn.attention.bias"), "CausalBias", ())
    )


def _offset_of(bias: Any, is_causal: bool, query: Tensor, key: Tensor) -> int | None:
    if is_causal:
        raise ValueError("is_causal=True, but attn_mask is a CausalBias, which is causal already; pass False")
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return 0
    if (bias.seq_len_q, bias.seq_len_kv) != (query.shape[-2], key.shape[-2]):
        raise ValueError(
            f"attn_mask is a CausalBias for {bias.seq_len_q} queries and {bias.seq_len_kv} keys; "
            f"make it for {query.shape[-2]} and {key.shape[-2]}"
        )
    return None
