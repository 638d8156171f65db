"""`flash_attn.layers.rotary`, in PyTorch's operations. Tables are (positions, rotated columns / 2)."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from anyhead._api.renaming import with_names
from anyhead._api.rotary import checked_rotary, rotated, turned
from anyhead._spec.writes import Rotary

__all__ = [
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]
_NAMES = {"rotary_cos": "cos", "rotary_sin": "sin", "rotary_interleaved": "interleaved"}


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair by a right angle."""
    zeros = x.new_zeros(x.shape[-1] // 2)
    return turned(x, zeros, zeros + 1, interleaved)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """The tables have a row for each token, and may have a batch axis."""
    return turned(x, cos[..., None, :], sin[..., None, :], interleaved)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`x` is (batch, seq, heads, dim), or with `cu_seqlens` (tokens, heads, dim)."""
    turn = _turn(x, cos, sin, interleaved, seqlen_offsets, cu_seqlens, max_seqlen)
    return _InPlace.apply(x, [((), *turn)]) if inplace else rotated(x, *turn)


def _turn(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, offsets: int | Tensor,
    cu_seqlens: Tensor | None = None, max_seqlen: int | None = None,
) -> tuple[Tensor, Rotary]:  # fmt: skip
    """The tokens' positions, and the checked tables."""
    if x.ndim != (4 if cu_seqlens is None else 3):
        raise ValueError(
            f"x has shape {tuple(x.shape)}; make it (batch, seq, heads, dim), or packed (tokens, heads, dim)"
        )
    longest = x.shape[1] if cu_seqlens is None else max_seqlen or 0
    reach = longest + (0 if isinstance(offsets, Tensor) else offsets)
    rotary = with_names(_NAMES, checked_rotary, cos.detach(), sin.detach(), interleaved, x, reach)
    positions = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is not None:
        sequence = torch.searchsorted(cu_seqlens, positions, right=True).clamp(1, len(cu_seqlens) - 1) - 1
        positions = (positions - cu_seqlens[sequence]).where(positions < cu_seqlens[-1], 0)
    if isinstance(offsets, Tensor):
        offsets = offsets[:, None] if cu_seqlens is None else offsets[sequence]
    return positions + offsets, rotary


class _InPlace(torch.autograd.Function):
    """Turns parts of a tensor. Autograd must not see the change, which it refuses for a result of `split`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, parts: list[tuple[Any, Tensor, Rotary]]) -> Tensor:
        ctx.parts = parts
        for part, positions, rotary in parts:
            x.data[part] = rotated(x[part], positions, rotary)
        return x

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        result = gradient.clone()
        for part, positions, rotary in ctx.parts:
            result[part] = rotated(gradient[part], positions, rotary._replace(sin=-rotary.sin))
        return result, None


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary(
    x: Tensor, cos: Tensor, sin: Tensor, seqlen_offsets: int | Tensor = 0, cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None, interleaved: bool = False, inplace: bool = False, conjugate: bool = False,
) -> Tensor:  # fmt: skip
    """That of `flash_attn.ops.triton.rotary`, which programs put within autograd functions of their own."""
    options = interleaved, inplace, seqlen_offsets, cu_seqlens, max_seqlen
    result = apply_rotary_emb(x.data, cos, -sin if conjugate else sin, *options)  # autograd sees no change
    return x if inplace else result


def apply_rotary_emb_qkv_(
    qkv: Tensor, cos: Tensor, sin: Tensor, cos_k: Tensor | None = None, sin_k: Tensor | None = None,
    interleaved: bool = False, seqlen_offsets: int | Tensor = 0, num_heads_q: int | None = None,
) -> Tensor:  # fmt: skip
    """In place. `qkv` is (batch, seq, 3, heads, dim), or has the heads of all three on one axis."""
    parts: list[Any] = [0, 1]
    if qkv.ndim != 5:
        if num_heads_q is None or (qkv.shape[2] - num_heads_q) % 2:
            raise ValueError(f"num_heads_q={num_heads_q} for qkv of shape {tuple(qkv.shape)}; pass Q's heads")
        parts = [slice(num_heads_q), slice(num_heads_q, (qkv.shape[2] + num_heads_q) // 2)]
    of_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    return _on_heads(qkv, zip(parts, ((cos, sin), of_k), strict=True), interleaved, seqlen_offsets)


def _on_heads(
    x: Tensor, parts: Iterable[tuple[Any, tuple[Tensor, Tensor]]], interleaved: bool, offsets: int | Tensor
) -> Tensor:
    turns = [
        ((slice(None), slice(None), part), *_turn(x[:, :, part], *tables, interleaved, offsets))
        for part, tables in parts
    ]
    return _InPlace.apply(x, turns)


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """In place. `kv` is (batch, seq, 2, heads, dim)."""
    return _on_heads(kv, [(0, (cos, sin))], interleaved, seqlen_offsets)


class RotaryEmbedding(nn.Module):
    """With `scale_base`, that of XPos. Subclasses rely on the private names too."""

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self, dim: int, base: float = 10000.0, interleaved: bool = False, scale_base: float | None = None,
        device: Any = None,
    ) -> None:  # fmt: skip
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        decay = None if scale_base is None else (self._shares(device) + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _shares(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return (self.base ** self._shares(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        held = self._cos_cached
        is_usable = held is not None and (held.device, held.dtype) == (device, dtype)
        if is_usable and seqlen <= self._seq_len_cached:
            return
        # Casting the module rounds its buffer, and far positions would magnify that.
        is_exact = self.inv_freq.dtype == torch.float32
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * (self.inv_freq.to(device) if is_exact else self._compute_inv_freq(device))
        tables, gain = torch.stack([angles.cos(), angles.sin()]), positions.new_ones(())
        if self.scale is not None and self.scale_base is not None:
            gain = self.scale.to(positions) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (tables / gain).to(dtype)
        self._cos_cached, self._sin_cached = (tables * gain).to(dtype)
        self._seq_len_cached = seqlen

    def forward(
        self, qkv: Tensor, kv: Tensor | None = None, seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None, num_heads_q: int | None = None,
    ) -> Any:  # fmt: skip
        """In place. With `kv`, the first holds only Q, and both are returned."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("max_seqlen is None, but seqlen_offset is a tensor; pass the longest length")
        of_q = self._cos_cached, self._sin_cached
        of_k = of_q if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *of_q, *of_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *of_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *of_k, self.interleaved, seqlen_offset)
