"""Arithmetic in which each of a row's four threads has a number of its own, for all its columns."""

from triton.language import PropagateNan

from anyhead._kernels.common.layouts import along_rows
from anyhead._kernels.common.lazy_softmax import lane_sums
from anyhead._runtime.gluon import gl, jit

_KEEPS_NAN = gl.constexpr(PropagateNan.ALL)


@jit
def quad_lanes(product):
    """0 to 3, as the threads of a row have them."""
    return gl.arange(0, 4, gl.SliceLayout(0, lane_sums(product).type.layout))


@jit
def scaled_by_quads(product, of_rows, of_quads, added, lead: gl.constexpr = None):
    """(product - lead) × of_rows × of_quads + added, in one instruction for each element."""
    quads, like = product.reshape(product.shape[0], product.shape[1] // 8, 4, 2), lane_sums(product)
    gains = gl.maximum(along_rows(of_rows, like)[:, None] * of_quads[None, :], 2.0**-126, _KEEPS_NAN)
    added = gl.broadcast(along_rows(added, like)[:, None], like)[0]
    if lead is not None:
        added = gl.fma(gains, gl.full_like(gains, -lead), added)
    quads = gl.fma(quads, gains[:, None, :][:, :, :, None], added[:, None, :][:, :, :, None])
    return gl.convert_layout(quads.reshape(product.shape), product.type.layout, assert_trivial=True)
