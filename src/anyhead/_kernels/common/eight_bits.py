"""From products of 8-bit codes back to scores. `small.quantize_operands` makes the codes."""

import triton
import triton.language as tl

from anyhead._kernels.common.arithmetic import given

KEYS_OF_A_BLOCK = tl.constexpr(64)  # but for `fwd_sm90`, whose blocks are its steps


@triton.jit
def block_number(codes, seqs, seq, kv_head, block, size: tl.constexpr):
    """Among all blocks of keys, in the order of `key_grid`."""
    earlier = seq.index * (seqs.q_heads // seqs.group) * codes.blocks_of_a_head
    first = tl.where(given(seqs.kv_starts), seq.kv_start // size + seq.index + 1, earlier)
    return first + kv_head * codes.blocks_of_a_head + block


@triton.jit
def query_factors(codes, seqs, batch, seq, token, head):
    """The scales and the shifts of these rows."""
    row = ((batch * seqs.q_len + seq.q_start + token) * seqs.q_heads + head).to(tl.int64)
    return [tl.load(codes.of_queries + 2 * row + i, token < seq.q_len, other=1.0) for i in (0, 1)]


@triton.jit
def factors_of_tile(codes, seqs, tile, rows):
    """Of one with packed rows: their scales, their shifts, and where the scales of its keys begin."""
    scales, shifts = query_factors(codes, seqs, tile.batch, tile.seq, rows.token, rows.head)
    first = block_number(codes, seqs, tile.seq, tile.kv_head, 0, KEYS_OF_A_BLOCK)
    return scales, shifts, codes.of_keys + 4 * first.to(tl.int64)


@triton.jit
def value_statistics(codes, seqs, seq, head, v_dim: tl.constexpr):
    """Where V's mean lies for these query heads. Its scale follows."""
    return codes.of_values + ((seq.index * seqs.q_heads + head) // seqs.group).to(tl.int64) * (v_dim + 1)
