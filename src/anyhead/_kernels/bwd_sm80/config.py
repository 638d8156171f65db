"""What the planner chooses for `bwd_sm80`."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from anyhead._spec.chunks import padded, row_pitch


class Buffers(NamedTuple):
    """Where each begins in shared memory. A stage begins with the rows of Q or K."""

    v: int
    statistics: int
    second_stage: int
    held_k: int
    held_v: int
    end: int


@dataclass(frozen=True)
class BwdSm80Config:
    block_q: int  # rows that a CTA holds
    block_k: int  # rows that stream past in a step
    warps: int
    programs_per_processor: int
    in_registers: int  # columns of each tensor that is held, at most; the others wait in shared memory
    in_gluon: ClassVar[bool] = True

    def buffers(self, head_dim: int, v_dim: int, which: str) -> Buffers:
        k, v = (self.block_k * row_pitch(dim, 2) for dim in (head_dim, v_dim))
        stage = k + v + 12 * self.block_k * (which != "q")
        held_k, held_v = (
            2 * self.block_q * max(padded(dim) - self.in_registers, 0) for dim in (head_dim, v_dim)
        )
        end = 2 * stage + held_k + held_v * (which != "v")
        return Buffers(k, k + v, stage, 2 * stage, 2 * stage + held_k, end)
