"""The planned kernels compile, with no GPU, to the instructions that they are meant to use.

ANYHEAD_TEST_TRITONS lists folders that hold releases of Triton, the oldest first. That one compiles for
every target, and the others for one target of each kind.
ANYHEAD_TEST_EVERYTHING compiles all the shapes for each.
"""

import json
import os
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest
from machine import INTERPRETED
from programs import ROOT
from register_operands import kept_operands

from anyhead._runtime.releases import check_target
from anyhead._spec.target import TARGETS, target_named

pytest.importorskip("triton")

TRITONS = os.environ.get("ANYHEAD_TEST_TRITONS", "").split(os.pathsep)
MMA_INSTRUCTIONS = {
    "sm_70": set(),
    "sm_75": set(),
    **{f"sm_{number}": {"mma.sync"} for number in (80, 86, 87, 89, 120, 121)},
    "sm_90": {"mma.sync", "wgmma.mma_async"},
    **{f"sm_{number}": {"mma.sync", "tcgen05.mma"} for number in (100, 103, 110)},
    **{name: set() for name in ("gfx906", "gfx1030")},
    **{name: {"v_wmma"} for name in ("gfx1100", "gfx1201")},
    **{name: {"v_mfma"} for name in ("gfx90a", "gfx942", "gfx950")},
}
# The targets of one string share a process, since starting one takes as long as compiling a kernel.
EVERY_TARGET = [
    "sm_90",
    "sm_80 sm_86 sm_87 sm_89",
    "sm_70 sm_75",
    "sm_100 sm_103 sm_110 sm_120 sm_121",
    "gfx906 gfx1030 gfx1100 gfx1201",
    "gfx90a gfx942 gfx950",
]
ONE_OF_EACH_KIND = ["sm_90", "sm_70 sm_75 sm_80 sm_110 gfx906 gfx1030 gfx942"]
ON_HOPPER = {"d40", "d72", "d112 bf16", "d160", "d256", "d72 padding", "d128 bias", "d128 long", "192/128"}
ON_HOPPER |= {"latent", "latent long", "max logit", "mods", "mods straddling", "8 bits"}
WITHOUT_PRODUCTS = {"bwd_preprocess", "bwd_round_dq", "bwd_selected_round", "summarize_blocks"}
WITHOUT_PRODUCTS |= {"bwd_round_captured", "expand_block_lists", "summarize_kinds"}


def expected_family(name, target):
    if name.startswith("forced"):
        return name.split()[1]
    if target == "sm_75":
        return "tile" if "bf16" in name or "fp32" in name or "Gluon" in name else "turing"
    if target == "sm_90" and (name in ON_HOPPER or name.startswith("serving")):
        return "hopper"
    return "mma" if MMA_INSTRUCTIONS[target] else "tile"


def run_script(name, arguments, triton, cache):
    """With a fresh cache, since ptxas's log is not kept in it."""
    search_path = os.pathsep.join(filter(None, [triton, os.environ.get("PYTHONPATH")]))
    changes = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache), "PYTHONPATH": search_path}
    changes |= {
        "TRITON_DISABLE_LINE_INFO": "1",
        "DISABLE_PTXAS_OPT": str(int(arguments != ["sm_90"])),
    }  # quicker
    command = [sys.executable, ROOT / "tests/support" / name, *arguments]
    done = subprocess.run(command, env=os.environ | changes, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr.partition("nanobind:")[0][-4000:]
    return done.stdout


@pytest.mark.skipif(not INTERPRETED, reason="on a GPU, every check is also replayed")
@pytest.mark.parametrize("triton", TRITONS, ids=lambda text: Path(text or "installed").name)
def test_launches_and_replays_match_tritons_own_launcher(triton, tmp_path):
    run_script("launching.py", [tmp_path], triton, tmp_path)


@pytest.mark.parametrize(
    ("target", "release", "advice"),
    [
        ("gfx906", "3.7.1", "3.8.0"),
        ("gfx1010", "3.8.0", "3.7.1"),
        ("gfx1032", "3.9.0", "3.8.0"),
        ("gfx1030", "3.10.0+git1", "3.8.0"),
        ("sm_110", "3.6.0", "3.7.1"),
    ],
)
def test_a_release_that_lacks_the_target_names_one_that_has_it(target, release, advice, monkeypatch):
    from anyhead._runtime.compiler import compile_variant

    monkeypatch.setattr("triton.__version__", release)
    with pytest.raises(RuntimeError, match=f"cannot compile for {target}; install Triton {advice}"):
        compile_variant(None, target_named(target))
    check_target(target_named(target), advice)


@pytest.mark.parametrize(
    ("targets", "kilobytes"),
    [
        ("sm_70", 96),
        ("sm_75 gfx906 gfx1030 gfx1100 gfx1201 gfx90a gfx942", 64),
        ("sm_80 sm_87", 163),
        ("sm_86 sm_89 sm_120 sm_121", 99),
        ("sm_90 sm_100 sm_103 sm_110", 227),
    ],
)
def test_each_cards_shared_memory_is_known(targets, kilobytes):
    assert {target_named(name).shared_bytes for name in targets.split()} == {kilobytes * 1024}


@pytest.mark.parametrize(
    ("step", "is_found"),
    [
        ("product 8, round 12, product 12", True),
        ("product 8, round 8, product 8", True),  # as ptxas miscompiles the first
        ("product 8", False),
        ("round 8, product 8, product 8", False),
        ("product 8, round 12, product 12, round 8", False),
    ],
)
def test_an_operand_that_stays_in_registers_is_found(step, is_found):
    code = {"product": "HGMMA.64x64x16.F32 R24, R{}, gdesc[UR8], R24", "round": "F2FP.F16.F32 R{}, R1, R2"}
    lines = [code[kind].format(register) for kind, register in map(str.split, step.split(", "))]
    body = "".join(f"    /*0000*/    {line} ;\n" for line in (*lines, "@P0 BRA `(.L_x_0)", "EXIT"))
    assert bool(kept_operands(".L_x_0:\n" + body)) == is_found


def test_every_target_is_compiled():
    assert {*MMA_INSTRUCTIONS, "cpu"} == {*" ".join(EVERY_TARGET).split(), "cpu"} == {*TARGETS}


def can_compile(target, release):
    try:
        check_target(TARGETS[target], release)
    except RuntimeError:
        return False
    return True


@pytest.mark.parametrize(
    ("triton", "targets"),
    [
        (folder, targets)
        for folder in TRITONS
        for targets in (EVERY_TARGET if folder == TRITONS[0] else ONE_OF_EACH_KIND)
    ],
    ids=lambda text: Path(text or "installed").name,
)
def test_kernels_compile(triton, targets, tmp_path):
    release = next(distributions(name="triton", path=[triton] if triton else sys.path)).version
    able = [target for target in targets.split() if can_compile(target, release)]
    reports = json.loads(run_script("compiling.py", able, triton, tmp_path))
    assert able and [*reports] == able
    for target, report in reports.items():
        check_report(target, report, release)


def check_report(target, report, release):
    assert release.startswith(report["triton"])
    expected = {"mma.sync", "HMMA"} if target == "sm_75" else MMA_INSTRUCTIONS[target]
    for name, kernel in (report["backward"] | report["kernels"]).items():
        assert not kernel["kept_operands"], name
    for name, kernel in report["backward"].items():
        assert kernel["shared_bytes"] <= kernel["estimated_bytes"] <= TARGETS[target].shared_bytes, name
        multiplies = bool(expected) and kernel["kernel"] not in WITHOUT_PRODUCTS
        assert bool(expected & {*kernel["instructions"]}) == multiplies or "fp32" in name, name
        assert not (kernel["serialised"] and kernel["kernel"] == "bwd_sm90"), name
    for name, kernel in report["kernels"].items():
        family, instructions = kernel["family"], set(kernel["instructions"])
        assert kernel["target"] == target
        assert family == expected_family(name, target), name
        assert kernel["shared_bytes"] <= TARGETS[target].shared_bytes, name
        if family == "hopper":
            assert instructions == {"cp.async.bulk.tensor", "wgmma.mma_async"}, name
            assert not kernel["serialised"], name
            assert name not in ("d40", "d72") or int(name[1:]) in kernel["product_widths"], name
            assert name not in ("d40", "d72", "latent") or not kernel["copies_operands"], name
            # Triton 3.9 spills a few of the consumers' registers. A producer's spills would be many more.
            assert name not in ("d40", "d72") or kernel["spilled_bytes"] <= 16, name
            assert kernel["has_one_copy"] == ("latent" not in name and "q8_0" not in name), name
            continue
        assert kernel["shared_bytes"] <= kernel["estimated_bytes"], name
        if family == "turing":
            assert instructions == ({"mma.sync", "HMMA"} if target == "sm_75" else {"mma.sync"}), name
        elif family == "mma":
            assert instructions & MMA_INSTRUCTIONS[target], name
        else:
            assert not instructions, name
