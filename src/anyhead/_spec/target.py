"""The processors that a plan can be made for. Each vendor is its own type."""

import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

KB = 1024


@dataclass(frozen=True)
class Cpu:
    name = "cpu"


@dataclass(frozen=True)
class Nvidia:
    capability: int
    shared_bytes: int  # a block's limit
    processors: int
    runs_gluon: bool = True  # a later release of Triton may break it
    is_interpreted: bool = False  # the interpreter runs only kernels that are written in Triton
    vendor = "nvidia"

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"

    @property
    def architecture(self) -> str:
        return self.name

    @property
    def has_pdl(self) -> bool:
        return self.capability >= 90

    def shared_bytes_of(self, ctas: int) -> int:
        """Each one's share, if so many are on an SM. From sm_80 on, the system takes 1 KB for each."""
        reserved = KB if self.capability >= 80 else 0
        return (self.shared_bytes + reserved) // ctas - reserved


@dataclass(frozen=True)
class Amd:
    name: str
    shared_bytes: int
    processors: int
    vendor = "amd"
    has_pdl = False

    @property
    def architecture(self) -> str:
        if self.name.startswith(("gfx908", "gfx90a", "gfx94", "gfx95")):
            return "cdna"
        return {"gfx103": "rdna2", "gfx110": "rdna3", "gfx115": "rdna3", "gfx120": "rdna4"}.get(
            self.name[:6], self.name
        )

    @property
    def has_matrix_units(self) -> bool:
        return self.architecture in ("cdna", "rdna3", "rdna4")

    @property
    def wave_size(self) -> int:
        return 64 if self.name.startswith("gfx9") else 32


Gpu = Nvidia | Amd
Target = Cpu | Gpu

# The processor counts are those of a typical card; a real device reports its own.
_KNOWN: tuple[Target, ...] = (
    Cpu(),
    Nvidia(70, 96 * KB, 80),
    Nvidia(75, 64 * KB, 40),
    Nvidia(80, 163 * KB, 108),
    Nvidia(86, 99 * KB, 82),
    Nvidia(87, 163 * KB, 16),
    Nvidia(89, 99 * KB, 128),
    Nvidia(90, 227 * KB, 132),
    Nvidia(100, 227 * KB, 148),
    Nvidia(103, 227 * KB, 160),
    Nvidia(110, 227 * KB, 20),
    Nvidia(120, 99 * KB, 170),
    Nvidia(121, 99 * KB, 48),
    Amd("gfx906", 64 * KB, 60),
    Amd("gfx1030", 64 * KB, 40),
    Amd("gfx1100", 64 * KB, 48),
    Amd("gfx1201", 64 * KB, 32),
    Amd("gfx90a", 64 * KB, 104),
    Amd("gfx942", 64 * KB, 304),
    Amd("gfx950", 160 * KB, 256),
)
TARGETS = {target.name: target for target in _KNOWN}


def thread_registers(warps: int, ctas: int) -> int:
    """The most that leave room for so many CTAs on an NVIDIA SM, which hands them out in eights."""
    return min(2048 // (warps * ctas) // 8 * 8, 255)


def target_named(name: str) -> Target:
    """A GPU that is not listed gets the least shared memory of any that is."""
    if isinstance(name, str) and name in TARGETS:
        return TARGETS[name]
    if re.fullmatch(r"sm_([7-9]\d|[1-9]\d\d)", str(name)):
        return Nvidia(int(name[3:]), 64 * KB, 64)
    if re.fullmatch(r"gfx\d{1,2}[\da-f]{2}", str(name)):
        return Amd(name, 64 * KB, 64)
    raise ValueError(f"target={name!r} names no GPU from sm_70 on; use a name like {', '.join(TARGETS)}")


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


@cache
def target_of(device: torch.device) -> Target:
    if device.type == "cpu":
        return Cpu()
    card: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        typical = target_named(card.gcnArchName.partition(":")[0])
        assert isinstance(typical, Amd)
        return replace(typical, processors=card.multi_processor_count)
    return Nvidia(
        card.major * 10 + card.minor, card.shared_memory_per_block_optin, card.multi_processor_count
    )
