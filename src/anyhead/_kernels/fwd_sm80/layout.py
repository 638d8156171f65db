"""The constants of `fwd_sm80`, and what its steps pass on."""

from dataclasses import dataclass
from typing import NamedTuple

from anyhead._kernels.common.arguments import Value
from anyhead._kernels.common.sm80.loads import Stream
from anyhead._kernels.common.sm80.products import Warps


@dataclass(frozen=True)
class FwdSm80Traits:
    warps: Warps
    is_scalar: bool
    eight_bits: bool  # Q and K are pairs of codes
    q: Stream  # for scalar products
    k: Stream
    v: Stream
    block_q: int
    block_k: int
    teams: int
    k_columns: int  # of a team, in multiples of 8
    v_columns: int
    q_in_registers: int  # in units
    v_start: int  # these four are in bytes of shared memory. A V within K leaves its buffer to the next K
    q_start: int
    exchange_start: int
    own_shared: int
    v_in_k: bool
    run: int  # keys whose rows lie at even steps
    k_has_own_pages: bool
    gathered: bool
    pdl: bool
    biased: bool
    masked: bool
    reads_mask_early: bool  # before Q·K, which hides the wait. Only a few entries have the registers for that
    drops: bool
    is_lazy: bool
    max_offset: float
    two_levels: bool


class Sm80Inputs(NamedTuple):
    k: Value
    v: Value
    tables: Value  # whose missing pages hide keys, also from a copy in scratch space
    scoring: Value
    mask: Value
    mask_rows: Value  # if it is read early
    key_list: Value
    rows: Value
    dropout: Value
    seeds: Value
    factors: Value  # of 8-bit codes
    smem: Value
    team: Value
