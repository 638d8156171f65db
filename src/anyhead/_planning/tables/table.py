"""Tuning tables: one JSON file for each architecture of each vendor. docs/gpus.md has the format."""

import json
import os
import warnings
from dataclasses import asdict
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from anyhead._planning.registry import kernel_of
from anyhead._planning.tables.keys import NeverMatches
from anyhead._planning.tables.rows import TuningRow, fields_of, parsed, plain
from anyhead._spec.plan import Config, Plan, TableKey
from anyhead._spec.target import Gpu

FORMAT_VERSION = 1
SHIPPED = Path(__file__).parent
_OWN = "your"


class DamagedTable(ValueError):
    pass


def row_for(plan: Plan, source: str, card: str) -> TuningRow:
    format = kernel_of(plan).table
    assert format is not None and plan.config is not None
    return TuningRow(format.family, dict(plan.key), plan.config, source, card)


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


def has_own_row(target: Gpu, family: str, key: TableKey) -> bool:
    return any(whose == _OWN and row.serves(family, key) for whose, row in _all_rows(target))


@cache
def _all_rows(target: Gpu) -> list[tuple[str, TuningRow]]:
    try:
        own = read(user_folder(), target)
    except DamagedTable as damage:
        warnings.warn(f"{damage}. The shipped table is used instead", stacklevel=2)
        own = []
    return [(_OWN, row) for row in own] + [("the shipped", row) for row in read(SHIPPED, target)]


def read(folder: Path, target: Gpu) -> list[TuningRow]:
    """Warns of each row that can serve no call."""
    path, live = path_in(folder, target), dict[int, TuningRow]()
    for number, (_, row) in enumerate(_entries(path, target), 1):
        if isinstance(row, TuningRow):
            key = tuple(row.when.items())
            before = next((n for n, other in live.items() if other.serves(row.family, key)), None)
            if before is None:
                live[number] = row
                continue
            row = NeverMatches(f"row {before} comes first and serves all its calls; move it up, or delete it")
        warnings.warn(f"row {number} of the tuning table {path} is never used: {row}", stacklevel=2)
    return [*live.values()]


def _entries(path: Path, target: Gpu) -> list[tuple[Any, TuningRow | NeverMatches]]:
    """Each row as it is written, and as it is read."""
    entries: list[tuple[Any, TuningRow | NeverMatches]] = []
    place = ""
    try:
        table = fields_of("it", json.loads(path.read_bytes(), object_pairs_hook=_without_repeats))
        for name, value in _heading(target).items():
            if plain(table[name]) != value:
                raise ValueError(f"its {name} is {table[name]!r}, not {value!r}")
        if not isinstance(table["rows"], list):
            raise ValueError(f"its rows are {table['rows']!r:.40}, not a list in brackets")
        for number, written in enumerate(table["rows"], 1):
            place = f" in row {number}"
            try:
                entries.append((written, parsed(written, target) if written else NeverMatches("it is empty")))
            except NeverMatches as cause:
                entries.append((written, cause))
    except FileNotFoundError:
        pass
    except (OSError, ValueError, KeyError) as cause:
        problem = f"{cause} is missing" if isinstance(cause, KeyError) else cause
        message = f"the tuning table {path} is damaged{place}: {problem}; mend or delete it"
        raise DamagedTable(message) from cause
    return entries


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    seen: dict[str, Any] = {}
    for name, value in pairs:
        first = seen.setdefault(plain(name), value)
        if first is not value and first != value:
            raise ValueError(f"{name} is given twice, as {first!r:.40} and {value!r:.40}")
    return dict(pairs)


def _heading(target: Gpu) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "vendor": target.vendor, "architecture": target.architecture}


def add(folder: Path, target: Gpu, new: TuningRow) -> None:
    """Puts the row first, in place of any for the same calls. The file changes in one step or not at all."""
    from filelock import FileLock  # only the tuner needs it

    path = path_in(folder, target)
    path.parent.mkdir(parents=True, exist_ok=True)
    # The lock keeps another run's row from arriving between the reading and the writing.
    with FileLock(folder / ".lock"), TemporaryDirectory(dir=path.parent) as beside:
        kept = [
            written
            for written, row in _entries(path, target)
            if not isinstance(row, TuningRow) or (row.family, row.when) != (new.family, new.when)
        ]
        lines = ",\n".join(map(json.dumps, [asdict(new), *kept]))
        with open(draft := Path(beside, path.name), "w", encoding="utf-8") as file:
            file.write(f'{json.dumps(_heading(target))[:-1]}, "rows": [\n{lines}\n]}}\n')
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def forget() -> None:
    _all_rows.cache_clear()
