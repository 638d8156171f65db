"""All that a program finds in `flash_attn_interface`. With lse, each function gives `(out, lse)`."""

from typing import Any

import torch
from torch import Tensor

from anyhead._adapters.flash_attn import interface as version_2
from anyhead._adapters.flash_attn.conventions import WindowSize, unpacked, varlen_options
from anyhead._adapters.flash_attn.kvcache import table_for
from anyhead._adapters.flash_attn_3.conventions import Extras, attend, options_of
from anyhead._api import checks
from anyhead._api.checks.options import per_sequence
from anyhead._api.merge import merge
from anyhead._api.renaming import with_names

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None = None, causal: bool = False,
    qv: Tensor | None = None, q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, window_size: WindowSize = (-1, -1), attention_chunk: int = 0,
    softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None, deterministic: bool = False,
    sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    hints = num_splits, pack_gqa, deterministic
    options = options_of(softmax_scale, causal, window_size, softcap, return_attn_probs, *hints)
    return attend(q, k, v, Extras(qv, (q_descale, k_descale, v_descale), attention_chunk, sm_margin), options)


def flash_attn_qkvpacked_func(
    qkv: Tensor, softmax_scale: float | None = None, causal: bool = False, q_descale: Tensor | None = None,
    k_descale: Tensor | None = None, v_descale: Tensor | None = None, window_size: WindowSize = (-1, -1),
    attention_chunk: int = 0, softcap: float = 0.0, deterministic: bool = False,
    num_heads_q: int | None = None, sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """With `num_heads_q`, the heads of all three may lie on one axis."""
    if num_heads_q is None or qkv.ndim == 5:
        q, k, v = unpacked("qkv", qkv, 3, "batch", "seq")
    else:
        q, (k, v) = qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q:].chunk(2, 2)
    options = options_of(
        softmax_scale, causal, window_size, softcap, return_attn_probs, 1, None, deterministic
    )
    return attend(
        q, k, v, Extras(None, (q_descale, k_descale, v_descale), attention_chunk, sm_margin), options
    )


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, seqused_q: Tensor | None = None, seqused_k: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, qv: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None, v_descale: Tensor | None = None,
    window_size: WindowSize = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0, num_splits: int = 1,
    pack_gqa: bool | None = None, deterministic: bool = False, sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    """A query past `seqused_q` gets 0."""
    hints = num_splits, pack_gqa, deterministic
    options = options_of(softmax_scale, causal, window_size, softcap, return_attn_probs, *hints)
    options |= varlen_options(max_seqlen_q, max_seqlen_k)
    extras = Extras(qv, (q_descale, k_descale, v_descale), attention_chunk, sm_margin)
    for name, used in (("seqused_q", seqused_q), ("seqused_k", seqused_k)):
        per_sequence(name, used, len(cu_seqlens_q) - 1, q.device)
    if seqused_q is None:
        return attend(q, k, v, extras, options | {"kv_lens": seqused_k}, starts=(cu_seqlens_q, cu_seqlens_k))
    # The unused queries of each sequence become one more, which has no keys.
    q_starts = _in_turns(cu_seqlens_q, torch.minimum(cu_seqlens_q[:-1] + seqused_q, cu_seqlens_q[1:]))
    options["kv_lens"] = None if seqused_k is None else torch.stack([seqused_k, seqused_k * 0], 1).flatten()
    return attend(q, k, v, extras, options, None, (q_starts, _in_turns(cu_seqlens_k, cu_seqlens_k[1:])), 2)


def _in_turns(starts: Tensor, between: Tensor) -> Tensor:
    return torch.cat([torch.stack([starts[:-1], between], 1).flatten(), starts[-1:]])


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    qv: Tensor | None = None, rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None, cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None, page_table: Tensor | None = None, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None, max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None, q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, softmax_scale: float | None = None, causal: bool = False,
    window_size: WindowSize = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0,
    rotary_interleaved: bool = True, scheduler_metadata: Tensor | None = None, num_splits: int = 0,
    pack_gqa: bool | None = None, sm_margin: int = 0, return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    """`cu_seqlens_k_new` bears only on new keys, and `scheduler_metadata` on no result."""
    options = options_of(
        softmax_scale, causal, window_size, softcap, return_softmax_lse, num_splits, pack_gqa
    )
    extras = Extras(qv, (q_descale, k_descale, v_descale), attention_chunk, sm_margin)
    packed = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k_new": None if k is None else cu_seqlens_k_new}
    of_version_3 = extras.given() + [name for name, x in packed.items() if x is not None]
    if rotary_seqlens is not None:
        raise NotImplementedError(
            "rotary_seqlens is given, but cache_seqlens are the positions; rotate first"
        )
    if not of_version_3 and q.dtype in checks.FLOATS:
        with extras.sparing():
            return with_names(
                {"block_table": "page_table"}, version_2.flash_attn_with_kvcache, q, k_cache, v_cache, k, v,
                rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx, cache_leftpad, page_table,
                softmax_scale, causal, window_size, softcap, rotary_interleaved,
                return_softmax_lse=return_softmax_lse,
            )  # fmt: skip
    others = {
        "k": k,
        "v": v,
        "rotary_cos": rotary_cos,
        "rotary_sin": rotary_sin,
        "cache_leftpad": cache_leftpad,
    }
    for name in (name for name, x in others.items() if x is not None):
        beside = of_version_3[0] if of_version_3 else f"q in {q.dtype}"
        raise NotImplementedError(f"{name} is given beside {beside}; prepare the cache before the call")
    batch = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    table = table_for(batch, q.device, cache_batch_idx, page_table)
    if table is None:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    if not isinstance(cache_seqlens, Tensor):
        room = k_cache.shape[1] * (1 if table is None else table.shape[1])
        length = room if cache_seqlens is None else checks.integer("cache_seqlens", cache_seqlens, 0, room)
        cache_seqlens = torch.full((batch,), length, dtype=torch.int32, device=q.device)
    options |= {"kv_lens": cache_seqlens} | (
        {} if cu_seqlens_q is None else varlen_options(max_seqlen_q, None)
    )
    with torch.no_grad():
        starts = None if cu_seqlens_q is None else (cu_seqlens_q, None)
        return attend(q, k_cache, v_cache, extras, options, table, starts)


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """The parts are (splits, batch, seq, heads, dim) and (splits, batch, seq, heads)."""
    merged, lse = merge(out_partial.unbind(), lse_partial.mT.unbind())
    return merged.to(out_dtype or merged.dtype) if out is None else out.copy_(merged), lse.mT


def get_scheduler_metadata(
    batch_size: int, max_seqlen_q: int, max_seqlen_k: int, num_heads_q: int, num_heads_kv: int, headdim: int,
    cache_seqlens: Tensor, *more_sizes: Any, **options: Any,
) -> Tensor:  # fmt: skip
    """It is empty, since anyhead schedules within each call."""
    return cache_seqlens.new_empty(0)
