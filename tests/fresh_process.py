import os
import subprocess
import sys
from pathlib import Path

import pytest


def in_a_fresh_process(script):
    if sys.platform != "linux":
        pytest.skip("needs Linux")
    environment = os.environ | {"TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, cwd=Path(__file__).parent, env=environment, text=True)
