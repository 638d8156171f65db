"""Tuning tables: one JSON file for each architecture of each vendor. docs/gpus.md has the format."""

import json
import os
import warnings
from dataclasses import asdict, dataclass, fields
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from anyhead._spec.plan import Config, DecodingConfig, HopperConfig, Plan, PortableConfig, TableKey
from anyhead._spec.target import Gpu

FORMAT_VERSION = 1
NO_ROW = "the safe rule"
SHIPPED = Path(__file__).with_name("tables")

_CONFIG_TYPES: dict[str, type[Config]] = {
    "hopper": HopperConfig,
    "mma": PortableConfig,
    "decoding": DecodingConfig,  # mma's other kernel
    "turing": PortableConfig,
    "tile": PortableConfig,
}
_KEY_TYPES = {
    **dict.fromkeys(("head_dim", "v_dim", "bits", "rows", "k_width", "v_width", "warpgroups"), int),
    **{"v_in_k": bool, "short": bool, "storage": str, "scores": str},
}
_SLICES = (0, 16, 32, 64, 128, 256)
_LEGAL: dict[type, dict[str, Any]] = {
    HopperConfig: {"block_k": (64, 128), "warpgroups": (2, 3, 4), "stages": (2, 3, 4), "q_stages": (1, 2)},
    DecodingConfig: {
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


class DamagedTable(ValueError):
    pass


@dataclass(frozen=True)
class TuningRow:
    family: str
    when: dict[str, Any]  # the part of a call's key that it must share
    config: Config
    source: str  # "measured" as it stands, or "derived" from a measurement of another card or shape
    card: str  # on which the measurement was made

    def serves(self, family: str, key: TableKey) -> bool:
        return self.family == family and self.when.items() <= dict(key).items()


def row_for(plan: Plan, source: str, card: str) -> TuningRow:
    assert plan.config is not None
    family = "decoding" if isinstance(plan.config, DecodingConfig) else plan.family
    return TuningRow(family, dict(plan.key), plan.config, source, card)


def user_folder() -> Path:
    from platformdirs import user_cache_path  # only a GPU's plan needs it

    return user_cache_path("anyhead") / "tables"


def path_in(folder: Path, target: Gpu) -> Path:
    return folder / target.vendor / f"{target.architecture}.json"


def lookup(target: Gpu, family: str, key: TableKey) -> tuple[Config, str] | None:
    """The config of the first row that agrees with the key, and where it came from."""
    for whose, row in _all_rows(target):
        if row.serves(family, key):
            how = "measured on" if row.source == "measured" else "derived from"
            return row.config, f"{whose} table for {target.vendor} {target.architecture}, {how} {row.card}"
    return None


@cache
def _all_rows(target: Gpu) -> list[tuple[str, TuningRow]]:
    try:
        own = read(user_folder(), target)
    except DamagedTable as damage:
        warnings.warn(f"{damage}. The shipped table is used instead", stacklevel=2)
        own = []
    return [("your", row) for row in own] + [("the shipped", row) for row in read(SHIPPED, target)]


def read(folder: Path, target: Gpu) -> list[TuningRow]:
    path = path_in(folder, target)
    try:
        table = json.loads(path.read_bytes())
        expected = {
            "format_version": FORMAT_VERSION,
            "vendor": target.vendor,
            "architecture": target.architecture,
        }
        for name, value in expected.items():
            if table[name] != value:
                raise ValueError(f"its {name} is {table[name]!r}, not {value!r}")
        return [_parsed(row) for row in table["rows"]]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, TypeError, KeyError) as cause:
        problem = f"{cause} is missing" if isinstance(cause, KeyError) else cause
        raise DamagedTable(f"the tuning table {path} is damaged: {problem}; mend or delete it") from cause


def _parsed(row: dict[str, Any]) -> TuningRow:
    if row["family"] not in _CONFIG_TYPES or row["source"] not in ("measured", "derived"):
        raise ValueError(f"a row has family {row['family']!r} and source {row['source']!r}")
    for name, value in dict(row["when"]).items():
        if type(value) is not _KEY_TYPES.get(name) and (name, value) != ("rows", "more"):
            raise ValueError(f"a row's when has {name}={value!r}, which no call has")
    config = _CONFIG_TYPES[row["family"]](**row["config"])
    for field in fields(config):
        value, legal = getattr(config, field.name), _LEGAL[type(config)].get(field.name, (False, True))
        if type(value) is not field.type or value not in legal:
            raise ValueError(f"a row has {field.name}={value!r}, not one of {legal}")
    return TuningRow(row["family"], dict(row["when"]), config, row["source"], row["card"])


def add(folder: Path, target: Gpu, new: TuningRow) -> None:
    """Puts the row first, in place of any for the same calls. The file changes in one step or not at all."""
    rows = [new, *(row for row in read(folder, target) if (row.family, row.when) != (new.family, new.when))]
    heading = {"format_version": FORMAT_VERSION, "vendor": target.vendor, "architecture": target.architecture}
    lines = ",\n".join(json.dumps(asdict(row)) for row in rows)
    path = path_in(folder, target)
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as beside:
        with open(draft := Path(beside, path.name), "w", encoding="utf-8") as file:
            file.write(f'{json.dumps(heading)[:-1]}, "rows": [\n{lines}\n]}}\n')
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def forget() -> None:
    _all_rows.cache_clear()
