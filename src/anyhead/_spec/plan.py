"""What the planner hands to a kernel family."""

from dataclasses import dataclass

MAX_SPLITS = 256


@dataclass(frozen=True)
class HopperConfig:
    block_k: int  # keys a step
    warpgroups: int  # of 64 queries each
    stages: int  # blocks of K and of V in flight
    q_in_registers: bool
    q_stages: int = 1  # 2 loads the next tile's Q while this one's is still in shared memory
    take_turns: bool = True  # one warpgroup multiplies while the others do softmax
    late_wait: bool = False  # hold the wait for P·V back until the softmax is done

    @property
    def block_q(self) -> int:
        return 64 * self.warpgroups


@dataclass(frozen=True)
class MmaConfig:
    block_q: int  # rows a tile; a row is one query of one head
    block_k: int  # keys a step
    warps: int
    stages: int
    k_slice: int = 0  # if set, Q and K stream through their product in slices of this width
    v_slice: int = 0  # if set, each program computes this many columns of the result
    programs_per_processor: int = 1  # that splitting the keys aims for
    split_fp32: bool = False  # multiply fp32 on tensor cores, as three products of its halves
    early_join: bool = False  # launch the join of splits while the splits still run; from sm_90 on


@dataclass(frozen=True)
class Plan:
    """The kernel that a call runs, and why."""

    family: str
    config: HopperConfig | MmaConfig | None
    reason: str
    target: str
    splits: int = 1  # programs that share one tile's keys
    resident_programs: int = 0  # if set, this many programs work through all the tiles

    def __str__(self) -> str:
        config = "" if self.config is None else f", {self.config}"
        splits = f", keys split {self.splits} ways" if self.splits > 1 else ""
        return f"{self.family} on {self.target}{config}{splits}: {self.reason}"
