import os
import subprocess
import sys

import pytest


def in_a_fresh_process(script):
    """It can import what this process can."""
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    environment = os.environ | {
        "TRITON_INTERPRET": "0",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, env=environment, text=True)
