"""The warp that loads Q, K and V."""

from anyhead._kernels.hopper.channel import fill
from anyhead._kernels.hopper.gluon import gl, jit
from anyhead._kernels.hopper.tiles import next_block, tile_at, tile_count


@jit
def produce(descriptors, channels, work, shape: gl.constexpr):
    k_shape: gl.constexpr = shape.k
    v_shape: gl.constexpr = shape.v
    warpgroups: gl.constexpr = shape.warpgroups
    queries, keys, values = channels
    steps, visits = 0, 0
    for index in range(gl.program_id(0), tile_count(work), gl.num_programs(0)):
        tile = tile_at(work, index, shape)
        seq, kv_head = tile.seq, tile.head // work.seqs.group
        block = next_block(work, tile, tile.first_block, shape)
        if block < tile.end_block:
            for warpgroup in gl.static_range(warpgroups):
                origin = (tile.batch, tile.head, seq.q_start + tile.first_token + 64 * warpgroup)
                fill(queries, visits * warpgroups + warpgroup, descriptors[0], origin, 64, k_shape)
            visits += 1
        while block < tile.end_block:
            end = gl.minimum((block + 1) * shape.block_k, seq.kv_len)
            clipped = (
                seq.index,
                kv_head,
                seq.kv_start + end,
                (block + 1) * shape.block_k - end,
            )  # see descriptors
            fill(keys, steps, descriptors[1], clipped, shape.block_k, k_shape)
            if not shape.v_in_k:
                fill(values, steps, descriptors[2], clipped, shape.block_k, v_shape)
            steps += 1
            block = next_block(work, tile, block + 1, shape)
