"""What the planner chooses for `fwd_latent_sm90`."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class FwdLatentSm90Config:
    block_q: int
    block_k: int
    stages: int
    in_gluon: ClassVar[bool] = True
