"""What a quantised cache hands to a layer, which passes it on to the backend."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from anyhead._adapters.transformers.basis import Basis, whole_blocks
from anyhead._api.quantized import Quantized
from anyhead._spec.formats import FORMATS


@dataclass(frozen=True, eq=False)
class Encoded:
    """Keys or values, (batch, heads, seq, dim). A layer that computes with them gets them decoded."""

    stored: Quantized
    basis: Basis | None
    dtype: torch.dtype
    is_centred: bool

    @property
    def shape(self) -> torch.Size:
        shape = self.stored.shape
        return shape if self.basis is None else torch.Size([*shape[:-1], self.basis.mean.shape[-1]])

    @property
    def device(self) -> torch.device:
        return self.stored.device

    def decoded(self) -> Tensor:
        if self.basis is None:
            return self.stored.dequantize(self.dtype)
        return self.basis.restored(self.stored.dequantize()).to(self.dtype)

    def leading(self, dim: int) -> "Encoded":
        """The first part of each row, which the basis must have turned by itself."""
        width = whole_blocks(dim, FORMATS[self.stored.format].block)
        basis = None if self.basis is None else self.basis.leading(dim, width)
        return replace(self, stored=self.stored[..., :width], basis=basis)

    def to(self, *args: Any, **kwargs: Any) -> "Encoded":
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        basis = None if self.basis is None else Basis(*(x.to(like.device) for x in self.basis))
        return Encoded(self.stored.to(like.device), basis, like.dtype, self.is_centred)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.decoded(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.decoded()[index]

    def __add__(self, other: Any) -> Tensor:
        return self.decoded() + plain(other)

    def __mul__(self, other: Any) -> Tensor:
        return self.decoded() * plain(other)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return function(*tree_map(plain, args), **tree_map(plain, kwargs or {}))


class LabelledBytes(Tensor):
    """The bytes of a cache's layer. Cross-attention reads them from there, so they say what they mean."""

    meaning: Encoded

    @staticmethod
    def of(meaning: Encoded) -> "LabelledBytes":
        labelled = meaning.stored.data.as_subclass(LabelledBytes)
        labelled.meaning = meaning
        return labelled

    def __deepcopy__(self, memo: dict[int, Any]) -> "LabelledBytes":
        return LabelledBytes.of(deepcopy(self.meaning, memo))

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            # A layer that pads them, or joins them to other keys, means their values.
            if function is nn.functional.pad or any(map(_holds_values, tree_leaves(args))):
                args = tree_map(plain, args)
            return function(*args, **kwargs or {})


def recognised(module: nn.Module, x: Tensor | Encoded) -> Tensor | Encoded:
    if isinstance(x, LabelledBytes):
        return x.meaning
    if isinstance(x, Tensor) and x.dtype == torch.uint8:
        raise NotImplementedError(
            f"{type(module).__name__} passed anyhead the bare bytes of a QuantizedCache; give the cache "
            "the whole model's config, or use a DynamicCache for these layers"
        )
    return x


def plain(x: Any) -> Any:
    x = x.meaning if isinstance(x, LabelledBytes) else x
    return x.decoded() if isinstance(x, Encoded) else x


def _holds_values(x: Any) -> bool:
    return isinstance(x, Encoded) or (isinstance(x, Tensor) and x.is_floating_point())
