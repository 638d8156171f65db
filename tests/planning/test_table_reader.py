"""A table as a person may type or damage it."""

import json
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

from hypothesis import given
from hypothesis import strategies as st

from anyhead._planning.registry import TABLE_FORMATS
from anyhead._planning.tables import table
from anyhead._spec.target import TARGETS

TARGET = TARGETS["sm_90"]
HEADING = {"format_version": 1, "vendor": "nvidia", "architecture": "sm_90"}
WHENS = {
    "hopper": {"k_width": 80, "v_width": 72, "scores": "plain", "warpgroups": 3, "short": False},
    "sm80": {"head_dim": 72, "bits": 32, "storage": "native", "plain": True, "rows": "more"},
    "decoding": {"head_dim": 128, "storage": "q8_0/q4_0", "rows": 8, "short": True},
    **{
        name: {"head_dim": 80, "v_in_k": False, "bits": 16, "storage": "native", "rows": "more"}
        for name in ("mma", "turing", "tile")
    },
}
junk = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


@st.composite
def rows(draw):
    format = draw(st.sampled_from([*TABLE_FORMATS.values()]))
    config = {name: draw(st.sampled_from(values)) for name, values in format.legal.items()}
    when = {name: value for name, value in WHENS[format.family].items() if draw(st.booleans())}
    return {"family": format.family, "when": when, "config": config, "source": "measured", "card": "A Card"}


def retyped(value, draw):
    """With another letter case, stray spaces, quotes round numbers, and another order."""
    if isinstance(value, dict):
        pairs = draw(st.permutations([*value.items()]))
        return {retyped(name, draw): x if name == "card" else retyped(x, draw) for name, x in pairs}
    if isinstance(value, list):
        return [retyped(x, draw) for x in value]
    spellings = [value, str(value).upper(), f" {value} ", str(value).title()]
    return draw(st.sampled_from([*spellings, float(value)] if type(value) is int else spellings))


def read(contents, encoding="utf-8"):
    """Its rows, and the warnings."""
    with TemporaryDirectory() as folder, warnings.catch_warnings(record=True, action="always") as seen:
        (path := table.path_in(Path(folder), TARGET)).parent.mkdir()
        path.write_text(json.dumps(contents), encoding)
        return table.read(Path(folder), TARGET), [str(warning.message) for warning in seen]


@given(rows(), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.data())
def test_spelling_and_encoding_make_no_difference(row, encoding, data):
    clean = HEADING | {"rows": [row]}
    (found,), warned = read(retyped(clean, data.draw), encoding)
    assert ([found], warned) == read(clean) and not warned
    assert (found.family, found.when, vars(found.config)) == (row["family"], row["when"], row["config"])


@given(rows(), junk, st.data())
def test_junk_anywhere_is_read_or_named(row, value, data):
    contents = HEADING | {"rows": [row]}
    holder = data.draw(st.sampled_from([x for x in (contents, row, row["when"], row["config"]) if x]))
    holder[data.draw(st.sampled_from([*holder]))] = value
    try:
        found, warned = read(contents)
    except table.DamagedTable as damage:
        assert "sm_90.json is damaged" in str(damage) and str(damage).endswith("; mend or delete it")
    else:
        assert len(found) + len(warned) == len(contents["rows"])
        for kept in found:
            legal = TABLE_FORMATS[kept.family].legal
            assert all(type(x) is int and x in legal[name] for name, x in vars(kept.config).items())
