"""A built wheel, installed outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import anyhead

ROOT = Path(__file__).parents[1]
PROGRAM = """
import json, sys, torch
before = set(sys.modules)
import anyhead
imported = {name.split(".")[0] for name in sys.modules.keys() - before} - sys.stdlib_module_names
found = {"file": anyhead.__file__, "imported": sorted(imported), "started_cuda": torch.cuda.is_initialized()}
print(json.dumps(found))
from anyhead._tools.cli.app import main
sys.argv[1:] = ["explain", "encoder-d72", "--target", "gfx1030"]
main()
"""


def files_in(package):
    return {
        path.relative_to(package) for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc"
    }


@pytest.mark.skipif("HF_HUB_OFFLINE" in os.environ, reason="the build fetches setuptools")
def test_a_wheel_holds_everything_and_imports_nothing_more_than_torch(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "src/anyhead", source / "src/anyhead")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, source], check=True)
    subprocess.run([*pip, "install", "--no-deps", "--target", site, *tmp_path.glob("*.whl")], check=True)
    assert files_in(site / "anyhead") == files_in(ROOT / "src/anyhead")
    assert shutil.which("anyhead", path=site / "bin")

    environment = os.environ | {"PYTHONPATH": str(site), "XDG_CACHE_HOME": str(tmp_path)}
    output = subprocess.check_output(
        [sys.executable, "-c", PROGRAM], cwd=tmp_path, env=environment, text=True
    )
    report, _, plan = output.partition("\n")
    assert json.loads(report) == {
        "file": str(site / "anyhead/__init__.py"),
        "imported": ["anyhead"],
        "started_cuda": False,
    }
    assert "the shipped table for amd rdna2" in plan


def test_check_runs_from_a_source_tree(monkeypatch):
    from anyhead._tools.bench.report import versions

    monkeypatch.setattr("importlib.metadata.Distribution.discover", lambda **_: iter(()))
    assert versions(on_gpu=False)["anyhead"] == anyhead.__version__
