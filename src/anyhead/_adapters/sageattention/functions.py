"""All that a program finds in `sageattention`. `is_causal` puts the first query on the first key."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from anyhead._adapters.flash_attn.conventions import varlen_options
from anyhead._api import checks
from anyhead._api.attention import attention, varlen_attention
from anyhead._api.dispatch.modes import current_mode
from anyhead._api.renaming import with_names

__all__ = [
    "sageattn",
    "sageattn_qk_int8_pv_fp8_cuda",
    "sageattn_qk_int8_pv_fp8_cuda_sm90",
    "sageattn_qk_int8_pv_fp16_cuda",
    "sageattn_qk_int8_pv_fp16_triton",
    "sageattn_varlen",
]

# Below these, 16 bits are as fast.
_FEWEST_TOKENS, _LEAST_HEAD = 4096, 128
# How SageAttention quantises and sums, and one of SDPA's that only permits what the shapes say.
_WITHOUT_BEARING = (
    "qk_quant_gran",
    "pv_accum_dtype",
    "quantization_backend",
    "smooth_k",
    "smooth_v",
    "enable_gqa",
)
_OF_SDPA = {"attn_mask": "mask", "dropout_p": "dropout", "scale": "scale"}  # programs put these in its place
_NAMES = {"scale": "sm_scale", "causal": "is_causal", "mask": "attn_mask", "dropout": "dropout_p"}


def sageattn(
    q: Tensor, k: Tensor, v: Tensor, tensor_layout: str = "HND", is_causal: bool = False,
    sm_scale: float | None = None, return_lse: bool = False, **kwargs: Any,
) -> Any:  # fmt: skip
    """It multiplies in 8 bits where that is faster."""
    return _attend(
        True, q, k, v, tensor_layout, is_causal, sm_scale=sm_scale, return_lse=return_lse, **kwargs
    )


def _attend(
    allows_fp8: bool, q: Tensor, k: Tensor, v: Tensor, tensor_layout: str = "HND", is_causal: bool = False,
    *, sm_scale: float | None = None, return_lse: bool = False, **kwargs: Any,
) -> Any:  # fmt: skip
    if tensor_layout not in ("HND", "NHD"):
        raise ValueError(f"tensor_layout={tensor_layout!r} is unknown; use 'HND' or 'NHD'")
    for name, x in (("q", q), ("k", k), ("v", v)):
        checks.tensor(name, x, dtypes=checks.FLOATS)
        checks.axes(
            name, x.shape, "batch", *(("heads", "seq") if tensor_layout == "HND" else ("seq", "heads")), "dim"
        )
    if tensor_layout == "HND":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    options = _options(is_causal, sm_scale, kwargs) | {"return_lse": return_lse}
    if allows_fp8 and _gains_from_8_bits(q, k, v, min(q.shape[1], k.shape[1]), options):
        options["precision"] = "8bit"
    result = with_names(_NAMES, attention, q, k, v, **options)
    if tensor_layout == "NHD":
        return result
    out = (result[0] if return_lse else result).transpose(1, 2).contiguous()  # callers view it
    return (out, result[1]) if return_lse else out


sageattn_qk_int8_pv_fp8_cuda = sageattn_qk_int8_pv_fp8_cuda_sm90 = partial(_attend, True)
sageattn_qk_int8_pv_fp16_cuda = sageattn_qk_int8_pv_fp16_triton = partial(_attend, False)


def sageattn_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, is_causal: bool = False, sm_scale: float | None = None, smooth_k: bool = True,
    **kwargs: Any,
) -> Tensor:  # fmt: skip
    """SageAttention's has P·V in 16 bits, so this has both products so."""
    options = _options(is_causal, sm_scale, kwargs) | varlen_options(max_seqlen_q, max_seqlen_k)
    return with_names(_NAMES, varlen_attention, q, k, v, cu_seqlens_q.int(), cu_seqlens_k.int(), **options)


def _options(is_causal: bool, sm_scale: float | None, others: dict[str, Any]) -> dict[str, Any]:
    options = {"causal": is_causal, "q_offset": 0 if is_causal else None, "scale": sm_scale}
    for name, value in others.items():
        if name not in (*_OF_SDPA, *_WITHOUT_BEARING) or (name == "scale" and None not in (value, sm_scale)):
            raise TypeError(f"{name}={value!r} has no meaning for this call of SageAttention; leave it out")
        if name in _OF_SDPA and value is not None:
            options[_OF_SDPA[name]] = value
    return options


def _gains_from_8_bits(q: Tensor, k: Tensor, v: Tensor, tokens: int, options: dict[str, Any]) -> bool:
    learns = torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in (q, k, v, options.get("mask"))
    )
    is_barred = learns or options.get("dropout") or current_mode().batch_invariant
    return tokens >= _FEWEST_TOKENS and q.shape[-1] >= _LEAST_HEAD and not is_barred
