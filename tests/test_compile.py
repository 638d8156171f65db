"""The planned kernels compile, with no GPU, to the instructions that they are meant to use.

ANYHEAD_TEST_TRITONS lists folders that hold other releases of Triton to compile with.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from anyhead._spec.target import TARGETS

pytest.importorskip("triton")

TRITONS = [folder for folder in os.environ.get("ANYHEAD_TEST_TRITONS", "").split(os.pathsep) if folder] or [
    None
]
ON_HOPPER = {"d40", "d72", "d72 bf16 causal", "d112", "d256", "d72 padding", "d128 bias", "192/128"}


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize("triton", TRITONS, ids=lambda folder: Path(folder or "installed").name)
def test_kernels_compile(triton, target, tmp_path):
    search_path = os.pathsep.join(filter(None, [triton, os.environ.get("PYTHONPATH")]))
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "TRITON_CACHE_DIR": str(tmp_path),
        "PYTHONPATH": search_path,
    }
    script = Path(__file__).with_name("compiling.py")
    done = subprocess.run([sys.executable, script, target], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    report = json.loads(done.stdout)
    assert triton is None or list(Path(triton).glob(f"triton-{report['triton']}*.dist-info"))
    for name, kernel in report["kernels"].items():
        assert kernel["target"] == target
        assert kernel["shared_bytes"] <= TARGETS[target].shared_bytes, name
        assert kernel["family"] == ("hopper" if target == "sm_90" and name in ON_HOPPER else "mma"), name
        if kernel["family"] == "hopper":
            assert kernel["instructions"] == ["cp.async.bulk.tensor", "wgmma.mma_async"], name
            assert not kernel["serialised"], name
        else:
            assert kernel["shared_bytes"] <= kernel["estimated_bytes"], name
            assert "fp32" in name or {"mma.sync", "wgmma.mma_async"} & {*kernel["instructions"]}, name
