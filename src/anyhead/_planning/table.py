"""Tuning tables: one JSON file for each target, in `tables/`."""

import json
from functools import cache
from importlib.resources import files
from typing import Any

FORMAT_VERSION = 1


def tuned_config(target: str, family: str, key: dict[str, Any]) -> dict[str, Any] | None:
    """The config of the first row whose `when` agrees with `key`."""
    for row in _rows(target):
        if row["family"] == family and row["when"].items() <= key.items():
            return dict(row["config"])
    return None


@cache
def _rows(target: str) -> list[dict[str, Any]]:
    path = files(__package__) / "tables" / f"{target}.json"
    if not path.is_file():
        return []
    table = json.loads(path.read_text(encoding="utf-8"))
    if table["format_version"] != FORMAT_VERSION:
        raise ValueError(f"{path} has format version {table['format_version']}; reinstall anyhead")
    return list(table["rows"])
