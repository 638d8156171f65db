"""What the planner chooses for `fwd_sm80`."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from anyhead._spec.chunks import cdiv, padded, smem_pitch


class Buffers(NamedTuple):
    """Where each begins in shared memory, after K's."""

    v: int
    q: int
    exchange: int
    end: int


@dataclass(frozen=True)
class FwdSm80Config:
    block_q: int
    block_k: int
    warps: int
    programs_per_processor: int
    q_in_registers: int  # columns of a warp's Q, at most; its others wait in shared memory
    teams: int = 1  # of warps. Each has all the rows, and a share of K's and V's columns
    in_gluon: ClassVar[bool] = True

    @property
    def warp_rows(self) -> int:
        return self.block_q * self.teams // self.warps

    def columns(self, dim: int) -> int:
        """Of a team."""
        return padded(dim, 8) // self.teams

    def buffers(self, head_dim: int, v_dim: int, v_in_k: bool) -> Buffers:
        k, v = (self.block_k * smem_pitch(cdiv(dim, 8)) for dim in (head_dim, head_dim if v_in_k else v_dim))
        rows = self.block_q * self.teams
        q = 2 * rows * max(padded(self.columns(head_dim)) - self.q_in_registers, 0)
        return Buffers(k, k + v, k + v + q, k + v + q + 4 * rows * self.block_k * (self.teams > 1))
