"""Each kernel on a real GPU: large grids, graphs, streams, threads, and running out of memory."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from inputs import ints, plan_of, qkv, stored_as
from reference import assert_right, check, check_gradients, gradients

import anyhead
from anyhead._api.dispatch.modes import current_mode, in_mode

REPEATS, THREADS = 1000, 4


@pytest.fixture
def route(cuda, route):
    route.skip_unless(route.device == "cuda")
    return route


@pytest.mark.parametrize("axis", ["batch", "heads"])
def test_grids_beyond_65535(route, axis):
    route.skip_unless(not (route.page_size and route.v_dim))  # the reference would take tens of GB
    sizes = {"batch": 70_000, "heads": 1} if axis == "batch" else {"heads": 70_000, "kv_heads": 70_000}
    q, k, v = route.inputs(3, 2, **sizes)
    route.check(q, k, v)
    if route.has_gradients:
        check_gradients(q, k, v)


def test_a_graph_replays_with_new_lengths(route):
    q, k, v = route.inputs(4096, batch=2)
    lengths = ints(q.device, [4096, 4096])
    _, stored, options = route.attend(q, k, v, kv_lens=lengths, causal=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = anyhead.attention(q, *stored, return_lse=True, **options)
    for new in ([5, 3333], [4096, 0]):
        lengths.copy_(ints(q.device, new))
        graph.replay()
        assert_right(*results, q, *stored, **options)


def test_a_side_stream_is_used(route):
    q, k, v = route.inputs(1024)
    (expected, _), stored, _ = route.attend(q, k, v)
    late = torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        out = anyhead.attention(late.copy_(q), *stored)
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one(route):
    q, k, v = route.inputs(1024)
    route.check(q, k, v)
    q, k, v = (x.to("cuda:1") for x in (q, k, v))
    assert route.check(q, k, k[..., : route.v_dim] if route.v_dim else v).device == q.device
    assert torch.cuda.current_device() == 0


def test_a_new_thread_replays_on_other_tensors(route):
    route.check(*route.inputs(256))
    with ThreadPoolExecutor(1) as thread:
        thread.submit(in_mode(current_mode())(route.check), *route.inputs(256)).result()


def assert_always_the_same_bits(run):
    """Alone, and then from several threads, each with a stream of its own."""
    expected = run()

    def mismatches(stream):
        with torch.cuda.stream(stream):
            differs = [(x != y).any() for _ in range(REPEATS) for x, y in zip(run(), expected, strict=True)]
            return int(torch.stack(differs).sum())

    assert mismatches(torch.cuda.current_stream()) == 0
    with ThreadPoolExecutor(THREADS) as threads:
        tasks = [
            threads.submit(in_mode(current_mode())(mismatches), torch.cuda.Stream()) for _ in range(THREADS)
        ]
        assert [task.result() for task in tasks] == [0] * THREADS


@pytest.mark.timeout(300, method="thread")  # a kernel that hangs takes no signal
@pytest.mark.parametrize("masked", [False, True])
def test_repeats_give_the_same_bits(route, masked):
    q, k, v = route.inputs(3008, batch=3)
    k *= torch.linspace(0.1, 2, 3008).to(k)[:, None, None]
    options = {"mask": torch.arange(3008, device=q.device) % 900 < 400} if masked else {}
    results, stored, options = route.attend(q, k, v, kv_lens=ints(q.device, [3008, 70, 2000]), **options)
    assert_right(*results, q, *stored, **options)
    assert_always_the_same_bits(partial(anyhead.attention, q, *stored, return_lse=True, **options))


@pytest.mark.timeout(300, method="thread")
@pytest.mark.parametrize("schedule", ["uses_stream_k", "schedules_dynamically"])
def test_repeats_of_programs_that_wait_for_one_another(cuda, schedule):
    q, k, v = qkv(cuda, 5776, 5776, heads=16)
    causal = schedule == "schedules_dynamically"
    plan = plan_of(q, k, v, causal=causal)
    if plan.family != "hopper":
        pytest.skip("needs sm_90")
    assert getattr(plan, schedule)
    assert_always_the_same_bits(partial(anyhead.attention, q, k, v, causal=causal, return_lse=True))


@pytest.mark.timeout(300, method="thread")
@pytest.mark.parametrize("dim", [40, 256])
def test_repeats_of_the_backward_pass(cuda, dim):
    q, k, v = qkv(cuda, 500, 700, dim, batch=2, heads=4, kv_heads=2)
    upstream, attend = [torch.randn_like(q)], partial(anyhead.attention, causal=True, return_lse=True)
    check_gradients(q, k, v, upstream, causal=True)
    assert_always_the_same_bits(lambda: [*gradients(attend, {"q": q, "k": k, "v": v}, upstream).values()])


@pytest.mark.parametrize("is_first_call", [False, True])
def test_running_out_of_memory_leaves_the_library_usable(cuda, is_first_call):
    q, k, v = qkv(cuda, 200, 20_000 + is_first_call, 128, heads=32, kv_heads=8)
    k, v = stored_as(k, "q8_0"), stored_as(v, "q8_0")
    plan = anyhead.explain(q, k, v)
    if not is_first_call:
        anyhead.attention(q, k, v)
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / total)
    held = []
    try:
        with pytest.raises(torch.OutOfMemoryError):
            while True:
                held.append(anyhead.attention(q, k, v))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    held.clear()
    assert anyhead.explain(q, k, v) == plan
    check(q, k, v)
