"""What this machine can run. Without a GPU, importing it turns Triton's interpreter on."""

import os

import pytest
import torch
from translation import translate_from

import anyhead

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # before any kernel is imported
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
TRANSLATED = os.environ.get("ANYHEAD_TEST_TRANSLATE")
if TRANSLATED:
    translate_from(TRANSLATED)
SMALL_TOWER = os.environ.get("ANYHEAD_TEST_TOWER", "facebook/dinov2-small")


def has_capability(least):
    """Of NVIDIA's, as far as the code that runs here goes."""
    if INTERPRETED or torch.version.hip:
        return False
    major, minor = torch.cuda.get_device_capability()
    return (int(TRANSLATED[3:]) if TRANSLATED else 10 * major + minor) >= least


def device_for(family):
    """Where the family runs here; skips the test if it cannot."""
    if family == "cpu":
        return "cpu"
    triton = pytest.importorskip("triton")
    if INTERPRETED and family in ("mma", "tile"):
        import numpy as np
        from packaging.version import Version

        if Version(triton.__version__) < Version("3.7") and Version(np.__version__) >= Version("2.4"):
            pytest.skip("Triton 3.6's interpreter needs numpy<2.4")
        return "cpu"
    if INTERPRETED:
        pytest.skip(f"no GPU for {family}")
    x = torch.empty(1, 64, 1, 64, dtype=torch.float16, device="cuda")
    try:
        with anyhead.use_kernel(family):
            anyhead.explain(x, x, x)
    except ValueError as refusal:
        pytest.skip(str(refusal))
    return "cuda"


def on_family(family):
    device = device_for(family)
    with anyhead.use_kernel(family):
        yield device
