"""Each row's part of its ALiBi slope's gradient, a tile of queries at a time."""

import triton
import triton.language as tl

from anyhead._kernels.bwd_portable.dmask import further_correction, logit_gradients
from anyhead._kernels.bwd_portable.dq import find_dq_tile
from anyhead._kernels.common.arithmetic import sum_rows
from anyhead._kernels.common.backward.statistics import row_places
from anyhead._kernels.common.block_range import key_blocks
from anyhead._runtime.compat import with_functions


@triton.jit
def bwd_portable_dslopes(inputs, statistics, slopes_grad, grid, traits: tl.constexpr):
    """A delta's error would grow with the distances, so it corrects each once more."""
    inputs = with_functions(inputs)
    seq, batch, head, _, first_token = find_dq_tile(inputs.seqs, grid, tl.program_id(0), traits)
    token = first_token + tl.arange(0, traits.block_q)
    places, ok = row_places(inputs.seqs, batch, seq, token, head), token < seq.q_len
    moment = tl.full([traits.block_q], 0, tl.float32)
    excess, mean_distance = moment, moment
    last_token = tl.minimum(first_token + traits.block_q, seq.q_len) - 1
    blocks = key_blocks(seq, first_token, last_token, inputs.scoring, traits.block_k)
    for block in range(blocks.first, blocks.end):
        origin = block * traits.block_k
        ds, p, _scores = logit_gradients(
            inputs, statistics, batch, seq, head, first_token, origin, True, None, traits
        )
        distance = tl.abs((seq.offset + token - origin)[:, None] - tl.arange(0, traits.block_k)[None, :]).to(
            tl.float32
        )
        moment, excess = (
            moment + sum_rows(ds * distance, traits.invariant),
            excess + sum_rows(ds, traits.invariant),
        )
        mean_distance += sum_rows(p * distance, traits.invariant)
    further = further_correction(statistics, places, ok, head, excess)
    tl.store(slopes_grad + places, further * mean_distance - moment, ok)
