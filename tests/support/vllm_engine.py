"""Starts vLLM on a CPU, and records the calls that reach anyhead's kernels in it."""

import gc
import inspect
import os
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",  # vLLM then keeps Triton, though it finds no GPU
    "TRITON_INTERPRET": "1",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # the tests send functions to their own workers
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])),
}
SETTINGS = {
    "dtype": "float32",
    "enforce_eager": True,
    "block_size": 16,
    "max_model_len": 512,
    "max_num_batched_tokens": 48,
    "max_num_seqs": 4,
    "kv_cache_memory_bytes": 2**26,
    "compilation_config": {"custom_ops": ["none"]},
    "ir_op_priority": {"rms_norm": ["native"], "fused_add_rms_norm": ["native"]},
}


class Seen(NamedTuple):
    heads: int
    head_size: int
    tokens: int
    is_packed: bool
    is_paged: bool
    format: str
    is_invariant: bool


_seen = []


def _start_recording(worker):
    from anyhead._api.dispatch.modes import current_mode
    from anyhead._kernels.cpu import attend as kernel

    def result_of(call, *results):
        batch, length, heads, size = call.q.shape
        layout = batch * length, call.packing is not None, call.k.table is not None, call.k.format.name
        count = len(_seen)
        result = result_of.__wrapped__(call, *results)
        # This replaces the record of its calls to itself, one for each packed sequence.
        _seen[count:] = [(heads, size, *layout, current_mode().batch_invariant)]
        return result

    result_of.__wrapped__ = inspect.unwrap(kernel.result_of)
    kernel.result_of = result_of
    _seen.clear()


def _take_record(worker):
    taken, _seen[:] = list(_seen), []
    return taken


def calls_in(llm):
    """Each worker's calls since the engine started, or since this was last asked."""
    return [[Seen(*call) for call in calls] for calls in llm.collective_rpc(_take_record)]


@contextmanager
def engine(model, **settings):
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    llm = None
    try:
        llm = LLM(str(model), **SETTINGS | {"attention_backend": "CUSTOM"} | settings)
        llm.collective_rpc(_start_recording)
        yield llm
    finally:
        if llm is not None:
            llm.llm_engine.engine_core.shutdown()
        del llm
        cleanup_dist_env_and_memory()
        gc.collect()
