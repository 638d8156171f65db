"""`xformers.ops.fmha.attn_bias`: masks that are described, and not stored."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from anyhead._spec.target import best_device

__all__ = [
    "AttentionBias",
    "BlockDiagonalCausalFromBottomRightMask",
    "BlockDiagonalCausalLocalAttentionFromBottomRightMask",
    "BlockDiagonalCausalLocalAttentionMask",
    "BlockDiagonalCausalMask",
    "BlockDiagonalCausalWithOffsetPaddedKeysMask",
    "BlockDiagonalMask",
    "BlockDiagonalPaddedKeysMask",
    "LocalAttentionFromBottomRightMask",
    "LowerTriangularFromBottomRightLocalAttentionMask",
    "LowerTriangularFromBottomRightMask",
    "LowerTriangularMask",
    "LowerTriangularMaskWithTensorBias",
]

_FROM_THE_TOP, _FROM_THE_BOTTOM = {"causal": True, "q_offset": 0}, {"causal": True}
# By name, so that the classes of an installed xformers count too.
_CAUSALITY: dict[str, dict[str, Any]] = {
    "LowerTriangularMask": _FROM_THE_TOP,
    "LowerTriangularMaskWithTensorBias": _FROM_THE_TOP,
    "LowerTriangularFromBottomRightMask": _FROM_THE_BOTTOM,
    "LowerTriangularFromBottomRightLocalAttentionMask": _FROM_THE_BOTTOM,
    "LocalAttentionFromBottomRightMask": {},
    "BlockDiagonalMask": {},
    "BlockDiagonalCausalMask": _FROM_THE_TOP,
    "BlockDiagonalCausalLocalAttentionMask": _FROM_THE_TOP,
    "BlockDiagonalCausalFromBottomRightMask": _FROM_THE_BOTTOM,
    "BlockDiagonalCausalLocalAttentionFromBottomRightMask": _FROM_THE_BOTTOM,
    "BlockDiagonalPaddedKeysMask": {},
    "BlockDiagonalCausalWithOffsetPaddedKeysMask": _FROM_THE_BOTTOM,
}


def options_of(bias: Any, device: torch.device) -> dict[str, Any] | None:
    """Those of `attention`, or for packed sequences of `varlen_attention`. None for an unknown kind."""
    inherits = getattr(type(bias), "materialize", None) is AttentionBias.materialize
    known = [
        x.__name__ for x in (type(bias).__mro__ if inherits else [type(bias)]) if x.__name__ in _CAUSALITY
    ]
    if not known:
        return None
    options = {**_CAUSALITY[known[0]], "mask": getattr(bias, "_bias", None)}
    if hasattr(bias, "_window_size"):
        options["window"] = (bias._window_size - 1, 0)
    if hasattr(bias, "window_left"):
        options["window"] = (bias.window_left, bias.window_right)
    if hasattr(bias, "q_seqinfo"):
        queries, keys = bias.q_seqinfo, bias.k_seqinfo
        options |= {"cu_seqlens_q": queries.seqstart.to(device), "max_q_len": queries.max_seqlen}
        options |= {"cu_seqlens_k": keys.seqstart.to(device), "max_kv_len": keys.max_seqlen}
        options["kv_lens"] = None if getattr(keys, "seqlen", None) is None else keys.seqlen.to(device)
    return options


class AttentionBias:
    def to(self, device: Any) -> "AttentionBias":
        """Each call moves what it needs."""
        return self

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu"
    ) -> Tensor:
        """As an additive mask."""
        options = options_of(self, device)
        if options is None:
            raise NotImplementedError(
                f"{type(self).__name__} does not say what it hides; give it `materialize`"
            )
        dense = torch.full(tuple(shape), -math.inf, dtype=dtype, device=device)
        rows, keys = (
            options[x].tolist() if x in options else (0, n)
            for x, n in (("cu_seqlens_q", shape[-2]), ("cu_seqlens_k", shape[-1]))
        )
        left, right = options.get("window", (math.inf, 0 if options.get("causal") else math.inf))
        for index, (own_rows, (start, end)) in enumerate(zip(pairwise(rows), pairwise(keys), strict=True)):
            end = end if options.get("kv_lens") is None else start + int(options["kv_lens"][index])
            block = dense[..., slice(*own_rows), start:end]
            position, key = (torch.arange(count, device=device) for count in block.shape[-2:])
            ahead = key - position[:, None] - options.get("q_offset", len(key) - len(position))
            block.masked_fill_((-left <= ahead) & (ahead <= right), 0)
        return dense if options["mask"] is None else dense + options["mask"]


class LowerTriangularMask(AttentionBias):
    def __init__(self, device: Any = None) -> None:
        """It holds no tensor, so any device suits it."""

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def to(self, device: Any) -> AttentionBias:
        return type(self)(self._bias.to(device))


class LowerTriangularFromBottomRightMask(AttentionBias):
    def make_local_attention(self, window_size: int) -> AttentionBias:
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    _window_size: int  # with the query's own key


@dataclass
class LocalAttentionFromBottomRightMask(AttentionBias):
    window_left: int
    window_right: int


class _Sequences:
    def __init__(self, lengths: Sequence[int], device: Any, room: int | None = None) -> None:
        """With `room`, each has that many tokens, and uses the first of them."""
        if room is not None and max(lengths, default=0) > room:
            raise ValueError(
                f"kv_seqlen has {max(lengths)}, but kv_padding={room}; make room for the longest"
            )
        device = device or best_device()
        self.seqstart_py = [0, *accumulate(lengths if room is None else [room] * len(lengths))]
        self.min_seqlen, self.max_seqlen = min(lengths, default=0), max(lengths, default=0)
        self.seqstart = torch.tensor(self.seqstart_py, dtype=torch.int32, device=device)
        self.seqlen = None if room is None else self.seqstart.new_tensor(lengths)

    def intervals(self) -> list[tuple[int, int]]:
        return list(pairwise(self.seqstart_py))

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        """Into batches of these sizes, each of which has sequences of one length."""
        edges = [0, *accumulate(batch_sizes or [1] * (len(self.seqstart_py) - 1))]
        return [
            x[0, self.seqstart_py[first] : self.seqstart_py[end]].unflatten(0, (end - first, -1))
            for first, end in pairwise(edges)
        ]


@dataclass
class BlockDiagonalMask(AttentionBias):
    q_seqinfo: _Sequences
    k_seqinfo: _Sequences
    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Any = None
    ) -> "BlockDiagonalMask":
        queries = _Sequences(q_seqlen, device)
        return cls(queries, queries if kv_seqlen is None else _Sequences(kv_seqlen, device))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple["BlockDiagonalMask", Tensor]:
        """With their tokens, under a batch axis of 1."""
        bias = cls.from_seqlens([x.shape[1] for x in tensors for _ in x], device=tensors[0].device)
        bias._batch_sizes = [len(x) for x in tensors]
        return bias, torch.cat([x.flatten(0, 1) for x in tensors])[None]

    @classmethod
    def from_tensor_lists_qkv(
        cls,
        tensors_q: Sequence[Tensor],
        tensors_k: Sequence[Tensor],
        tensors_v: Sequence[Tensor] | None = None,
    ) -> tuple["BlockDiagonalMask", Tensor, Tensor, Tensor | None]:
        (bias, q), (of_keys, k) = map(cls.from_tensor_list, (tensors_q, tensors_k))
        bias.k_seqinfo = of_keys.k_seqinfo
        return bias, q, k, None if tensors_v is None else cls.from_tensor_list(tensors_v)[1]

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    split = split_queries

    def make_causal(self) -> AttentionBias:
        return BlockDiagonalCausalMask(*self._fields())

    def make_causal_from_bottomright(self) -> AttentionBias:
        return BlockDiagonalCausalFromBottomRightMask(*self._fields())

    def make_local_attention(self, window_size: int) -> AttentionBias:
        return BlockDiagonalCausalLocalAttentionMask(*self._fields(), window_size)

    def make_local_attention_from_bottomright(self, window_size: int) -> AttentionBias:
        return BlockDiagonalCausalLocalAttentionFromBottomRightMask(*self._fields(), window_size)

    def _fields(self) -> tuple[_Sequences, _Sequences, Sequence[int] | None]:
        return self.q_seqinfo, self.k_seqinfo, self._batch_sizes


class BlockDiagonalCausalMask(BlockDiagonalMask): ...


class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask): ...


@dataclass
class BlockDiagonalCausalLocalAttentionMask(BlockDiagonalCausalMask):
    _window_size: int = 0


@dataclass
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(BlockDiagonalCausalFromBottomRightMask):
    _window_size: int = 0


@dataclass
class BlockDiagonalPaddedKeysMask(AttentionBias):
    q_seqinfo: _Sequences
    k_seqinfo: _Sequences

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], *, device: Any = None
    ) -> "BlockDiagonalPaddedKeysMask":
        return cls(_Sequences(q_seqlen, device), _Sequences(kv_seqlen, device, kv_padding))


class BlockDiagonalCausalWithOffsetPaddedKeysMask(BlockDiagonalPaddedKeysMask): ...
