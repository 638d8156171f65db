"""What the planner chooses for `bwd_sm90`."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class BwdSm90Config:
    block_k: int  # rows that stream past in a step
    warpgroups: int  # consumers, each of which holds 64 rows
    stages: int
    held_stages: int = 1
    ds_stages: int = 0  # these two are for the single pass
    dq_stages: int = 0
    streams_mask: bool = False  # TMA brings the mask's blocks
    splits: int = 1  # CTAs that share the steps of a tile of keys
    in_gluon: ClassVar[bool] = True

    @property
    def block_q(self) -> int:
        return 64 * self.warpgroups
