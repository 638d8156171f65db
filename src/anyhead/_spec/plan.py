"""What the planner hands to a kernel."""

from dataclasses import dataclass, fields
from enum import Enum
from typing import Any, ClassVar, NamedTuple, Protocol

MAX_SPLITS = 256
MAX_BALANCED_BATCH = 256
MAX_LISTED_BATCH = 2046
LEAST_PAGE = 16  # TMA takes pages of any multiple of this
INVARIANT_SEGMENT = 2048  # under `batch_invariant`, `fwd_sm90` starts its softmax afresh after so many keys


class Config(Protocol):
    """A kernel's tile sizes: a frozen dataclass, whose fields are the `config` of a tuning table's row."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    in_gluon: ClassVar[bool]

    @property
    def block_q(self) -> int: ...
    @property
    def block_k(self) -> int: ...


@dataclass(frozen=True)
class PortableConfig:
    """Of the kernels in plain Triton, forward and backward."""

    block_q: int  # rows a tile; a row is one query of one head
    block_k: int  # keys a step
    warps: int
    stages: int
    k_slice: int = 0  # if set, Q and K stream through their product in slices of this width
    v_slice: int = 0  # if set, each program computes this many columns of the result
    programs_per_processor: int = 1  # that splitting the keys aims for
    head_step: int = 16  # the head is padded to a multiple of this; scalar products can take 8
    in_gluon: ClassVar[bool] = False


TableKey = tuple[tuple[str, int | str], ...]


class Multiply(Enum):
    """How the kernels in plain Triton form their products."""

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


class Loads(Enum):
    """How K and V reach the shared memory of the kernels for sm_90."""

    TMA = "TMA"
    PAGES = "TMA, a run of a page's keys at a time"
    SCRATCH = "TMA, from a copy in scratch space"
    COPIED = "cp.async, row by row"
    CONVERTED = "cp.async, row by row, and then converted"

    @property
    def is_by_row(self) -> bool:
        return self in (Loads.COPIED, Loads.CONVERTED)


class Listing(NamedTuple):
    """The room within which the device lists the work."""

    programs: int  # that run at once
    waves: int  # of splits to aim for, where memory is the bound
    places: int  # for partial results


@dataclass(frozen=True)
class Plan:
    """The kernel that a call runs, how its work is shared out, and why."""

    kernel: str  # its folder in `_kernels`
    family: str
    config: Config | None
    reason: str
    target: str
    tuning: str = ""  # where the config came from
    key: TableKey = ()  # under which a table holds the config
    pdl: bool = False  # each launch may start while the one before it still runs
    multiply: Multiply = Multiply.AS_GIVEN
    drops_fences: bool = False  # the portable kernel has warpgroup products, and its PTX is rewritten
    least_shared: int = 0  # reserved, so that programs which start early cannot crowd onto few processors
    splits: int = 1  # programs that share one tile's keys
    scales_partials: bool = False  # the kernel can store their results in fp16
    whole_tiles: int = 0  # the first tiles, which fill whole waves of programs, are not split
    balances: bool = False  # each sequence's splits follow its entry in `kv_lens`; `splits` bounds their mean
    wave: int = 0  # if it does, the splits of all sequences together that fill the GPU once
    persistent_ctas: int = 0  # if set, this many work through all the tiles
    uses_stream_k: bool = False  # they share the last tiles' keys, so that all end together
    schedules_dynamically: bool = False  # each takes the next tile when it is free, since tiles differ
    pack: int = 1  # heads of a group that share a tile of `fwd_sm90`
    streams_mask: bool = False  # TMA brings the mask's blocks along with K's
    loads: Loads | None = None
    scratch_keys: int = 0  # if set, K and V are dequantised to scratch space, this many keys at a time
    stored_by_tma: bool = False  # TMA brings the rows that are decoded from shared memory
    raw_stages: int = 0  # of rows that wait to be converted
    producer_warps: int = 1
    skips_idle: bool = False  # a warpgroup with no rows in a tile sits it out
    eight_bits: bool = False  # Q·K is in int8, and on `fwd_sm90` P·V in e4m3
    promotes_in_shared: bool = False  # the second level of its sums lies in shared memory
    listing: Listing | None = None  # if set, the device orders and splits the work, by the true lengths

    @property
    def needs_gluon(self) -> bool:
        return (self.config is not None and self.config.in_gluon) or self.multiply.is_relabelled

    @property
    def fewest_splits(self) -> int:
        """No program sums more than this share of a row's keys."""
        return 1 if self.whole_tiles else self.splits - self.balances

    def __str__(self) -> str:
        lines = [f"Family  {self.family} on {self.target}", f"Reason  {self.reason}"]
        if self.config is not None:
            lines += [f"Kernel  {self.kernel}", f"Config  {in_words(self.config)}"]
            lines += [f"Loads   {self.loads.value}"] if self.loads and self.loads is not Loads.TMA else []
            splits = "as the device finds the lengths" if self.listing else self.splits
            lines += [f"Tuning  {self.tuning}", f"Splits  {splits}"]
        return "\n".join(lines)


@dataclass(frozen=True)
class BackwardPlan:
    kernel: str  # of the main passes
    passes: tuple[str, ...]  # "qkv"; or "q" and "kv"; or "q", "k" and "v", if the registers do not hold two
    configs: tuple[Config, ...]  # one for each of those
    queries: PortableConfig  # these three are for the passes that always run on `bwd_portable`
    keys: PortableConfig
    mask: PortableConfig
    multiply: Multiply
    processors: int

    @property
    def needs_gluon(self) -> bool:
        return self.configs[0].in_gluon or self.multiply.is_relabelled

    @property
    def is_single(self) -> bool:
        return self.passes == ("qkv",)

    def config_of(self, which: str) -> Config:
        return self.configs[self.passes.index(which)]

    def __str__(self) -> str:
        passes = (f"  {name:6}{in_words(self.config_of(name))}" for name in self.passes)
        return "\n".join([f"on {self.kernel}", *passes])


def in_words(config: Config) -> str:
    values = ((field, getattr(config, field.name)) for field in fields(config))
    return ", ".join(f"{field.name}={value}" for field, value in values if value != field.default)
