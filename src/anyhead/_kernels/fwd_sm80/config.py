"""What the planner chooses for `fwd_sm80`."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from anyhead._spec.chunks import padded, row_pitch


class Buffers(NamedTuple):
    """Where each begins in shared memory, after K's."""

    v: int
    q: int
    exchange: int  # of the teams' scores, or of P for scalar products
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

    def buffers(self, head_dim: int, v_dim: int, v_in_k: bool, is_scalar: bool) -> Buffers:
        k_pitch, v_pitch = (
            row_pitch(dim, 4 if is_scalar else 2) for dim in (head_dim, head_dim if v_in_k else v_dim)
        )
        rows, blocks = self.block_q * self.teams, self.block_k * (k_pitch + v_pitch)
        if is_scalar:
            q, exchanged = k_pitch, row_pitch(self.block_k, 4)
        else:
            q = 2 * max(padded(self.columns(head_dim)) - self.q_in_registers, 0)
            exchanged = 4 * self.block_k * (self.teams > 1)
        return Buffers(self.block_k * k_pitch, blocks, blocks + rows * q, blocks + rows * (q + exchanged))
