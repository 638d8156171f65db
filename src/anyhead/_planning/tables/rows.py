"""One row of a tuning table, as the tuner writes it or as a person types it."""

from contextlib import suppress
from dataclasses import MISSING, dataclass, fields
from typing import Any

from anyhead._planning.tables import keys
from anyhead._spec.plan import Config, FwdDecodeConfig, FwdSm90Config, PortableConfig, TableKey
from anyhead._spec.target import Gpu

_SOURCES = ["measured", "derived"]
_CONFIG_TYPES: dict[str, type[Config]] = {
    "hopper": FwdSm90Config,
    "mma": PortableConfig,
    "decoding": FwdDecodeConfig,  # mma's other kernel
    "turing": PortableConfig,
    "tile": PortableConfig,
}
_SLICES = (0, 16, 32, 64, 128, 256)
_LEGAL: dict[type, dict[str, Any]] = {
    FwdSm90Config: {"block_k": (64, 128), "warpgroups": (2, 3, 4), "stages": (2, 3, 4), "q_stages": (1, 2)},
    FwdDecodeConfig: {
        "block_q": (8, 16, 32, 64),
        "block_k": (32, 64, 128, 256),
        "warps": (2, 4, 8),
        "stages": (2, 3, 4),
        "programs_per_processor": (1, 2, 3, 4),
    },
    PortableConfig: {
        "block_q": (2, 4, 8, 16, 32, 64, 128, 256),
        "block_k": (16, 32, 64, 128, 256),
        "warps": (1, 2, 4, 8, 16),
        "stages": (1, 2, 3, 4),
        "k_slice": _SLICES,
        "v_slice": _SLICES,
        "programs_per_processor": (1, 2, 3, 4, 6, 8),
        "head_step": (8, 16),
    },
}


@dataclass(frozen=True)
class TuningRow:
    family: str
    when: dict[str, Any]  # the part of a call's key that it must share
    config: Config
    source: str  # "measured" as it stands, or "derived" from a measurement of another card or shape
    card: str  # on which the measurement was made

    def serves(self, family: str, key: TableKey) -> bool:
        return self.family == family and self.when.items() <= dict(key).items()


def parsed(row: Any, target: Gpu) -> TuningRow:
    """Raises `NeverMatches` for a sound row that serves no call."""
    row = fields_of("it", row)
    family, source = plain(row["family"]), plain(row["source"])
    for name, value, legal in (("family", family, [*_CONFIG_TYPES]), ("source", source, _SOURCES)):
        if value not in legal:
            raise ValueError(f"it has {name}={row[name]!r}, not one of {', '.join(legal)}")
    when = {name: plain(value) for name, value in fields_of("its when", row["when"]).items()}
    for name in when.keys() - keys.NAMES:
        raise ValueError(f"its when has {name}={when[name]!r}, which no call has")
    config, card = _config(_CONFIG_TYPES[family], fields_of("its config", row["config"])), row["card"]
    return TuningRow(family, keys.key_of(family, when, target), config, source, card)


def _config(kind: type[Config], given: dict[str, Any]) -> Config:
    legal = _LEGAL[kind]
    for name, value in given.items():
        if name not in legal:
            raise ValueError(f"its config has {name}, not one of {', '.join(legal)}")
        if type(plain(value)) is not int or plain(value) not in legal[name]:
            raise ValueError(f"it has {name}={value!r}, not one of {legal[name]}")
    needed = {field.name: given[field.name] for field in fields(kind) if field.default is MISSING}
    return kind(**{name: plain(value) for name, value in (needed | given).items()})


def fields_of(what: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{what} is {value!r:.40}, not an object in braces")
    return {name.strip().lower(): x for name, x in value.items()}


def plain(value: Any) -> Any:
    """Letter case, spaces, quotes round a number or a flag, and a fraction of zero make no difference."""
    if isinstance(value, str):
        value = " ".join(value.lower().split())
        with suppress(ValueError):
            value = float(value)
        value = {"true": True, "false": False}.get(value, value)
    return int(value) if isinstance(value, float) and value.is_integer() else value
