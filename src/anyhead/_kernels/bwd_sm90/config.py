"""What the planner chooses for `bwd_sm90`."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class BwdSm90Config:
    warpgroups: int  # that each hold 64 rows
    block_k: int = 64  # rows that stream past in a step
    stages: int = 2
    held_stages: int = 1
    ds_stages: int = 0  # these two are for the single pass
    dq_stages: int = 0
    is_paired: bool = False  # two warpgroups share the tile's 64 keys: one sums dV, and the other dK
    has_dq_warpgroup: bool = False  # otherwise the others take turns at dQ
    streams_mask: bool = False  # TMA brings the mask's blocks
    splits: int = 1  # CTAs that share the steps of a tile of keys
    whole_tiles: int = 0  # that come first, and are not split
    in_gluon: ClassVar[bool] = True

    @property
    def block_q(self) -> int:
        return 64 * self.warpgroups

    @property
    def consumers(self) -> int:
        return self.warpgroups * (1 + self.is_paired) + self.has_dq_warpgroup
