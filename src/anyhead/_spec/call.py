"""One checked attention call, in the single form that every kernel family reads."""

from dataclasses import dataclass
from math import gcd, inf
from typing import NamedTuple

import torch
from torch import Tensor

from anyhead._spec.codes import Codes
from anyhead._spec.dropout import Dropout
from anyhead._spec.formats import Format, least_granule
from anyhead._spec.mods.parsing import Mod, parsed
from anyhead._spec.mods.ranges import LEAST_COUNT, LEAST_LENGTH, Range, ranges_of
from anyhead._spec.mods.traced import BlockLists, Mods
from anyhead._spec.score_options import ScoreOptions

MAX_HEAD_DIM = 1024
# Positions are 32-bit in the kernels; these three keep position ± window clear of overflow.
MAX_LENGTH = 2**28
MAX_OFFSET = 2**29
UNBOUNDED = 2**30
MAX_ROWS = 2**30
MAX_SELECTING_QUERIES = 2**22  # with keys of its own, a query fills whole tiles, whose rows are counted too
MAX_INDEX = 2**31 - 1
MOST_TMA_ROW_BYTES = 992  # with its padding, a row is at most 256 words


@dataclass(frozen=True)
class Source:
    """Where K or V lies."""

    data: Tensor  # (batch or pages, tokens, heads, row) in the format's dtype
    format: Format
    dim: int
    table: Tensor | None = None  # (batch, pages per sequence), when the first axis is pages
    scale: Tensor | None = None  # (heads,) fp32
    row_scales: Tensor | None = None  # (batch or pages, tokens, heads) fp32, which apply as rows are loaded

    @property
    def heads(self) -> int:
        return self.data.shape[2]

    @property
    def length(self) -> int:
        return self.data.shape[1] * (1 if self.table is None else self.table.shape[1])

    @property
    def run(self) -> int:
        """A power of two up to 128. From any multiple of it, so many keys lie in one page."""
        return 128 if self.table is None or self.table.shape[1] == 1 else gcd(self.data.shape[1], 128)

    @property
    def row_bytes(self) -> int:
        return self.data.shape[3] * self.data.itemsize

    @property
    def granule(self) -> int:
        """The most bytes, up to 16, that divide each row's start and length; 0 unless rows are contiguous."""
        data = self.data
        steps = (
            stride * data.itemsize
            for size, stride in zip(data.shape[:3], data.stride(), strict=False)
            if size > 1
        )
        return gcd(16, data.data_ptr(), self.row_bytes, *steps) if data.stride(3) == 1 else 0

    @property
    def suits_tma(self) -> bool:
        """Whether TMA can bring a run of rows as they are stored. A head may start within a 16-byte line."""
        batch, token, head, _ = (stride * self.data.itemsize for stride in used_strides(self.data))
        return (
            self.granule >= least_granule(self.format)
            and self.row_scales is None
            and self.row_bytes <= MOST_TMA_ROW_BYTES
            and gcd(self.data.data_ptr(), batch, token) % 16 == 0
            and (self.row_bytes + head % 16 * (self.heads - 1)) % 4 == 0
            and (head % 16 == 0 or head * self.heads < 2**31)
        )

    def is_paged_like(self, other: "Source") -> bool:
        """Whether both have the same table and count of pages, or neither has any."""
        return _is_same(self.table, other.table) and self.data.shape[:2] == other.data.shape[:2]

    def is_prefix_of(self, other: "Source") -> bool:
        """Whether each row is the leading columns of `other`'s row, in the same memory."""
        return (
            self.dim <= other.dim
            and self.format is other.format
            and same_start(self.data, other.data)
            and self.heads == other.heads
            and self.is_paged_like(other)
            and _is_same(self.row_scales, other.row_scales)
        )


class Packing(NamedTuple):
    """Sequences laid end to end along the token axis, under a batch axis of 1."""

    q_starts: Tensor
    kv_starts: Tensor | None  # None: K and V keep a batch axis
    max_q_len: int | None
    max_kv_len: int | None


@dataclass(frozen=True)
class Call:
    q: Tensor  # (batch, q_len, q_heads, head_dim)
    k: Source
    v: Source
    product_dtype: torch.dtype
    scale: float
    left: int = UNBOUNDED  # keys visible before and after a query's position; causal is right = 0
    right: int = UNBOUNDED
    causal: Tensor | None = None  # (batch,) bool: the sequences for which `right` is 0
    q_offset: int | Tensor | None = None
    mask: Tensor | None = None  # 4-D; the batch and the head index it modulo its size
    mask_by_token: bool = False  # its rows are the packed tokens, and not each sequence's queries
    mask_gains: Tensor | None = None  # (q_heads,) fp32 multiplier of an additive mask
    max_visible: int = 0  # if positive, the keys that a row of the mask is expected to leave at most
    score: ScoreOptions = ScoreOptions()  # noqa: RUF009
    mods: Mods | None = None
    sinks: Tensor | None = None  # (q_heads,) fp32
    kv_lens: Tensor | None = None
    kv_indices: Tensor | None = None  # (batch, queries or 1, n), or (tokens, n) with `packing`
    packing: Packing | None = None
    dropout: Dropout | None = None
    first_row: int = 0  # for dropout, if these rows are a part of a larger call's
    first_sequence: int = 0  # likewise for the mods
    return_lse: bool = False
    return_max_logit: bool = False  # lse then has a leading axis of 2; the rows' largest logits come second
    batch_invariant: bool = False
    eight_bits: bool = False  # the caller allows such products
    codes: Codes | None = None  # once Q and K are those codes
    out: Tensor | None = None  # the caller's, with four axes
    in_any_layout: bool = False  # the result may come, where that saves a copy
    lost: Tensor | None = None  # (batch,) bool: the sequences whose results a GPU kernel makes NaN

    @property
    def batch(self) -> int:
        return self.q.shape[0] if self.packing is None else self.packing.q_starts.shape[0] - 1

    @property
    def group(self) -> int:
        return self.q.shape[2] // self.k.heads

    @property
    def score_mod(self) -> Mod | None:
        return None if self.mods is None or self.mods.score_mod is None else parsed(self.mods.score_mod)

    @property
    def mask_mod(self) -> Mod | None:
        return None if self.mods is None or self.mods.mask_mod is None else parsed(self.mods.mask_mod)

    @property
    def block_mask(self) -> BlockLists | None:
        return None if self.mods is None else self.mods.blocks

    @property
    def masked(self) -> bool:
        return self.mask is not None or self.block_mask is not None

    @property
    def known_positions(self) -> range | None:
        """Of the queries, if the host knows them and they are alike in all sequences."""
        if self.packing is not None or isinstance(self.q_offset, Tensor):
            return None
        if self.q_offset is None and self.kv_lens is not None:
            return None
        first = self.k.length - self.q.shape[1] if self.q_offset is None else self.q_offset
        return range(first, first + self.q.shape[1])

    @property
    def known_keys(self) -> range | None:
        return range(self.k.length) if self.packing is None and self.kv_lens is None else None

    def masks_by_squares(self, block_k: int) -> bool:
        """Whether each 64 queries and `block_k` keys lie within one block of a BlockMask."""
        blocks, positions = self.block_mask, self.known_positions
        if blocks is None or positions is None or self.known_keys is None:
            return False
        return positions.start % 64 == blocks.block_q % 64 == blocks.block_k % block_k == 0

    @property
    def biased(self) -> bool:
        """Whether the scores are changed by more than a positive factor. K's own scale is not counted."""
        return self.biased_without_mask or (self.mask is not None and self.mask.dtype != torch.bool)

    @property
    def biased_without_mask(self) -> bool:
        options = (*self.score, self.score_mod)
        return not 1e-20 < self.scale < 1e20 or any(option is not None for option in options)

    @property
    def run(self) -> int:
        """As `Source.run`, for both. It is 1 unless their pages have one size."""
        k, v = self.k, self.v
        return k.run if (k.table is None, k.data.shape[1]) == (v.table is None, v.data.shape[1]) else 1

    @property
    def tables(self) -> tuple[int, ...]:
        """Of K (0) and V (1), those whose page tables must be read."""
        sources = (self.k,) if self.v.is_paged_like(self.k) else (self.k, self.v)
        return tuple(i for i, source in enumerate(sources) if source.table is not None)

    @property
    def has_window(self) -> bool:
        """Whether a key's position may hide it. That includes causal attention."""
        return min(self.left, self.right) < UNBOUNDED or self.causal is not None

    @property
    def may_hide_rows(self) -> bool:
        """Whether more than the lengths may hide a key from all queries, or a query from all keys."""
        packing, offset = self.packing, self.q_offset
        is_own_key_seen = (  # by each query
            self.q.shape[1] == self.k.length
            and self.kv_lens is None
            and (offset is None or (isinstance(offset, int) and offset == 0))
            and (packing is None or same_start(packing.q_starts, packing.kv_starts))
        )
        return self.masked or (self.has_window and not is_own_key_seen)

    @property
    def mask_keys(self) -> int:
        """A packed call's mask may have fewer keys than K has. It hides the others."""
        is_narrow = self.packing is not None and self.mask is not None and self.mask.shape[3] != 1
        return self.mask.shape[3] if is_narrow and self.mask is not None else self.k.length

    @property
    def gathered(self) -> bool:
        """Whether the keys come from lists."""
        return self.kv_indices is not None or self.max_visible > 0

    @property
    def selects_per_query(self) -> bool:
        """Whether each query has its own list of keys."""
        if self.kv_indices is None:
            return self.max_visible > 0
        return self.kv_indices.ndim == 2 or self.kv_indices.shape[1] != 1

    @property
    def most_keys(self) -> int:
        """That one query may see."""
        if self.gathered:
            return self.max_visible if self.kv_indices is None else self.kv_indices.shape[-1]
        longest = self.packing and self.packing.max_kv_len
        return min(longest or self.k.length, self.k.length, self.left + self.right + 1)

    def ranges_in(self, mod: Mod) -> list[Range]:
        """Of its nodes. They follow the call's sizes only where those are huge."""
        assert self.mods is not None
        length, offset = max(self.q.shape[1], self.k.length, LEAST_LENGTH), self.q_offset
        if isinstance(offset, int):
            reach = length + max(abs(offset), LEAST_LENGTH)
            positions = Range(-reach * (offset < 0), reach)
        else:
            reach = length if offset is None else length + MAX_OFFSET
            positions = Range(-reach, reach)
        batch, head = (Range(0, max(count, LEAST_COUNT)) for count in (self.batch, self.q.shape[2]))
        indices = {"batch": batch, "head": head, "query": positions, "key": Range(0, length)}
        return ranges_of(mod, self.mods, indices)

    @property
    def mod_derivative(self) -> Range:
        """Bounds on that of `score_mod`, with respect to the score."""
        mod = self.score_mod
        return Range(1, 1) if mod is None or mod.derivative is None else self.ranges_in(mod)[mod.derivative]

    def fill_empty_rows(self, lse: Tensor | None) -> None:
        """As for rows that see no key."""
        if lse is not None:
            lse.fill_(-inf)
        if lse is not None and self.sinks is not None:
            (lse[0] if self.return_max_logit else lse)[:] = self.sinks[:, None]

    @property
    def sees_no_key(self) -> bool:
        no_indices = self.kv_indices is not None and self.kv_indices.numel() == 0
        return no_indices or 0 in (
            self.batch,
            self.mask_keys,
            self.k.length,
            self.k.data.numel(),
            self.v.data.numel(),
        )


def is_aligned(tensor: Tensor) -> bool:
    """Whether every row is contiguous and starts on a 16-byte boundary."""
    per_line = 16 // tensor.itemsize
    sizes, strides = tensor.shape, tensor.stride()
    return (
        (strides[-1] == 1 or sizes[-1] == 1)
        and tensor.data_ptr() % 16 == 0
        and all(strides[axis] % per_line == 0 or sizes[axis] == 1 for axis in range(len(sizes) - 1))
    )


def span(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def same_start(a: Tensor, b: Tensor | None) -> bool:
    return (
        b is not None
        and a.data_ptr() == b.data_ptr()
        and a.stride() == b.stride()
        and (not a.is_meta or a.untyped_storage() is b.untyped_storage())  # meta tensors all start at 0
    )


def _is_same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b or (a is not None and b is not None and a.shape == b.shape and same_start(a, b))


def used_strides(tensor: Tensor) -> list[int]:
    """The strides, with 0 on an axis of size 1: any index into it then broadcasts."""
    return [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
