"""PyTorch's signature and semantics."""

import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from anyhead._api import checks
from anyhead._api.entry import attend, autocast
from anyhead._api.mods.tracing import is_block_mask
from anyhead._api.renaming import with_names
from anyhead._spec.formats import FP8_DTYPES
from anyhead._spec.options import Options

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask

_NAMES = {"q": "query", "k": "key", "v": "value", "mask": "block_mask"}


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: "BlockMask | None" = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: "AuxRequest | None" = None,
) -> Any:
    """A drop-in for `torch.nn.attention.flex_attention.flex_attention`, which needs no `torch.compile`.

    Tensors are (batch, heads, length, dim), and the first query has index 0. `kernel_options` tune PyTorch's
    kernels, so here they only bring a warning.
    """
    query, key, value = autocast(query, key, value)
    _check_operands(query, key, value, checks.flag("enable_gqa", enable_gqa))
    wants_lse, wants_max = _wanted(checks.flag("return_lse", return_lse), return_aux)
    if block_mask is not None and not is_block_mask(block_mask):
        raise TypeError(f"block_mask is a {type(block_mask).__name__}; make one with create_block_mask")
    if block_mask is not None and block_mask.seq_lengths[0] != query.shape[2]:
        raise ValueError(
            f"block_mask was made for {block_mask.seq_lengths[0]} queries, but there are {query.shape[2]}; "
            "make it for those"
        )
    if kernel_options and not torch.compiler.is_dynamo_compiling():
        warnings.warn(
            f"kernel_options={kernel_options} has no effect: anyhead plans its own tiles", stacklevel=2
        )
    if key.shape[0] == value.shape[0] == 1 != query.shape[0]:
        key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (key, value))
    options = Options(
        scale,
        q_offset=0,
        mask=block_mask,
        return_lse=wants_lse,
        return_max_logit=wants_max,
        score_mod=score_mod,
    )
    out, lse = with_names(_NAMES, attend, *(x.transpose(1, 2) for x in (query, key, value)), options)
    out = _laid_out_like(query, out.transpose(1, 2))
    if return_aux is None:
        return (out, lse) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput

    if lse is None or not wants_max:
        return out, AuxOutput(lse, None)
    return out, AuxOutput(lse[0] if wants_lse else None, lse[1].detach())


def _check_operands(query: Any, key: Any, value: Any, enable_gqa: bool) -> None:
    checks.tensor("query", query, dtypes=checks.FLOATS)
    for name, x in (("query", query), ("key", key), ("value", value)):
        checks.tensor(name, x, dtypes=(query.dtype, *FP8_DTYPES), fix=f"convert it to {query.dtype}")
        checks.axes(name, x.shape, "batch", "heads", "length", "dim")
    if key.shape[1] != query.shape[1] and not enable_gqa:
        raise ValueError(f"key has {key.shape[1]} heads and query {query.shape[1]}; pass enable_gqa=True")


def _wanted(return_lse: bool, request: Any) -> tuple[bool, bool]:
    """Whether lse is, and whether the largest scores are."""
    if request is None:
        return return_lse, False
    if not hasattr(request, "max_scores"):
        raise TypeError(f"return_aux={request!r} is no AuxRequest; pass one, such as AuxRequest(lse=True)")
    if return_lse:
        raise ValueError("return_lse=True, but return_aux is given too; ask that for lse")
    return request.lse, request.max_scores


def _laid_out_like(query: Tensor, out: Tensor) -> Tensor:
    """Callers view the result as they would PyTorch's. The kernels write the heads innermost."""
    return out if query.stride(1) < query.stride(2) and not query.is_contiguous() else out.contiguous()
