"""Whom `batch_invariant` and `use_kernel` hold for: tasks, generators, threads and decorated functions."""

import asyncio
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager
from contextvars import copy_context
from functools import partial

import pytest
import torch
from inputs import qkv

import anyhead

X = torch.empty(1, 4096, 16, 576, dtype=torch.float16, device="meta")  # latent, which both blocks move to mma
ON, OFF = "mma", "hopper"


def family():
    return anyhead.explain(X, X, X[..., :512], target="sm_90").family


@pytest.fixture(
    params=[anyhead.batch_invariant, partial(anyhead.use_kernel, ON)], ids=["invariant", "kernel"]
)
def block(request):
    yield request.param
    assert family() == OFF


def stream(block):
    with block():
        while True:
            yield family()


def test_tasks_neither_share_a_block_nor_end_each_others(block):
    async def request(block, waits):
        with block():
            for _ in range(waits):
                await asyncio.sleep(0)
            return family()

    async def serve():
        return await asyncio.gather(request(block, 1), request(ExitStack, 2), request(block, 3))

    def from_a_generator():
        yield asyncio.run(serve())

    assert asyncio.run(serve()) == next(from_a_generator()) == [ON, OFF, ON]


def test_a_task_keeps_the_mode_that_it_was_started_in(block):
    async def look():
        return family()

    async def serve():
        with block():
            task = asyncio.create_task(look())
        return family(), await task

    assert asyncio.run(serve()) == (OFF, ON)


def test_a_suspended_generator_keeps_its_block_to_itself(block):
    first, second = stream(block), stream(partial(anyhead.use_kernel, "tile"))
    assert [next(first), family(), next(second), family(), next(first)] == [ON, OFF, "tile", OFF, ON]
    with ThreadPoolExecutor(1) as thread:
        assert [thread.submit(look).result() for look in (first.__next__, family)] == [ON, OFF]
        thread.submit(first.close).result()
    with anyhead.use_kernel("turing"):
        assert [next(second), family()] == ["tile", "turing"]


def test_a_generator_loses_its_consumers_block_when_that_ends(block):
    looks = stream(ExitStack)
    with block():
        assert next(looks) == ON
    assert next(looks) == OFF


def test_an_asynchronous_generator(block):
    async def looks():
        with block():
            while True:
                yield family(), await asyncio.to_thread(family)

    async def serve():
        steps = looks()
        return [await anext(steps), family(), await anext(steps)]

    assert asyncio.run(serve()) == [(ON, ON), OFF, (ON, ON)]


def test_a_context_manager_passes_its_block_on(block):
    @contextmanager
    def wrapped():
        with block():
            yield

    @asynccontextmanager
    async def awaited():
        with wrapped():
            yield

    async def look():
        async with awaited():
            return family()

    looks = stream(wrapped)
    assert [next(looks), family(), asyncio.run(look())] == [ON, OFF, ON]
    with ExitStack() as stack:
        stack.enter_context(wrapped())
        assert family() == ON


@pytest.fixture
def in_a_block(block):
    with block():
        yield


def test_a_fixture_passes_its_block_on(in_a_block):
    assert family() == ON


def test_blocks_may_end_in_any_order_and_anywhere(block):
    outer, inner = block(), anyhead.use_kernel("tile")
    outer.__enter__()
    inner.__enter__()
    outer.__exit__()
    assert family() == "tile"
    copy_context().run(inner.__exit__)
    assert family() == OFF
    outer.__enter__()
    with pytest.raises(RuntimeError, match="open already"):
        outer.__enter__()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(outer.__exit__).result()


def test_decorators(block):
    @block()
    def nested(depth):
        return nested(depth - 1) if depth else family()

    @block()
    async def waiting():
        await asyncio.sleep(0)
        return family()

    @block()
    def echo():
        yield (yield family()), family()

    @block()
    async def awaited_echo():
        try:
            yield (yield family()), family()
        except KeyError:
            yield family()

    async def serve():
        steps = awaited_echo()
        seen = [await anext(steps), family(), await steps.asend(7), await steps.athrow(KeyError())]
        return [*seen, *[x async for x in steps], await waiting()]

    steps = echo()
    assert [nested(2), next(steps), family(), steps.send(7)] == [ON, ON, OFF, (7, ON)]
    assert asyncio.run(serve()) == [ON, OFF, (7, ON), ON, ON]


def test_a_block_keeps_no_tensor_alive(block):
    def holder(x):
        with block():
            yield family()

    gc.disable()
    try:
        steps = holder(x := torch.ones(1))
        alive = weakref.ref(x)
        next(steps)
        del steps, x
        assert alive() is None
    finally:
        gc.enable()


def test_a_compiled_function_is_guarded_on_a_generators_mode():
    def backend(graph, examples):
        (node,) = (node for node in graph.graph.nodes if "anyhead" in str(node.target))
        told = node.args[[x.name for x in node.target._schema.arguments].index("batch_invariant")]
        return lambda *tensors: seen.append(told) or graph(*tensors)

    def steps():
        with anyhead.batch_invariant():
            while True:
                yield attend()

    torch.compiler.reset()
    attend = partial(torch.compile(anyhead.attention, backend=backend, fullgraph=True), *qkv("cpu", 5, 9))
    seen, invariant = [], steps()
    for stance in ("default", "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            next(invariant)
            attend()
    assert seen == [True, False] * 2


def test_a_block_within_a_compiled_function(calls):
    def attend(x):
        with anyhead.batch_invariant():
            x = anyhead.attention(x, x, x)
        return anyhead.attention(x, x, x)

    compiled = torch.compile(attend, backend="aot_eager")
    for _ in range(2):
        compiled(torch.randn(1, 5, 2, 8))
    assert [call.batch_invariant for call in calls] == [True, False] * 2
