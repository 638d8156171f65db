"""DTensors. Each rank attends with its own shards, and gathers only what they cannot do without."""

import sys
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

Axes = tuple[str | None, ...]  # what a tensor's last axes count; None for one that a rank needs whole
BY_TOKEN: Axes = ("batch", None, "head", None)
BY_HEAD: Axes = ("batch", "head", None, None)
_GROUPS = "kv_head"  # goes with "head", but may be fewer


def is_dtensor(value: Any) -> bool:
    # Its module is slow to import, and whoever holds one has done so.
    return type(value) is not Tensor and isinstance(
        value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    )


def grouped(axes: Axes) -> Axes:
    """For K and V."""
    return tuple(_GROUPS if axis == "head" else axis for axis in axes)


class Sharding:
    """Which axis each dimension of the mesh splits, for one call.

    `operands` has each argument's value and axes. Those in `required` must be DTensors, and the first of
    them is the queries. Any other plain tensor counts as replicated.
    """

    def __init__(self, operands: dict[str, tuple[Any, Axes]], required: Collection[str]) -> None:
        self._operands = operands
        self._tensors = {
            name: (x, ((None,) * x.ndim + axes)[len(axes) :])
            for name, (x, axes) in operands.items()
            if isinstance(x, Tensor)
        }
        first = next(name for name, (x, _) in operands.items() if is_dtensor(x))
        self.mesh = operands[first][0].device_mesh
        for name, (x, _) in operands.items():
            if (x.device_mesh != self.mesh) if is_dtensor(x) else name in required:
                kind = f"on {x.device_mesh}" if is_dtensor(x) else f"a {type(x).__name__}"
                raise TypeError(f"{name} is {kind}, but {first} is a DTensor; make it one on the same mesh")
        leaders = [self._tensors[name] for name in required]
        self._queries = leaders[0]
        self.splits: list[str | None] = []
        for dim in range(self.mesh.ndim):
            offered = [_axis_split(x, axes, dim) for x, axes in leaders]
            self.splits.append(next((axis for axis in offered if axis and self._divides(axis, dim)), None))

    def _sizes(self, axis: str) -> list[tuple[str | None, int]]:
        return [
            (own, size)
            for x, axes in self._tensors.values()
            for own, size in zip(axes, x.shape, strict=True)
            if _kind(own) == axis
        ]

    def _size(self, axis: str) -> int:
        return max(size for _, size in self._sizes(axis))

    def _divides(self, axis: str, dim: int) -> bool:
        """Whether the shards line up in all the operands, and none is empty."""
        _, earlier = self.place_along(axis)
        count, whole = earlier * self.mesh.size(dim), self._size(axis)
        sizes = [(own, size) for own, size in self._sizes(axis) if size != 1]
        if any(size != whole and own != _GROUPS for own, size in sizes) or whole < count:
            return False
        if axis == "query":
            return earlier == 1 and whole % count == 0
        if earlier == 1 and all(size == whole for _, size in sizes):
            return -(-whole // count) * (count - 1) < whole
        return all(size % count == 0 for _, size in sizes)

    def place_along(self, axis: str) -> tuple[int, int]:
        """This rank's index among those that split the axis, and their count."""
        index, count = 0, 1
        for dim, split in enumerate(self.splits):
            if split == axis:
                index = index * self.mesh.size(dim) + self.mesh.get_local_rank(dim)
                count *= self.mesh.size(dim)
        return index, count

    @property
    def index(self) -> int:
        """The same on ranks that do the same work."""
        index = 0
        for dim, split in enumerate(self.splits):
            index = index if split is None else index * self.mesh.size(dim) + self.mesh.get_local_rank(dim)
        return index

    def _placements(self, shape: Any, axes: Axes) -> list[Any]:
        from torch.distributed.tensor import Replicate, Shard

        places = {_kind(axis): place for place, axis in enumerate(axes) if axis and shape[place] != 1}
        return [Shard(places[split]) if split in places else Replicate() for split in self.splits]

    def shards(self, written: Collection[str] = ()) -> dict[str, Any]:
        """This rank's part of each operand. Those in `written` change in place, so they must not move."""
        from torch.distributed.tensor import DTensor, Partial, Replicate

        found = {name: x for name, (x, _) in self._operands.items()}
        for name, (x, axes) in self._tensors.items():
            wanted = self._placements(x.shape, axes)
            whole: Any = x if is_dtensor(x) else DTensor.from_local(x, self.mesh, [Replicate()] * len(wanted))
            moves = [dim for dim, own in enumerate(whole.placements) if own != wanted[dim]]
            if any(self.mesh.size(dim) > 1 for dim in moves):
                if name in written:
                    raise ValueError(f"{name} has placements {whole.placements}; redistribute it to {wanted}")
                whole = whole.redistribute(placements=wanted)
            # Ranks that share an operand each find a part of its gradient.
            pairs = zip(whole.placements, self.splits, strict=True)
            of_gradient = [Partial() if split and own.is_replicate() else own for own, split in pairs]
            local = whole.to_local(grad_placements=of_gradient)
            found[name] = local if torch.compiler.is_compiling() else _arrived(local)
        return found

    def joined(self, local: Tensor, axes: Axes) -> Tensor:
        """A result, which is sharded as the queries are."""
        from torch.distributed.tensor import DTensor, Shard

        shape = [
            self._size(axis) if axis and axis in self.splits else size
            for axis, size in zip(axes, local.shape, strict=True)
        ]
        placements = self._placements(shape, axes)
        layout: dict[str, Any] = {}
        if any(self._size(axis) % self.place_along(axis)[1] for axis in self.splits if axis):  # uneven shards
            layout = {"shape": torch.Size(shape), "stride": _strides_like(local, shape)}
        whole = DTensor.from_local(local, self.mesh, placements, **layout)
        for dim, split in enumerate(self.splits):
            if split is None and (axis := _axis_split(*self._queries, dim)) and axis in axes:
                placements = [*placements[:dim], Shard(axes.index(axis)), *placements[dim + 1 :]]
        return whole if tuple(placements) == whole.placements else whole.redistribute(placements=placements)


def _kind(axis: str | None) -> str | None:
    return "head" if axis == _GROUPS else axis


def _axis_split(x: Any, axes: Axes, dim: int) -> str | None:
    from torch.distributed.tensor import Shard

    placement = x.placements[dim]
    return _kind(axes[placement.dim]) if type(placement) is Shard else None


def _arrived(local: Any) -> Tensor:
    """The kernels take addresses, which a collective's pending result has none of."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    if isinstance(local, AsyncCollectiveTensor) and not local.requires_grad:
        return local.wait()
    return local


def _strides_like(local: Tensor, shape: list[int]) -> tuple[int, ...]:
    """Of a dense tensor whose axes lie in memory as those of `local` do."""
    strides = [1] * local.ndim
    for axis in range(local.ndim):
        for other in range(local.ndim):
            step, own = local.stride(other), local.stride(axis)
            is_tied = step == own and (local.shape[other], -other) < (local.shape[axis], -axis)
            strides[axis] *= shape[other] if step < own or is_tied else 1
    return tuple(strides)
