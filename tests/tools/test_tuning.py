"""The tuner."""

import json
import time
from types import SimpleNamespace

import pytest
import torch
from inputs import latent_plan
from programs import run

from anyhead._planning.tables import table
from anyhead._spec.plan import Plan
from anyhead._spec.target import TARGETS
from anyhead._tools.bench.rows import Row
from anyhead._tools.tuning import compiling
from anyhead._tools.tuning.candidates import candidates
from anyhead._tools.tuning.search import choose

LATENT = ["--head-dim", 576, "--v-dim", 512, "--v-in-k", "--q-heads", 20, "--kv-heads", 1, "--kv-len", 8192]


def test_derived_rows_fit_and_say_what_they_are(tables):
    assert run("tune", *LATENT, "--q-len", 512, "--derive-for", "gfx1100").exit_code == 0
    (row,) = json.loads(table.path_in(tables, TARGETS["gfx1100"]).read_text())["rows"]
    assert row["source"] == "derived"
    assert row["config"]["block_q"] < latent_plan(512, "sm_90").config.block_q
    assert (
        "your table for amd rdna3, derived" in run("explain", "mla-gqa20-q512", "--target", "gfx1100").output
    )


@pytest.mark.parametrize(
    ("times", "winner"),
    [
        ({"now": [100] * 3, "fast": [80] * 4, "slow": [90]}, "fast"),
        ({"now": [100] * 3, "barely": [99] * 4}, "now"),
        ({"now": [100, 115, 100], "noisy": [90] * 4}, "now"),
        ({"now": [100] * 3, "lucky": [50, 101, 101, 101]}, "now"),
        ({"now": [100] * 6, "wrong": [1] * 4, "spilled": [1] * 4}, "now"),
    ],
)
def test_a_config_must_be_right_and_win_by_more_than_the_noise(times, winner):
    now, *others = (Plan("fwd_portable", "mma", None, name, "sm_86") for name in times)
    readings = {name: iter(values) for name, values in times.items()}

    def objection(plan):
        return plan.reason if plan.reason in ("wrong", "spilled") else None

    def rough(plan):
        return times[plan.reason][0]

    outcome = choose(
        now, others, objection, rough, lambda plan: next(readings[plan.reason]), time.time() + 60
    )
    assert outcome.plan.reason == winner


def test_tuning_on_a_gpu(cuda, tables, monkeypatch):
    monkeypatch.setattr(compiling, "candidates", lambda *given: candidates(*given)[:2])
    shape = ["--head-dim", 40, "--q-len", 2, "--kv-len", 4096, "--family", "tile"]
    result = run("tune", *shape, "--seconds", 600)
    assert result.exit_code == 0, result.output
    assert " timed" in result.output
    assert "your table" in run("explain", *shape).output
    assert "untuned" in run("bench", *shape, "--against-untuned").output
    print(result.output)


def test_candidates_compile_until_the_deadline(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(compiling, "candidates", lambda *given: candidates(*given)[:1])
    monkeypatch.setattr(compiling, "planned_launches", lambda *given: [SimpleNamespace(variant=object)])
    monkeypatch.setenv("TRITON_INTERPRET", "0")  # for the compilers
    monkeypatch.delenv("TRITON_PTXAS_PATH", raising=False)  # Inductor leaves one behind that may lack sm_70
    row, volta = Row("d40", "test", 1, 2, 2, 4, 256, 40, 40), TARGETS["sm_70"]

    def verdicts(seconds):
        return [
            *compiling.compile_candidates([row], torch.float16, volta, time.time() + seconds)[row].values()
        ]

    assert verdicts(0) == ["not tried"]
    assert verdicts(600) == [None]
