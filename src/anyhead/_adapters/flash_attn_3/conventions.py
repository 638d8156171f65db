"""What version 3 has beyond version 2: a second part of the queries, scales for fp8, and chunks."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from anyhead._adapters.flash_attn.conventions import NAMES, WindowSize, in_pages, score_options
from anyhead._api import checks
from anyhead._api.attention import attention, varlen_attention
from anyhead._api.checks.options import sum_dtype
from anyhead._api.dispatch.modes import in_mode, untraced_mode
from anyhead._api.entry import widened
from anyhead._api.renaming import with_names

_NAMES = NAMES | {"kv_lens": "cache_seqlens", "block_table": "page_table"}
_DESCALES = ("q_descale", "k_descale", "v_descale")


@dataclass
class Extras:
    qv: Tensor | None
    descales: tuple[Tensor | None, ...]  # each (batch, KV heads)
    attention_chunk: int
    sm_margin: int

    def __post_init__(self) -> None:
        checks.integer("attention_chunk", self.attention_chunk, 0)
        checks.integer("sm_margin", self.sm_margin, 0)

    def given(self) -> list[str]:
        """Those that bear on the result."""
        values = (self.qv, *self.descales, self.attention_chunk or None)
        return [
            name
            for name, x in zip(("qv", *_DESCALES, "attention_chunk"), values, strict=True)
            if x is not None
        ]

    def sparing(self) -> Any:
        if not self.sm_margin or torch.compiler.is_compiling():
            return nullcontext()
        return in_mode(untraced_mode()._replace(spare_processors=self.sm_margin))


def options_of(
    softmax_scale: float | None, causal: bool, window_size: WindowSize, softcap: float, return_lse: bool,
    num_splits: int = 1, pack_gqa: bool | None = None, deterministic: bool = False,
) -> dict[str, Any]:  # fmt: skip
    """The last three have no bearing on the result: the planner chooses, and each pass is repeatable."""
    checks.integer("num_splits", num_splits, -1)
    checks.flags(pack_gqa=False if pack_gqa is None else pack_gqa, deterministic=deterministic)
    return score_options(softmax_scale, causal, window_size, softcap, None) | {"return_lse": return_lse}


def attend(
    q: Tensor, k: Tensor, v: Tensor, extras: Extras, options: dict[str, Any], table: Tensor | None = None,
    starts: tuple[Tensor, Tensor | None] | None = None, per_sequence: int = 1,
) -> Any:  # fmt: skip
    """With `starts` the queries are packed; `per_sequence` of those sequences share each row of scales."""
    queries, gain = widened(q, None), None
    checks.tensor("q", queries, dtypes=checks.FLOATS)
    parts = [queries] if extras.qv is None else [queries, widened(extras.qv, None)]
    if any(x is not None for x in extras.descales):
        factor = partial(_for_each_row, queries, k.shape[-2], starts, per_sequence)
        of_q, of_k, gain = map(factor, _DESCALES, extras.descales)
        parts = [(x * (of_q * own)).to(x.dtype) for x, own in zip(parts, (of_k, gain), strict=False)]
    if extras.qv is not None:
        checks.shape("qv", extras.qv, "like q, with v's head size", (*q.shape[:-1], v.shape[-1]))
        k = _side_by_side(v, k)
        parts, v = [torch.cat(parts[::-1], -1)], k[..., : v.shape[-1]]
    if size := extras.attention_chunk:
        sides = options["window"] or (None, None)
        window = tuple(size - 1 if side is None else min(side, size - 1) for side in sides)
        options = options | {"window": window, "score_mod": _within_chunks(size)}
    keys, values = (
        x if table is None else with_names(_NAMES, in_pages, name, x, table)
        for name, x in (("k_cache", k), ("v_cache", v))
    )
    function: Callable[..., Any] = attention if starts is None else varlen_attention
    with extras.sparing():
        result = with_names(_NAMES, function, parts[0], keys, values, *starts or (), **options)
    if gain is None:
        return result
    out, *lse = result if options["return_lse"] else (result,)
    out = (out * gain).to(out.dtype)
    return (out, *lse) if lse else out


def _for_each_row(
    q: Tensor,
    kv_heads: int,
    starts: tuple[Tensor, Any] | None,
    per_sequence: int,
    name: str,
    scales: Tensor | None,
) -> Tensor:
    if scales is None:
        return q.new_ones(1, dtype=sum_dtype(q))
    batch = len(q) if starts is None else (len(starts[0]) - 1) // per_sequence
    checks.tensor(name, scales, dtypes=checks.FLOATS, device=q.device)
    checks.shape(name, scales, "(batch, kv_heads)", (batch, kv_heads))
    of_heads = scales.to(sum_dtype(q)).repeat_interleave(q.shape[-2] // kv_heads, 1)[..., None]
    if starts is None:
        return of_heads[:, None]
    sequence = torch.searchsorted(starts[0], torch.arange(len(q), device=q.device), right=True) - 1
    return of_heads[(sequence // per_sequence).clamp(0, batch - 1)]


def _side_by_side(v: Tensor, k: Tensor) -> Tensor:
    """A latent cache usually has them so already, and is then not copied."""
    is_view = (
        not (torch.compiler.is_compiling() or k.requires_grad or v.requires_grad)
        and (k.dtype, k.shape[:-1], k.stride(), k.stride(-1)) == (v.dtype, v.shape[:-1], v.stride(), 1)
        and k.untyped_storage() is v.untyped_storage()
        and k.storage_offset() == v.storage_offset() + v.shape[-1]
    )
    if is_view:
        return v.as_strided((*v.shape[:-1], v.shape[-1] + k.shape[-1]), v.stride())
    return torch.cat([v, k], -1)


def _within_chunks(size: int) -> Callable[..., Tensor]:
    def score_mod(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return torch.where(query // size == key // size, score, -math.inf)

    return score_mod
