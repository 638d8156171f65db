"""Compiles a model's kernels before its first request."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Any

import torch

from anyhead._api.dispatch.forward import gpu_for, plan_for, planned_launches
from anyhead._api.explanation import call_of
from anyhead._api.smaller_calls import on_meta, smaller_calls
from anyhead._spec.call import Call
from anyhead._spec.promotion import forward_interval
from anyhead._spec.target import Gpu, best_device
from anyhead._spec.writes import Write

if TYPE_CHECKING:
    from anyhead._runtime.compiler import Launch, Variant


def precompile(*layers: Mapping[str, Any]) -> int:
    """Compiles the kernels for these calls, and for every smaller batch and length, in parallel processes.

    Each layer is a dict with the arguments of `attention` or `varlen_attention` at their largest sizes. Its
    tensors are not read, and may be meta tensors. A layer with a cache gets `write_cache`'s kernels too.

    Returns:
        The count of kernels that are now ready. It is 0 on a CPU, which needs none.
    """
    by_device: dict[torch.device, list[Call]] = {}
    for index, layer in enumerate(layers):
        if not isinstance(layer, Mapping) or not {"q", "k", "v"} <= layer.keys():
            raise TypeError(f"layers[{index}] is no dict with q, k and v; pass dict(q=q, k=k, v=v, ...)")
        with torch.no_grad():
            call = call_of(**layer, reads_lengths=False)
        by_device.setdefault(best_device() if call.q.is_meta else call.q.device, []).append(call)
    count = 0
    for device, calls in by_device.items():
        if device.type == "cuda" and (gpu := gpu_for(device)):
            from anyhead._runtime import launcher

            launcher.load_all(variants := variants_for(calls, gpu), device)
            count += len(variants)
    return count


def variants_for(calls: list[Call], gpu: Gpu) -> "list[Variant]":
    launches = (launch for call in calls for launch in _launches(on_meta(call, {}), gpu))
    return list(dict.fromkeys(launch.variant() for launch in launches))


def _launches(largest: Call, gpu: Gpu) -> "Iterator[Launch]":
    kinds = set()
    for call in smaller_calls(largest):
        try:
            plan = plan_for(call, gpu)
        except ValueError:  # a forced family may refuse some of the sizes
            continue
        sizes: dict[str, Any] = {
            "wave": 0,
            "whole_tiles": plan.whole_tiles > 0,
            "scratch_keys": plan.scratch_keys > 0,
        }
        sizes["listing"] = plan.listing and (call.batch + 1).bit_length()
        kind = (
            replace(plan, reason="", splits=(plan.splits - 1).bit_length(), **sizes),
            forward_interval(call, plan, call.product_dtype),
            call.mask is not None and (call.mask.shape[2] > 1, call.mask_keys % 16 == 0),
        )
        if kind not in kinds and call.q.numel() and not call.sees_no_key:
            kinds.add(kind)
            yield from planned_launches(call, gpu, plan)
    if largest.k.table is not None or largest.kv_lens is not None:
        yield from _writes(largest, gpu)


def _writes(call: Call, gpu: Gpu) -> "Iterator[Launch]":
    from anyhead._kernels.small.cache_write import to_slots

    caches = [
        replace(x, table=None) for x in ((call.k,) if call.v.is_prefix_of(call.k) else (call.k, call.v))
    ]
    for tokens, dtype in product((1, call.q.shape[:2].numel()), (torch.int32, torch.int64)):
        writes = [Write(cache, call.q.new_empty(1, tokens, cache.heads, cache.dim)) for cache in caches]
        yield to_slots(writes, call.q.new_empty(tokens, dtype=dtype), None, gpu.has_pdl)
