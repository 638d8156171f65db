"""P·V's accumulator. It is kept in parts that add up to V's real width, and multiplied a chunk at a time."""

from anyhead._kernels.common.sm90.wgmma import as_product, start_accumulating, zero_parts, zeros
from anyhead._runtime.gluon import gl, jit, warpgroup_mma_wait
from anyhead._runtime.ptx.narrowing import ask_to_narrow


@jit
def _joined(parts, width: gl.constexpr):
    """The parts side by side, and then zeros. No register moves."""
    if parts[0].shape[1] == width:
        return parts[0]
    else:
        if len(parts) > 1 and 2 * parts[0].shape[1] == width:
            left, right = parts[0], _joined(parts[1:], width // 2)
        else:
            left, right = _joined(parts, width // 2), zeros(width // 2)
        return as_product(gl.join(left, right).permute(0, 2, 1).reshape(64, width))


@jit
def _parted(whole, columns: gl.constexpr):
    """Its first columns, in parts that are powers of two."""
    half: gl.constexpr = whole.shape[1] // 2
    if columns == 2 * half:
        return (as_product(whole),)
    else:
        left, right = gl.split(whole.reshape(64, 2, half).permute(0, 2, 1))
        if columns <= half:
            return _parted(as_product(left), columns)
        else:
            return (as_product(left),) + _parted(as_product(right), columns - half)


@jit
def zero_accumulator(traits: gl.constexpr):
    wide: gl.constexpr = traits.v.edges[-1] - traits.v.edges[-2]
    ask_to_narrow(traits.block_k * traits.itemsize // 32, wide, traits.v.dim - traits.v.edges[-2])
    return zero_parts(gl.constexpr(traits.acc_edges))


@jit
def start_pv(p, v, acc_o, traits: gl.constexpr):
    """Each chunk of V but the last is one part."""
    pending = ()
    for i in gl.static_range(len(v)):
        pending += (
            start_accumulating(_joined(acc_o[i:], traits.v.edges[i + 1] - traits.v.edges[i]), p, v[i]),
        )
    return pending


@jit
def await_pv(pending, traits: gl.constexpr):
    if len(pending) == 1:
        return _parted(warpgroup_mma_wait(0, pending), traits.v.dim)
    else:
        first, last = warpgroup_mma_wait(0, pending)
        return (as_product(first),) + _parted(last, traits.v.dim - traits.v.edges[1])
