"""What the planner may know about a call: no tensors, and hashable."""

from typing import NamedTuple

import torch

from anyhead._spec.call import UNBOUNDED, Call, Source, is_aligned
from anyhead._spec.chunks import padded
from anyhead._spec.codes import CODES_OF_A_STEP, dtype_beside_codes
from anyhead._spec.formats import FORMAT_OF_DTYPE, Format, least_granule
from anyhead._spec.mods.traced import Mods
from anyhead._spec.plan import LEAST_PAGE

_FEWEST_ROWS_TO_REALIGN = 4096


class Problem(NamedTuple):
    batch: int
    tokens: int  # queries over the whole batch
    q_len: int  # of the longest sequence, as far as the host knows
    kv_len: int  # keys that one query may see, as far as the host knows
    capacity: int  # of K's token axis
    kv_heads: int
    group: int
    head_dim: int
    v_dim: int
    dtype: torch.dtype  # of the products
    k_format: Format
    v_format: Format
    has_k_scale: bool  # for each head
    has_row_scales: bool
    v_in_k: bool
    aligned: bool  # K and V
    aligned_queries: bool
    granule: int  # see `Source.granule`
    steady_rows: bool  # where a row starts within a 16-byte line depends only on its place in a block
    packed: bool
    has_lengths: bool
    is_uniform: bool  # all sequences have the same lengths, positions and window
    paged: bool
    run: int  # see `Call.run`
    suits_tma: bool  # see `Source.suits_tma`
    adjacent_heads: bool  # in K and in V, a token's rows follow one another
    gathered: bool
    selects_per_query: bool
    mask_itemsize: int  # 0 without a mask
    has_block_mask: bool
    mask_operations: int  # of its function, for each score
    entry_bytes: int  # that the mask and the mods read for each score
    full_mask: bool  # with aligned rows, and an entry for each query and key
    mask_per_head: bool
    biased: bool
    drops: bool
    drops_and_negates: bool  # the derivative of `score_mod` may be negative, and there is dropout
    suits_scratch: bool  # a copy of K and V in scratch space would be mostly in use
    straddles_sectors: bool
    causal: bool  # early queries see fewer keys
    windowed: bool
    uneven: bool  # tiles differ in their amount of work
    evenly_packed: bool  # and yet only by a little, since nothing but packing sets them apart
    evenly_masked: bool  # or not at all, since one row of a mask hides the same keys from every query
    batch_invariant: bool
    eight_bits: bool

    @property
    def rows(self) -> int:
        """The (query, head) pairs that can share a pass over the keys."""
        return self.group * (1 if self.selects_per_query else self.q_len)

    @property
    def is_converted(self) -> bool:
        return not self.dtype == self.k_format.dtype == self.v_format.dtype

    @property
    def is_decodable(self) -> bool:
        """Whether a thread can decode the rows from a copy in shared memory."""
        return self.granule >= max(least_granule(self.k_format), least_granule(self.v_format))

    def in_codes(self, has_v: bool) -> "Problem":
        """As a kernel finds it in scratch space. The head size counts words of 16 bits."""
        dtype = dtype_beside_codes(self.dtype)
        plain = FORMAT_OF_DTYPE[dtype]
        return self._replace(
            head_dim=padded(self.head_dim, CODES_OF_A_STEP) // 2, dtype=dtype, k_format=plain, v_in_k=False,
            v_format=plain if has_v else self.v_format, aligned=self.aligned or has_v, aligned_queries=True,
            straddles_sectors=False, suits_scratch=False,
        )  # fmt: skip

    def at_any_length(self) -> "Problem":
        """A key for caching what the lengths do not bear on."""
        return self._replace(batch=0, tokens=0, q_len=0, kv_len=0, capacity=0)

    def in_any_batch(self) -> "Problem":
        """What stands in for it when the config must not depend on the batch, nor on a padding mask."""
        lengths = self._replace(batch=1, tokens=1024, q_len=1024, kv_len=1024, capacity=1024)
        as_masked = {
            "mask_itemsize": max(self.mask_itemsize, 1),
            "entry_bytes": self.entry_bytes + (not self.mask_itemsize),
        }
        return lengths._replace(group=1, selects_per_query=False, **as_masked)  # type: ignore[arg-type]


def describe(call: Call) -> Problem:
    batch, q_len = call.q.shape[:2]
    tokens, kv_len = batch * q_len, call.k.length
    if packing := call.packing:
        batch = call.batch
        q_len = packing.max_q_len or -(-tokens // max(batch, 1))
        if packing.kv_starts is None and not packing.max_q_len and tokens % max(batch, 1):
            q_len = max(tokens - batch + 1, q_len)  # most likely a prompt among sequences that decode
        even_share = -(-kv_len // max(batch, 1)) if packing.kv_starts is not None else kv_len
        kv_len = min(packing.max_kv_len or even_share, kv_len)
    selected = call.max_visible if call.kv_indices is None else call.kv_indices.shape[-1]
    gathered = call.gathered
    hides_keys = call.has_window or call.masked or call.kv_lens is not None
    mask = call.mask if (blocks := call.block_mask) is None else blocks.partial_counts
    mask_itemsize = int(blocks is not None) if call.mask is None else call.mask.itemsize
    return Problem(
        batch=batch,
        tokens=tokens,
        q_len=q_len,
        kv_len=selected if gathered else min(kv_len, call.left + call.right + q_len),
        capacity=call.k.length,
        kv_heads=call.k.heads,
        group=call.group,
        head_dim=call.k.dim,
        v_dim=call.v.dim,
        dtype=call.product_dtype,
        k_format=call.k.format,
        v_format=call.v.format,
        has_k_scale=call.k.scale is not None,
        has_row_scales=call.k.row_scales is not None or call.v.row_scales is not None,
        v_in_k=call.v.is_prefix_of(call.k),
        aligned=is_aligned(call.k.data) and is_aligned(call.v.data),
        aligned_queries=_has_aligned_queries(call),
        granule=min(call.k.granule, call.v.granule),
        steady_rows=all(_has_steady_rows(source, gathered) for source in (call.k, call.v)),
        packed=packing is not None,
        has_lengths=call.kv_lens is not None,
        is_uniform=None not in (call.known_positions, call.known_keys) and call.causal is None,
        paged=call.k.table is not None or call.v.table is not None,
        run=call.run,
        suits_tma=call.run >= LEAST_PAGE and call.k.suits_tma and call.v.suits_tma,
        adjacent_heads=all(x.data.stride(2) == x.data.shape[3] for x in (call.k, call.v)),
        gathered=gathered,
        selects_per_query=call.selects_per_query,
        mask_itemsize=mask_itemsize,
        has_block_mask=blocks is not None,
        mask_operations=0 if call.mask_mod is None else call.mask_mod.operations,
        entry_bytes=mask_itemsize + (0 if call.mods is None else _bytes_read_by_mods(call, call.mods)),
        full_mask=call.mask is not None and min(call.mask.shape[2:]) > 1 and is_aligned(call.mask),
        mask_per_head=mask is not None and mask.shape[1] > 1,
        biased=call.biased,
        drops=call.dropout is not None,
        drops_and_negates=call.dropout is not None and call.mod_derivative.low < 0,
        suits_scratch=_suits_scratch(call),
        straddles_sectors=any(_straddles_sectors(source, call) for source in (call.k, call.v)),
        causal=call.has_window and call.left == UNBOUNDED,
        windowed=call.left < UNBOUNDED,
        uneven=hides_keys or packing is not None,
        evenly_packed=not hides_keys and _has_alike_sequences(call),
        evenly_masked=_is_evenly_masked(call),
        batch_invariant=call.batch_invariant,
        eight_bits=call.eight_bits,
    )


def _bytes_read_by_mods(call: Call, mods: Mods) -> int:
    reads = (read for mod in (call.score_mod, call.mask_mod) if mod is not None for read in mod.reads)
    return sum(mods.captured[read.tensor].itemsize for read in reads if read.fills_block)


def _has_alike_sequences(call: Call) -> bool:
    longest = call.packing and call.packing.max_kv_len
    return bool(longest and 16 * call.batch * longest <= 17 * call.k.length)


def _is_evenly_masked(call: Call) -> bool:
    has_others = call.has_window or call.mask_mod or call.packing or call.kv_lens is not None
    return call.mask is not None and call.mask.shape[:3] == (1, 1, 1) and not has_others


def _has_steady_rows(source: Source, gathered: bool) -> bool:
    page, token = (stride * source.data.itemsize % 16 for stride in source.data.stride()[:2])
    if source.table is not None and (page or (token and source.data.shape[1] % 8)):
        return False
    return not (token and gathered)


def _has_aligned_queries(call: Call) -> bool:
    return is_aligned(call.q) or call.q.dtype != call.product_dtype  # rounding q makes an aligned copy


def _straddles_sectors(source: Source, call: Call) -> bool:
    """Such rows double the requests to the L2 cache, which bounds wide heads that many queries read."""
    many_queries = call.q.shape[1] * call.group >= _FEWEST_ROWS_TO_REALIGN and call.packing is None
    return (
        128 < source.dim < 256
        and source.dim % 16 == 8
        and many_queries
        and source.format.dtype == call.product_dtype
    )


def _suits_scratch(call: Call) -> bool:
    """Each sequence apart; and no window that leaves most of them out."""
    return (call.packing is None or call.packing.kv_starts is None) and 2 * (
        call.left + call.q.shape[1]
    ) >= call.k.length
