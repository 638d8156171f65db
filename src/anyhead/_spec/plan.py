"""What the planner hands to a kernel family."""

from dataclasses import dataclass, fields
from enum import Enum
from typing import Any

MAX_SPLITS = 256
MAX_BALANCED_BATCH = 256
LEAST_PAGE = 16  # the latent kernel takes pages of any multiple of this


@dataclass(frozen=True)
class FwdSm90Config:
    block_k: int  # keys a step
    warpgroups: int  # of 64 queries each
    stages: int  # blocks of K and of V in flight
    q_stages: int = 1  # 2 loads the next tile's Q while this one's is still in shared memory

    @property
    def block_q(self) -> int:
        return 64 * self.warpgroups


@dataclass(frozen=True)
class PortableConfig:
    block_q: int  # rows a tile; a row is one query of one head
    block_k: int  # keys a step
    warps: int
    stages: int
    k_slice: int = 0  # if set, Q and K stream through their product in slices of this width
    v_slice: int = 0  # if set, each program computes this many columns of the result
    programs_per_processor: int = 1  # that splitting the keys aims for
    head_step: int = 16  # the head is padded to a multiple of this; scalar products can take 8


@dataclass(frozen=True)
class FwdDecodeConfig:
    block_q: int
    block_k: int
    warps: int
    stages: int
    programs_per_processor: int = 1


@dataclass(frozen=True)
class FwdLatentSm90Config:
    block_q: int
    block_k: int
    stages: int


Config = FwdSm90Config | PortableConfig | FwdDecodeConfig | FwdLatentSm90Config
TableKey = tuple[tuple[str, Any], ...]


class Multiply(Enum):
    """How the portable kernel forms its products."""

    AS_GIVEN = "whatever the target has for the dtype"
    MFMA_16 = "CDNA's 16-wide instruction alone; mixing widths costs trips through shared memory"
    SPLIT_FP32 = "fp32 on tensor cores, as three products of its halves"
    TURING = "Turing's tensor cores"
    FMA = "scalar fp32"
    SWIZZLED_FMA = "scalar fp32, from shared memory laid out for NVIDIA's banks"

    @property
    def in_fp32(self) -> bool:
        return self in (Multiply.FMA, Multiply.SWIZZLED_FMA)

    @property
    def is_relabelled(self) -> bool:
        """Compiled as Gluon is, and with no asynchronous copies to stage."""
        return self in (Multiply.TURING, Multiply.SWIZZLED_FMA)


@dataclass(frozen=True)
class Plan:
    """The kernel that a call runs, and why."""

    family: str
    config: Config | None
    reason: str
    target: str
    tuning: str = ""  # where the config came from
    key: TableKey = ()  # under which a table holds the config
    splits: int = 1  # programs that share one tile's keys
    pdl: bool = False  # each kernel is launched while the one before it still runs
    multiply: Multiply = Multiply.AS_GIVEN
    drops_fences: bool = False  # the portable kernel has warpgroup products, and its PTX is rewritten
    least_shared: int = 0  # programs launched early crowd the first free processors, unless this forbids it
    whole_tiles: int = 0  # the first tiles, which fill whole waves of programs, are not split
    balances: bool = False  # each sequence's splits follow its entry in `kv_lens`; `splits` bounds their mean
    pack: int = 1  # heads of a group that share one of hopper's tiles
    persistent_ctas: int = 0  # hopper's, which work through all the tiles
    uses_stream_k: bool = False  # they share the last tiles' keys, so that all end together
    schedules_dynamically: bool = False  # each takes the next tile when it is free, since tiles differ
    streams_mask: bool = False  # TMA brings the mask's blocks along with K's
    scratch_keys: int = 0  # if set, K and V are decoded into scratch space, this many keys at a time

    @property
    def needs_gluon(self) -> bool:
        return not isinstance(self.config, PortableConfig | None) or self.multiply.is_relabelled

    @property
    def fewest_splits(self) -> int:
        """No program sums more than this share of a row's keys."""
        return 1 if self.whole_tiles else self.splits - self.balances

    def __str__(self) -> str:
        lines = [f"Family  {self.family} on {self.target}", f"Reason  {self.reason}"]
        if self.config is not None:
            lines += [f"Config  {in_words(self.config)}", f"Tuning  {self.tuning}", f"Splits  {self.splits}"]
        return "\n".join(lines)


@dataclass(frozen=True)
class BackwardPlan:
    """A config for each of its kernels."""

    queries: PortableConfig
    keys: PortableConfig
    mask: PortableConfig
    hopper: tuple[FwdSm90Config, ...]  # if any, one for each pass, which then runs on the kernel for sm_90
    passes: tuple[str, ...]  # "q", and then "kv"; or "k" and "v", if the registers do not hold both
    multiply: Multiply

    @property
    def needs_gluon(self) -> bool:
        return bool(self.hopper) or self.multiply.is_relabelled

    def __str__(self) -> str:
        lines = [f"on the {'hopper' if self.hopper else 'portable'} kernels"]
        for index, name in enumerate(self.passes):
            portable = self.queries if name == "q" else self.keys
            lines.append(f"  {name:6}{in_words(self.hopper[index] if self.hopper else portable)}")
        return "\n".join(lines)


def in_words(config: Config) -> str:
    values = ((field, getattr(config, field.name)) for field in fields(config))
    return ", ".join(f"{field.name}={value}" for field, value in values if value != field.default)
