"""The attention that a program finds in `xformers.ops` and in its `fmha`."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, unbind

from anyhead._adapters.xformers.biases import (
    AttentionBias,
    BlockDiagonalMask,
    LowerTriangularMask,
    options_of,
)
from anyhead._api import checks
from anyhead._api.attention import attention, varlen_attention
from anyhead._api.renaming import with_names

__all__ = [
    "AttentionBias",
    "AttentionOp",
    "AttentionOpBase",
    "BlockDiagonalMask",
    "LowerTriangularMask",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
    "cutlass",
    "flash",
    "index_select_cat",
    "memory_efficient_attention",
    "memory_efficient_attention_forward",
    "memory_efficient_attention_forward_requires_grad",
    "scaled_index_add",
    "unbind",
]
_NAMES = {"q": "query", "k": "key", "v": "value", "mask": "attn_bias", "dropout": "p"}


class AttentionOpBase:
    """Names one of xformers' kernels. They all have one result, so anyhead's planner chooses as always."""

    SUPPORTED_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


AttentionOp = tuple[type[AttentionOpBase] | None, type[AttentionOpBase] | None]
MemoryEfficientAttentionCutlassOp = MemoryEfficientAttentionFlashAttentionOp = (AttentionOpBase,) * 2
cutlass = flash = SimpleNamespace(FwOp=AttentionOpBase, BwOp=AttentionOpBase)


def memory_efficient_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_bias: Any = None, p: float = 0.0,
    scale: float | None = None, *, op: Any = None, output_dtype: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    """Tensors are (batch, seq, dim), (batch, seq, heads, dim), or (batch, seq, groups, heads, dim)."""
    return _attend(query, key, value, attn_bias, output_dtype, {"dropout": p, "scale": scale})[0]


def memory_efficient_attention_forward(*arguments: Any, **options: Any) -> Tensor:
    with torch.no_grad():
        return memory_efficient_attention(*arguments, **options)


def memory_efficient_attention_forward_requires_grad(
    query: Tensor, key: Tensor, value: Tensor, attn_bias: Any = None, p: float = 0.0,
    scale: float | None = None, *, op: Any = None, output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """With lse, as (batch, [groups,] heads, seq)."""
    options = {"dropout": p, "scale": scale, "return_lse": True}
    with torch.no_grad():
        out, lse = _attend(query, key, value, attn_bias, output_dtype, options)
    return out, lse.view(len(query), *query.shape[2:-1] or (1,), query.shape[1])


def index_select_cat(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    """DINOv2 and its kin pack their crops only where they find this and the next."""
    return torch.cat([source[index].flatten() for source, index in zip(sources, indices, strict=True)])


def scaled_index_add(
    input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None = None, alpha: float = 1.0
) -> Tensor:
    """In place."""
    return input.index_add_(
        0, index, (source if scaling is None else source * scaling).to(input.dtype), alpha=alpha
    )


def _attend(
    query: Tensor, key: Tensor, value: Tensor, bias: Any, dtype: torch.dtype | None, options: dict[str, Any]
) -> tuple[Tensor, Any]:
    for name, x in (("query", query), ("key", key), ("value", value)):
        checks.tensor(name, x, dtypes=checks.FLOATS)
        if x.ndim not in (3, 4, 5) or x.ndim != query.ndim:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}; make all three (batch, seq, [[groups,] heads,] dim)"
            )
    is_shared = query.ndim > 3 and all(x.shape[-2] == 1 or x.stride(-2) == 0 for x in (key, value))
    if is_shared and not (torch.is_grad_enabled() and (key.requires_grad or value.requires_grad)):
        key, value = key[..., :1, :], value[..., :1, :]  # that is how a caller says GQA
    q, k, v = (x[:, :, None] if x.ndim == 3 else x.flatten(2, -2) for x in (query, key, value))
    options = options | _hiding(bias, query, key)
    if "cu_seqlens_q" not in options:
        result = with_names(_NAMES, attention, q, k, v, **options)
    else:
        tokens = [(x.shape[0], x.shape[1]) for x in (q, k)]
        covered = [(1, x.seqstart_py[-1]) for x in (bias.q_seqinfo, bias.k_seqinfo)]
        if tokens != covered:
            raise ValueError(
                f"attn_bias is for queries and keys of {covered}, not {tokens}; make it for those"
            )
        result = with_names(_NAMES, varlen_attention, q[0], k[0], v[0], **options)
    out, lse = result if isinstance(result, tuple) else (result, None)
    return out.view(*query.shape[:-1], value.shape[-1]).to(dtype or out.dtype), lse


def _hiding(bias: Any, query: Tensor, key: Tensor) -> dict[str, Any]:
    if bias is None:
        return {}
    options = options_of(bias, query.device)
    if options is None and hasattr(bias, "materialize"):
        return {
            "mask": bias.materialize((query.shape[1], key.shape[1]), dtype=query.dtype, device=query.device)
        }
    options = {"mask": bias} if options is None else options
    if (mask := options["mask"]) is not None:
        checks.tensor(
            "attn_bias", mask, dtypes=checks.FLOATS, fix="pass an additive mask, or an AttentionBias"
        )
        if query.ndim == mask.ndim == 3:
            options["mask"] = mask[:, None]
        elif query.ndim == 5:
            options["mask"] = mask.expand(len(query), *query.shape[2:4], -1, -1).flatten(1, 2)
    return options
