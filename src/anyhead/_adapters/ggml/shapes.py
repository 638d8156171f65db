"""Checks the arguments in ggml's shapes, and describes them as a Call."""

from dataclasses import replace

import torch
from torch import Tensor

from anyhead._api import checks
from anyhead._api.checks.call import checked_call
from anyhead._api.paged import Paged
from anyhead._api.quantized import Quantized
from anyhead._spec.call import MAX_SELECTING_QUERIES, Call
from anyhead._spec.options import Options
from anyhead._spec.score_options import ScoreOptions


def ggml_call(
    q: Tensor,
    k: Tensor | Quantized,
    v: Tensor | Quantized,
    mask: Tensor | None,
    scale: float,
    max_bias: float,
    logit_softcap: float,
    sinks: Tensor | None,
    n_kv_max: int,
    kv_rows: Tensor | None,
) -> Call:
    checks.tensor("q", q, dtypes=checks.FLOATS[:-1])
    checks.axes("q", q.shape, "batch", "heads", "q_len", "head_dim")
    max_bias = checks.finite_number("max_bias", max_bias)
    if not 0 <= max_bias <= 100:  # beyond that a slope underflows, and 0 × -inf is NaN
        raise ValueError(f"max_bias={max_bias} is out of range; pass 0 for no ALiBi, or up to 100")
    n_kv_max = checks.integer("n_kv_max", n_kv_max, 0)
    if kv_rows is not None:
        checks.indices("kv_rows", kv_rows, q.device)
        checks.shape(
            "kv_rows", kv_rows, "(batch, kv_len)", (len(q), kv_rows.shape[-1] if kv_rows.ndim else 1)
        )
    softcap = abs(checks.finite_number("logit_softcap", logit_softcap)) or None  # tanh is odd
    options = Options(scale=checks.finite_number("scale", scale), sinks=sinks, score=ScoreOptions(softcap))
    keys, values = _tokens_first("k", k, kv_rows), _tokens_first("v", v, kv_rows)
    if k.shape[:3] != v.shape[:3]:
        raise ValueError(
            f"k has shape {tuple(k.shape)} and v {tuple(v.shape)}; make the first three axes agree"
        )
    call = checked_call(q.float().transpose(1, 2), keys, values, options)

    if mask is not None:
        _check_mask(mask, q, call.k.length)
    elif max_bias or n_kv_max or kv_rows is not None:
        name = f"max_bias={max_bias}" if max_bias else f"n_kv_max={n_kv_max}" if n_kv_max else "kv_rows"
        raise ValueError(f"mask is None, but {name} needs one; pass the mask")
    stored = {call.k.format.dtype, call.v.format.dtype}
    lists_keys = n_kv_max < call.k.length and q.shape[2] <= MAX_SELECTING_QUERIES and not call.batch_invariant
    return replace(
        call,
        product_dtype=next((t for t in (torch.float32, torch.bfloat16) if t in stored), torch.float16),
        mask=mask,
        mask_gains=_alibi_slopes(q.shape[1], max_bias, q.device) if max_bias else None,
        max_visible=n_kv_max if lists_keys else 0,
    )


def _tokens_first(name: str, x: Tensor | Quantized, kv_rows: Tensor | None) -> Tensor | Quantized | Paged:
    if not isinstance(x, Tensor | Quantized):
        raise TypeError(f"{name} is a {type(x).__name__}; pass a tensor or a Quantized")
    checks.axes(name, x.shape, "batch", "kv_heads", "kv_len", "dim")
    if kv_rows is not None and x.shape[0] != 1:
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}; with kv_rows make it one pool: (1, kv_heads, rows, dim)"
        )
    order = (0, 2, 1, 3) if kv_rows is None else (2, 0, 1, 3)  # a pool is pages of one token
    moved: Tensor | Quantized
    if isinstance(x, Tensor):
        moved = x.permute(order)
    elif x.scale is not None and x.scale.ndim > 1:
        scales = x.scale.expand(x.shape[:3]).permute(order[:3])
        moved = Quantized(x.data.permute(order), x.format, scales)
    elif x.scale is None or x.scale.numel() == 1:
        moved = Quantized(x.data.permute(order), x.format, x.scale)
    else:
        raise ValueError(
            f"{name} has {x.scale.numel()} scales, which here would follow the tokens; give it one"
        )
    return moved if kv_rows is None else Paged(moved, kv_rows)


def _check_mask(mask: Tensor, q: Tensor, kv_len: int) -> None:
    checks.tensor("mask", mask, dtypes=checks.FLOATS[:-1], device=q.device)
    checks.axes("mask", mask.shape, "batches", "heads", "q_len", "kv_len")
    batch, heads, q_len, _ = q.shape
    divides = all(size and not whole % size for size, whole in ((len(mask), batch), (mask.shape[1], heads)))
    if q.numel() and (not divides or mask.shape[2:] != (q_len, kv_len)):
        raise ValueError(
            f"mask has shape {tuple(mask.shape)}; make it (a divisor of {batch}, a divisor of {heads}, "
            f"{q_len}, {kv_len})"
        )


def _alibi_slopes(heads: int, max_bias: float, device: torch.device) -> Tensor:
    """A geometric series for a power of two of the heads; the rest fall between its terms."""
    whole = 1 << max(heads.bit_length() - 1, 0)
    head = torch.arange(heads, dtype=torch.float32, device=device)
    return torch.exp2(torch.where(head < whole, head + 1, head - whole + 0.5) * (-max_bias / whole))
