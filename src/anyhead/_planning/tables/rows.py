"""One row of a tuning table, as the tuner writes it or as a person types it."""

from contextlib import suppress
from dataclasses import MISSING, dataclass, fields
from typing import Any

from anyhead._planning.entries import TableFormat
from anyhead._planning.registry import TABLE_FORMATS
from anyhead._planning.tables.keys import NeverMatches, When
from anyhead._spec.call import MAX_HEAD_DIM
from anyhead._spec.plan import Config, TableKey
from anyhead._spec.target import Gpu

_SOURCES = ["measured", "derived"]
_KEY_NAMES = {name for format in TABLE_FORMATS.values() for name in format.key}
_SYNONYMS = {"head_dim": "k_width", "v_dim": "v_width", "k_width": "head_dim", "v_width": "v_dim"}


@dataclass(frozen=True)
class TuningRow:
    family: str
    when: When  # the part of a call's key that it must share
    config: Config
    source: str  # "measured" as it stands, or "derived" from a measurement of another card or shape
    card: str  # on which the measurement was made

    def serves(self, family: str, key: TableKey) -> bool:
        return self.family == family and self.when.items() <= dict(key).items()


def parsed(row: Any, target: Gpu) -> TuningRow:
    """Raises `NeverMatches` for a sound row that serves no call."""
    row = fields_of("it", row)
    family, source = plain(row["family"]), plain(row["source"])
    for name, value, legal in (("family", family, [*TABLE_FORMATS]), ("source", source, _SOURCES)):
        if value not in legal:
            raise ValueError(f"it has {name}={row[name]!r}, not one of {', '.join(legal)}")
    when = {name: plain(value) for name, value in fields_of("its when", row["when"]).items()}
    for name in when.keys() - _KEY_NAMES:
        raise ValueError(f"its when has {name}={when[name]!r}, which no call has")
    format = TABLE_FORMATS[family]
    config, card = _config(format, fields_of("its config", row["config"])), row["card"]
    return TuningRow(family, _when(format, when, target), config, source, card)


def _when(format: TableFormat, written: dict[str, object], target: Gpu) -> When:
    """A size stands for all that the planner does not tell from it: a `head_dim` of 72 is one of 80."""
    family, when = format.family, When()
    if not format.runs_on(target):
        raise NeverMatches(f"{family} does not run on {target.architecture}; use another family")
    for given, value in written.items():
        if (name := given if given in format.key else _SYNONYMS.get(given, "")) not in format.key:
            raise NeverMatches(f"{family} has no {given} in its when; use {', '.join(format.key)}")
        try:
            read = format.key[name](value)
        except NeverMatches as fix:
            raise NeverMatches(f"no call of {family} has {given}={value!r}; {fix}") from None
        if when.setdefault(name, read) != read:
            raise NeverMatches(f"{given} and {_SYNONYMS[given]} are one size, and differ; leave one out")
    if when.get("v_in_k") and int(when.get("v_dim", 0)) > int(when.get("head_dim", MAX_HEAD_DIM)):
        raise NeverMatches("V cannot lie within a narrower K; lower v_dim, or leave v_in_k out")
    format.check(when)
    return when


def _config(format: TableFormat, given: dict[str, Any]) -> Config:
    kind, legal = format.config, format.legal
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
