"""The products, transposed: keys or V's columns fill the instruction's long axis, and the rows its short one.

Each thread decodes from the pipeline just the elements that the tensor cores want from it.
"""

from anyhead._kernels.common.lanes import own_warp
from anyhead._kernels.common.layouts import doublings
from anyhead._kernels.common.staged_rows import decoded, layout_of_keys
from anyhead._runtime.gluon import constexpr_function, gl, jit, mma_v2, reinterpret

_KEYS_AT_A_TIME = gl.constexpr(32)  # of V


@constexpr_function
def product_layout(warps: int):
    return gl.NVMMADistributedLayout(version=[2, 0], warps_per_cta=[warps, 1], instr_shape=[16, 8])


@constexpr_function
def _key_layout(keys: int, warps: int):
    """Of (keys, one unit, pairs). The warps share out the keys."""
    registers = [[0, 0, 4], [8, 0, 0], *doublings(0, 16 * warps, keys)]
    lanes = doublings(2, 1, 4) + doublings(0, 1, 8)
    return gl.DistributedLinearLayout(registers, lanes, doublings(0, 16, 16 * warps), [], [keys, 1, 8])


@constexpr_function
def _value_layout(keys: int, warps: int):
    """Of (keys, units, pairs). Each warp has one unit."""
    registers, lanes = [[1, 0, 0], *doublings(0, 8, keys)], doublings(0, 2, 8) + doublings(2, 1, 8)
    return gl.DistributedLinearLayout(registers, lanes, doublings(1, 1, warps), [], [keys, warps, 8])


@jit
def decoded_keys(
    staged, first_key: gl.constexpr, first_unit,
    layout: gl.constexpr, stored: gl.constexpr, loader: gl.constexpr, dtype: gl.constexpr,
    heads: gl.constexpr = 1,
):  # fmt: skip
    """As (keys, units, 32)."""
    key = gl.arange(0, layout.shape[0], layout_of_keys(layout))
    leads, scales = staged.first_lead + (key & 7) * staged.lead_step & 15, None
    if len(staged.scales) > 0:
        scales = staged.scales[0].slice(first_key, layout.shape[0]).load(key.type.layout)
    start = staged.start + first_key // heads * stored.pitch
    return decoded(start, leads, scales, first_unit, layout, stored, loader, dtype, heads)


@jit
def operand_buffers(traits: gl.constexpr):
    """For Q, as (units × heads, rows, 32); and for P, as (keys, rows)."""
    rows: gl.constexpr = traits.block_q
    return (
        gl.allocate_shared_memory(
            traits.dtype,
            [(traits.k.dim + 31) // 32 * traits.heads, rows, 32],
            gl.SwizzledSharedLayout(8, 2, 4, [1, 0]),
        ),
        gl.allocate_shared_memory(
            traits.dtype, [traits.block_k, rows], gl.SwizzledSharedLayout(8, 64 // rows, rows // 8, [1, 0])
        ),
    )


@jit
def store_queries(q, unit: gl.constexpr, rows, traits: gl.constexpr):
    """`rows` has those of all the heads."""
    shape: gl.constexpr = [q.shape[0] // traits.heads, traits.heads * traits.block_q, 32]
    reinterpret(q, q.dtype, shape, q.layout).index(unit).store(rows)


@jit
def own_head(traits: gl.constexpr):
    """A scalar that differs between warps."""
    return own_warp() % traits.heads if traits.heads > 1 else 0


@jit
def multiply_qk(staged, q, traits: gl.constexpr, loader: gl.constexpr):
    """(Q·K)ᵀ."""
    layout: gl.constexpr = product_layout(traits.warps)
    left: gl.constexpr = gl.DotOperandLayout(0, layout, 2)
    keys: gl.constexpr = traits.block_k * traits.heads
    source: gl.constexpr = _key_layout(keys, traits.warps)
    products = gl.full([keys, traits.block_q], 0, gl.float32, layout)
    for unit in gl.static_range(gl.constexpr(q.shape[0] // traits.heads)):
        k = decoded_keys(staged, 0, unit, source, gl.constexpr(traits.k), loader, traits.dtype, traits.heads)
        k = gl.convert_layout(k.reshape(keys, 32), left, assert_trivial=True)
        if 32 * unit + 32 > traits.k.dim:
            k = gl.where(
                gl.arange(0, 32, gl.SliceLayout(0, left))[None, :] < traits.k.dim % 32, k, gl.zeros_like(k)
            )
        right = q.index(unit * traits.heads + own_head(traits))
        products = mma_v2(k, right.permute([1, 0]).load(gl.DotOperandLayout(1, layout, 2)), products)
    return products


@jit
def add_pv(acc_o, staged, p, traits: gl.constexpr, loader: gl.constexpr):
    """Adds (P·V)ᵀ to the accumulator, whose columns are out of order."""
    layout: gl.constexpr = product_layout(traits.warps)
    source: gl.constexpr = _value_layout(_KEYS_AT_A_TIME, traits.warps)
    for first in gl.static_range(0, gl.constexpr(traits.block_k), _KEYS_AT_A_TIME):
        right = p.slice(first, _KEYS_AT_A_TIME).load(gl.DotOperandLayout(1, layout, 2))
        added = ()
        for i in gl.static_range(len(acc_o)):
            v = decoded_keys(
                staged,
                first,
                i * traits.warps,
                source,
                gl.constexpr(traits.v),
                loader,
                traits.dtype,
            )
            v = v.reshape(_KEYS_AT_A_TIME, traits.warps, 2, 8, 2).permute(2, 1, 4, 3, 0)
            v = gl.convert_layout(
                v.reshape(32 * traits.warps, _KEYS_AT_A_TIME),
                gl.DotOperandLayout(0, layout, 2),
                assert_trivial=True,
            )
            added += (mma_v2(v, right, acc_o[i]),)
        acc_o = added
    return acc_o


@jit
def as_rows(acc_o, traits: gl.constexpr):
    """One chunk of the accumulator as (rows, columns), with the columns in order."""
    ordered = acc_o.reshape(2, traits.warps, 2, 8, traits.block_q).permute(4, 1, 0, 3, 2)
    return ordered.reshape(traits.block_q, 32 * traits.warps)
