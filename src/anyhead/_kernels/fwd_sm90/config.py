"""What the planner chooses for `fwd_sm90`."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class FwdSm90Config:
    block_k: int  # keys a step
    warpgroups: int  # consumers, of 64 rows each
    stages: int  # blocks of K and of V in flight
    q_stages: int = 1  # 2 loads the next tile's Q while this one's is still in shared memory
    in_gluon: ClassVar[bool] = True

    @property
    def block_q(self) -> int:
        return 64 * self.warpgroups
