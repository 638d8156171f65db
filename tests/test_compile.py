"""The planned kernels compile, with no GPU, to the instructions that they are meant to use.

ANYHEAD_TEST_TRITONS lists folders that hold releases of Triton, the oldest first. That one compiles for
every target, and the others for one target of each kind.
ANYHEAD_TEST_EVERYTHING compiles all the shapes for each.
"""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from conftest import INTERPRETED
from packaging.version import Version

from anyhead._spec.target import TARGETS

pytest.importorskip("triton")

TRITONS = os.environ.get("ANYHEAD_TEST_TRITONS", "").split(os.pathsep)
MMA_INSTRUCTIONS = {
    "sm_70": set(),
    "sm_75": set(),
    **{f"sm_{number}": {"mma.sync"} for number in (80, 86, 89, 120, 121)},
    "sm_90": {"mma.sync", "wgmma.mma_async"},
    "sm_100": {"mma.sync", "tcgen05.mma"},
    "gfx1030": set(),
    **{name: {"v_wmma"} for name in ("gfx1100", "gfx1201")},
    **{name: {"v_mfma"} for name in ("gfx90a", "gfx942", "gfx950")},
}
ONE_OF_EACH_KIND = ["sm_70", "sm_75", "sm_80", "sm_90", "gfx942"]  # Triton 3.9 has dropped gfx1030
ON_HOPPER = {"d40", "d72", "d112 bf16", "d256", "d72 padding", "d128 bias", "192/128", "latent"}


def expected_family(name, target):
    if name.startswith("forced"):
        return name.split()[1]
    if target == "sm_75":
        return "tile" if "bf16" in name or "fp32" in name or "Gluon" in name else "turing"
    if target == "sm_90" and name in ON_HOPPER:
        return "hopper"
    return "mma" if MMA_INSTRUCTIONS[target] else "tile"


def run_script(name, argument, triton, cache):
    """With a fresh cache, since ptxas's log is not kept in it."""
    search_path = os.pathsep.join(filter(None, [triton, os.environ.get("PYTHONPATH")]))
    changes = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache), "PYTHONPATH": search_path}
    changes |= {
        "TRITON_DISABLE_LINE_INFO": "1",
        "DISABLE_PTXAS_OPT": str(int(argument != "sm_90")),
    }  # quicker
    command = [sys.executable, Path(__file__).with_name(name), argument]
    done = subprocess.run(command, env=os.environ | changes, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr.partition("nanobind:")[0][-4000:]
    return done.stdout


@pytest.mark.skipif(not INTERPRETED, reason="on a GPU, every check is also replayed")
@pytest.mark.parametrize("triton", TRITONS, ids=lambda text: Path(text or "installed").name)
def test_launches_and_replays_match_tritons_own_launcher(triton, tmp_path):
    run_script("launching.py", tmp_path, triton, tmp_path)


def test_every_target_is_compiled():
    assert {*MMA_INSTRUCTIONS, "cpu"} == {*TARGETS}


@pytest.mark.parametrize(
    ("triton", "target"),
    [
        (folder, target)
        for folder in TRITONS
        for target in (MMA_INSTRUCTIONS if folder == TRITONS[0] else ONE_OF_EACH_KIND)
    ],
    ids=lambda text: Path(text or "installed").name,
)
def test_kernels_compile(triton, target, tmp_path):
    if target == "gfx1030" and not triton and Version(version("triton")) >= Version("3.9"):
        pytest.skip("the installed Triton has dropped this target")
    report = json.loads(run_script("compiling.py", target, triton, tmp_path))
    assert not triton or list(Path(triton).glob(f"triton-{report['triton']}*.dist-info"))
    expected = {"mma.sync", "HMMA"} if target == "sm_75" else MMA_INSTRUCTIONS[target]
    for name, kernel in report["backward"].items():
        assert kernel["shared_bytes"] <= TARGETS[target].shared_bytes, name
        assert bool(expected & {*kernel["instructions"]}) == bool(expected) or "fp32" in name, name
        assert not kernel["serialised"] or name not in ("backward d72 0", "backward d72 1"), name
    for name, kernel in report["kernels"].items():
        family, instructions = kernel["family"], set(kernel["instructions"])
        assert kernel["target"] == target
        assert family == expected_family(name, target), name
        assert kernel["shared_bytes"] <= TARGETS[target].shared_bytes, name
        if family == "hopper":
            assert instructions == {"cp.async.bulk.tensor", "wgmma.mma_async"}, name
            assert not kernel["serialised"], name
            assert name not in ("d40", "d72") or int(name[1:]) in kernel["product_widths"], name
            assert kernel["has_one_copy"] == (report["triton"].startswith("3.6") and name != "latent"), name
            continue
        assert kernel["shared_bytes"] <= kernel["estimated_bytes"], name
        if family == "turing":
            assert instructions == ({"mma.sync", "HMMA"} if target == "sm_75" else {"mma.sync"}), name
        elif family == "mma":
            assert instructions & MMA_INSTRUCTIONS[target], name
        else:
            assert not instructions, name
