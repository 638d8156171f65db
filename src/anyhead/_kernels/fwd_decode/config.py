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
    heads: int = 1  # neighbouring KV heads that a CTA reads together
    in_gluon: ClassVar[bool] = True

    def has_warp_splits(self, v_dim: int) -> bool:
        """Heads need them, and two warps gain from them. Each warp must have room for an accumulator."""
        return (self.heads > 1 or self.warps == 2) and self.block_q * v_dim <= 2048
