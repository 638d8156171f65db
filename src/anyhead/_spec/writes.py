"""New rows on their way into a cache."""

from typing import NamedTuple

from torch import Tensor

from anyhead._spec.call import Source


class Rotary(NamedTuple):
    """A rotary embedding of a row's leading columns, in pairs: neighbours, or one from each half."""

    cos: Tensor  # (positions, pairs)
    sin: Tensor
    interleaved: bool


class Write(NamedTuple):
    cache: Source
    new: Tensor  # (batch, tokens, heads, dim)
    rotary: Rotary | None = None
    advances: bool = True  # each token of a sequence is rotated for the next position
    saturates: bool = False  # a value too large for an fp8 cache becomes the largest, and not NaN

    @property
    def shares_scales(self) -> bool:
        """Whether a token has one scale for all its heads."""
        scales = self.cache.row_scales
        return scales is not None and scales.shape[2] > 1 and scales.stride(2) == 0

    @property
    def overwritten(self) -> list[Tensor]:
        return [x for x in (self.cache.data, self.cache.row_scales) if x is not None]
