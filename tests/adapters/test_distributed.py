"""Real processes, with gloo on the loopback interface. ranks.py has the checks."""

import os
import re
import subprocess
import sys

import pytest
from programs import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the interface has another name elsewhere")
SUPPORT = ROOT / "tests/support"


def run_on(ranks, program):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
    meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    done = subprocess.run(
        [*launcher, *meeting, program],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr[-6000:]


@pytest.mark.parametrize("ranks", [2, 4] if "ANYHEAD_TEST_EVERYTHING" in os.environ else [4])
def test_ranks_match_one_process(ranks):
    """The ranks also work in groups of half their number."""
    run_on(ranks, SUPPORT / "ranks.py")


def test_dtensors_and_context_parallel():
    run_on(4, SUPPORT / "dtensor_ranks.py")


def test_the_program_in_the_docs(tmp_path):
    page = (ROOT / "docs/training.md").read_text("utf-8")
    (code,) = re.findall(r"^```py\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    (program := tmp_path / "program.py").write_text(code, "utf-8")
    run_on(2, program)
