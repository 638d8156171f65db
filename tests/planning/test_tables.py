"""Tuning tables, and each GPU's plans from them."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial

import pytest
import torch
from inputs import amid_nan, latent_plan, meta, plan_of, qkv
from machine import device_for
from programs import run
from reference import check

import anyhead
from anyhead._api.dispatch.forward import plan_for, target_for
from anyhead._api.explanation import call_of
from anyhead._planning import planner
from anyhead._planning.tables import table
from anyhead._planning.tables.rows import TuningRow
from anyhead._spec.plan import PortableConfig
from anyhead._spec.problem import describe
from anyhead._spec.target import TARGETS, Amd, target_named
from anyhead._tools.tuning.candidates import candidates

CONFIG = PortableConfig(32, 32, 2, 2)
ROW = TuningRow("mma", {"head_dim": 80}, CONFIG, "measured", "a test")


@pytest.mark.parametrize("q_len", [1, 8, 32, 512])
def test_only_cdna_plans_from_its_rows(q_len):
    for target in ("gfx90a", "gfx942", "gfx950"):
        plan = latent_plan(q_len, target)
        assert "amd cdna" in plan.tuning and plan.config.block_q >= 20 and not plan.config.k_slice
    assert latent_plan(q_len, "gfx1100").tuning == latent_plan(q_len, "sm_121").tuning == "the safe rule"


def test_an_amd_gpu_has_no_capability_to_compare():
    assert not any(hasattr(target, "capability") for target in TARGETS.values() if isinstance(target, Amd))


@pytest.mark.parametrize(("target", "family"), [("sm_130", "mma"), ("sm_72", "tile"), ("gfx1300", "tile")])
def test_an_unknown_gpu_gets_a_safe_plan(target, family):
    plan = plan_of(*meta(), target=target)
    assert (plan.family, plan.tuning) == (family, "the safe rule")
    assert target_named(target).shared_bytes == 64 * 1024


@pytest.mark.filterwarnings("error")
def test_the_shipped_tables_open():
    paths = list(table.SHIPPED.glob("*/*.json"))
    targets = {table.path_in(table.SHIPPED, gpu): gpu for gpu in TARGETS.values() if gpu.name != "cpu"}
    assert paths
    for path in paths:
        sources = {row.source for row in table.read(table.SHIPPED, targets[path])}
        assert sources == ({"measured"} if path.stem == "sm_90" else {"derived"})


def test_a_row_for_the_portable_kernel_holds_until_the_usual_one_wins_its_calls_back(tables):
    target, call = TARGETS["sm_86"], call_of(*meta(), False)
    usual = plan_for(call, target)
    table.add(tables, target, ROW)
    planner.reread_tables()
    assert plan_for(call, target).config == CONFIG
    first, second, *others = candidates(plan_for(call, target), describe(call), target)
    assert first == usual and {second.kernel, others[-1].kernel} == {"fwd_sm80", "fwd_portable"}
    table.add(tables, target, table.row_for(second, "measured", "a test"))
    planner.reread_tables()
    assert plan_for(call, target).config == second.config


def test_the_users_table_comes_first_and_serves_only_its_architecture(tables):
    table.add(tables, TARGETS["sm_86"], replace(ROW, config=replace(CONFIG, warps=8)))
    table.add(tables, TARGETS["sm_86"], ROW)
    assert table.read(tables, TARGETS["sm_86"]) == [ROW]
    assert plan_of(*meta(), target="sm_86").config == CONFIG
    assert plan_of(*meta(), target="sm_89").config != CONFIG
    table.add(tables, TARGETS["sm_121"], replace(ROW, when={"head_dim": 576}))
    assert latent_plan(1, "sm_121").tuning.startswith("your table")


def test_an_interrupted_write_loses_nothing(tables, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    table.add(tables, TARGETS["sm_86"], ROW)
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        table.add(tables, TARGETS["sm_86"], replace(ROW, when={}))
    assert table.read(tables, TARGETS["sm_86"]) == [ROW]
    assert [path.name for path in (tables / "nvidia").iterdir()] == ["sm_86.json"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-9], "Unterminated string"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 9'), "format_version is 9"),
        (lambda text: text.replace("nvidia", "amd"), "vendor is 'amd'"),
        (lambda text: text.replace('"block_k": 32', '"block_k": 48'), "block_k=48"),
        (lambda text: text.replace('"head_dim"', '"head_size"'), "head_size=80"),
        (lambda text: text.replace('"card"', '"cart"'), "in row 1: 'card' is missing"),
        (lambda text: text.replace('"warps": 2', '"warps": 2, "Warps": 4'), "Warps is given twice"),
    ],
)
def test_a_damaged_table_is_named_and_kept(tables, damage, cause):
    table.add(tables, TARGETS["sm_86"], ROW)
    path = table.path_in(tables, TARGETS["sm_86"])
    path.write_text(damaged := damage(path.read_text()))
    with pytest.warns(UserWarning, match=f"{path}.*{cause}"):
        assert plan_of(*meta(), target="sm_86").tuning == "the safe rule"
    result = run("tune", "mla", "--derive-for", "sm_86")
    assert result.exit_code == 1
    assert cause in result.output
    assert path.read_text() == damaged


def typed(tables, *rows, target="sm_86"):
    """A table of these (family, when), with the rest of each row filled in."""
    configs = {"hopper": {"block_k": 64, "warpgroups": 2, "stages": 2}}
    configs["sm80"] = {
        "block_q": 64,
        "block_k": 32,
        "warps": 4,
        "programs_per_processor": 2,
        "q_in_registers": 0,
    }
    rest = {"source": "Measured", "card": "a test"}
    rows = [{"family": f, "when": when, "config": configs.get(f, asdict(CONFIG))} | rest for f, when in rows]
    for row in (row for row in rows if row["family"] == "decoding"):
        row["config"] = {"block_q": 8, "block_k": 32, "warps": 2, "stages": 2}
    path = table.path_in(tables, TARGETS[target])
    path.parent.mkdir()
    heading = {"format_version": 1, "vendor": "NVIDIA", "architecture": target}
    path.write_text(json.dumps(heading | {"rows": rows}), "utf-8-sig")
    return path


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("family", "when"),
    [
        ("mma", {"head_dim": 72, "v_dim": 72}),
        ("MMA", {"Storage": "Native ", "rows": "More"}),
        ("mma", {"head_dim": "72", "bits": 16.0, "v_in_k": "False", "rows": 4096}),
        ("sm80", {"head_dim": 70, "Plain": "True", "rows": 4096}),
        ("hopper", {"head_dim": 72, "v_dim": 72, "scores": "Plain"}),
        ("decoding", {"head_dim": 72, "storage": "F16", "rows": 1}),
    ],
    ids=str,
)
def test_a_row_that_is_clear_serves_its_calls(tables, family, when):
    target = "sm_90" if family == "hopper" else "sm_86"
    typed(tables, (family, when), target=target)
    k, v = (torch.empty(1, 4096, 16, 72, dtype=torch.float16, device="meta") for _ in "kv")
    q = k[:, :1].bfloat16() if family == "decoding" else torch.empty_like(k)
    with anyhead.use_kernel("hopper" if family == "hopper" else "mma"):
        assert plan_of(q, k, v, target=target).tuning.startswith("your table")


@pytest.mark.parametrize(
    ("family", "when", "cause"),
    [
        ("mma", {"storage": "nativ"}, "storage='nativ'; use native or"),
        ("mma", {"bits": 8}, "bits=8; use 16 or 32"),
        ("mma", {"head_dim": 2000}, "head_dim=2000"),
        ("mma", {"short": True}, "mma has no short"),
        ("mma", {"head_dim": 64, "v_dim": 128, "v_in_k": True}, "narrower K"),
        ("mma", {"head_dim": 72, "bits": 32}, "row 1 comes first"),
        ("decoding", {"storage": "native"}, "K's format/V's format"),
        ("decoding", {"rows": "more"}, "rows='more'"),
        ("hopper", {}, "hopper does not run on sm_86"),
    ],
    ids=str,
)
def test_a_row_that_serves_no_call_is_named_and_kept(tables, family, when, cause):
    path = typed(tables, ("mma", {"head_dim": 80, "bits": 32}), (family, when), ("mma", {"bits": 16}))
    with pytest.warns(UserWarning, match=f"row 2 of .*{path} is never used: .*{cause}"):
        assert plan_of(*meta(), target="sm_86").config == CONFIG
    before = json.loads(path.read_bytes())["rows"]
    table.add(tables, TARGETS["sm_86"], ROW)
    assert json.loads(path.read_bytes())["rows"][1:] == before


@pytest.mark.filterwarnings("error")
def test_a_row_for_a_wide_v_within_k_needs_no_head_dim(tables):
    typed(tables, ("mma", {"v_in_k": True, "v_dim": 512}))
    assert latent_plan(512, "sm_86").tuning.startswith("your table")


def test_runs_that_add_at_once_keep_each_others_rows(tables):
    rows = [replace(ROW, when={"head_dim": 16 * size}) for size in range(1, 13)]
    with ThreadPoolExecutor(4) as runs:
        list(runs.map(partial(table.add, tables, TARGETS["sm_86"]), rows))
    assert sorted(table.read(tables, TARGETS["sm_86"]), key=lambda row: row.when["head_dim"]) == rows


@pytest.mark.parametrize(("dim", "v_dim"), [(40, 40), (72, 72), (3, 20), (104, 72)])
def test_tile_pads_a_head_to_8_where_its_row_says_so(tables, dim, v_dim):
    device = device_for("tile")
    q, k, v = map(amid_nan, qkv(device, 9, 70, dim, v_dim))
    with anyhead.use_kernel("tile"):
        target = target_for(q.device)
        table.add(tables, target, TuningRow("tile", {}, replace(CONFIG, head_step=8), "measured", "a test"))
        planner.reread_tables()
        assert plan_of(q, k, v).config.head_step == (8 if target.vendor == "nvidia" else 16)
        check(q, k, v)
        check(q, k, k[..., : min(dim, v_dim) - 1])


def test_matrix_units_never_get_a_head_step_of_8(tables):
    table.add(tables, TARGETS["sm_86"], replace(ROW, config=replace(CONFIG, head_step=8)))
    assert plan_of(*meta(), target="sm_86").config == CONFIG
