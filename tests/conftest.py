import os
import re
from contextlib import nullcontext
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from bounds import checked_accesses
from interpreting import speed_up_the_interpreter
from routes import INTERPRETED_ROUTES, ROUTES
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
# tile shares mma's kernel, so in the slow interpreter it gets only test_families.py.
EVERY_TEST_ALSO_ON = [] if INTERPRETED else ["tile"]
# These take minutes in the interpreter. They always run on the CPU family and on a GPU.
SLOW_TO_INTERPRET = re.compile(
    r"(fp32_accuracy|wide_head\w+|test_head_sizes)\[mma-.*(1024|777|576)|hidden_blocks_and_empty_rows\[mma-False"
    r"|masks_broadcast\[mma-(bhqk-additive|b__k-bool|_h_k-bool|b_q_-additive|qk|k-).*-200-"
)
SMALL_TOWER = os.environ.get("ANYHEAD_TEST_TOWER", "facebook/dinov2-small")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    if INTERPRETED and "ANYHEAD_TEST_EVERYTHING" not in os.environ:
        for item in items:
            if SLOW_TO_INTERPRET.search(item.name):
                item.add_marker(pytest.mark.skip(reason="slow to interpret; set ANYHEAD_TEST_EVERYTHING"))


@pytest.fixture(scope="session", autouse=True)
def _quicker_interpreter():
    if INTERPRETED and find_spec("triton"):
        speed_up_the_interpreter()


@pytest.fixture(scope="session", autouse=True)
def _no_tables_of_the_user(tmp_path_factory):
    from anyhead._planning import table

    empty = tmp_path_factory.mktemp("tables")
    table.user_folder = lambda: empty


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


@pytest.fixture(params=["cpu", "mma", "hopper", *EVERY_TEST_ALSO_ON])
def device(request):
    """Forces each family in turn, and gives its device."""
    yield from on_family(request.param)


@pytest.fixture(params=["cpu", "mma", *EVERY_TEST_ALSO_ON])
def general_device(request):
    """Likewise for the families that take every call."""
    yield from on_family(request.param)


@pytest.fixture(params=["cpu", "mma", "turing", *EVERY_TEST_ALSO_ON])
def portable_device(request):
    """Likewise with turing, which takes every call in fp16."""
    yield from on_family(request.param)


@pytest.fixture(params=["cpu", "mma"] if INTERPRETED else ["planned"])
def planned_device(request):
    """On a GPU, the planner is left to choose."""
    yield from on_family(request.param) if INTERPRETED else ["cuda"]


@pytest.fixture(params=ROUTES)
def route(request):
    """Each forward kernel in turn. In the interpreter, every access to memory is checked as well."""
    route = ROUTES[request.param]
    if INTERPRETED and request.param not in INTERPRETED_ROUTES:
        pytest.skip("needs a GPU")
    if route.config == "DecodingConfig" and (
        torch.version.hip or torch.cuda.get_device_capability() < (8, 0)
    ):
        pytest.skip("needs sm_80 or later")
    device = device_for(route.family)
    with (
        anyhead.use_kernel(route.family),
        anyhead.batch_invariant() if route.is_invariant else nullcontext(),
        checked_accesses() if INTERPRETED and route.family != "cpu" else nullcontext(),
    ):
        yield replace(route, device=device)


@pytest.fixture(params=["mma", "hopper"])
def gpu(request):
    """Likewise for the families on a real GPU."""
    if INTERPRETED:
        pytest.skip("needs a GPU")
    yield from on_family(request.param)


@pytest.fixture
def cuda():
    """A GPU, with the planner left to choose."""
    if INTERPRETED:
        pytest.skip("needs a GPU")
    return "cuda"


@pytest.fixture
def calls(monkeypatch):
    """Each call that reaches a kernel family, as a `Call`. None is replayed."""
    from anyhead._interface import dispatch, repeats

    seen = []
    monkeypatch.setattr(repeats, "_seen", {})
    monkeypatch.setattr(repeats, "_record", lambda key, function, arguments, addresses: function(*arguments))
    monkeypatch.setattr(
        dispatch, "_allocate", lambda call, usual=dispatch._allocate: seen.append(call) or usual(call)
    )
    return seen


@pytest.fixture(autouse=True)
def _seeded_and_poisoned(monkeypatch):
    """Results are allocated full of NaN, so that an element that is never written shows."""
    from anyhead._interface import dispatch, fallback

    def poisoned(call, allocate=dispatch._allocate):
        return tuple(None if tensor is None else tensor.fill_(float("nan")) for tensor in allocate(call))

    monkeypatch.setattr(dispatch, "_allocate", poisoned)
    monkeypatch.setattr(fallback, "_without_gluon", {})
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _memory_given_back():
    """The workers share one card."""
    yield
    if HAS_GPU and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()
