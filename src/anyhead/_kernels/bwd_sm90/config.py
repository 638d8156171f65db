"""What the planner chooses for `bwd_sm90`."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class BwdSm90Config:
    block_k: int  # rows that stream past in a step
    warpgroups: int  # consumers, each of which holds 64 rows
    stages: int
    in_gluon: ClassVar[bool] = True

    @property
    def block_q(self) -> int:
        return 64 * self.warpgroups
