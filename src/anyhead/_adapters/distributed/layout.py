"""A sequence is cut into two pieces for each rank, which holds one from either end.

Under a causal mask, every rank then has the same work in every step of the ring.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from anyhead._adapters.distributed.agreement import Group, agree, on_device_of, without_axis
from anyhead._api import checks


class Piece(NamedTuple):
    position: int  # of its first token in the whole sequence
    tokens: slice  # in the shard

    @property
    def length(self) -> int:
        return int(self.tokens.stop - self.tokens.start)


def cuts_of(rank: int | Tensor, ranks: int, length: int | Tensor) -> list[Any]:
    """Where a rank's early piece begins and ends, and then its late one."""
    return [length * cut // (2 * ranks) for cut in (rank, rank + 1, 2 * ranks - rank - 1, 2 * ranks - rank)]


def pieces_of(rank: int, ranks: int, length: int) -> list[Piece]:
    early, early_end, late, late_end = cuts_of(rank, ranks, length)
    middle = early_end - early
    return [Piece(early, slice(0, middle)), Piece(late, slice(middle, middle + late_end - late))]


def pieces_by_rank(name: str, lengths: list[int]) -> list[list[Piece]]:
    """Of shards with these lengths, which must be those that `shard` gives."""
    pieces = [pieces_of(rank, len(lengths), sum(lengths)) for rank in range(len(lengths))]
    if (expected := [own[-1].tokens.stop for own in pieces]) != lengths:
        raise ValueError(f"{name} has {lengths} tokens on the ranks, not {expected}; cut it with shard()")
    return pieces


def shard(x: Tensor, dim: int = 1, *, group: Group = None) -> Tensor:
    """A copy of this rank's tokens, which lie along `dim`. Shard positions and labels the same way."""
    _check(x, dim)
    pieces = pieces_of(dist.get_rank(group), dist.get_world_size(group), x.shape[dim])
    return torch.cat([x.narrow(dim, piece.position, piece.length) for piece in pieces], dim)


def unshard(x: Tensor, dim: int = 1, *, group: Group = None) -> Tensor:
    """The whole sequence, on every rank. Its gradient, which all ranks are taken to share, is sharded."""

    def describe() -> tuple[dict[str, Any], int]:
        _check(x, dim)
        return {"x's shape": without_axis(x.shape, dim), "x's dtype": x.dtype}, x.shape[dim]

    with on_device_of(x):
        whole: Tensor = _Unshard.apply(x, dim, pieces_by_rank("x", agree(describe, group)), group)
    return whole


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, pieces: list[list[Piece]], group: Group) -> Tensor:
        ctx.dim, ctx.group = dim, group
        tokens = x.movedim(dim, 0)
        sent = tokens.new_zeros(max(own[-1].tokens.stop for own in pieces), *tokens.shape[1:])
        sent[: len(tokens)] = tokens
        shards = [torch.empty_like(sent) for _ in pieces]
        dist.all_gather(shards, sent, group)
        parts = [
            [shard[piece.tokens].movedim(0, dim) for piece in own]
            for shard, own in zip(shards, pieces, strict=True)
        ]
        return torch.cat([early for early, _ in parts] + [late for _, late in reversed(parts)], dim)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return shard(gradient, ctx.dim, group=ctx.group), None, None, None


def _check(x: Tensor, dim: int) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x is a {type(x).__name__}; pass a torch.Tensor")
    checks.integer("dim", dim, -x.ndim, x.ndim - 1)
