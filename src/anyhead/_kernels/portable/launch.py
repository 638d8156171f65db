import torch
import triton.language as tl
from torch import Tensor

from anyhead._kernels import arguments
from anyhead._kernels.arguments import Head, Mask, optional, strided
from anyhead._kernels.masks import launch as masks
from anyhead._kernels.parts.loaders import LOADERS
from anyhead._kernels.portable import kernel
from anyhead._kernels.portable.keys import Cache, Pages, Selection
from anyhead._kernels.runtime import Launch, Options, Stride
from anyhead._kernels.splits.launch import partial_results
from anyhead._spec.call import Call, Source
from anyhead._spec.chunks import cdiv, chunk_edges, padded
from anyhead._spec.plan import Multiply, Plan, PortableConfig

_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}
_TOKENS_PER_STATE = 16


def launches(call: Call, plan: Plan, out: Tensor, lse: Tensor | None) -> list[Launch]:
    config = plan.config
    assert isinstance(config, PortableConfig)
    k, v = call.k, call.v
    shape = _shape(call, plan, config)
    rows_per_token = padded(call.group, config.block_q) if call.selects_per_query else call.group
    slots = arguments.tile_slots(call, rows_per_token, config.block_q)
    grid = kernel.Grid(slots, k.heads, call.q.shape[0], rows_per_token)
    programs = slots * cdiv(v.dim, shape.v.edges[-1]) * grid.kv_heads * grid.batches * plan.splits

    mask, selection, before = _visibility(call, config)
    result = arguments.result(call, out, lse)
    partials, after = partial_results(result, plan.splits, plan.early_join)
    attend = Launch(
        kernel.attend,
        programs,
        (
            strided(call.q),
            _cache(k),
            _cache(v),
            arguments.sequences(call),
            arguments.scoring(call),
            mask,
            selection,
            result,
            partials,
            grid,
            shape,
            LOADERS[k.format.name],
            LOADERS[v.format.name],
        ),
        (("num_warps", config.warps), ("num_stages", config.stages), *_compiler_options(plan.multiply)),
    )
    return [*before, attend, *after]


def _compiler_options(multiply: Multiply) -> Options:
    if multiply in (Multiply.TURING, Multiply.SWIZZLED_FMA):
        from anyhead._kernels.portable import relabelled  # it needs Gluon, which mma does not

        return (
            (
                "source",
                relabelled.TuringSource if multiply is Multiply.TURING else relabelled.SwizzledFmaSource,
            ),
        )
    return (("matrix_instr_nonkdim", 16),) if multiply is Multiply.MFMA_16 else ()


def _shape(call: Call, plan: Plan, config: PortableConfig) -> kernel.Shape:
    k, v = call.k, call.v
    v_in_k = v.is_prefix_of(k) and not config.k_slice and not config.v_slice
    step = config.head_step
    k_edges = (0, config.k_slice) if config.k_slice else chunk_edges(k.dim, v.dim if v_in_k else 0, step)
    v_edges = (0, config.v_slice) if config.v_slice else chunk_edges(v.dim, 0, step)
    block_span = max(k.data.stride(1), v.data.stride(1)) * config.block_k
    return kernel.Shape(
        q=Head(k.dim, k_edges),
        k=Head(k.dim, k_edges, k.format.block, k.format.block_bytes // 2),
        v=Head(v.dim, v_edges, v.format.block, v.format.block_bytes // 2),
        dtype=tl.float32 if plan.multiply.in_fp32 else _DTYPES[call.product_dtype],
        block_q=config.block_q,
        block_k=config.block_k,
        v_in_k=v_in_k,
        narrow_steps=block_span < 2**31 and call.kv_indices is None and not call.max_visible,
        biased=call.biased,
        masked=call.mask is not None,
        split_fp32=plan.multiply is Multiply.SPLIT_FP32,
        early_join=plan.early_join,
    )


def _cache(source: Source) -> Cache:
    data, pages = source.data, None
    if source.table is not None:
        table = source.table if source.table.stride(1) == 1 else source.table.contiguous()
        pages = Pages(table, Stride(table.stride(0)), data.shape[0], data.shape[1])
    rows = strided(data, use_alignment=source.format.block == 1)  # blocks start on any even byte
    return Cache(rows, pages, optional(source.scale, torch.float32, data.device))


def _visibility(call: Call, config: PortableConfig) -> tuple[Mask | None, Selection | None, list[Launch]]:
    """The mask, the lists of selected keys, and the launches that prepare them."""
    if call.kv_indices is not None:
        mask = None if call.mask is None else masks.unclassified(call)
        return mask, _selection(call.kv_indices.contiguous(), None), []
    if call.mask is None:
        return None, None, []
    if call.max_visible:
        indices, counts, listing = masks.visible_key_lists(call.mask, call.max_visible)
        return masks.unclassified(call), _selection(indices, counts), [listing]
    # A small tile reads too little of the mask for its alignment to be worth a variant.
    mask, classifying = masks.classified(call, _TOKENS_PER_STATE, config.block_k, config.block_q > 32)
    return mask, None, [classifying]


def _selection(indices: Tensor, counts: Tensor | None) -> Selection:
    known_counts = optional(counts, torch.int32, indices.device)
    if indices.ndim == 2:
        tokens, capacity = indices.shape
        return Selection(indices, known_counts, capacity, 1, tokens, 0, 1, 1)
    batches, lists, capacity = indices.shape
    return Selection(indices, known_counts, capacity, batches, lists, lists, 0, int(lists > 1))
