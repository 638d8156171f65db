"""The products, transposed: keys or V's columns fill the instruction's long axis, and the rows its short one.

Each thread decodes from the pipeline just the elements that the tensor cores want from it.
"""

from anyhead._kernels.common.arithmetic import unpaired
from anyhead._kernels.common.loaders import Units, in_order, word_at
from anyhead._runtime.gluon import constexpr_function, gl, jit, mma_v2

_KEYS_AT_A_TIME = gl.constexpr(32)  # of V


@constexpr_function
def product_layout(warps: int):
    return gl.NVMMADistributedLayout(version=[2, 0], warps_per_cta=[warps, 1], instr_shape=[16, 8])


@constexpr_function
def _doublings(axis: int, first: int, end: int):
    return [
        [2**bit * (axis == i) for i in range(3)]
        for bit in range(first.bit_length() - 1, end.bit_length() - 1)
    ]


@constexpr_function
def _key_layout(keys: int, warps: int):
    """Of (keys, one unit, pairs). The warps share out the keys."""
    registers = [[0, 0, 4], [8, 0, 0], *_doublings(0, 16 * warps, keys)]
    lanes = _doublings(2, 1, 4) + _doublings(0, 1, 8)
    return gl.DistributedLinearLayout(registers, lanes, _doublings(0, 16, 16 * warps), [], [keys, 1, 8])


@constexpr_function
def _value_layout(keys: int, warps: int):
    """Of (keys, units, pairs). Each warp has one unit."""
    registers, lanes = [[1, 0, 0], *_doublings(0, 8, keys)], _doublings(0, 2, 8) + _doublings(2, 1, 8)
    return gl.DistributedLinearLayout(registers, lanes, _doublings(1, 1, warps), [], [keys, warps, 8])


@jit
def _pairs_of_halves(units):
    load: gl.constexpr = "ld.shared.b32 $0, [$2]; ld.shared.b32 $1, [$2 + 32];"
    halves = gl.inline_asm_elementwise(
        load, "=&r,=r,r", [units.block + 4 * units.pair], (gl.uint32, gl.uint32), True, 1
    )
    return in_order(*halves)


@jit
def f16(units, dtype: gl.constexpr):
    return unpaired(_pairs_of_halves(units), gl.float16)


@jit
def bf16(units, dtype: gl.constexpr):
    return unpaired(_pairs_of_halves(units), gl.bfloat16)


@jit
def f8_e4m3(units, dtype: gl.constexpr):
    codes = in_order(word_at(units, units.pair), word_at(units, 8 + units.pair)).to(gl.uint16)
    pairs = gl.inline_asm_elementwise("cvt.rn.f16x2.e4m3x2 $0, $1;", "=r,h", [codes], gl.uint32, True, 1)
    return unpaired(pairs, gl.float16)


ELEMENT_LOADERS = {"f16": f16, "bf16": bf16, "f8_e4m3": f8_e4m3}  # these too take units


@jit
def _decoded(
    start,
    leads,
    first_unit,
    layout: gl.constexpr,
    stored: gl.constexpr,
    loader: gl.constexpr,
    dtype: gl.constexpr,
):
    """As (keys, units, 32)."""
    key = gl.arange(0, layout.shape[0], gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None, None]
    unit = (
        first_unit
        + gl.arange(0, layout.shape[1], gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :, None]
    )
    pair = gl.arange(0, 8, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, None, :]
    unit = gl.minimum(unit, (stored.dim - 1) // 32)
    block = start + key * stored.pitch + unit * 32 // stored.block * stored.block_bytes
    if not stored.aligned:
        block += leads[0] + (key & 7) * leads[1] & 15
    units = Units(block, unit * 32 % stored.block // 32, pair, True)
    decoded = loader(units, gl.float16 if dtype == gl.float16 else gl.float32)
    return decoded if decoded.dtype == dtype else decoded.to(gl.float32).to(dtype)


@jit
def operand_buffers(traits: gl.constexpr):
    """For Q, as (units, rows, 32); and for P, as (keys, rows)."""
    rows: gl.constexpr = traits.block_q
    return (
        gl.allocate_shared_memory(
            traits.dtype, [(traits.k.dim + 31) // 32, rows, 32], gl.SwizzledSharedLayout(8, 2, 4, [1, 0])
        ),
        gl.allocate_shared_memory(
            traits.dtype, [traits.block_k, rows], gl.SwizzledSharedLayout(8, 64 // rows, rows // 8, [1, 0])
        ),
    )


@jit
def multiply_qk(start, leads, q, traits: gl.constexpr, loader: gl.constexpr):
    """(Q·K)ᵀ."""
    layout: gl.constexpr = product_layout(traits.warps)
    left: gl.constexpr = gl.DotOperandLayout(0, layout, 2)
    products = gl.full([traits.block_k, traits.block_q], 0, gl.float32, layout)
    for unit in gl.static_range(gl.constexpr(q.shape[0])):
        k = _decoded(
            start,
            leads,
            unit,
            _key_layout(traits.block_k, traits.warps),
            gl.constexpr(traits.k),
            loader,
            traits.dtype,
        )
        k = gl.convert_layout(k.reshape(traits.block_k, 32), left, assert_trivial=True)
        if 32 * unit + 32 > traits.k.dim:
            k = gl.where(
                gl.arange(0, 32, gl.SliceLayout(0, left))[None, :] < traits.k.dim % 32, k, gl.zeros_like(k)
            )
        products = mma_v2(k, q.index(unit).permute([1, 0]).load(gl.DotOperandLayout(1, layout, 2)), products)
    return products


@jit
def add_pv(acc_o, start, leads, p, traits: gl.constexpr, loader: gl.constexpr):
    """Adds (P·V)ᵀ to the accumulator, whose columns are out of order."""
    layout: gl.constexpr = product_layout(traits.warps)
    source: gl.constexpr = _value_layout(_KEYS_AT_A_TIME, traits.warps)
    for first in gl.static_range(0, gl.constexpr(traits.block_k), _KEYS_AT_A_TIME):
        right = p.slice(first, _KEYS_AT_A_TIME).load(gl.DotOperandLayout(1, layout, 2))
        added = ()
        for i in gl.static_range(len(acc_o)):
            v = _decoded(
                start + first * traits.v.pitch,
                leads,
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
