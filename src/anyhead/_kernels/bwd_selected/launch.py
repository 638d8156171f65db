"""Turns a call and its plan into the launches of `bwd_selected`."""

import torch

from anyhead._kernels.bwd_portable.launch import compiled_as, inputs_of, statistics_of
from anyhead._kernels.bwd_selected.kernel import bwd_selected, bwd_selected_rows
from anyhead._kernels.bwd_selected.sums import OF_K, OF_V, Sums, bwd_selected_round
from anyhead._kernels.common.arguments import optional, strided
from anyhead._kernels.common.pack_gqa_launch import given_selection, packed_grid
from anyhead._kernels.common.scheduler.tiles import key_grid, tile_count
from anyhead._runtime.compiler import Launch
from anyhead._spec.call import Call
from anyhead._spec.gradients import Gradients, Upstream
from anyhead._spec.plan import BackwardPlan

_KEYS_TO_ROUND = 16  # in one program


def launches(call: Call, plan: BackwardPlan, upstream: Upstream, wanted: Gradients) -> list[Launch]:
    traits, options = compiled_as(call, plan.queries, plan.multiply, 0)
    inputs, before = inputs_of(call, plan, upstream)
    statistics, scratch = statistics_of(call, upstream, wanted)
    of_q = strided(wanted.q.new_empty(wanted.q.shape, dtype=torch.float32))
    of_k, of_v = (strided(x.new_zeros(x.shape, dtype=torch.int64)) for x in (wanted.k, wanted.v))
    of_heads = wanted.q.new_zeros(3 * call.batch * call.k.heads, dtype=torch.int32)
    sums = Sums(of_q, of_k, of_v, of_heads)
    grid, keys = packed_grid(call, traits.block_q), key_grid(call, _KEYS_TO_ROUND)
    shared = (inputs, statistics, given_selection(call), sums)
    gradients = (strided(wanted.q), optional(wanted.slopes, torch.float32, call.q.device))
    v_gain = 1.0 if call.dropout is None else call.dropout.gain
    rounded = ((sums.k, wanted.k, call.scale, OF_K, traits.k), (sums.v, wanted.v, v_gain, OF_V, traits.v))
    return [
        *before,
        Launch(
            bwd_selected_rows,
            tile_count(grid.tiles),
            (*shared, grid, traits),
            options,
            scratch=(scratch, of_q.data),
            cleared=(of_k.data, of_v.data, of_heads),
        ),
        Launch(bwd_selected, tile_count(grid.tiles), (*shared, *gradients, grid, traits), options),
        *(
            Launch(
                bwd_selected_round,
                tile_count(keys),
                (sums, summed, strided(to), inputs.seqs, keys, gain, which.value, head, _KEYS_TO_ROUND),
            )
            for summed, to, gain, which, head in rounded
        ),
    ]
