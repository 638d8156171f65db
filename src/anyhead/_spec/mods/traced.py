"""What a call carries of its functions, once they are traced."""

from typing import NamedTuple

from torch import Tensor

MOST_CAPTURED = 12  # a torch op takes 64 arguments in all
EMPTY, FULL, PARTIAL = range(3)  # the kinds of a mask's blocks


class BlockLists(NamedTuple):
    """A `BlockMask`. Its rows are positions. Past its lengths, every block counts as partial."""

    partial_counts: Tensor  # (batch or 1, heads or 1, rows of blocks)
    partial_indices: Tensor  # with one more axis, for each row's list
    full_counts: Tensor | None
    full_indices: Tensor | None
    block_q: int
    block_k: int
    positions: int
    keys: int

    @property
    def lists(self) -> list[tuple[int, Tensor, Tensor]]:
        """Each kind, with its counts and its indices. Where both list a block, the later one holds."""
        partial = [(PARTIAL, self.partial_counts, self.partial_indices)]
        if self.full_counts is None or self.full_indices is None:
            return partial
        return [*partial, (FULL, self.full_counts, self.full_indices)]


class Mods(NamedTuple):
    """The texts are those of `parsing`. They hold no value that may change between calls."""

    score_mod: str | None
    mask_mod: str | None
    captured: tuple[Tensor, ...]
    ints: tuple[int, ...]
    floats: tuple[float, ...]
    blocks: BlockLists | None  # with `mask_mod`
