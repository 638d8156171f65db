"""What the planner chooses for `fwd_decode`."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class FwdDecodeConfig:
    block_q: int
    block_k: int
    warps: int
    stages: int
    programs_per_processor: int = 1
    in_gluon: ClassVar[bool] = True
