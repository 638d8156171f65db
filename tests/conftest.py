import gc
import os
import re
from contextlib import nullcontext
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from bounds import checked_accesses
from hypothesis import settings
from interpreting import prepare_the_interpreter
from machine import HAS_GPU, INTERPRETED, device_for, has_capability, on_family
from routes import INTERPRETED_ROUTES, ROUTES

import anyhead
from anyhead._planning import fwd_decode, fwd_short, fwd_sm80, fwd_sm90_loads, planner, sm80

# tile shares mma's kernel, so in the slow interpreter it gets only test_families.py.
EVERY_TEST_ALSO_ON = [] if INTERPRETED else ["tile"]
LEAST_CAPABILITY = {"mma": 80, "turing": 75, "tile": 70}
# These are slow in the interpreter, where a neighbouring case takes the same code.
# They always run on the CPU family and on a GPU.
SLOW_TO_INTERPRET = re.compile(
    r"(fp32_accuracy|wide_head\w+|test_head_sizes|in_different_formats)\[mma-.*(1024|777|576)"
    r"|hidden_blocks_and_empty_rows\[mma-False"
    r"|masks_broadcast\[mma-(bhqk-additive|b__k-bool|_h_k-bool|b_q_-additive|qk|k-).*-200-"
    r"|kv_indices\[mma-(40-5|2-1)|test_alibi\[mma-shape0-200|groups_and_a_narrower_v\[mma-dtype1"
    r"|prefill_and_decode\[mma-by (sequence-padded|token-paged)|past_the_range_of_q\[mma-\d+-q[45]_1"
)
settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=100)
settings.register_profile("thorough", derandomize=True, database=None, deadline=None, max_examples=5000)
settings.load_profile("thorough" if "ANYHEAD_TEST_EVERYTHING" in os.environ else "seeded")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    # The longest tests go first, so that the workers end together.
    items.sort(key=lambda item: item.path.name not in ("test_compile.py", "test_distributed.py"))
    # Each collection would otherwise walk the millions of objects that torch and transformers import.
    gc.freeze()
    if INTERPRETED and "ANYHEAD_TEST_EVERYTHING" not in os.environ:
        for item in items:
            if SLOW_TO_INTERPRET.search(item.name):
                item.add_marker(pytest.mark.skip(reason="slow to interpret; set ANYHEAD_TEST_EVERYTHING"))


@pytest.fixture(scope="session", autouse=True)
def _prepared_interpreter():
    if INTERPRETED and find_spec("triton"):
        prepare_the_interpreter()


@pytest.fixture(scope="session", autouse=True)
def _no_tables_of_the_user(tmp_path_factory):
    from anyhead._planning.tables import table

    empty = tmp_path_factory.mktemp("tables")
    table.user_folder = lambda: empty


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


def choose_sm80(monkeypatch, is_chosen):
    """For all that it can serve, on any card; or for nothing."""
    if not is_chosen:
        monkeypatch.setattr(sm80, "serves", lambda *arguments, **keywords: False)
    else:
        monkeypatch.setattr(sm80, "is_tuned_for", lambda target: True)
        monkeypatch.setattr(fwd_sm80, "_FEW_ROWS", 0)
        monkeypatch.setattr(fwd_decode, "_is_faster", lambda problem, target: False)


def forget_plans():
    planner.reread_tables()
    planner.backward_plan.cache_clear()


@pytest.fixture(params=["mma", "turing", "tile"])
def sm80_device(request, monkeypatch):
    """A GPU, on which the kernels for sm_80 take all that they can, in each family."""
    if not has_capability(LEAST_CAPABILITY[request.param]):
        pytest.skip("needs a later NVIDIA card")
    choose_sm80(monkeypatch, True)
    forget_plans()
    yield from on_family(request.param)
    forget_plans()


@pytest.fixture(params=ROUTES)
def route(request, monkeypatch):
    """Each forward kernel in turn. In the interpreter, every access to memory is checked as well."""
    route = ROUTES[request.param]
    if INTERPRETED and request.param not in INTERPRETED_ROUTES:
        pytest.skip("needs a GPU")
    device = device_for(route.family)
    if route.kernel in ("fwd_decode", "fwd_sm80") and not has_capability(LEAST_CAPABILITY[route.family]):
        pytest.skip("needs a later NVIDIA card")
    choose_sm80(monkeypatch, route.kernel == "fwd_sm80")
    if route.kernel == "fwd_short":
        monkeypatch.setattr(fwd_short, "_FEWEST_TILES", 1)
        monkeypatch.setattr(fwd_short, "_LONGEST", 256)
    if route.uses_scratch:
        for planning in (fwd_sm90_loads, fwd_sm80):
            monkeypatch.setattr(planning, "_pays_for_scratch", lambda problem: True)
    forget_plans()
    request.addfinalizer(forget_plans)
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
def hopper():
    yield from on_family("hopper")


@pytest.fixture
def cuda():
    """A GPU, with the planner left to choose."""
    if INTERPRETED:
        pytest.skip("needs a GPU")
    return "cuda"


@pytest.fixture
def calls(monkeypatch):
    """Each call that reaches a kernel family, as a `Call`. None is replayed."""
    from anyhead._api.dispatch import forward, replay

    seen = []
    monkeypatch.setattr(replay, "_seen", {})
    monkeypatch.setattr(replay, "_record", lambda key, function, arguments, addresses: function(*arguments))
    monkeypatch.setattr(
        forward, "_allocate", lambda call, usual=forward._allocate: seen.append(call) or usual(call)
    )
    return seen


@pytest.fixture(autouse=True)
def _seeded_and_poisoned(monkeypatch):
    """Results are allocated full of NaN, so that an element that is never written shows."""
    from anyhead._api.dispatch import fallback, forward, replay

    def poisoned(call, allocate=forward._allocate):
        return tuple(None if tensor is None else tensor.fill_(float("nan")) for tensor in allocate(call))

    monkeypatch.setattr(forward, "_allocate", poisoned)
    monkeypatch.setattr(fallback, "_without_gluon", {})
    monkeypatch.setattr(replay, "_seen", {})  # a replay would pass over what a test has patched
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _memory_given_back():
    """The workers share one card."""
    yield
    if HAS_GPU and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture
def tables(tmp_path, monkeypatch):
    """The folder of the user's tuning tables, empty at first."""
    from anyhead._planning.tables import table

    monkeypatch.setattr(table, "user_folder", lambda: tmp_path)
    planner.reread_tables()
    yield tmp_path
    planner.reread_tables()
