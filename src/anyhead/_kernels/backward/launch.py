import torch
import triton.language as tl
from torch import Tensor

from anyhead._kernels import arguments, row_launch
from anyhead._kernels.arguments import Head, Strided, optional, strided
from anyhead._kernels.backward.blocks import Inputs, Shape, Statistics
from anyhead._kernels.backward.keys import key_gradients
from anyhead._kernels.backward.mask import mask_gradients
from anyhead._kernels.backward.queries import query_gradients
from anyhead._kernels.masks import launch as masks
from anyhead._kernels.portable.launch import compiler_options
from anyhead._kernels.runtime import Launch, Options
from anyhead._spec.call import Call
from anyhead._spec.chunks import cdiv, chunk_edges
from anyhead._spec.gradients import Gradients, Upstream
from anyhead._spec.plan import BackwardPlan, Multiply, PortableConfig


def launches(call: Call, plan: BackwardPlan, upstream: Upstream, wanted: Gradients) -> list[Launch]:
    device, (batch, _, heads, _) = call.q.device, call.q.shape
    inputs = Inputs(
        *map(_in_rows, (call.q, call.k.data, call.v.data, upstream.out_grad)),
        arguments.sequences(call),
        arguments.scoring(call),
        None if call.mask is None else masks.unclassified(call, use_alignment=True),
        call.dropout,
    )
    statistics = Statistics(*(torch.empty_like(upstream.lse) for _ in range(2)), wanted.deltas)

    shape, options = _compiled_as(call, plan.queries, plan.multiply)
    slots = arguments.tile_slots(call, 1, shape.block_q)
    per_row = [optional(x, torch.float32, device) for x in (upstream.lse, upstream.lse_grad, call.sinks)]
    given = (
        inputs,
        _in_rows(upstream.out),
        *per_row,
        int(upstream.is_part),
        statistics,
        strided(wanted.q),
        slots,
    )
    steps = [Launch(query_gradients, slots * _slices(shape.k) * heads * batch, (*given, shape), options)]

    shape, options = _compiled_as(call, plan.keys, plan.multiply)
    kv_batch, keys, kv_heads, _ = call.k.data.shape
    is_packed = call.packing is not None and call.packing.kv_starts is not None
    slots = keys // shape.block_k + call.batch + 2 if is_packed else cdiv(keys, shape.block_k)
    slices = max(_slices(shape.k), _slices(shape.v))
    for which in [(True, False), (False, True)] if plan.keys_in_two_passes else [(True, True)]:
        given = (inputs, statistics, strided(wanted.k), strided(wanted.v), slots, slices, shape, *which)
        steps.append(Launch(key_gradients, slots * slices * kv_heads * kv_batch, given, options))

    if wanted.mask is not None:
        shape, options = _compiled_as(call, plan.mask, plan.multiply)
        batches, mask_heads, tokens, _ = wanted.mask.shape
        programs = batches * mask_heads * cdiv(tokens, shape.block_q) * cdiv(keys, shape.block_k)
        given = (inputs, statistics, wanted.mask, batches, mask_heads, tokens, shape)
        steps.append(Launch(mask_gradients, programs, given, options))
    return steps


def _in_rows(tensor: Tensor) -> Strided:
    """The kernels take only contiguous rows. The gradient of a sum, for one, has none."""
    described = strided(tensor if tensor.stride(3) == 1 else tensor.contiguous())
    return described._replace(column_stride=None)


def _slices(head: Head) -> int:
    return cdiv(head.dim, head.edges[-1])


def _compiled_as(call: Call, config: PortableConfig, multiply: Multiply) -> tuple[Shape, Options]:
    k, v = (
        Head(dim, (0, width) if width else chunk_edges(dim))
        for dim, width in ((call.k.dim, config.k_slice), (call.v.dim, config.v_slice))
    )
    shape = Shape(
        k=k,
        v=v,
        dtype=tl.float32 if multiply.in_fp32 else row_launch.DTYPES[call.product_dtype],
        block_q=config.block_q,
        block_k=config.block_k,
        split_fp32=multiply is Multiply.SPLIT_FP32,
        biased=call.biased,
        masked=call.mask is not None,
        drops=call.dropout is not None,
    )
    return shape, (("num_warps", config.warps), ("num_stages", config.stages), *compiler_options(multiply))
