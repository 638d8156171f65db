"""Reads a row's `when` as the planner spells its keys, or says why no call can have it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from anyhead._spec.call import MAX_HEAD_DIM
from anyhead._spec.chunks import padded, tma_edges
from anyhead._spec.formats import FORMATS
from anyhead._spec.target import Amd, Gpu, Nvidia

_WIDEST_ON_HOPPER = 256


class NeverMatches(ValueError):
    pass


def _row_limits(family: str) -> tuple[int, ...]:
    """A call's `rows` is the first of these that holds them, or "more"."""
    return (2, 4, 8, 16, 32) if family == "tile" else (16, 32, 1024)


def _size(most: int, value: Any, step: int = 1) -> int:
    if type(value) is not int or not 1 <= value <= most or value % step:
        raise NeverMatches(f"use {f'a multiple of {step} up' if step > 1 else '1'} to {most}")
    return value


def _one_of(choices: tuple[Any, ...], value: Any) -> Any:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise NeverMatches(f"use {' or '.join(str(choice).lower() for choice in choices)}")
    return value


def _rows(limits: tuple[int, ...], value: Any) -> int | str:
    if value != "more" and (type(value) is not int or value < 1):
        raise NeverMatches("use a count from 1, or more")
    return next((limit for limit in limits if value != "more" and value <= limit), "more")


def _decoded_rows(value: Any) -> int | str:
    return _rows((8, 16, 32, 64), _size(64, value))


def _portable_storage(value: Any) -> str:
    return _one_of(("native", "converted", "blocks", "wide blocks"), str(value).replace("_", " "))


def _decoded_storage(value: Any) -> str:
    """One format stands for both."""
    names = [name.strip() for name in str(value).split("/")]
    known = [name for name in FORMATS if name != "f32"]
    if len(names) > 2 or any(name not in known for name in names):
        raise NeverMatches(f"use K's format/V's format, each one of {', '.join(known)}")
    return f"{names[0]}/{names[-1]}"


def _readers(family: str) -> dict[str, Callable[[Any], Any]]:
    flag, head = partial(_one_of, (True, False)), partial(_size, MAX_HEAD_DIM)
    if family == "hopper":
        width = partial(_size, _WIDEST_ON_HOPPER, step=8)
        return {
            "k_width": lambda value: tma_edges(width(value))[-1],
            "v_width": width,
            "scores": partial(_one_of, ("plain", "masked", "biased")),
            "warpgroups": partial(_one_of, (2, 3, 4)),
            "short": flag,
        }
    if family == "decoding":
        shared = {"head_dim": head, "v_dim": head, "v_in_k": flag}
        return {**shared, "storage": _decoded_storage, "rows": _decoded_rows, "short": flag}
    return {
        **dict.fromkeys(("head_dim", "v_dim"), lambda value: padded(head(value))),
        "v_in_k": flag,
        "bits": partial(_one_of, (16,) if family == "turing" else (16, 32)),
        "storage": _portable_storage,
        "rows": partial(_rows, _row_limits(family)),
    }


NAMES = {name for family in ("hopper", "decoding", "mma") for name in _readers(family)}
_SAME = {"head_dim": "k_width", "v_dim": "v_width", "k_width": "head_dim", "v_width": "v_dim"}


def key_of(family: str, when: dict[str, Any], target: Gpu) -> dict[str, Any]:
    """A size stands for all that the planner does not tell from it: a `head_dim` of 72 is one of 80."""
    if not _runs_on(family, target):
        raise NeverMatches(f"{family} does not run on {target.architecture}; use another family")
    readers, key = _readers(family), dict[str, Any]()
    for given, value in when.items():
        if (name := given if given in readers else _SAME.get(given, "")) not in readers:
            raise NeverMatches(f"{family} has no {given} in its when; use {', '.join(readers)}")
        try:
            read = readers[name](value)
        except NeverMatches as fix:
            raise NeverMatches(f"no call of {family} has {given}={value!r}; {fix}") from None
        if key.setdefault(name, read) != read:
            raise NeverMatches(f"{given} and {_SAME[given]} are one size, and differ; leave one out")
    _check_together(family, key)
    return key


def _check_together(family: str, key: dict[str, Any]) -> None:
    if key.get("v_in_k") and key.get("v_dim", 0) > key.get("head_dim", MAX_HEAD_DIM):
        raise NeverMatches("V cannot lie within a narrower K; lower v_dim, or leave v_in_k out")
    if key.get("storage") == "blocks" and key.get("bits") == 32:
        raise NeverMatches("storage='blocks' is for fp16; with bits=32 use 'wide blocks'")
    if key.get("storage") == "wide blocks" and family == "turing":
        raise NeverMatches("storage='wide blocks' is not for fp16; with turing use 'blocks'")


def _runs_on(family: str, target: Gpu) -> bool:
    if isinstance(target, Nvidia):
        least = {"tile": 0, "turing": 75}.get(family, 80)
        return target.capability == 90 if family == "hopper" else target.capability >= least
    assert isinstance(target, Amd)
    return target.has_matrix_units if family == "mma" else family == "tile" and target.architecture != "cdna"
